// A streamed conversation through the public API.

const chat = { messages: [], running: null };

function say(className, text = "") {
  return $("messages").appendChild(element("p", className, text));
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

async function ask(question, signal) {
  const asked = [...chat.messages, { role: "user", content: question }];
  say("user", question);
  const [reasoning, answer, speed] = [say("reasoning"), say("assistant"), say("speed")];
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
      reasoning.append(choices[0]?.delta.reasoning ?? "");
      answer.append(choices[0]?.delta.content ?? "");
      const rate = now > first ? `, ${brief((1000 * (usage.completion_tokens - 1)) / (now - first))} tokens/s` : "";
      speed.textContent = `first token in ${whole(first - start)} ms${rate}`;
      $("messages").scrollTop = $("messages").scrollHeight;
    }
  } catch (error) {
    if (!signal.aborted) return void say("error", error.message).scrollIntoView({ block: "nearest" });
  }
  if (answer.isConnected) chat.messages = [...asked, { role: "assistant", content: answer.textContent }];
}

$("chat").onsubmit = async (event) => {
  event.preventDefault();
  if (chat.running) return chat.running.abort();
  const question = $("question").value.trim();
  if (!question) return;
  [$("question").value, $("send").textContent, chat.running] = ["", "Stop", new AbortController()];
  await ask(question, chat.running.signal);
  [$("send").textContent, chat.running] = ["Send", null];
};

$("clear").onclick = () => {
  chat.running?.abort();
  chat.messages = [];
  $("messages").replaceChildren();
};
