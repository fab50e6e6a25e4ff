// Keeps the view in TensorBoard's URL, as in #inplace&inplaceRun=version_3, so that Reload, Back and links work.
// TensorBoard keeps the keys of the fragment that it does not know, but drops those of the query.

const KEYS = { run: "inplaceRun", before: "inplaceBefore", search: "inplaceSearch" };
const host = window.parent;

export function readView() {
  const stored = new URLSearchParams(host.location.hash.slice(1));
  return Object.fromEntries(Object.entries(KEYS).map(([name, key]) => [name, stored.get(key) ?? ""]));
}

// Back undoes a change that `isStep`. Typing is none.
export function writeView(view, isStep) {
  const others = host.location.hash.slice(1).split("&");
  const own = Object.entries(KEYS).filter(([name]) => view[name]);
  const url = new URL(host.location);
  url.hash = [
    ...others.filter((pair) => !Object.values(KEYS).includes(pair.split("=")[0])),
    ...own.map(([name, key]) => `${key}=${encodeURIComponent(view[name].toWellFormed?.() ?? view[name])}`),
  ].join("&");
  if (url.href === host.location.href) return;
  const oldURL = host.location.href;
  host.history[isStep ? "pushState" : "replaceState"](host.history.state, "", url);
  // TensorBoard rewrites the fragment from a copy, which it brings up to date on this event.
  host.dispatchEvent(new host.HashChangeEvent("hashchange", { oldURL, newURL: url.href }));
}

export function onViewChange(listener) {
  host.addEventListener("hashchange", listener);
  addEventListener("pagehide", () => host.removeEventListener("hashchange", listener));
}
