// Keeps the page current, says so when it is not, and asks for the API key when the router does.

const STALE_SECONDS = 6; // a report takes one, and up to five while a worker does not answer
const main = document.querySelector("main");
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const news = { at: Date.now() / 1000, failure: "" }; // the last report's arrival, and why none has followed

function show(state) {
  Object.assign(news, { at: Date.now() / 1000, failure: "" });
  [main.hidden, document.body.className, $("model").textContent] = [false, "", state.model];
  showTotals(state);
  showBanner(state);
  showTopology(state);
  showTimeline(state);
  showExperts(state);
}

// By the clock, since a frozen router fails no request.
function showIfStale() {
  const now = Date.now() / 1000;
  if (!news.failure && now - news.at < STALE_SECONDS) return;
  const evidence = `${news.failure} ${main.hidden ? "" : "The figures on this page are from then."}`;
  setBanner({ kind: "stale", text: "Stale: no news from the router.", since: news.at, evidence }, now);
  document.body.className = "stale";
  $("period").textContent = main.hidden ? "" : `As of ${moment(news.at)}`;
  drawTimeline();
}

async function logIn() {
  $("refusal").textContent = sessionStorage.getItem("afmesh-key") ? "That key is wrong." : "";
  [$("login").hidden, $("banner").hidden, main.hidden] = [false, true, true];
  $("key").focus();
  await new Promise((resolve) => ($("login").onsubmit = (event) => resolve(event.preventDefault())));
  keepKey($("key").value);
  Object.assign(news, { at: Date.now() / 1000, failure: "" });
  setBanner({ kind: "measuring", text: "Measuring…", evidence: "" });
  [$("login").hidden, $("banner").hidden, $("key").value] = [true, false, ""];
}

// The router answers once a second.
async function follow() {
  while (document.hidden) await pause(250);
  let state;
  try {
    const response = await call(`ui/state?first=${view.first}`, { signal: AbortSignal.timeout(15000) });
    if (response.status === 401) return await logIn();
    if (!response.ok) throw new Error(`it answered ${response.status}`);
    state = await response.json();
  } catch (error) {
    news.failure = `The last request failed: ${error.message}.`;
    showIfStale();
    return await pause(2000);
  }
  show(state);
}

onresize = () => (drawTimeline(), drawExperts());
document.onvisibilitychange = showIfStale;
setInterval(() => document.hidden || showIfStale(), 1000);
for (;;) await follow().catch(reportError);
