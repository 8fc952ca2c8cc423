// What every panel uses. Strings enter the page only as text nodes, never as markup.

const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(share * 100)}%`;
const whole = (value) => Math.round(value).toLocaleString("en");
const brief = (value) => (value >= 100 ? whole(value) : value.toFixed(value >= 10 ? 1 : 2));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function figures(pairs) {
  return pairs.map(([value, name]) => element("div", "", element("dt", "", name), element("dd", "", value)));
}

const COLOURS = ["#58a6ff", "#ffa657", "#bc8cff", "#39d0d8", "#f778ba", "#e3d35b", "#8fa3ff", "#c9a27e"];
const lanesSeen = [];

function colourOf([worker, microbatch]) {
  const name = `${worker} ${microbatch}`;
  if (!lanesSeen.includes(name)) lanesSeen.push(name);
  return COLOURS[lanesSeen.indexOf(name) % COLOURS.length];
}

// Paths are relative, so the page also works behind a proxy that adds a prefix.
function call(path, options = {}) {
  const key = sessionStorage.getItem("afmesh-key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  return fetch(path, { ...options, headers });
}
