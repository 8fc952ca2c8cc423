// What every panel uses. Strings enter the page only as text nodes, never as markup.

const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(share * 100)}%`;
const GROUPED = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const whole = (value) => GROUPED.format(value);
const brief = (value) => (value >= 100 ? whole(value) : value.toFixed(value >= 10 ? 1 : 2));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;

// Of seconds since the epoch.
function moment(time) {
  const date = new Date(time * 1000);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function figures(pairs) {
  return pairs.map(([value, name]) => element("div", "", element("dt", "", name), element("dd", "", value)));
}

const keepKey = (key) => sessionStorage.setItem("afmesh-key", key.trim().replace(/[^!-~]/g, "?")); // as a header can

// Paths are relative, so the page also works behind a proxy that adds a prefix.
function call(path, options = {}) {
  const key = sessionStorage.getItem("afmesh-key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  return fetch(path, { ...options, headers });
}
