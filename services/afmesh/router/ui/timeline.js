// Recent microbatches: a row for each worker's device, and under an attention worker one for each of its lanes.

const GUTTER = 210;
const AXIS = 20;
const view = { state: null, paused: false, from: 0, to: 1, targets: [] }; // from and to: shares of the window

function union(intervals) {
  const joined = [];
  for (const [start, end] of intervals.toSorted((a, b) => a[0] - b[0])) {
    const last = joined.at(-1);
    if (last && start <= last[1]) last[1] = Math.max(last[1], end);
    else joined.push([start, end]);
  }
  return joined;
}

function intersection(these, those) {
  const pairs = these.flatMap(([a, b]) => those.filter(([c, d]) => c < b && a < d).map(([c, d]) => [a, b, c, d]));
  return pairs.map(([a, b, c, d]) => [Math.max(a, c), Math.min(b, d)]);
}

function partBlocks(step, colocated) {
  return step.parts.map(([kind, layer, ...ms]) => {
    const what = layer >= 0 ? `${kind}, layer ${layer}` : step.parts.length > 1 ? "output head" : "all layers";
    const tip = `${step.lane[0]}, microbatch ${step.lane[1]}\nstep ${step.step}, ${step.tokens} tokens\n${what}`;
    const own = kind === "attention" || colocated;
    const look = { attention: {}, ffn: { alpha: 0.6 }, queue: { thickness: 5 } }[kind];
    const colour = kind === "queue" ? themed("text") : colourOf(step.lane);
    return { ms, tip, own, layer, colours: [colour], ...look };
  });
}

// A row is a name, a height and blocks. A block is a stretch of time in one or more colours.
function timelineRows({ timeline, members, shards }) {
  const rows = [];
  const working = { attention: [], ffn: [] };
  const addDevice = (member, blocks) => {
    const busy = union(blocks.map((block) => block.ms));
    rows.push({ name: member.id, height: 28, gap: 9, blocks, busy, device: true });
    working[member.role].push(...busy);
  };
  for (const member of members.filter(({ role }) => role === "attention")) {
    const steps = timeline.steps.filter((step) => step.lane[0] === member.id);
    const blocksOf = (step) => partBlocks(step, !shards.length);
    addDevice(member, steps.flatMap(blocksOf).filter((block) => block.own));
    for (let lane = 0; lane < member.microbatches; lane++) {
      const own = steps.filter((step) => step.lane[1] === lane);
      const lines = own.flatMap(({ ms, step, tokens }) => [
        { ms, thickness: 1, colours: [themed("dim")], tip: `step ${step}, ${tokens} tokens` },
        { ms: [ms[0], ms[0]], colours: [themed("dim")], tip: `step ${step} begins` },
      ]);
      rows.push({ name: `microbatch ${lane}`, height: 12, gap: 3, blocks: [...lines, ...own.flatMap(blocksOf)] });
    }
  }
  for (const member of members.filter(({ role }) => role === "ffn").sort((a, b) => a.shard - b.shard)) {
    const batches = timeline.batches.filter((batch) => batch.worker === member.id);
    addDevice(member, batches.map(({ ms, layer, frames }) => ({
      ms, layer, alpha: 0.6, colours: frames.map(([lane]) => colourOf(lane)),
      tip: `${member.id}, layer ${layer}\n${frames.length} frames, ${sum(frames.map(([, tokens]) => tokens))} tokens`,
    })));
  }
  if (shards.length) {
    const busy = intersection(union(working.attention), union(working.ffn));
    const blocks = busy.map((ms) => ({ ms, colours: [themed("good")], tip: "both sides compute" }));
    rows.push({ name: "overlap", height: 6, gap: 11, blocks, busy });
  }
  return rows;
}

function drawAxis(pen, x, [from, to], height) {
  const rough = (to - from) / 10;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const tick = decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough);
  pen.textAlign = "left";
  for (let time = Math.ceil(from / tick) * tick; time <= to; time += tick) {
    pen.fillStyle = themed("line");
    pen.fillRect(x(time), 2, 1, height);
    pen.fillStyle = themed("dim");
    pen.fillText(`${Number(time.toPrecision(6))} ms`, x(time) + 4, 9);
  }
}

function bubbleTile() {
  const tile = new OffscreenCanvas(5, 5);
  const pen = tile.getContext("2d");
  pen.fillStyle = themed("page");
  pen.fillRect(0, 0, 5, 5);
  pen.fillStyle = themed("bubble");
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
    pen.fillStyle = themed(block.alpha ? "text" : "page");
    pen.textAlign = "center";
    pen.fillText(block.layer, left + width / 2, y + height / 2 + 1);
  }
  const tip = `${block.tip}\n${brief(block.ms[1] - block.ms[0])} ms`;
  view.targets.push({ left, right: left + width, top, bottom: top + row.height, tip });
}

function drawTimeline() {
  const [canvas, timeline] = [$("timeline"), view.state?.timeline];
  const rows = timeline ? timelineRows(view.state) : [];
  const [width, height] = [canvas.clientWidth, AXIS + sum(rows.map((row) => row.height + row.gap)) + 6];
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  canvas.style.height = `${height}px`;
  view.targets = [];
  if (!timeline) return void ($("window").textContent = "none has run yet");
  const age = Date.now() / 1000 - timeline.ended;
  const when = age > 3 || view.paused ? `up to ${new Date(timeline.ended * 1000).toLocaleTimeString()}` : "live";
  const shown = [view.from * timeline.ms, view.to * timeline.ms];
  $("window").textContent = `${brief(shown[1] - shown[0])} of the last ${brief(timeline.ms)} ms, ${when}`;

  const pen = canvas.getContext("2d");
  const x = (time) => GUTTER + Math.max((time - shown[0]) / (shown[1] - shown[0]), 0) * (width - GUTTER);
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
  drawAxis(pen, x, shown, height);
  const hatching = pen.createPattern(bubbleTile(), "repeat");
  let top = AXIS - 6;
  for (const row of rows) {
    top += row.gap;
    const middle = top + row.height / 2 + 1;
    Object.assign(pen, { fillStyle: themed(row.busy ? "text" : "dim"), textAlign: "left" });
    pen.fillText(row.name, row.busy ? 0 : 12, middle);
    if (row.busy) {
      const share = sum(intersection(row.busy, [shown]).map(([start, end]) => end - start)) / (shown[1] - shown[0]);
      pen.textAlign = "right";
      pen.fillText(`${row.device ? "busy " : ""}${percent(share)}`, GUTTER - 10, middle);
    }
    pen.fillStyle = hatching;
    if (row.device) pen.fillRect(GUTTER, top, width - GUTTER, row.height);
    for (const block of row.blocks.filter(({ ms }) => ms[1] > shown[0] && ms[0] < shown[1])) {
      drawBlock(pen, block, x(block.ms[0]), Math.min(x(block.ms[1]), width), top, row);
    }
    top += row.height;
  }
}

function showTimeline(state) {
  if (view.paused) return;
  // At first, as much as leaves each layer wide enough to be seen.
  const layers = Math.max(0, ...(state.timeline?.batches ?? []).map((batch) => batch.layer + 1));
  if (layers && !view.state?.timeline) view.from = Math.max(0, 1 - 3 / layers);
  view.state = state;
  drawTimeline();
}

function moveView(from, span) {
  view.from = Math.min(Math.max(from, 0), 1 - span);
  view.to = view.from + span;
  drawTimeline();
}

$("pause").onclick = () => {
  view.paused = !view.paused;
  $("pause").textContent = view.paused ? "Resume" : "Pause";
  drawTimeline();
};

$("timeline").onwheel = (event) => {
  event.preventDefault();
  const at = Math.max(event.offsetX - GUTTER, 0) / (event.target.clientWidth - GUTTER);
  const before = view.to - view.from;
  const span = Math.min(Math.max(before * Math.exp(event.deltaY / 500), 0.002), 1);
  moveView(view.from + at * (before - span), span);
};

$("timeline").onpointermove = (event) => {
  const { offsetX: x, offsetY: y } = event;
  const span = view.to - view.from;
  if (event.buttons) moveView(view.from - (span * event.movementX) / (event.target.clientWidth - GUTTER), span);
  const found = view.targets.findLast((box) => box.left <= x && x <= box.right && box.top <= y && y <= box.bottom);
  Object.assign($("tip"), { hidden: !found, textContent: found?.tip ?? "" });
  const left = Math.min(event.clientX + 12, innerWidth - $("tip").offsetWidth - 20);
  Object.assign($("tip").style, { left: `${left}px`, top: `${event.clientY + 14}px` });
};

$("timeline").onpointerleave = () => ($("tip").hidden = true);
