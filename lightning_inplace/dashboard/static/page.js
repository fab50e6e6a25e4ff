// Lays the sections out. Knows nothing of the server.

import { audit } from "./audit.js";
import { fill, h, heading } from "./dom.js";
import { findings } from "./findings.js";
import { LayerTable } from "./layers.js";
import { overview } from "./overview.js";
import { patches } from "./patches.js";

const SETUP = `from lightning_inplace import InplaceGuard

trainer = Trainer(callbacks=[InplaceGuard()])`;

export class Page {
  #picker = h("select", { id: "run" });
  #header = h("header", { hidden: true }, h("label", { for: "run" }, "Run"), this.#picker);
  #problem = h("p.problem", { role: "alert", hidden: true });
  #layers = new LayerTable();
  #sections = Object.fromEntries(
    ["empty", "overview", "findings", "patches", "no-layers", "audit"].map((id) => [id, h("section", { id })]),
  );
  #drawn = new Map();

  constructor(onPick) {
    const { audit: last, ...first } = this.#sections;
    this.element = h("main", {}, this.#header, this.#problem, Object.values(first), this.#layers.element, last);
    this.#picker.addEventListener("change", onPick);
    document.addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target.matches("input[type=search], select")) return;
      event.preventDefault();
      this.#layers.focusSearch();
    });
  }

  get run() {
    return this.#picker.value;
  }

  // The first name is picked at first. After that, only the user changes the run.
  showRuns(names) {
    this.#header.hidden = !names.length;
    this.#update(this.#sections.empty, !names.length, () => !names.length && emptyState());
    const picked = names.includes(this.run) ? this.run : names[0];
    this.#update(this.#picker, [...names].sort(), () =>
      names.map((name) => h("option", { value: name, selected: name === picked }, name)),
    );
  }

  showProblem(text) {
    this.#problem.hidden = !text;
    if (this.#problem.textContent !== text) fill(this.#problem, text);
  }

  showReport(report, step) {
    const update = (id, data, draw) => this.#update(this.#sections[id], report ? data : null, () => report && draw());
    update("overview", [report, step], () => overview(report, step));
    update("findings", report?.findings, () => findings(report.findings));
    update("patches", [report?.patches, report?.diff, report?.findings], () => patches(report));
    update("no-layers", report?.layers.length, () => !report.layers.length && noLayers());
    const audited = report ? [report.audit, report.tracked_batches > 0, report.unchecked.length > 0] : [];
    update("audit", audited, () => audit(...audited));
    this.#layers.show(report?.layers ?? []);
  }

  // Redrawing only what changed keeps open cards, selections and the focus through a refresh.
  #update(element, data, draw) {
    const key = JSON.stringify(data);
    if (this.#drawn.get(element) === key) return;
    fill(element, draw());
    this.#drawn.set(element, key);
  }
}

function emptyState() {
  return h(
    "div.empty.panel",
    {},
    h("h1", {}, "No in-place reports yet"),
    h("p", {}, "Add the guard to your Trainer, and start a run:"),
    h("pre", {}, h("code", {}, SETUP)),
    h("p", {}, "Or run any PyTorch script with the command:"),
    h("pre", {}, h("code", {}, "lightning-inplace --dirpath LOGDIR train.py")),
    h("p.muted", {}, "The report appears here by itself after the tracked steps, or at the first fault."),
    h("p.muted", {}, "Already ran it? Check that --logdir holds the run, and that its event file was not cut short."),
  );
}

function noLayers() {
  return heading("Modules", "None were measured. That needs profile=True and at least one tracked step.");
}
