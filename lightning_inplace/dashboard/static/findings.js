// One card for each finding: what happened, the source lines, the advice and the diff.

import { badge, h, heading } from "./dom.js";
import { plural, sentence } from "./format.js";
import { diff, excerpt, owner, place, withCode } from "./source.js";

// More open cards than this would push the rest of the page out of reach.
const MOST_OPEN = 3;
// These leave the tensor's values intact.
const WRITES = new Map([
  ["shape_only", "reshapes it"],
  ["sibling_view", "writes next to it, and views share one version"],
]);
const STORY_TONES = new Map([
  ["changed", "written"],
  ["freed", "written"],
  ["failed", "needed"],
]);
const SAVER = "The saved tensor that backward stopped at";

export function findings(list) {
  return list.length && [heading("Findings"), list.map((finding, index) => card(finding, index < MOST_OPEN && !finding.ignored))];
}

function card(finding, open) {
  const { carrier, story, save, write, stacks, hunks, advice } = finding;
  const title = h("div.title", {}, h("h3", {}, withCode(sentence(finding.headline))), badges(finding));
  const cure = h("div", {}, h("p", {}, withCode(advice)), diff(hunks));
  const fix = (advice || hunks.length) && h("div.fix.good", {}, h("h4", {}, "Fix"), cure);
  const told = story.length && h("div.sites.told", {}, story.map(storyLine));
  const isFreed = finding.kind === "freed_graph";
  const tensor = [(save || finding.tensor) && !isFreed && stages(finding), sites(finding, isFreed)];
  // With a carrier, the layer that saved is innocent, so its lines come last, and folded.
  const saver = save && h("details.stacks.saver", {}, h("summary", {}, SAVER), h("div.body", {}, tensor));
  const body = carrier ? [told, alsoAt(finding), fix, saver] : [told, tensor, alsoAt(finding), fix];
  return h(
    "details.finding.panel",
    { open },
    h("summary", {}, title, h("span.muted.when", {}, place(story[0]?.frame ?? write.frames[0]), finding.when)),
    h("div.body", {}, body, callStacks(stacks)),
  );
}

function storyLine({ label, frame, remark }) {
  const lines = h("div", {}, excerpt(frame), remark && h("p.muted.remark", {}, remark));
  return h(`div.site.${STORY_TONES.get(label) ?? "saved"}`, {}, h("h4", {}, sentence(label)), lines);
}

function sites({ save, write, tensor, write_seen: writeSeen, write_remark: remark }, isFreed) {
  const title = !writeSeen ? "Nearest known line" : isFreed ? "Freed" : "Written";
  // With a tensor, the stages above say what the write does.
  return h("div.sites", {}, save && site("saved", "Saved", save), site("written", title, write, !tensor && remark));
}

function alsoAt({ also_at: frames }) {
  const places = frames.map((frame) => [place(frame), " "]);
  return frames.length && h("div.site.written.also", {}, h("h4", {}, "Also at"), h("div", {}, places));
}

function badges({ kind, carrier, cure, count, repaired, ignored, silent, possible, patchable, write_seen: writeSeen, ranks }) {
  return [
    repaired && badge("repaired", "good", "A patch has settled this"),
    ignored && badge("ignored", "plain", "The run was told that this fault is known"),
    !repaired && !ignored && badge("open", silent ? "warning" : "bad"),
    badge(kind.replaceAll("_", " ")),
    cure && badge(`cure: ${cure}`),
    count > 1 && !carrier && badge(plural(count, "time")),
    ranks.length && badge(`${ranks.length > 1 ? "ranks" : "rank"} ${ranks.join(", ")}`),
    silent && badge("silent", repaired || ignored ? "plain" : "warning", "PyTorch raises no error for this"),
    possible && badge("possible", "warning", "It is not known whether backward reads this tensor"),
    !writeSeen && badge("write not seen", "warning"),
    patchable && !repaired && !ignored && badge("patchable", "plain", "fix=True, or --fix, may repair this"),
  ];
}

function stages({ kind, save, write, tensor, repaired, silent, possible, write_seen: writeSeen }) {
  const [saved, current] = [tensor?.saved_version, tensor?.current_version];
  const counted = saved !== current;
  const type = tensor && [", ", h("code", {}, `${tensor.dtype}[${tensor.shape.join(", ")}]`)];
  const what = [tensor?.role || "a tensor", type];
  // The graph node's own name can be a wrapper's, such as CopySlices, which tells the reader nothing.
  const reader = h("span", { title: tensor?.needed_by }, save?.op ? [actor(save), "'s backward"] : "Backward");
  const unrepaired = silent ? ", and PyTorch does not notice" : possible ? "" : ", so PyTorch raises";
  return h(
    "ol.story",
    { "aria-label": "What happened to the tensor" },
    stage("saved", "Saved", tensor && `version ${saved}`, [save ? actor(save) : "An unseen line", " keeps ", what]),
    stage("written", "Written", tensor && (counted ? `version ${saved} → ${current}` : "not counted"), [
      writeSeen ? [actor(write), " ", WRITES.get(kind) ?? "overwrites it"] : "Something that was not seen writes to it",
    ]),
    stage("needed", "Needed", tensor && counted && `wants ${saved}, finds ${current}`, [
      reader,
      possible ? " may read it" : " reads it",
      repaired ? ", and the patch gives it the saved values" : unrepaired,
    ]),
  );
}

function stage(tone, title, version, text) {
  const counter = version && h("span.version", { title: "A tensor's version counts the writes to it" }, version);
  return h(`li.${tone}`, {}, h("div", {}, h("strong", {}, title), counter), h("p", {}, text));
}

function actor(site) {
  const name = site.op || site.module_class;
  return name ? h("code", {}, name) : "The line below";
}

function site(tone, title, site, remark) {
  const excerpts = site.frames.map((frame, index) => excerpt(frame, index > 0 && "called from"));
  excerpts.splice(1, 0, remark && h("p.remark", {}, remark));
  const built = site.built && h("div.built", {}, excerpt(site.built, "built at"));
  return h(`div.site.${tone}`, {}, h("h4", {}, title), h("div", {}, owner(site), excerpts, built));
}

function callStacks(stacks) {
  const lists = Object.entries(stacks).map(([name, frames]) =>
    h(
      `div.site.${name === "save" ? "saved" : "written"}`,
      {},
      h("h4", {}, sentence(name)),
      h("div", {}, frames.map((frame) => excerpt(frame, frame.function))),
    ),
  );
  return lists.length && h("details.stacks", {}, h("summary", {}, "Call stacks, outermost first"), lists);
}
