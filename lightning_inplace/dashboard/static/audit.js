// Which in-place operations may stay, and what each one spares.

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
    "Only bytes that would be kept until backward lower the peak.",
  ];
  return [
    heading("Audit", remarks.filter(Boolean).join(" ")),
    table("audit", ["Verdict", "Where", "Why", "Spares"], entries.map(row)),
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

function row({ site, checked, safe, kept, reason, spared_bytes: spared }) {
  const [frame] = site.frames;
  const fate = h("div.muted", {}, kept ? "would be kept until backward" : "would be freed at once");
  return h(
    "tr",
    {},
    h("td", {}, verdict(checked, safe)),
    h("td", {}, h("div", {}, owner(site), " ", place(frame)), code(frame)),
    h("td", {}, reason),
    h("td", {}, spared ? [size(spared), fate] : h("span.muted", {}, "nothing")),
  );
}
