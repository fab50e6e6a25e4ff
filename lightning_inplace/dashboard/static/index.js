// TensorBoard calls render() once, in an iframe. From then on the page polls for new reports.

import { onViewChange, readView, writeView } from "./address.js";
import { h } from "./dom.js";
import { Page } from "./page.js";

const POLL_MILLISECONDS = 2000;
// Through a tunnel that has died, a request never ends, and the page would stop polling.
const PATIENCE_MILLISECONDS = 60_000;

export async function render() {
  document.documentElement.lang = "en";
  followTheme();
  await new Promise((done) => {
    const href = new URL("style.css", import.meta.url);
    document.head.append(h("link", { rel: "stylesheet", href, onload: done, onerror: done }));
  });

  let view = readView();
  let runs = [];
  let shown = null;
  let latestRequest = 0;
  const page = new Page((change) => writeView({ ...view, ...change }, !("search" in change)));
  document.body.append(page.element);
  page.showView(view);

  onViewChange(() => {
    const [old, stored] = [view, readView()];
    view = { ...stored, run: listedName(stored.run || view.run, runs), before: listedName(stored.before, runs) };
    page.showView(view);
    if (view.run === old.run && view.before === old.before) return;
    // The old report goes at once, since the new one may never come.
    shown = null;
    page.showAnswer({});
    refresh();
  });

  async function refresh() {
    // A slow answer about the run that was picked before must not replace a newer one.
    const request = ++latestRequest;
    try {
      const listed = await get("runs");
      if (request !== latestRequest) return;
      runs = listed;
      view.run = listedName(view.run || (runs[0]?.name ?? ""), runs);
      view.before = listedName(view.before, runs);
      // A URL that names no run would mean another one after Reload or Back.
      if (view.run && !readView().run) writeView(view, false);
      page.showRuns(runs, view);
      const names = [view.before, view.run].filter(Boolean);
      const wanted = names.map((name) => runs.find((run) => run.name === name));
      if (shown === JSON.stringify(wanted)) return;
      const missing = names.find((_, index) => !wanted[index]);
      const answer = missing ? { problem: noSuchRun(missing), pending: true } : await ask(view);
      if (request !== latestRequest) return;
      page.showAnswer(answer, wanted);
      shown = answer.pending ? null : JSON.stringify(wanted);
    } catch (error) {
      if (request !== latestRequest) return;
      shown = null;
      page.showProblem(`This page could not be brought up to date, and will try again: ${error.message}`);
    }
  }

  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((wake) => setTimeout(wake, POLL_MILLISECONDS));
  }
}

// A run with a logger and a dirpath is listed under one of its two names, and TensorBoard may load either first.
function listedName(name, runs) {
  if (!name || runs.some((run) => run.name === name)) return name;
  return runs.find((run) => run.alias === name)?.name ?? name;
}

function noSuchRun(name) {
  return `TensorBoard has no run named "${name}". It may still be loading, or have another --logdir.`;
}

function ask({ run, before }) {
  if (!run) return {};
  return before ? get("comparison", { before, after: run }) : get("report", { run });
}

async function get(path, query) {
  const url = query ? `${path}?${new URLSearchParams(query)}` : path;
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) }).catch(() => {
    throw new Error("TensorBoard does not answer. It may have stopped.");
  });
  if (!response.ok) throw new Error(`TensorBoard answered with status ${response.status}`);
  return response.json();
}

// TensorBoard does not tell plugins its theme, but marks its own body.
function followTheme() {
  const host = window.parent.document.body;
  const apply = () => document.documentElement.classList.toggle("dark", host.classList.contains("dark-mode"));
  new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  apply();
}
