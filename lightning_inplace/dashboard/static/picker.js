// Chooses the run to show, and one to compare it with.

import { fill, h } from "./dom.js";
import { moment } from "./format.js";

export class Picker {
  #run = h("select", { id: "run" });
  #before = h("select", { id: "before" });
  #swap = h("button.action", {}, "Swap");
  #comparing = h("div.choice", {}, h("label", { for: "before" }, "Compare with"), this.#before, this.#swap);
  #runs = [];
  #drawn = "";

  element = h("header", { hidden: true }, h("div.choice", {}, h("label", { for: "run" }, "Run"), this.#run), this.#comparing);

  constructor(onChange) {
    const [run, before] = [this.#run, this.#before];
    run.onchange = () => onChange({ run: run.value, before: before.value === run.value ? "" : before.value });
    before.onchange = () => onChange({ before: before.value });
    this.#swap.onclick = () => onChange({ run: before.value, before: run.value });
  }

  show(view, runs = this.#runs) {
    this.#runs = runs;
    this.element.hidden = !runs.length;
    this.#comparing.hidden = runs.length < 2 && !view.before;
    this.#swap.hidden = !view.before;
    const labels = new Map(runs.map((run) => [run.name, label(run)]));
    for (const name of [view.run, view.before]) if (name && !labels.has(name)) labels.set(name, `${name} · not found`);
    // Filling a list closes it, so that is done only when it has changed.
    const key = JSON.stringify([...labels]);
    if (key !== this.#drawn) {
      const options = () => [...labels].map(([value, text]) => h("option", { value }, text));
      fill(this.#run, options());
      fill(this.#before, h("option", { value: "" }, "No other run"), options());
      this.#drawn = key;
    }
    for (const option of this.#before.options) option.disabled = option.value === view.run;
    if (this.#run.value !== view.run) this.#run.value = view.run;
    if (this.#before.value !== view.before) this.#before.value = view.before;
  }
}

// A log folder that is itself a run has the name ".".
export function runName({ name, alias }) {
  return (name === "." ? "(logdir)" : name) + (alias ? ` (${alias})` : "");
}

function label(run) {
  return [runName(run), run.state, moment(run.written), run.script, run.model].filter(Boolean).join(" · ");
}
