// The layer table's figures, and how a cell draws one.

import { h } from "./dom.js";
import { duration, number, size } from "./format.js";

const MUCH_WORSE = 1.25;
// A figure that includes the children has an `own_` twin that leaves them out.
const COLUMNS = [
  { key: "calls", title: "Calls", format: number },
  { key: "forward_ms", title: "Forward", format: duration, bar: "time" },
  { key: "backward_ms", title: "Backward", format: duration, bar: "time" },
  { key: "total_ms", title: "Total time", format: duration },
  { key: "saved_bytes", title: "Kept for backward", format: size, bar: "memory" },
  { key: "worst_saved_bytes", title: "Worst batch", format: size },
  { key: "output_bytes", title: "Output", format: size },
  { key: "parameter_bytes", title: "Parameters", format: size },
  { key: "allocated_bytes", title: "Allocated", format: size },
];

export function figure(layer, key, ownOnly) {
  if (key === "total_ms") return figure(layer, "forward_ms", ownOnly) + figure(layer, "backward_ms", ownOnly);
  return (ownOnly ? layer[`own_${key}`] : null) ?? layer[key] ?? 0;
}

// The columns that `layers` have figures for. The largest figure among `barred` fills a column's bar.
export function columnsFor(layers, barred, ownOnly) {
  return COLUMNS.filter(({ key }) => key === "total_ms" || layers.some((layer) => layer[key] != null)).map((column) => ({
    ...column,
    most: barred.reduce((most, layer) => Math.max(most, figure(layer, column.key, ownOnly)), 0),
  }));
}

export function cell(layer, { key, format, bar, most }, ownOnly, barred) {
  const value = figure(layer, key, ownOnly);
  const text = h(value ? "span" : "span.muted", {}, value ? format(value) : "–");
  if (key === "worst_saved_bytes" && value > MUCH_WORSE * figure(layer, "saved_bytes", ownOnly)) {
    return h("td.worse", { title: "Well above the median" }, text);
  }
  if (!bar) return h("td", {}, text);
  const own = figure(layer, key, true);
  const part = (name, amount) => amount > 0 && h(`i.${name}`, { style: `width: ${(100 * amount) / most}%` });
  const track = barred && h(`span.bar.${bar}`, {}, part("own", own), part("children", value - own));
  return h("td", { title: `${format(own)} of its own` }, h("div.measure", {}, text, track));
}
