// The diff as git reads it, with buttons that hand over its exact bytes.

import { fill, h } from "./dom.js";

// With no `base64`, the bytes are taken to be the text's in UTF-8.
export function diffFile(text, base64, open, name = "fix.diff") {
  const said = h("span.muted", { "aria-live": "polite" });
  const bytes = base64 ? Uint8Array.from(atob(base64), (character) => character.charCodeAt(0)) : new TextEncoder().encode(text);
  const isUtf8 = new TextDecoder().decode(bytes) === text;
  const copied = isUtf8 ? "Copied" : "Copied, but the source is not UTF-8, so git needs the download.";
  const onCopy = async () => fill(said, (await copy(text)) ? copied : "The browser refused to copy. Download it instead.");
  return h(
    "div.diff-file",
    {},
    h(
      "div.tools",
      {},
      h("button.action", { onclick: onCopy }, "Copy the diff"),
      h("button.action", { onclick: () => download(bytes, name) }, `Download ${name}`),
      said,
    ),
    h("details.whole-diff", { open }, h("summary", {}, "The whole diff"), h("div.diff", {}, listing(text))),
  );
}

function listing(text) {
  const lines = text.match(/[^\n]*\n|[^\n]+/g).map((line) => {
    const tag = /^(--- a|\+\+\+ b)\//.test(line) ? "span" : ({ "+": "ins", "-": "del" }[line[0]] ?? "span");
    return h(`${tag}.line`, {}, line);
  });
  // A selection loses its last line break and stops short of blank lines, without which git calls the patch corrupt.
  const ends = [lines[0], lines.findLast((line) => line.textContent.trim())];
  const oncopy = (event) => {
    const selection = getSelection();
    if (!ends.every((line) => selection.containsNode(line, true))) return;
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  return h("pre", { oncopy }, h("code", {}, lines));
}

// The clipboard's own interface is missing where TensorBoard is served over plain HTTP from another machine.
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const put = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", put);
    const isCopied = document.execCommand("copy");
    document.removeEventListener("copy", put);
    return isCopied;
  }
}

function download(bytes, name) {
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  // Firefox takes a download from inside a frame for a navigation, which TensorBoard's content policy forbids.
  Object.assign(window.parent.document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
