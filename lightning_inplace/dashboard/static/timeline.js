// One step's memory, stacked by part, with the peak marked. The pointer and the arrow keys read any other moment.

import { fill, h, svg } from "./dom.js";
import { sentence, size, sum } from "./format.js";

const HEADROOM = 1.04;
const MOST_TICKS = 5;
// The share of the width that a phase needs for its name.
const NAME_PERCENT = 11;

export function timeline(memory) {
  const { timeline: moments, parts, peak_index: peakIndex, peak_bytes: peak, ran_out: ranOut } = memory;
  const top = HEADROOM * moments.reduce((most, moment) => Math.max(most, total(moment)), Math.max(peak, 1));
  const edges = columnEdges(moments);
  const left = (index) => (edges[index] + edges[index + 1]) / 2;
  const bottom = (bytes) => `bottom: ${(100 * bytes) / top}%`;

  const readout = h("div.readout", { "aria-live": "polite" });
  const cursor = h("i.cursor", { hidden: true });
  let current = peakIndex;
  function read(index) {
    current = Math.max(0, Math.min(index, moments.length - 1));
    const isPeak = current === peakIndex;
    const moment = isPeak ? { ...memory, bytes: parts.map((part) => part.bytes) } : moments[current];
    cursor.hidden = isPeak;
    cursor.style.left = `${left(current)}%`;
    const title = !isPeak ? "In use" : ranOut ? "Ran out of memory at" : "Peak";
    fill(
      readout,
      h("p", {}, h("strong", {}, `${title} ${size(isPeak ? peak : total(moment))}`), " ", where(moment)),
      h("dl.legend", {}, parts.map((part, at) => legendEntry(part, moment.bytes[at]))),
    );
  }
  read(peakIndex);

  // The label slides along its own width, so that it stays inside the chart at either end.
  const x = left(peakIndex);
  const flag = [ranOut ? "out of memory" : "peak", memory.phase === "validation" && " in validation", " · ", h("code", {}, memory.module || memory.phase)];
  const plot = h(
    "div.plot",
    {
      tabindex: 0,
      role: "img",
      "aria-label": "Memory through the step, stacked by part. The arrow keys move through it.",
      onpointermove: ({ clientX }) => {
        const box = plot.getBoundingClientRect();
        read(edges.findLastIndex((edge) => edge <= (100 * (clientX - box.left)) / box.width));
      },
      onpointerleave: () => read(peakIndex),
      onblur: () => read(peakIndex),
      onkeydown: (event) => {
        const index = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: Infinity }[event.key];
        if (index === undefined || event.altKey || event.metaKey) return;
        event.preventDefault();
        read(index);
      },
    },
    ticks(top).map((bytes) => h("span.tick", { style: bottom(bytes) }, h("span", {}, size(bytes).replace(".0 ", " ")))),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, areas(moments, edges, parts, top)),
    h("i.peak-line", { style: `left: ${x}%` }),
    h("i.peak-dot", { style: `left: ${x}%; ${bottom(peak)}` }),
    h("span.peak-flag", { style: `left: ${x}%; transform: translateX(${-x}%)` }, flag),
    cursor,
  );
  return [readout, h(`div.chart${ranOut ? ".ran-out" : ""}`, {}, plot, phases(moments, edges))];
}

function total(moment) {
  return sum(moment.bytes, (bytes) => bytes);
}

function where({ phase, module, module_class: kind }) {
  const inside = module && [", in ", h("code", {}, module), kind && kind !== module && ` (${kind})`];
  return h("span.muted", {}, phase === "optimizer" ? "in the optimizer's step" : `in ${phase}`, inside);
}

function legendEntry({ key, title }, bytes) {
  return h(`div.${key}`, {}, h("dt", {}, sentence(title)), h("dd", {}, size(bytes)));
}

// Memory changes in jumps, so each moment is a column. The optimizer's are few and may hold the peak, so they are wider.
function columnEdges(moments) {
  const count = moments.filter(({ phase }) => phase === "optimizer").length;
  const wide = Math.max(1, (moments.length - count) / (7 * count));
  const edges = [0];
  for (const { phase } of moments) edges.push(edges.at(-1) + (phase === "optimizer" ? wide : 1));
  return edges.map((edge) => (100 * edge) / edges.at(-1));
}

function areas(moments, edges, parts, top) {
  const edge = (count) =>
    moments.flatMap((moment, index) => {
      const y = 100 - (100 * total({ bytes: moment.bytes.slice(0, count) })) / top;
      return [`${edges[index]},${y}`, `${edges[index + 1]},${y}`];
    });
  return parts.map(({ key }, at) => svg("polygon", { class: key, points: [...edge(at + 1), ...edge(at).reverse()].join(" ") }));
}

function ticks(top) {
  const unit = 1024 ** Math.floor(Math.log(top / 2) / Math.log(1024));
  const gaps = [1, 2, 5, 10, 20, 50, 100, 200, 256, 512].map((count) => count * Math.max(unit, 1));
  const gap = gaps.find((each) => top / each < MOST_TICKS);
  return Array.from({ length: Math.floor(top / gap) + 1 }, (_, index) => index * gap);
}

function phases(moments, edges) {
  const spans = [];
  for (const [index, { phase }] of moments.entries()) {
    if (spans.at(-1)?.phase !== phase) spans.push({ phase, width: 0 });
    spans.at(-1).width += edges[index + 1] - edges[index];
  }
  const span = ({ phase, width }) => h("span", { style: `width: ${width}%`, title: phase }, width >= NAME_PERCENT && phase);
  return h("div.phases", {}, spans.map(span));
}
