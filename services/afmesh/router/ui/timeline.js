// Draws recent microbatches, and lets a pointer or the keyboard explore them.

const AXIS = 20;
const NARROW = 600; // below this width a row's name stands above it
const view = {
  state: null, rows: [], paused: false,
  first: 0, // the number of the first attention worker that is asked for
  from: 0, to: 1, // shares of the window
  gutter: 0, targets: [], // as last drawn
  row: 0, block: null, // where the keyboard is
};

function drawAxis(pen, x, [from, to], width, height) {
  const rough = (to - from) / Math.min(10, width / 80);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const tick = decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough);
  pen.textAlign = "left";
  for (let time = Math.ceil(from / tick) * tick; time <= to; time += tick) {
    pen.fillStyle = THEME.line;
    pen.fillRect(x(time), 2, 1, height);
    pen.fillStyle = THEME.dim;
    pen.fillText(`${Number(time.toPrecision(6))} ms`, x(time) + 4, 9);
  }
}

function bubbleTile() {
  const tile = new OffscreenCanvas(5, 5);
  const pen = tile.getContext("2d");
  pen.fillStyle = THEME.page;
  pen.fillRect(0, 0, 5, 5);
  pen.fillStyle = THEME.bubble;
  for (let at = 0; at < 5; at++) pen.fillRect(at, 4 - at, 1, 1);
  return tile;
}

function drawBlock(pen, block, left, right, top, row) {
  const height = block.thickness ?? row.height;
  const [y, stripe] = [top + (row.height - height) / 2, height / block.colours.length];
  const width = Math.max(right - left - 0.5, 0.75);
  pen.clearRect(left, y, width, height);
  pen.globalAlpha = block.alpha ?? 1;
  block.colours.forEach((colour, index) => {
    pen.fillStyle = colour;
    pen.fillRect(left, y + index * stripe, width, stripe);
  });
  pen.globalAlpha = 1;
  if (row.device && block.layer >= 0 && width > 15) {
    pen.fillStyle = block.alpha ? THEME.text : THEME.page;
    pen.textAlign = "center";
    pen.fillText(block.layer, left + width / 2, y + height / 2 + 1);
  }
  view.targets.push({ left, right: left + width, top, bottom: top + row.height, block });
}

function drawName(pen, row, y, width) {
  Object.assign(pen, { fillStyle: row.device ? THEME.text : THEME.dim, textAlign: "left" });
  pen.fillText(row.name, row.device ? 0 : 12, y);
  pen.textAlign = "right";
  pen.fillText(row.label ?? "", width, y);
}

function describeView({ timeline, time, members }, shown) {
  const live = time - timeline.ended < 3 && !view.paused && document.body.className !== "stale";
  const when = live ? "live" : `up to ${moment(timeline.ended)}`;
  $("window").textContent = `${brief(shown[1] - shown[0])} of the last ${brief(timeline.ms)} ms, ${when}`;
  const { first, shown: ids } = timeline.senders;
  const all = members.filter(({ role }) => role === "attention").length;
  $("pager").hidden = ids.length === all;
  $("senders").textContent = `attention workers ${first + 1}-${first + ids.length} of ${all}`;
}

function drawTimeline() {
  const [canvas, timeline] = [$("timeline"), view.state?.timeline];
  const width = canvas.clientWidth;
  const [gutter, above] = width < NARROW ? [0, 13] : [210, 0];
  const height = AXIS + sum(view.rows.map((row) => above + row.height + row.gap)) + 6;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  canvas.style.height = `${height}px`;
  Object.assign(view, { gutter, targets: [] });
  if (!timeline || !width) return void ($("window").textContent = "none has run yet");
  const shown = [view.from * timeline.ms, view.to * timeline.ms];
  describeView(view.state, shown);

  const pen = canvas.getContext("2d");
  const x = (time) => gutter + Math.min(Math.max((time - shown[0]) / (shown[1] - shown[0]), 0), 1) * (width - gutter);
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
  drawAxis(pen, x, shown, width - gutter, height);
  const hatching = pen.createPattern(bubbleTile(), "repeat");
  let top = AXIS - 6;
  for (const row of view.rows) {
    top += row.gap + above;
    drawName(pen, row, above ? top - above / 2 : top + row.height / 2 + 1, above ? width : gutter - 10);
    pen.fillStyle = hatching;
    for (const [start, end] of row.known ?? []) pen.fillRect(x(start), top, x(end) - x(start), row.height);
    for (const block of row.blocks.filter(({ ms }) => ms[1] >= shown[0] && ms[0] <= shown[1])) {
      drawBlock(pen, block, x(block.ms[0]), x(block.ms[1]), top, row);
    }
    top += row.height;
  }
  const chosen = view.targets.find(({ block }) => block === view.block);
  if (!chosen) return;
  Object.assign(pen, { strokeStyle: THEME.text, lineWidth: 2 });
  pen.strokeRect(chosen.left - 1, chosen.top - 1, chosen.right - chosen.left + 2, chosen.bottom - chosen.top + 2);
  const box = canvas.getBoundingClientRect();
  showTip(chosen.block, box.left + chosen.left, box.top + chosen.bottom - 8);
}

function showTimeline(state) {
  if (view.paused) return;
  // At first, as much as leaves each layer wide enough to be seen.
  const parts = Math.max(0, ...(state.timeline?.steps ?? []).map((step) => step.parts.length));
  if (parts && !view.state?.timeline) view.from = Math.max(0, 1 - $("timeline").clientWidth / 125 / parts);
  Object.assign(view, { state, rows: state.timeline ? timelineRows(state) : [], block: null });
  drawTimeline();
}

function showTip(block, x, y) {
  const tip = $("tip");
  Object.assign(tip, { hidden: !block, textContent: block ? `${block.tip}\n${brief(block.ms[1] - block.ms[0])} ms` : "" });
  const [left, top] = [Math.min(x + 12, innerWidth - tip.offsetWidth - 20), Math.min(y + 14, innerHeight - tip.offsetHeight)];
  Object.assign(tip.style, { left: `${Math.max(left, 0)}px`, top: `${Math.max(top, 0)}px` });
}

function moveView(from, span = view.to - view.from) {
  view.from = Math.min(Math.max(from, 0), 1 - span);
  view.to = view.from + span;
  drawTimeline();
}

// `at` stays where it is: a share of the view.
function zoom(factor, at = 0.5) {
  const before = view.to - view.from;
  const span = Math.min(Math.max(before * factor, 0.002), 1);
  moveView(view.from + at * (before - span), span);
}

function setPaused(paused) {
  [view.paused, $("pause").textContent] = [paused, paused ? "Resume" : "Pause"];
  drawTimeline();
}

// To the next block of the row, or to the nearest of another row. The picture must hold still for that.
function step(rows, blocks) {
  if (!view.rows.length) return;
  const { ms } = view.state.timeline;
  view.row = Math.min(Math.max(view.row + rows, 0), view.rows.length - 1);
  const inTurn = view.rows[view.row].blocks.filter((block) => block.ms[1] >= 0 && block.ms[0] <= ms);
  inTurn.sort((a, b) => a.ms[0] - b.ms[0]);
  const [here, time] = [inTurn.indexOf(view.block), view.block?.ms[0] ?? view.from * ms];
  const nearest = inTurn.find((block) => block.ms[0] >= time) ?? inTurn.at(-1);
  view.block = here < 0 ? nearest : (inTurn[here + blocks] ?? view.block);
  showTip(null);
  setPaused(true);
  const at = view.block?.ms[0] / ms;
  if (at < view.from || at > view.to) moveView(at - (view.to - view.from) / 2);
}

function turnPage(pages) {
  const { at_most } = view.state.timeline.senders;
  const all = view.state.members.filter(({ role }) => role === "attention").length;
  const count = Math.ceil(all / at_most);
  view.first = ((Math.floor(Math.min(view.first, all - 1) / at_most) + pages + count) % count) * at_most;
  setPaused(false);
}

const KEYS = {
  ArrowLeft: () => step(0, -1), ArrowRight: () => step(0, 1), ArrowUp: () => step(-1, 0), ArrowDown: () => step(1, 0),
  "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2),
};

$("pause").onclick = () => setPaused(!view.paused);
$("zoom-in").onclick = KEYS["+"];
$("zoom-out").onclick = KEYS["-"];
$("earlier-senders").onclick = () => turnPage(-1);
$("later-senders").onclick = () => turnPage(1);

$("timeline").onkeydown = (event) => {
  if (!KEYS[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  KEYS[event.key]();
};

$("timeline").onblur = () => {
  view.block = null;
  showTip(null);
  drawTimeline();
};

$("timeline").onwheel = (event) => {
  if (event.offsetX < view.gutter) return; // over the names, the page scrolls
  event.preventDefault();
  zoom(Math.exp(event.deltaY / 500), (event.offsetX - view.gutter) / (event.target.clientWidth - view.gutter));
};

$("timeline").onpointerdown = $("timeline").onpointermove = (event) => {
  const { offsetX: x, offsetY: y } = event;
  const dragged = event.buttons && event.movementX / (event.target.clientWidth - view.gutter);
  if (dragged) moveView(view.from - (view.to - view.from) * dragged);
  const found = view.targets.findLast((box) => box.left <= x && x <= box.right && box.top <= y && y <= box.bottom);
  showTip(found?.block, event.clientX, event.clientY);
};

// A finger leaves when it is lifted, which is when its tip can be read.
$("timeline").onpointerleave = (event) => event.pointerType === "touch" || showTip(null);
$("timeline").onpointercancel = () => showTip(null);
