// What `solve` has found: its edits with their evidence, and all that it tried.

import { diffFile } from "./diff_file.js";
import { h, heading, table } from "./dom.js";
import { sentence } from "./format.js";
import { withCode } from "./source.js";

export function solutions({ solutions: list, attempts, diff_base64: base64 }) {
  const isSure = list[0]?.name === "fix.diff";
  const title = isSure ? "The edit" : list.length ? "Choices" : "No edit has passed";
  const remark = isSure ? "It was checked by running it." : list.length && "Each was run. Only you can say which is meant.";
  const rows = attempts.map(({ edit, result }) => h("tr", {}, h("td", {}, withCode(edit)), h("td", {}, withCode(result))));
  return (
    attempts.length > 0 && [
      heading(title, remark),
      list.map((solution) => card(solution, isSure && base64)),
      h("details.attempts", { open: !list.length }, h("summary", {}, "What was tried"), table("attempts", ["Edit", "Result"], rows)),
    ]
  );
}

function card({ name, edits, evidence, diff, apply }, base64) {
  return h(
    "div.solution.panel",
    {},
    h("h3", {}, name),
    h("ul", {}, edits.map((edit) => h("li", {}, withCode(sentence(edit))))),
    h("p.evidence", {}, withCode(evidence)),
    diff && diffFile(diff, base64, true, name),
    h("div.apply", {}, h("pre.panel", {}, h("code", {}, apply.command))),
  );
}
