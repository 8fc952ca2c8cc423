// The window's tokens, layers by experts. A colour is a set of experts, and the deeper it is, the hotter the expert.

const HEAT = 3; // times its layer's mean, at which an expert's colour is deepest
const GUTTER = 30; // pixels for the numbers of layers, and half as many for those of experts
const map = { state: null, chosen: null, cell: [1, 1] }; // `chosen` is a row and a column

const setColour = (set, depth) => `hsl(${(210 + set * 137.5) % 360} 65% 48% / ${0.12 + 0.88 * Math.min(depth, 1)})`;

function shardsOf(sets) {
  const shards = (map.state.placement?.shards ?? []).filter(({ set }) => sets.includes(set)).map(({ shard }) => shard);
  return shards.length ? `shard${shards.length > 1 ? "s" : ""} ${shards.join(", ")}` : "every worker";
}

function showExperts(state) {
  const { experts, balance, placement } = (map.state = state);
  $("experts-panel").hidden = !experts;
  if (!experts) return;
  const even = balance.shares.length > 1 && balance.imbalance;
  $("skew").textContent = [
    balance.hottest.length ? `last ${state.window_s} s` : `no tokens in the last ${state.window_s} s`,
    placement && `placement ${placement.number}`,
    even && `a layer's busiest shard has ${balance.imbalance.toFixed(2)} × the mean`,
    placement?.layers_left && `resizing, with ${counted(placement.layers_left, "layer")} left`,
  ].filter(Boolean).join("; ");
  $("sets").replaceChildren(...(placement ? balance.shares : []).map((share, set) => {
    const swatch = element("i", "");
    swatch.style.background = setColour(set, 0.8);
    return element("span", "", swatch, shardsOf([set]), even ? `: ${percent(share)}` : "");
  }));
  $("hottest").replaceChildren(...balance.hottest.map(({ layer, expert, times_mean: heat, sets }) =>
    element("li", "", `layer ${layer}, expert ${expert}: ${heat.toFixed(1)} × its layer's mean, on ${shardsOf(sets)}`)));
  drawExperts();
}

function drawExperts() {
  if (!map.state?.experts) return;
  const [{ layers, holders, tokens }, canvas] = [map.state.experts, $("experts")];
  const [count, room] = [tokens[0].length, canvas.parentElement.clientWidth - GUTTER];
  const [width, height] = (map.cell = [Math.max(Math.min(Math.floor(room / count), 40), 4), layers.length > 30 ? 6 : 10]);
  const [across, down] = [GUTTER + count * width, layers.length * height + GUTTER / 2];
  Object.assign(canvas, { width: across * devicePixelRatio, height: down * devicePixelRatio });
  canvas.style.width = `${across}px`;
  const [pen, ink] = [canvas.getContext("2d"), getComputedStyle(canvas).color];
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, GUTTER * devicePixelRatio, 0);

  // A path for each colour, since changing it costs more than a cell.
  const [paths, copies] = [new Map(), new Path2D()];
  tokens.forEach((layer, row) => {
    const hot = (HEAT * sum(layer)) / count || 1;
    layer.forEach((own, column) => {
      const [sets, x, y] = [holders[row][column], column * width, row * height];
      const key = sets[0] * 16 + Math.min(Math.round((12 * own) / hot), 12);
      if (!paths.has(key)) paths.set(key, new Path2D());
      paths.get(key).rect(x, y, width - (width > 8), height - (height > 8));
      if (sets.length > 1) copies.rect(x + width / 2 - 1.5, y + height / 2 - 1.5, 2.5, 2.5);
    });
  });
  for (const [key, path] of paths) {
    pen.fillStyle = setColour(key >> 4, (key & 15) / 12);
    pen.fill(path);
  }
  Object.assign(pen, { fillStyle: ink, strokeStyle: ink, font: "10px system-ui", textBaseline: "top", textAlign: "right" });
  pen.fill(copies);
  layers.forEach((layer, row) => row % Math.ceil(12 / height) || pen.fillText(layer, -5, row * height));
  pen.textAlign = "left";
  const apart = 2 ** Math.ceil(Math.log2(Math.max(28 / width, 1)));
  for (let column = 0; column < count; column += apart) pen.fillText(column, column * width, layers.length * height + 3);
  const outlined = map.state.balance.hottest.map(({ layer, expert }) => [layers.indexOf(layer), expert]);
  for (const [row, column] of map.chosen ? [map.chosen] : outlined) {
    pen.strokeRect(column * width - 0.5, row * height - 0.5, width, height);
  }
  const [row, column] = map.chosen ?? [];
  $("expert").textContent = map.chosen
    ? `Layer ${layers[row]}, expert ${column}: ${counted(tokens[row][column], "token")}, on ${shardsOf(holders[row][column])}`
    : "Rows are layers. The hottest are outlined, and a dot marks copies. Point, or use the arrow keys.";
}

function chooseExpert(row, column) {
  const { tokens } = map.state.experts;
  const within = (at, size) => Math.max(Math.min(Math.floor(at), size - 1), 0);
  const chosen = row === undefined ? null : [within(row, tokens.length), within(column, tokens[0].length)];
  if (String(chosen) === String(map.chosen)) return;
  map.chosen = chosen;
  drawExperts();
}

$("experts").onpointermove = $("experts").onpointerdown = ({ offsetX, offsetY }) =>
  chooseExpert(offsetY / map.cell[1], (offsetX - GUTTER) / map.cell[0]);
$("experts").onmouseleave = $("experts-box").onblur = () => map.state?.experts && chooseExpert();
$("experts-box").onkeydown = (event) => {
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!move) return;
  event.preventDefault();
  chooseExpert(...(map.chosen ? [map.chosen[0] + move[0], map.chosen[1] + move[1]] : [0, 0]));
  $("experts-box").scrollLeft = GUTTER + map.chosen[1] * map.cell[0] - $("experts-box").clientWidth / 2;
};
