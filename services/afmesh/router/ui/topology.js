// The workers with their load, and the links between them.

function meter(name, share) {
  const bar = element("i", "");
  bar.style.width = percent(share);
  return element("div", "meter", element("small", "", name), element("span", "", bar), percent(share));
}

function workerCard(member, detail, state) {
  const { load } = member;
  const slow = state.verdict.kind === "straggler" && state.verdict.subject === member.id;
  const remark = member.state !== "ready" ? member.state : slow ? "straggler" : "";
  const place = element("small", "", `${member.device.slice(0, 12)} · ${detail}`);
  const title = element("h3", "", member.id, place, element("b", "", remark));
  const card = element("div", slow ? "worker straggler" : "worker", title);
  card.id = member.id;
  card.title = `${member.host}, pid ${member.pid}, ${member.address}`;
  if (!load) return card;
  const meters = element("div", "meters", meter("busy", load.busy));
  if (member.role === "attention") meters.append(meter("KV", load.kv_used));
  const pairs =
    member.role === "attention"
      ? [[whole(load.tokens_per_s), "tokens/s"], [brief(load.step_ms), "ms step"],
         [load.running, "running"], [load.waiting, "waiting"]]
      : [[load.frames_per_batch.toFixed(1), "frames/batch"], [brief(load.batch_ms), "ms batch"],
         [brief(load.queue_ms), "ms queue"], [brief(load.wire_ms), "ms wire"]];
  card.append(meters, element("dl", "", ...figures(pairs)));
  return card;
}

function shape(tag, attributes, text = "") {
  const made = document.createElementNS($("links").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

function drawLinks(links) {
  const { top, width, height } = $("links").getBoundingClientRect();
  const level = (id, microbatch) => {
    const box = $(id).getBoundingClientRect();
    return box.top - top + box.height / 2 + 7 * microbatch;
  };
  const paths = links.filter((link) => $(link.attention) && $(link.ffn)).map((link) => {
    const [from, to] = [level(link.attention, link.microbatch), level(link.ffn, link.microbatch)];
    const d = `M0 ${from}C${width / 2} ${from} ${width / 2} ${to} ${width} ${to}`;
    const path = shape("path", { d, stroke: colourOf([link.attention, link.microbatch]) });
    path.append(shape("title", {}, `${link.attention}, microbatch ${link.microbatch}, to ${link.ffn}: ${link.transport}`));
    return path;
  });
  const transports = [...new Set(links.map((link) => link.transport.replace("the same-host ", "")))];
  const labels = transports.map((name, row) => shape("text", { x: width / 2, y: height - 13 * row }, name));
  $("links").replaceChildren(...paths, ...labels);
}

function showTopology(state) {
  const having = (role) => state.members.filter((member) => member.role === role);
  const note = (className, text) => element("div", className, element("small", "", text));
  const attention = having("attention").map((member) =>
    workerCard(member, `${member.microbatches} microbatch${member.microbatches === 1 ? "" : "es"}`, state));
  const ffn = state.shards.flatMap(({ shard, holds }) => {
    const cards = having("ffn").filter((m) => m.shard === shard).map((member) => workerCard(member, holds, state));
    return cards.length ? cards : [note("worker absent", `No worker holds shard ${shard}: ${holds}`)];
  });
  $("attention").replaceChildren(...(attention.length ? attention : [note("worker absent", "No attention worker")]));
  $("ffn").replaceChildren(...(ffn.length ? ffn : [note("", "Colocated: each attention worker holds the FFN.")]));
  $("services").textContent = [...having("router"), ...having("registry")].map((member) => member.id).join(" · ");
  drawLinks(state.links);
}
