// The module table. It outlives a refresh, so the search, the order and the focus stay as the user left them.

import { cell, columnsFor, figure } from "./columns.js";
import { badge, fill, h, heading } from "./dom.js";
import { number, plural } from "./format.js";
import { buildTree, flatRows, isTrunk, openAtFirst, treeRows } from "./tree.js";

const ROWS_PER_PAGE = 250;
const ROWS_PER_JUMP = 10;
const RARE = "It ran in these batches only, and its figures are theirs";
const MARK_TONES = { writes: "written", saves: "saved", patched: "good", ignored: "plain" };

export class LayerTable {
  #layers = [];
  #tree = buildTree([]);
  #rows = [];
  #open = new Set();
  #closedInSearch = new Set();
  #sort = null;
  #current = null;
  #limit = ROWS_PER_PAGE;

  #search = h("input", {
    type: "search",
    placeholder: "Search names and classes ( / )",
    "aria-label": "Search modules",
    onkeydown: (event) => event.key === "ArrowDown" && this.#moveTo(0, event),
  });
  #ownOnly = h("input", { type: "checkbox", onchange: () => this.#refilter() });
  #ownLabel = h("label", {}, this.#ownOnly, "Flat list, children left out");
  #culpritsOnly = h("input", { type: "checkbox", onchange: () => this.#refilter() });
  #culpritsLabel = h("label", {}, this.#culpritsOnly, "Culprits only");
  #count = h("span.muted.count", { role: "status" });
  #head = h("tr");
  #body = h("tbody", { onkeydown: (event) => this.#onKey(event) });
  #footer = h("div.table-footer");

  element = h(
    "section",
    { id: "layers", hidden: true },
    heading("Modules", "Median per batch. A bar's solid part is the module's own, and the pale part its children's."),
    h("div.tools", {}, this.#search, this.#ownLabel, this.#culpritsLabel, this.#count),
    h(
      "div.panel.scroller",
      {},
      h("table.layers", { role: "treegrid", "aria-label": "Modules" }, h("thead", {}, this.#head), this.#body),
      this.#footer,
    ),
  );

  constructor(onSearch) {
    this.#search.oninput = () => {
      this.#refilter();
      onSearch(this.#search.value);
    };
  }

  show(layers) {
    this.element.hidden = !layers.length;
    // The page is empty between two runs, and the same model is to open as it was left.
    if (!layers.length) return fill(this.#body);
    const sameModel = String(layers.map(({ name }) => name)) === String(this.#layers.map(({ name }) => name));
    this.#layers = layers;
    this.#tree = buildTree(layers);
    if (!sameModel) this.#open = openAtFirst(this.#tree);
    this.#culpritsLabel.hidden = !layers.some((layer) => layer.marks.length);
    this.#culpritsOnly.checked &&= !this.#culpritsLabel.hidden;
    this.#draw();
  }

  setSearch(text) {
    if (this.#search.value === text) return;
    this.#search.value = text;
    if (!this.element.hidden) this.#refilter();
  }

  focusSearch() {
    this.#search.focus();
  }

  #matcher() {
    const query = this.#search.value.trim().toLowerCase();
    const culpritsOnly = this.#culpritsOnly.checked;
    if (!query && !culpritsOnly) return null;
    return ({ layer }) =>
      `${layer.name} ${layer.module_class}`.toLowerCase().includes(query) && (!culpritsOnly || layer.marks.length > 0);
  }

  #compare = (a, b) => {
    if (!this.#sort) return a.order - b.order;
    const { key, descending } = this.#sort;
    const value = (node) => figure(node.layer, key, this.#ownOnly.checked);
    const ascending = key === "name" ? value(a).localeCompare(value(b), "en", { numeric: true }) : value(a) - value(b);
    return (descending ? -ascending : ascending) || a.order - b.order;
  };

  #draw() {
    const ownOnly = this.#ownOnly.checked;
    const matches = this.#matcher();
    const isOpen = (name) => (matches ? !this.#closedInSearch.has(name) : this.#open.has(name));
    const rows = (ownOnly ? flatRows : treeRows)(this.#tree, { matches, isOpen, compare: this.#compare });
    // Beside the trunk's bars, all the others in a large model would be too short to see.
    const barred = (node) => (matches ? matches(node) : ownOnly || !isTrunk(this.#tree, node));
    const scale = [...this.#tree.nodes, ...rows.map((row) => row.node)].filter(barred).map((node) => node.layer);
    const columns = columnsFor(this.#layers, scale, ownOnly);
    const focusedHeader = this.#head.contains(document.activeElement) && document.activeElement.dataset.key;
    const focusedRow = this.#body.contains(document.activeElement);

    this.#rows = rows.slice(0, this.#limit);
    fill(this.#head, [{ key: "name", title: "Module" }, ...columns].map((column) => this.#header(column)));
    fill(this.#body, this.#rows.map((row) => this.#row(row, columns, ownOnly, barred(row.node))));
    const total = plural(this.#layers.length, "module");
    fill(this.#count, matches ? `${number(this.#tree.nodes.filter(matches).length)} of ${total}` : total);
    const left = rows.length - this.#rows.length;
    const more = h("button", { onclick: () => this.#moveTo(this.#limit) }, `Show more (${number(left)} left)`);
    fill(this.#footer, !rows.length && "No module matches.", left && more);

    const current = this.#body.children[Math.max(this.#indexOf(this.#current), 0)];
    if (current) current.tabIndex = 0;
    if (focusedRow) current?.focus({ preventScroll: true });
    if (focusedHeader) this.#head.querySelector(`[data-key=${focusedHeader}]`)?.focus({ preventScroll: true });
  }

  #header({ key, title, bar }) {
    const direction = this.#sort?.key === key && (this.#sort.descending ? "descending" : "ascending");
    const button = h("button", { "data-key": key, onclick: () => this.#sortBy(key) }, title);
    return h(bar ? "th.barred" : "th", { scope: "col", "aria-sort": direction }, button);
  }

  #row(row, columns, ownOnly, barred) {
    const { layer, label, holdsCulprit } = row.node;
    const isRare = layer.batches > 0 && layer.batches < layer.of_batches;
    const name = h(
      "div.name",
      { style: `padding-left: ${row.depth * 16}px`, title: layer.name },
      h("span.twisty", { "aria-hidden": "true" }),
      label && h("code", {}, h("bdi", { dir: "ltr" }, (ownOnly && layer.name) || label)),
      layer.module_class !== layer.name && h("span.muted.class", {}, layer.module_class),
      layer.marks.map((mark) => badge(mark, MARK_TONES[mark])),
      isRare && badge(`${number(layer.batches)} of ${plural(layer.of_batches, "batch")}`, "plain", RARE),
      row.open === false && holdsCulprit && badge("culprit inside", "plain"),
    );
    return h(
      `tr${row.context ? ".context" : ""}${layer.marks.includes("writes") ? ".culprit" : ""}`,
      {
        tabindex: -1,
        "data-name": layer.name,
        "aria-level": row.depth + 1,
        "aria-expanded": row.open === null ? null : String(row.open),
        onfocus: (event) => this.#setCurrent(event.target),
        onclick: () => getSelection().isCollapsed && this.#toggle(row),
      },
      h("td", {}, name),
      columns.map((column) => cell(layer, column, ownOnly, barred)),
    );
  }

  #refilter() {
    this.#closedInSearch.clear();
    this.#limit = ROWS_PER_PAGE;
    this.#draw();
  }

  // Three clicks: the useful direction, its reverse, and back to the model's order.
  #sortBy(key) {
    const descending = key !== "name";
    if (this.#sort?.key !== key) this.#sort = { key, descending };
    else this.#sort = this.#sort.descending === descending ? { key, descending: !descending } : null;
    this.#draw();
  }

  #toggle({ node, open }) {
    if (open === null) return;
    const names = this.#matcher() ? this.#closedInSearch : this.#open;
    if (!names.delete(node.layer.name)) names.add(node.layer.name);
    this.#draw();
  }

  // The table is a single tab stop, and the arrow keys move within it.
  #setCurrent(element) {
    this.#body.querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
    element.tabIndex = 0;
    this.#current = element.dataset.name;
  }

  #indexOf(name) {
    return this.#rows.findIndex((row) => row.node.layer.name === name);
  }

  #moveTo(index, event) {
    event?.preventDefault();
    if (index >= this.#limit) {
      this.#limit += ROWS_PER_PAGE;
      this.#draw();
    }
    this.#body.children[Math.max(0, Math.min(index, this.#rows.length - 1))]?.focus();
  }

  #onKey(event) {
    const index = this.#indexOf(this.#current);
    const row = this.#rows[index];
    const toParent = () => row.depth && this.#moveTo(this.#indexOf(row.node.parent.layer.name));
    const action = {
      ArrowDown: () => this.#moveTo(index + 1),
      ArrowUp: () => this.#moveTo(index - 1),
      PageDown: () => this.#moveTo(index + ROWS_PER_JUMP),
      PageUp: () => this.#moveTo(index - ROWS_PER_JUMP),
      Home: () => this.#moveTo(0),
      End: () => this.#moveTo(this.#rows.length - 1),
      ArrowRight: () => (row.open ? this.#moveTo(index + 1) : this.#toggle(row)),
      ArrowLeft: () => (row.open ? this.#toggle(row) : toParent()),
      Enter: () => this.#toggle(row),
      " ": () => this.#toggle(row),
    }[event.key];
    if (!action || !row || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }
}
