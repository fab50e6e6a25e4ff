// Sites, source excerpts and diffs.

import { h } from "./dom.js";

export function place(frame) {
  return frame.file && h("span.place", { title: frame.file }, `${frame.label}:${frame.line}`);
}

// A model that was given no name goes by its class, which is then said once.
export function owner(site) {
  const moduleClass = site.module_class && site.module_class !== site.modules && h("span.muted", {}, site.module_class);
  return h("span.owner", {}, site.modules && [h("code", {}, site.modules), " "], moduleClass);
}

export function code(frame) {
  const [before, running, after] = frame.source;
  if (!before && !running) return h("span.muted", {}, "The source is not available.");
  return h("code.source", {}, before, running && h("mark", {}, running), after);
}

// Names and edits come in backticks. Splitting at them puts the code at the odd positions.
export function withCode(text) {
  return text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

export function excerpt(frame, remark) {
  return h("div.excerpt", {}, h("span.where", {}, remark && `${remark} `, place(frame)), code(frame));
}

export function diff(hunks) {
  return hunks.map((hunk) => {
    let lineNumber = hunk.start;
    const lines = hunk.lines.map((line) => {
      const tag = { "+": "ins", "-": "del" }[line[0]] ?? "span";
      return h(`${tag}.line`, { "data-line": tag === "ins" ? "" : lineNumber++ }, line);
    });
    return h("figure.diff", {}, h("figcaption", {}, hunk.file), h("pre", {}, h("code", {}, lines)));
  });
}
