// The verdict and the totals at the top of the page.

import { safeShare } from "./audit.js";
import { h } from "./dom.js";
import { duration, number, plural, sentence, size } from "./format.js";

const TONES = { ok: "good", repaired: "good", warned: "warning", failed: "bad" };

export function overview(report, step) {
  const tone = report.tracked_batches || report.findings.length ? TONES[report.status] : null;
  const tracked = report.tracked_batches ? `, from ${plural(report.tracked_batches, "tracked batch")}` : "";
  const facts = `Reported at step ${number(step)}${tracked}`;
  const verdict = h(`div.verdict.${tone ?? "plain"}`, {}, h("h1", {}, sentence(report.outcome)), h("p", {}, facts));
  return [
    h("div.overview.panel", {}, verdict, h("dl", {}, totals(report))),
    report.notes.length && h("ul.notes", { "aria-label": "Notes" }, report.notes.map((note) => h("li", {}, note))),
  ];
}

function totals({ whole_step: step, peak_allocated_bytes: peak, audit }) {
  return [
    step && total("Forward", duration(step.forward_ms)),
    step && total("Backward", step.backward_ms ? duration(step.backward_ms) : "–"),
    step && total("Kept for backward", size(step.saved_bytes)),
    peak != null && total("Allocator peak", size(peak)),
    audit.length && total("Safe in-place sites", safeShare(audit)),
  ];
}

function total(title, value) {
  return h("div", {}, h("dt", {}, title), h("dd", {}, value));
}
