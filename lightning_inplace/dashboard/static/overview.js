// The verdict and the totals at the top of the page.

import { tally } from "./audit.js";
import { h } from "./dom.js";
import { duration, moment, number, plural, sentence, size, sum } from "./format.js";
import { withCode } from "./source.js";

export function overview(report, step, run) {
  const tracked = report.tracked_batches ? `, from ${plural(report.tracked_batches, "tracked batch")}` : "";
  const facts = [
    [report.script, report.model, moment(run.written)].filter(Boolean).join(" · "),
    `Reported ${step ? `after ${plural(step, "step")}` : "before the first step ended"}${tracked}`,
    report.no_end,
    report.cold_times && `The times come from ${report.cold_times}.`,
  ].map((fact) => fact && h("p", {}, fact));
  const verdict = h(`div.verdict.${report.tone}`, {}, h("h1", {}, sentence(report.outcome)), facts);
  const notes = report.notes.map((note) => h("li", {}, withCode(note)));
  return [
    h(`div.overview.panel.${report.tone}`, {}, verdict, h("dl", {}, totals(report))),
    report.error && callout("error.bad", "The error that ended the run", h("pre", {}, h("code", {}, report.error))),
    report.unchecked.length &&
      callout("unchecked.warning", "Not checked", h("ul", {}, report.unchecked.map((gap) => h("li", {}, gap)))),
    notes.length && h("ul.notes", { "aria-label": "Notes" }, notes),
  ];
}

function callout(classes, title, body) {
  return h(`div.callout.panel.${classes}`, {}, h("h4", {}, title), body);
}

function totals({ whole_step: step, step_time: time, peak_allocated_bytes: peak, memory, audit }) {
  const { safe, checked, unchecked } = tally(audit);
  return [
    memory && total(memory.ran_out ? "Ran out at" : "Peak memory", size(memory.peak_bytes)),
    memory?.growth && total("Grows each step", size(memory.growth.bytes_per_step)),
    time && total("A step", duration(sum(time, ({ ms }) => ms))),
    step && !time && total("Forward", duration(step.forward_ms)),
    step && !time && total("Backward", step.backward_ms ? duration(step.backward_ms) : "–"),
    step && total("Kept for backward", size(step.saved_bytes)),
    peak != null && !memory && total("Allocator peak", size(peak)),
    checked && total("Safe in-place sites", `${number(safe)} of ${number(checked)}`),
    unchecked && total("Sites not checked", number(unchecked)),
  ];
}

function total(title, value) {
  return h("div", {}, h("dt", {}, title), h("dd", {}, value));
}
