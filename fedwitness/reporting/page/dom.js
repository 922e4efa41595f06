"use strict";
// Builds elements, and changes the document in place. Text gets in only through append(), which never parses it.

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

// `tag` may have classes, as in "p.hint". A plain object among the children holds attributes.
function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const isSvg = name === "svg" || name === "rect";
  const made = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", name) : document.createElement(name);
  if (classes.length) made.setAttribute("class", classes.join(" "));
  for (const child of children.flat(Infinity)) {
    if (child?.constructor === Object) {
      for (const [key, value] of Object.entries(child)) if (value != null && value !== false) made.setAttribute(key, value);
    } else if (child != null && child !== false && child !== "") made.append(child);
  }
  return made;
}

// Parses HTML that fedwitness wrote, in which every value is escaped.
function parsed(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return [...template.content.childNodes];
}

// `keepsPlace` is off while the page does what the reader asked for. `hasHeldBack` says that a change is still due.
let keepsPlace = true, hasHeldBack = false;

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

// Gives `parent` these children, and keeps every node that it can, so that focus, selection and scrolling stay.
// What the reader has selected or focused is left as it is until they let go of it.
function patch(parent, ...children) {
  const keyOf = (node) => node.nodeName + (node.dataset?.key ?? node.id ?? "");
  const old = Map.groupBy([...parent.childNodes], keyOf);
  const wanted = children.flat(Infinity).filter(Boolean).map((node) => {
    const kept = old.get(keyOf(node))?.shift();
    return kept ? patchNode(kept, node) : node;
  });
  const holds = (node) => isSelected(node) || node.contains(document.activeElement);
  const leaving = [...old.values()].flat();
  if (keepsPlace && leaving.some(holds)) return void (hasHeldBack = true);
  for (const node of leaving) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patchNode(kept, fresh) {
  if (kept.nodeType !== Node.ELEMENT_NODE) {
    if (kept.data === fresh.data) return kept;
    if (keepsPlace && isSelected(kept)) hasHeldBack = true;
    else kept.data = fresh.data;
    return kept;
  }
  for (const name of new Set([...kept.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || kept.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) kept.setAttribute(name, fresh.getAttribute(name));
    else kept.removeAttribute(name);
  }
  patch(kept, [...fresh.childNodes]);
  return kept;
}
