// Lays the sections out. Knows nothing of the server.

import { audit } from "./audit.js";
import { LayerChanges, comparison } from "./comparison.js";
import { fill, h, heading } from "./dom.js";
import { findings } from "./findings.js";
import { LayerTable } from "./layers.js";
import { memory } from "./memory.js";
import { Notices } from "./notices.js";
import { overview } from "./overview.js";
import { patches } from "./patches.js";
import { Picker } from "./picker.js";
import { solutions } from "./solutions.js";
import { stepTime } from "./step_time.js";

const SECTIONS = ["empty", "overview", "comparison", "findings", "solutions", "patches", "time", "memory", "no-layers", "audit"];
const SETUP = `from lightning_inplace import InplaceGuard

trainer = Trainer(callbacks=[InplaceGuard()])`;

export class Page {
  #problem = h("p.problem", { role: "alert", hidden: true });
  #sections = Object.fromEntries(SECTIONS.map((id) => [id, h("section", { id })]));
  #drawn = new Map();
  #picker;
  #notices;
  #layers;
  #layerChanges;

  // `onChange` gets the part of the view that the user has changed: its run, before or search.
  constructor(onChange) {
    this.#picker = new Picker(onChange);
    this.#notices = new Notices(onChange);
    this.#layers = new LayerTable((search) => onChange({ search }));
    this.#layerChanges = new LayerChanges((search) => onChange({ search }));
    const { audit: last, ...first } = this.#sections;
    const top = [this.#picker.element, this.#notices.element, this.#problem];
    const tables = [this.#layers, this.#layerChanges];
    this.element = h("main", {}, top, Object.values(first), tables.map(({ element }) => element), last);
    document.addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target.matches("input[type=search], select")) return;
      event.preventDefault();
      tables.find(({ element }) => !element.hidden)?.focusSearch();
    });
  }

  showView(view) {
    this.#picker.show(view);
    this.#layers.setSearch(view.search);
    this.#layerChanges.setSearch(view.search);
  }

  showRuns(runs, view) {
    this.#picker.show(view, runs);
    this.#notices.show(runs, view);
    this.#update(this.#sections.empty, !runs.length, () => !runs.length && emptyState());
  }

  showProblem(text) {
    this.#problem.hidden = !text;
    if (this.#problem.textContent !== text) fill(this.#problem, text);
  }

  // `runs` are the one that the report is of, or the two that are compared.
  showAnswer({ problem, report, step, comparison: compared }, runs = []) {
    this.showProblem(problem ?? "");
    const update = (id, data, draw) => this.#update(this.#sections[id], report ? data : null, () => report && draw());
    update("overview", [report, step, runs], () => overview(report, step, runs[0]));
    update("findings", report?.findings, () => findings(report.findings));
    const isSolved = report?.attempts.length > 0;
    update("solutions", [report?.solutions, report?.attempts], () => solutions(report));
    update("patches", [report?.patches, report?.diff, report?.apply, report?.findings], () => !isSolved && patches(report));
    update("time", report?.step_time, () => stepTime(report.step_time));
    update("memory", [report?.memory, report?.savings], () => memory(report.memory, report.savings));
    update("no-layers", [report?.layers.length, isSolved], () => !report.layers.length && !isSolved && noLayers());
    const audited = report ? [report.audit, report.tracked_batches > 0, report.unchecked.length > 0] : [];
    update("audit", audited, () => audit(...audited));
    this.#layers.show(report?.layers ?? []);
    this.#update(this.#sections.comparison, [compared, runs], () => compared && comparison(compared, runs));
    this.#layerChanges.show(compared?.layers ?? [], compared?.like_inputs);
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
    h("p.muted", {}, "The report appears here by itself from the first step."),
    h("p.muted", {}, "Already ran it? Check that --logdir holds the run, and that its event file was not cut short."),
  );
}

function noLayers() {
  return heading("Modules", "None were measured. That needs profile=True and at least one tracked step.");
}
