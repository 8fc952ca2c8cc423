// Keeps the page current, and asks for the API key when the router does.

const main = document.querySelector("main");
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function show(state) {
  const loads = state.members.filter(({ role, load }) => role === "attention" && load).map(({ load }) => load);
  const total = (name) => sum(loads.map((load) => load[name]));
  Object.assign(main, { hidden: false, className: "" });
  $("model").textContent = state.model;
  $("totals").replaceChildren(...figures([
    [whole(total("tokens_per_s")), "tokens/s"], [total("running"), "running"], [total("waiting"), "waiting"],
    [percent(total("kv_used") / Math.max(loads.length, 1)), "KV used"],
  ]));
  const lines = [state.verdict.text, ...state.missing.map((what) => `Missing: ${what}`)];
  Object.assign($("verdict"), { className: state.verdict.kind, textContent: lines.join("\n") });
  showTopology(state);
  showTimeline(state);
  showExperts(state);
}

async function logIn() {
  $("refusal").textContent = sessionStorage.getItem("afmesh-key") ? "That key is wrong." : "";
  [$("login").hidden, $("verdict").hidden, main.hidden] = [false, true, true];
  $("key").focus();
  await new Promise((resolve) => ($("login").onsubmit = (event) => resolve(event.preventDefault())));
  // A key is printable ASCII. Anything else is a wrong one, and could not be put in a header.
  sessionStorage.setItem("afmesh-key", $("key").value.trim().replace(/[^!-~]/g, "?"));
  [$("login").hidden, $("verdict").hidden, $("key").value] = [true, false, ""];
}

// The router answers at the end of each second that it measures.
async function follow() {
  while (document.hidden) await pause(250);
  try {
    const response = await call("ui/state", { signal: AbortSignal.timeout(15000) });
    if (response.status === 401) return await logIn();
    if (!response.ok) throw new Error(`it answered ${response.status}`);
    show(await response.json());
  } catch (error) {
    Object.assign($("verdict"), { className: "unavailable", textContent: `No news from the router: ${error.message}` });
    main.className = "stale";
    await pause(2000);
  }
}

onresize = drawTimeline;
for (;;) await follow();
