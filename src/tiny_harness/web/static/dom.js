// Views are plain descriptions. `render` changes only what differs, so focus, selection and scrolling survive.
export const $ = (id) => document.getElementById(id);

class View {
  constructor(selector, attributes, children) {
    const [tag, ...classes] = selector.split(".");
    const { key = "", ...rest } = attributes;
    Object.assign(this, { tag, children, key: `${selector} ${key}` });
    this.attributes = { class: classes.join(" ") || null, ...rest };
  }
}

/** h("p.note", { onclick }, "text", child). A string is always text. Another `key` makes another element. */
export function h(selector, ...content) {
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  return new View(selector, attributes, content.flat(Infinity).filter(Boolean));
}

const views = new WeakMap();
const keyOf = (view) => view?.key ?? "text";

export function render(parent, children) {
  const unused = Map.groupBy(parent.childNodes, (node) => keyOf(views.get(node)));
  const nodes = children.map((view) => updated(unused.get(keyOf(view))?.shift(), view));
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function updated(node, view) {
  if (typeof view === "string") {
    node ??= new Text();
    if (!view.startsWith(node.data)) node.data = view;
    else if (view !== node.data) node.appendData(view.slice(node.length));
    return node;
  }
  node ??= document.createElement(view.tag);
  const before = views.get(node);
  if (before === view) return node;
  views.set(node, view);
  render(node, view.children);
  for (const name in { ...before?.attributes, ...view.attributes }) {
    const value = view.attributes[name];
    if (name === "value" ? value !== node.value : value !== before?.attributes[name]) set(node, name, value);
  }
  return node;
}

function set(element, name, value) {
  if (name.startsWith("on") || name === "value") element[name] = value;
  else if (name.startsWith("--")) element.style.setProperty(name, value);
  else if (value === false || value == null) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
}
