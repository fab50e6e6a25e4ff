// Two runs side by side: their findings, their peaks, and each layer's memory and time.

import { badge, fill, h, heading, table } from "./dom.js";
import { duration, moment, number, percent, plural, sentence, size } from "./format.js";
import { runName } from "./picker.js";
import { code, owner, place, withCode } from "./source.js";

const ROWS_PER_PAGE = 250;
const FATE_TONES = new Map([
  ["new", "bad"],
  ["open again", "bad"],
  ["still open", "bad"],
  ["not seen", "warning"],
  ["new, repaired", "good"],
  ["repaired", "good"],
  ["still repaired", "good"],
  ["gone", "good"],
]);
const COLUMNS = [
  { key: "saved_bytes", title: "Kept for backward", format: size },
  { key: "worst_saved_bytes", title: "In the worst batch", format: size },
  { key: "forward_ms", title: "Forward", format: duration },
  { key: "backward_ms", title: "Backward", format: duration },
];

export function comparison({ before, after, warnings, findings, totals, like_inputs: isAlike }, runs) {
  const list = h("ul", {}, warnings.map((warning) => h("li", {}, warning)));
  return [
    h("div.sides", {}, side("Before", before, runs[0]), side("After", after, runs[1])),
    warnings.length && h("div.callout.panel.warning", {}, h("h4", {}, "Compare with care"), list),
    heading("Findings", !findings.length && "None found in either run."),
    findings.length && table("fates", ["Change", "Fault", "Where"], findings.map(findingRow)),
    totals.length && [heading("Whole step"), table("totals", ["Figure", "Before", "After", "Change"], totals.map((total) => totalRow(total, isAlike)))],
  ];
}

function side(title, { tone, outcome, script, model, tracked_batches: batches }, run) {
  const facts = [script, model, plural(batches, "tracked batch")].filter(Boolean).join(" · ");
  const name = h("p", {}, h("strong", {}, title), " ", h("code", {}, runName(run)), ` · ${moment(run.written)}`);
  return h(`div.panel.${tone}`, {}, h(`div.verdict.${tone}`, {}, name, h("h1", {}, sentence(outcome)), h("p", {}, facts)));
}

function findingRow({ fate, headline, carrier, story, write }) {
  const frame = (carrier && story[0]?.frame) || write.frames[0];
  return h(
    "tr",
    {},
    h("td", {}, badge(fate, FATE_TONES.get(fate), fate === "not seen" && "The run after may not have reached it")),
    h("td", {}, withCode(sentence(headline))),
    h("td", {}, h("div", {}, !carrier && [owner(write), " "], place(frame)), code(frame)),
  );
}

function totalRow({ title, change, is_time: isTime, is_part: isPart }, isAlike) {
  const format = isTime ? duration : size;
  const cells = [sentence(title), value(change.before, format), value(change.after, format), difference(change, format, isAlike, isPart)];
  return h(isPart ? "tr.part" : "tr", {}, cells.map((cell) => h("td", {}, cell)));
}

function value(figure, format) {
  return figure == null ? h("span.muted", {}, "–") : format(figure);
}

// Times differ between any two runs, and a peak that moves changes all its parts. So neither gets a colour,
// and nor does anything if the inputs differ.
function difference({ before, difference: amount }, format, isAlike, isPart = false) {
  if (!amount) return amount === 0 && h("span.difference.plain", {}, "same");
  const sign = amount > 0 ? "+" : "−";
  const tone = format === duration || isPart || !isAlike ? "plain" : amount > 0 ? "bad" : "good";
  const part = percent(Math.abs(amount) / before);
  const share = before && !isPart ? ` (${part.startsWith("<") ? "" : sign}${part})` : "";
  return h(`span.difference.${tone}`, {}, `${sign}${format(Math.abs(amount))}${share}`);
}

// It outlives a refresh, so that the search keeps the focus.
export class LayerChanges {
  #layers = [];
  #isAlike = true;
  #limit = ROWS_PER_PAGE;
  #search = h("input", { type: "search", placeholder: "Search names and classes ( / )", "aria-label": "Search compared layers" });
  #count = h("span.muted.count");
  #table = h("div");

  element = h(
    "section",
    { id: "layer-changes", hidden: true },
    heading("Modules", "Before → after, per batch, with children included. The largest change of a module's own comes first."),
    h("div.tools", {}, this.#search, this.#count),
    this.#table,
  );

  constructor(onSearch) {
    this.#search.oninput = () => {
      this.#draw();
      onSearch(this.#search.value);
    };
  }

  show(layers, isAlike) {
    this.element.hidden = !layers.length;
    if (isAlike === this.#isAlike && JSON.stringify(layers) === JSON.stringify(this.#layers)) return;
    this.#layers = layers;
    this.#isAlike = isAlike;
    this.#draw();
  }

  setSearch(text) {
    if (this.#search.value === text) return;
    this.#search.value = text;
    this.#draw();
  }

  focusSearch() {
    this.#search.focus();
  }

  #draw() {
    const query = this.#search.value.trim().toLowerCase();
    const found = this.#layers.filter((layer) => `${layer.name} ${layer.module_class} ${layer.class_before}`.toLowerCase().includes(query));
    const columns = COLUMNS.filter(({ key }) => this.#layers.some((layer) => (layer[key].before ?? layer[key].after) != null));
    const rows = found.slice(0, this.#limit).map((layer) => layerRow(layer, columns, this.#isAlike));
    const showMore = () => {
      this.#limit += ROWS_PER_PAGE;
      this.#draw();
    };
    const left = found.length - rows.length;
    const more = left && h("button", { onclick: showMore }, `Show more (${number(left)} left)`);
    const panel = table("changes", ["Module", ...columns.map(({ title }) => title)], rows);
    panel.append(h("div.table-footer", {}, !rows.length && "No module matches.", more));
    const scrolled = this.#table.firstChild?.scrollTop ?? 0;
    fill(this.#table, panel);
    panel.scrollTop = scrolled;
    fill(this.#count, query && `${number(found.length)} of `, plural(this.#layers.length, "module"));
  }
}

function layerRow(layer, columns, isAlike) {
  const onlyIn = layer.only_in && badge(`only ${layer.only_in}`, "warning");
  const wasAnother = layer.class_before && badge(`was ${layer.class_before}`, "warning");
  const kind = h("div.muted", {}, layer.module_class !== layer.name && [layer.module_class, " "], onlyIn, wasAnother);
  const cells = columns.map(({ key, format }) => {
    const change = layer[key];
    return h("td", {}, h("div", {}, value(change.before, format), " → ", value(change.after, format)), difference(change, format, isAlike));
  });
  return h("tr", { "data-name": layer.name }, h("td", {}, h("code", {}, layer.name || "(root)"), kind), cells);
}
