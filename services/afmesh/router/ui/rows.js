// The timeline's rows: one for each worker's device, and under an attention worker one for each of its lanes.
// A row is a name, a height and blocks. A block is a stretch of time in one or more colours.

const THEME = Object.fromEntries(["page", "line", "text", "dim", "good", "bubble"].map((name) =>
  [name, getComputedStyle(document.documentElement).getPropertyValue(`--${name}`)]));
const LOOKS = { attention: {}, ffn: { alpha: 0.6 }, queue: { thickness: 5 } };

function union(intervals) {
  const joined = [];
  for (const [start, end] of intervals.toSorted((a, b) => a[0] - b[0])) {
    const last = joined.at(-1);
    if (last && start <= last[1]) last[1] = Math.max(last[1], end);
    else joined.push([start, end]);
  }
  return joined;
}

// Of two unions.
function intersection(these, those) {
  const common = [];
  for (let [i, j] = [0, 0]; i < these.length && j < those.length; these[i][1] < those[j][1] ? i++ : j++) {
    const [start, end] = [Math.max(these[i][0], those[j][0]), Math.min(these[i][1], those[j][1])];
    if (start < end) common.push([start, end]);
  }
  return common;
}

const stepName = ({ step, tokens }) => `step ${step}${tokens === null ? "" : `, ${counted(tokens, "token")}`}`;

function partBlocks(step, colocated) {
  return step.parts.map(([kind, layer, ...ms]) => {
    const what = layer >= 0 ? `${kind}, layer ${layer}` : step.parts.length > 1 ? "output head" : "all layers";
    const tip = `${step.lane[0]}, microbatch ${step.lane[1]}\n${stepName(step)}\n${what}`;
    const colour = kind === "queue" ? THEME.text : colourOf(step.lane);
    return { ms, tip, own: kind === "attention" || colocated, layer, colours: [colour], ...LOOKS[kind] };
  });
}

function batchBlock({ worker, ms, layer, frames, tokens, lanes }) {
  const colours = [...lanes.map(colourOf), ...(lanes.length < frames ? [THEME.dim] : [])];
  const tip = `${worker}, layer ${layer}\n${counted(frames, "frame")}, ${counted(tokens, "token")}`;
  return { ms, layer, colours, tip, ...LOOKS.ffn };
}

function timelineRows({ timeline, members, shards }) {
  const rows = [];
  const working = { attention: [], ffn: [] };
  const height = members.length > 12 ? 14 : 28;
  const addDevice = ({ id, role, load }, blocks) => {
    const known = timeline.known[id] ?? (load ? [[0, timeline.ms]] : []);
    const label = load ? `busy ${percent(load.busy)}` : "";
    rows.push({ name: id, label, height, gap: height / 3, blocks, known, device: true });
    working[role].push(...blocks.map((block) => block.ms));
  };
  for (const member of members.filter(({ id }) => timeline.senders.shown.includes(id))) {
    const steps = timeline.steps.filter((step) => step.lane[0] === member.id);
    const blocksOf = (step) => partBlocks(step, !shards.length);
    addDevice(member, steps.flatMap(blocksOf).filter((block) => block.own));
    for (let lane = 0; lane < member.microbatches; lane++) {
      const own = steps.filter((step) => step.lane[1] === lane);
      const lines = own.map((step) => ({ ms: step.ms, thickness: 1, colours: [THEME.dim], tip: stepName(step) }));
      const starts = own.filter(({ tokens }) => tokens !== null).map(({ ms, step }) =>
        ({ ms: [ms[0], ms[0]], colours: [THEME.dim], tip: `step ${step} begins` }));
      rows.push({ name: `microbatch ${lane}`, height: 12, gap: 3, blocks: [...lines, ...starts, ...own.flatMap(blocksOf)] });
    }
  }
  for (const member of members.filter(({ role }) => role === "ffn").sort((a, b) => a.shard - b.shard)) {
    addDevice(member, timeline.batches.filter((batch) => batch.worker === member.id).map(batchBlock));
  }
  if (shards.length) {
    const both = intersection(union(working.attention), union(working.ffn));
    const blocks = both.map((ms) => ({ ms, colours: [THEME.good], tip: "both sides compute" }));
    rows.push({ name: "overlap", height: 6, gap: 11, blocks });
  }
  return rows;
}
