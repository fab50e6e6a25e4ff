// Which in-place operations may stay, and what each one buys.

import { badge, h, heading, table } from "./dom.js";
import { number, plural, size, sum } from "./format.js";
import { code, owner, place } from "./source.js";

export function audit(entries, trackedBatches, hasGaps) {
  if (!entries.length) {
    const where = hasGaps ? "the code that was checked" : "the steps seen";
    return trackedBatches && heading("Audit", `No in-place operation touched the graph in ${where}.`);
  }
  const { safe, checked, unchecked } = tally(entries);
  const remarks = [
    checked && `${number(safe)} of ${number(checked)} in-place sites safe in the steps seen.`,
    unchecked && `${plural(unchecked, checked ? "more site" : "site")} not checked.`,
    "The figures compare each line with the same line out of place.",
  ];
  return [
    heading("Audit", remarks.filter(Boolean).join(" ")),
    table("audit", ["Verdict", "Where", "Why", "In place"], entries.map(row)),
  ];
}

// A site that was not checked counts as neither safe nor unsafe.
export function tally(entries) {
  const count = (holds) => sum(entries, (entry) => (holds(entry) ? entry.count : 0));
  return {
    safe: count((entry) => entry.safe),
    checked: count((entry) => entry.checked),
    unchecked: count((entry) => !entry.checked),
  };
}

function verdict(checked, safe) {
  if (!checked) return badge("not checked");
  return safe ? badge("safe", "good") : badge("unsafe", "bad");
}

function row({ site, built, checked, safe, reason, peak_bytes_saved: saved, ms_saved: ms, spared_bytes: spared }) {
  const frame = built ?? site.frames[0];
  const peak = saved ? `peak ${size(Math.abs(saved))} ${saved > 0 ? "lower" : "higher"}` : "same peak";
  const time = Math.abs(ms) >= 0.01 && h("div.muted", {}, `about ${Math.abs(ms).toFixed(2)} ms ${ms > 0 ? "less" : "more"}`);
  return h(
    "tr",
    {},
    h("td", {}, verdict(checked, safe)),
    h("td", {}, h("div", {}, owner(site), " ", place(frame)), code(frame)),
    h("td", {}, reason),
    h("td", {}, saved === null ? h("span.muted", {}, spared ? `spares an allocation of ${size(spared)}` : "not measured") : [peak, time]),
  );
}
