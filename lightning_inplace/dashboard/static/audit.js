// Which in-place operations may stay, and what each one spares.

import { badge, h, heading, table } from "./dom.js";
import { number, size, sum } from "./format.js";
import { code, owner, place } from "./source.js";

export function audit(entries, trackedBatches) {
  if (!entries.length) {
    return trackedBatches && heading("Audit", "No in-place operation touched the graph in the steps seen.");
  }
  return [
    heading(
      "Audit",
      `${safeShare(entries)} in-place sites safe in the steps seen. ` +
        "Only bytes that would be kept until backward lower the peak.",
    ),
    table("audit", ["Verdict", "Where", "Why", "Spares"], entries.map(row)),
  ];
}

export function safeShare(entries) {
  const safe = sum(entries, (entry) => (entry.safe ? entry.count : 0));
  return `${number(safe)} of ${number(sum(entries, (entry) => entry.count))}`;
}

function row({ site, safe, kept, reason, spared_bytes: spared }) {
  const [frame] = site.frames;
  const fate = h("div.muted", {}, kept ? "would be kept until backward" : "would be freed at once");
  return h(
    "tr",
    {},
    h("td", {}, safe ? badge("safe", "good") : badge("unsafe", "bad")),
    h("td", {}, h("div", {}, owner(site), " ", place(frame)), code(frame)),
    h("td", {}, reason),
    h("td", {}, spared ? [size(spared), fate] : h("span.muted", {}, "nothing")),
  );
}
