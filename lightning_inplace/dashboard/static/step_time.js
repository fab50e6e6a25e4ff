// Where a step's wall time goes.

import { h, heading } from "./dom.js";
import { duration, percent, sentence, sum } from "./format.js";

export function stepTime(parts) {
  if (!parts) return null;
  const total = sum(parts, ({ ms }) => ms);
  const share = (ms) => ms / (total || 1);
  const stretch = ({ key, title, ms }) => h(`i.${key}`, { style: `width: ${100 * share(ms)}%`, title });
  const entry = ({ key, title, ms }) =>
    h(`div.${key}`, {}, h("dt", {}, sentence(title)), h("dd", {}, duration(ms), " ", h("span.muted", {}, percent(share(ms)))));
  return [
    heading("Time", `A step takes ${duration(total)} without tracking's own work. Each part is a median.`),
    h("div.panel.step-time", {}, h("div.stack", { "aria-hidden": "true" }, parts.map(stretch)), h("dl.legend", {}, parts.map(entry))),
  ];
}
