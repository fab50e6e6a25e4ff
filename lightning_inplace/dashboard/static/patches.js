// The patches in force, and the source diff that makes them permanent.

import { diffFile } from "./diff_file.js";
import { h, heading, table } from "./dom.js";
import { size } from "./format.js";
import { owner, place } from "./source.js";

export function patches({ patches: list, diff: text, diff_base64: base64, apply, hunks, findings }) {
  const rows = list.map(({ site, description, extra_bytes: extra }) =>
    h(
      "tr",
      {},
      h("td", {}, owner(site), " ", place(site.frames[0])),
      h("td", {}, description),
      h("td", {}, extra > 0 ? `+${size(extra)}` : size(extra)),
    ),
  );
  const onCards = new Set(findings.flatMap((finding) => finding.hunks.map(identity)));
  const open = !hunks.every((hunk) => onCards.has(identity(hunk)));
  return (
    (list.length || text) && [
      heading("Patches", list.length && "In force for this run. Your source files are unchanged."),
      list.length && table("patches", ["Where", "Patch", "Kept for backward"], rows),
      text && h("div.apply", {}, h("p.muted", {}, apply.where), h("pre.panel", {}, h("code", {}, apply.command))),
      text && diffFile(text, base64, open),
    ]
  );
}

function identity(hunk) {
  return `${hunk.file}:${hunk.start}`;
}
