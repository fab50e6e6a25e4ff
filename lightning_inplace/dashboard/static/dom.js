// Builds elements. Strings only ever become text nodes, so a name that holds HTML stays text.

export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, ...children);
}

// Skips empty children, so that `condition && child` works.
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

export function badge(text, tone = "plain", title = null) {
  return h(`span.badge.${tone}`, { title }, text);
}

export function heading(title, remark) {
  return h("div.heading", {}, h("h2", {}, title), remark && h("p.muted", {}, remark));
}

export function table(className, titles, rows) {
  const head = h("thead", {}, h("tr", {}, titles.map((title) => h("th", { scope: "col" }, title))));
  return h("div.panel.scroller", { tabindex: 0 }, h(`table.${className}`, {}, head, h("tbody", {}, rows)));
}
