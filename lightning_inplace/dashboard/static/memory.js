// The peak: what holds the memory through one step, and what would lower it.

import { badge, h, heading } from "./dom.js";
import { duration, number, percent, sentence, size } from "./format.js";
import { excerpt, withCode } from "./source.js";
import { timeline } from "./timeline.js";

const ACTIONS = new Map([["out_of_place", "out of place"], ["inplace", "make in-place"]]);
// The advice is long, and more of it would push the other savings out of sight.
const MOST_OPEN = 1;

export function memory(figures, savings) {
  if (!figures) return null;
  const { ran_out: ranOut, device, step } = figures;
  const which = ranOut ? "The step that ran out of memory" : "The worst step that was measured";
  return [
    heading("Memory", `${which}: step ${number(step + 1)}, on ${device}.`),
    figures.growth && growth(figures.growth),
    h(
      "div.memory-view",
      {},
      h("div.panel.peak", {}, timeline(figures), largest(figures.largest_activations)),
      h(
        "div.panel.savings",
        {},
        h("h3", {}, "What would lower the peak"),
        advice(savings, figures),
        figures.withheld.map((why) => h("p.muted.remark", {}, why)),
      ),
    ),
  ];
}

function growth({ bytes_per_step: rate, holder, advice, lines }) {
  return h(
    "div.callout.panel.growth.warning",
    {},
    h("h4", {}, `Memory grows by ${size(rate)} a step`, holder && [", held by ", h("code", {}, holder)]),
    lines.map((frame) => excerpt(frame)),
    h("p.advice", {}, withCode(sentence(advice))),
  );
}

function largest(activations) {
  const entry = ({ modules, module_class: kind, bytes }) => {
    const name = modules ? h("code", {}, modules) : !kind && "the loop's own code";
    return h("li", {}, h("span", {}, name, " ", kind !== modules && h("span.muted", {}, kind)), h("span", {}, size(bytes)));
  };
  return activations.length && h("div.largest.plain", {}, h("h4", {}, "Largest activations at the peak"), h("ul", {}, activations.map(entry)));
}

function advice(savings, { peak_bytes: peak, parts }) {
  if (!savings.length) {
    const share = percent(parts.find(({ key }) => key === "activation_bytes").bytes / (peak || 1));
    const why = `In-place operations and checkpoints spare activations, which are ${share} of it.`;
    return [h("p", {}, "Nothing found would lower the peak."), h("p.muted.remark", {}, why)];
  }
  return [
    h("ol", {}, savings.map((each, index) => h("li", {}, saving(each, peak, index < MOST_OPEN)))),
    savings.length > 1 && h("p.muted.remark", {}, "Each is worked out alone, so they do not add up."),
  ];
}

function saving({ action, modules, module_class: kind, peak_bytes_saved: saved, extra_ms: ms, advice, lines }, peak, open) {
  const cost = ms > 0 && h("span.muted.cost", {}, `+${duration(ms)} a batch`);
  const share = peak > 0 && h("span.muted", {}, percent(saved / peak));
  return h(
    "details.saving.good",
    { open },
    h(
      "summary",
      {},
      h("div.gain", {}, h("strong", {}, `−${size(saved)}`), share, badge(ACTIONS.get(action) ?? action), cost),
      h("div", {}, h("code", {}, modules || "(root)"), " ", kind !== modules && h("span.muted", {}, kind)),
    ),
    h("p.advice", {}, withCode(sentence(advice))),
    lines.map((frame) => excerpt(frame)),
  );
}
