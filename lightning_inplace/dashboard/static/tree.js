// The module tree, and which of its rows show. Knows nothing of the page.

const ROWS_OPEN_AT_FIRST = 40;

// A container that never runs, such as a ModuleList, has no layer: its children hang from the nearest that has one.
export function buildTree(layers) {
  const nodes = new Map(layers.map((layer, order) => [layer.name, { layer, order, children: [], descendants: 0 }]));
  const roots = [];
  for (const [name, node] of nodes) {
    for (let path = name; path && !node.parent; ) {
      path = path.slice(0, Math.max(path.lastIndexOf("."), 0));
      node.parent = nodes.get(path);
    }
    const prefix = node.parent?.layer.name;
    node.label = prefix ? name.slice(prefix.length + 1) : name || "(root)";
    (node.parent?.children ?? roots).push(node);
  }
  for (const node of nodes.values()) {
    for (const above of ancestors(node)) {
      above.descendants++;
      above.holdsCulprit ||= node.layer.marks.length > 0;
    }
  }
  const root = nodes.get("");
  if (root?.children.length) root.children.push(outsideSubmodules(root));
  return { roots, nodes: [...nodes.values()] };
}

// The root's own work gets a row, because the loss is often the heaviest thing that is no module.
function outsideSubmodules(root) {
  const layer = { name: ".", module_class: "outside any submodule, such as the loss", marks: [] };
  for (const key of ["forward_ms", "backward_ms", "saved_bytes", "worst_saved_bytes", "parameter_bytes"]) {
    layer[key] = layer[`own_${key}`] = root.layer[`own_${key}`];
  }
  return { layer, label: "", parent: root, order: root.descendants + 1, children: [], descendants: 0 };
}

// The root and the wrappers that hold most of the model.
export function isTrunk({ nodes }, node) {
  return node.descendants > nodes.length / 2;
}

// Opens whole levels while they fit on a screen, and the way down to the first culprit.
export function openAtFirst({ roots, nodes }) {
  const open = [...roots];
  let level = roots.flatMap((node) => node.children);
  let rows = roots.length + level.length;
  while (level.length) {
    const next = level.flatMap((node) => node.children);
    rows += next.length;
    if (rows > ROWS_OPEN_AT_FIRST) break;
    open.push(...level);
    level = next;
  }
  const culprit = nodes.find((node) => node.layer.marks.includes("writes"));
  return new Set([...open, ...(culprit ? ancestors(culprit) : [])].map((node) => node.layer.name));
}

// `matches` may be null. Otherwise only the matches show, with their ancestors for context.
export function treeRows({ roots, nodes }, { matches, compare, isOpen }) {
  const wanted = matches && new Set(nodes.filter(matches).flatMap((node) => [node, ...ancestors(node)]));
  const among = (siblings) => siblings.filter((node) => !wanted || wanted.has(node));
  const walk = (siblings, depth) =>
    siblings.sort(compare).flatMap((node) => {
      const children = among(node.children);
      const open = children.length ? isOpen(node.layer.name) : null;
      const row = { node, depth, open, context: Boolean(matches) && !matches(node) };
      return [row, ...(open ? walk(children, depth + 1) : [])];
    });
  return walk(among(roots), 0);
}

export function flatRows({ nodes }, { matches, compare }) {
  const found = nodes.filter((node) => !matches || matches(node));
  return found.sort(compare).map((node) => ({ node, depth: 0, open: null, context: false }));
}

function ancestors(node) {
  return node.parent ? [node.parent, ...ancestors(node.parent)] : [];
}
