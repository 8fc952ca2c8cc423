// The totals, and the verdict with what else holds.

const MISSING_SHOWN = 5;

function duration(seconds) {
  const [size, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${whole(Math.max(seconds, 0) / size)} ${unit}`;
}

function grounds({ since, evidence }, now) {
  return `${since ? `Since ${moment(since)}, for ${duration(now - since)}. ` : ""}${evidence}`;
}

function setBanner(verdict, now, notes = []) {
  $("banner").className = verdict.kind;
  // A screen reader says it again whenever it is set.
  if ($("verdict").textContent !== verdict.text) $("verdict").textContent = verdict.text;
  $("grounds").textContent = grounds(verdict, now);
  $("notes").replaceChildren(...notes.map((note) => element("li", "", note)));
}

function showBanner({ verdict, also, missing, time }) {
  const notes = missing.slice(0, MISSING_SHOWN).map((what) => `Missing: ${what}`);
  if (missing.length > MISSING_SHOWN) notes.push(`and ${missing.length - MISSING_SHOWN} more, which afmesh status lists`);
  setBanner(verdict, time, [...notes, ...also.map((own) => `${own.text} ${grounds(own, time)}`)]);
}

function showTotals({ members, window_s }) {
  const loads = members.filter(({ role, load }) => role === "attention" && load).map(({ load }) => load);
  const total = (name) => sum(loads.map((load) => load[name]));
  $("totals").replaceChildren(...figures([
    [whole(total("prompt_tokens_per_s")), "prompt tokens/s"], [whole(total("output_tokens_per_s")), "output tokens/s"],
    [whole(total("running")), "running"], [whole(total("waiting")), "waiting"],
    [percent(total("kv_used") / Math.max(loads.length, 1)), "KV used"],
  ]));
  $("period").textContent = `Rates and busy are over the last ${window_s} s`;
}
