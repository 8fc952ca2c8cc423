// The workers with their load, and the links between them.

const MOST_CARDS = 6; // of a role. More workers are the rows of a table
const COLOURS = ["#58a6ff", "#ffa657", "#bc8cff", "#39d0d8", "#f778ba", "#e3d35b", "#8fa3ff", "#c9a27e"];
const laneColours = new Map();

function colourOf([worker, microbatch]) {
  const name = `${worker} ${microbatch}`;
  if (!laneColours.has(name)) laneColours.set(name, COLOURS[laneColours.size % COLOURS.length]);
  return laneColours.get(name);
}

const METERS = { attention: [["busy", "busy"], ["KV", "kv_used"]], ffn: [["busy", "busy"]] };
const FIGURES = {
  attention: [
    ["prompt/s", "prompt_tokens_per_s", whole], ["output/s", "output_tokens_per_s", whole],
    ["ms step", "step_ms", brief], ["running", "running", whole], ["waiting", "waiting", whole],
  ],
  ffn: [
    ["frames/batch", "frames_per_batch", (value) => value.toFixed(1)], ["ms batch", "batch_ms", brief],
    ["ms queue", "queue_ms", brief], ["ms wire", "wire_ms", brief],
  ],
};

function meter(share, ...label) {
  const bar = element("i", "");
  bar.style.width = percent(share);
  return element("div", "meter", ...label, element("span", "", bar), percent(share));
}

// What is wrong with a member, if anything.
function remarkOn(member, { verdict, also }) {
  if (member.unreachable_since) return `unreachable since ${moment(member.unreachable_since)}`;
  if (member.state !== "ready") return member.state;
  return [verdict, ...also].some(({ kind, subject }) => kind === "straggler" && subject === member.id) ? "straggler" : "";
}

const placeOf = ({ host, pid, device }) => `${host}, pid ${pid}, ${device.slice(0, 12)}`;

function workerCard({ member, detail, remark }, links) {
  const { id, role, load } = member;
  const title = element("h3", "", id, element("small", "", detail), element("b", "", remark));
  const card = Object.assign(element("div", remark ? "worker troubled" : "worker", title), { id });
  if (load) {
    const meters = METERS[role].map(([name, key]) => meter(load[key], element("small", "", name)));
    const pairs = FIGURES[role].map(([name, key, format]) => [format(load[key]), name]);
    card.append(element("div", "meters", ...meters), element("dl", "", ...figures(pairs)));
  }
  const peers = new Set(links.filter((link) => link.attention === id).map((link) => link.ffn));
  card.append(element("small", "", placeOf(member)));
  if (peers.size) card.append(element("small", "peers", `; sends to ${[...peers].join(", ")}`));
  return card;
}

function workerTable(role, workers) {
  const cell = (...content) => element("td", "", ...content);
  const names = [counted(workers.length, "worker"), ...[...METERS[role], ...FIGURES[role]].map(([name]) => name), "", ""];
  const troubledFirst = workers.toSorted((a, b) => !a.remark - !b.remark);
  const rows = troubledFirst.map(({ member, detail, remark }) => {
    const { id, load } = member;
    const cells = [
      ...METERS[role].map(([, key]) => cell(load ? meter(load[key]) : "")),
      ...FIGURES[role].map(([, key, format]) => cell(load ? format(load[key]) : "")),
      ...[detail, placeOf(member)].map((text) => element("td", "words", text)),
    ];
    return Object.assign(element("tr", "", element("th", "", id, element("b", "", remark)), ...cells), { id });
  });
  const head = element("tr", "", ...names.map((name) => element("th", "", name)));
  return element("table", "", element("thead", "", head), element("tbody", "", ...rows));
}

// Returns whether they are cards.
function showWorkers(role, workers, notes, links) {
  const many = workers.length > MOST_CARDS;
  const shown = many ? [workerTable(role, workers)] : workers.map((worker) => workerCard(worker, links));
  $(role).className = many ? "many" : "workers";
  if (many) $(role).tabIndex = 0; // it scrolls
  else $(role).removeAttribute("tabindex");
  $(role).replaceChildren(...notes, ...shown);
  return !many;
}

function shape(tag, attributes, text = "") {
  const made = document.createElementNS($("links").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

function drawLinks(links) {
  const { top, width } = $("links").getBoundingClientRect();
  const level = (id, microbatch) => {
    const box = $(id).getBoundingClientRect();
    return box.top - top + box.height / 2 + 7 * microbatch;
  };
  $("links").replaceChildren(...links.filter((link) => $(link.attention) && $(link.ffn)).map((link) => {
    const [from, to] = [level(link.attention, link.microbatch), level(link.ffn, link.microbatch)];
    const d = `M0 ${from}C${width / 2} ${from} ${width / 2} ${to} ${width} ${to}`;
    const path = shape("path", { d, stroke: colourOf([link.attention, link.microbatch]) });
    path.append(shape("title", {}, `${link.attention}, microbatch ${link.microbatch}, to ${link.ffn}: ${link.transport}`));
    return path;
  }));
}

function showTopology(state) {
  const { members, shards, links } = state;
  const having = (role) => members.filter((member) => member.role === role);
  const listed = (member, detail) => ({ member, detail, remark: remarkOn(member, state) });
  const absent = (text) => element("div", "worker absent", text);
  const attention = having("attention").map((own) => listed(own, counted(own.microbatches, "microbatch", "microbatches")));
  const ffn = shards.flatMap(({ shard, holds }) =>
    having("ffn").filter((own) => own.shard === shard).map((own) => listed(own, `shard ${shard}: ${holds}`)));
  const unheld = shards.filter(({ workers }) => !workers.length).map(({ shard, holds }) =>
    absent(`No worker holds shard ${shard}: ${holds}`));
  const colocated = element("small", "", "Colocated: each attention worker holds the FFN.");
  const cards = [
    showWorkers("attention", attention, attention.length ? [] : [absent("No attention worker")], links),
    showWorkers("ffn", ffn, shards.length ? unheld : [colocated], links),
  ].every(Boolean);
  $("topology").className = cards ? "" : "unlinked";
  drawLinks(cards ? links : []);

  const transports = [...new Set(links.map((link) => link.transport))].map((name) =>
    `${counted(links.filter((link) => link.transport === name).length, "link")} by ${name}`);
  const services = [...having("router"), ...having("registry")].map((member) =>
    element("span", "", member.id, " ", element("b", "", remarkOn(member, state))));
  $("services").replaceChildren(...services, ...transports.map((text) => element("span", "", text)));
}
