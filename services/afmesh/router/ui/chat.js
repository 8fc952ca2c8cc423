// A streamed conversation through the public API.

const chat = {
  messages: [],
  turns: Promise.resolve(), // a message that is sent during a reply waits for its end
  open: 0, // turns that have not ended
  stop: new AbortController(), // ends them all
};

function say(className, text = "") {
  return $("messages").appendChild(element("p", className, text));
}

// Makes a change to the conversation, whose end stays in view unless the reader has left it.
function write(change) {
  const box = $("messages");
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 30;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the reply was cut short");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice(6));
    }
  }
}

async function ask(question, [reasoning, answer, speed], signal) {
  const asked = [...chat.messages, { role: "user", content: question }];
  const body = JSON.stringify({ messages: asked, stream: true, stream_options: { continuous_usage_stats: true } });
  const start = performance.now();
  let first;
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal });
    if (!response.ok) throw new Error((await response.json()).error.message);
    for await (const { error, choices, usage } of events(response)) {
      if (error) throw new Error(error.message);
      const now = performance.now();
      first ??= now;
      const rate = now > first ? `, ${brief((1000 * (usage.completion_tokens - 1)) / (now - first))} tokens/s` : "";
      write(() => {
        reasoning.append(choices[0]?.delta.reasoning ?? "");
        answer.append(choices[0]?.delta.content ?? "");
        speed.textContent = `first token in ${whole(first - start)} ms${rate}`;
      });
    }
  } catch (error) {
    if (!signal.aborted) return write(() => speed.after(element("p", "error", error.message)));
  }
  if (answer.isConnected && first) chat.messages = [...asked, { role: "assistant", content: answer.textContent }];
}

function countTurns(change) {
  chat.open += change;
  if (!chat.open && document.activeElement === $("stop")) $("question").focus();
  $("stop").disabled = !chat.open;
  $("messages").ariaBusy = String(chat.open > 0); // or a screen reader would say each token
}

function stopTurns() {
  chat.stop.abort();
  chat.stop = new AbortController();
}

// It empties the field, so a second click has nothing to send.
$("chat").onsubmit = (event) => {
  event.preventDefault();
  const [question, { signal }] = [$("question").value.trim(), chat.stop];
  if (!question) return;
  $("question").value = "";
  say("user", question);
  const places = [say("reasoning"), say("assistant"), say("speed")];
  $("messages").scrollTop = $("messages").scrollHeight;
  countTurns(1);
  chat.turns = chat.turns.then(() => ask(question, places, signal)).finally(() => countTurns(-1));
};

$("stop").onclick = stopTurns;

$("clear").onclick = () => {
  stopTurns();
  chat.messages = [];
  $("messages").replaceChildren();
};
