// TensorBoard calls render() once, in an iframe. From then on the page polls for new reports.

import { h } from "./dom.js";
import { Page } from "./page.js";

const POLL_MILLISECONDS = 2000;

export async function render() {
  document.documentElement.lang = "en";
  followTheme();
  await new Promise((done) => {
    const href = new URL("style.css", import.meta.url);
    document.head.append(h("link", { rel: "stylesheet", href, onload: done, onerror: done }));
  });

  const page = new Page(refresh);
  document.body.append(page.element);
  let shown = null;
  let latestRequest = 0;

  async function refresh() {
    // A slow answer about the run that was picked before must not replace a newer one.
    const request = ++latestRequest;
    try {
      const runs = await get("runs");
      if (request !== latestRequest) return;
      page.showRuns(runs.map((run) => run.name));
      const run = runs.find(({ name }) => name === page.run);
      if (shown === JSON.stringify(run)) return;
      const answer = run ? await get(`report?${new URLSearchParams({ run: run.name })}`) : {};
      if (request !== latestRequest) return;
      page.showProblem(answer.problem ?? "");
      page.showReport(answer.report, answer.step);
      shown = answer.pending ? null : JSON.stringify(run);
    } catch (error) {
      shown = null;
      page.showProblem(`This page could not be brought up to date, and will try again: ${error.message}`);
    }
  }

  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((wake) => setTimeout(wake, POLL_MILLISECONDS));
  }
}

async function get(path) {
  const response = await fetch(path);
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
