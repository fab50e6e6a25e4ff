// Tells of a run that has begun, failed or gained a fault while another is shown. It never takes the page over.

import { fill, h } from "./dom.js";
import { plural, sentence } from "./format.js";
import { runName } from "./picker.js";

const MOST_SHOWN = 3;

export class Notices {
  // For each run that the user knows of, how it stood then.
  #known = null;
  #drawn = "";
  #onPick;

  element = h("div.notices", { "aria-live": "polite" });

  constructor(onPick) {
    this.#onPick = onPick;
  }

  show(runs, view) {
    const inView = ({ name }) => name === view.run || name === view.before;
    const seen = this.#known ? runs.filter(inView) : runs;
    this.#known ??= new Map();
    this.#learn(seen);
    const news = runs.filter((run) => this.#news(run)).sort((a, b) => hasFailed(b) - hasFailed(a) || faults(b) - faults(a));
    const key = JSON.stringify(news.map(({ name, state, outcome }) => [name, state, outcome]));
    if (key === this.#drawn) return;
    this.#drawn = key;
    const dismiss = (some) => {
      this.#learn(some);
      this.show(runs, view);
    };
    const rest = news.slice(MOST_SHOWN);
    fill(
      this.element,
      news.slice(0, MOST_SHOWN).map((run) => this.#notice(run, () => dismiss([run]))),
      rest.length &&
        h("div.notice.panel.plain", {}, h("p", {}, `And ${plural(rest.length, "more run")}.`), button("Dismiss all", () => dismiss(news))),
    );
  }

  #learn(runs) {
    for (const run of runs) this.#known.set(identity(run), run);
  }

  #news(run) {
    const known = this.#known.get(identity(run));
    if (hasFailed(run) && !(known && hasFailed(known))) return "Another run has failed: ";
    if (!known) return "A new run: ";
    return faults(run) > faults(known) && "Another run has a new fault: ";
  }

  #notice(run, dismiss) {
    const title = h("strong", {}, this.#news(run));
    return h(
      `div.notice.panel.${run.tone}`,
      {},
      h("p", {}, title, h("code", {}, runName(run)), h("span.muted", {}, ` ${sentence(run.outcome ?? run.state)}`)),
      button("Show it", () => this.#onPick({ run: run.name, before: "" })),
      button("Dismiss", dismiss),
    );
  }
}

// A run keeps its id when it moves to earlier_1. Those of the first release have none.
function identity({ id, name }) {
  return id || name;
}

function hasFailed({ tone }) {
  return tone === "bad";
}

function faults(run) {
  return run.open_faults ?? 0;
}

function button(text, onclick) {
  return h("button.action", { onclick }, text);
}
