// The tokens that each expert got, over all layers.

const EXPERT_REPORTS = 10;
const expertHistory = [];

function showExperts({ expert_tokens: totals }) {
  $("experts-panel").hidden = !totals.length;
  // A worker that has gone takes its counts with it.
  if (expertHistory.at(-1)?.some((count, expert) => count > totals[expert])) expertHistory.length = 0;
  expertHistory.push(totals);
  if (expertHistory.length > EXPERT_REPORTS + 1) expertHistory.shift();
  const recent = totals.map((count, expert) => count - expertHistory[0][expert]);
  const [counts, period] = sum(recent) ? [recent, `last ${expertHistory.length - 1} s`] : [totals, "since the start"];
  const [most, mean] = [Math.max(...counts, 1), sum(counts) / counts.length];
  const labelled = Math.ceil(counts.length / 32);
  $("skew").textContent = mean ? `${period}; the busiest gets ${(most / mean).toFixed(2)} × the mean` : "no tokens yet";
  $("experts").replaceChildren(...counts.map((count, expert) => {
    const bar = element("div", count > 1.5 * mean ? "hot" : "", expert % labelled ? "" : element("small", "", expert));
    bar.style.height = percent(count / most);
    bar.title = `expert ${expert}: ${whole(count)} tokens`;
    return bar;
  }));
}
