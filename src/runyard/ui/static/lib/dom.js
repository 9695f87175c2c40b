// Builds elements, and brings the page in line with them. Text is never parsed as markup.

const SVG = "http://www.w3.org/2000/svg";
const isProperty = (name) =>
  name.startsWith("on") || ["value", "checked", "selected", "model"].includes(name);

export const h = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(SVG, tag), attributes, children);

/** Changes only what differs, so that focus, scrolling and selected text outlast a live update. */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  const present = [...parent.childNodes];
  wanted.forEach((node, place) =>
    place < present.length ? update(present[place], node) : parent.append(node),
  );
  present.slice(wanted.length).forEach((node) => node.remove());
}

function filled(element, attributes, children) {
  element.properties = {};
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (isProperty(name)) element.properties[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return Object.assign(element, element.properties);
}

/** What is left out keeps a place, so that its neighbours stay where `patch` expects them. */
function nodes(children) {
  return children
    .flat(Infinity)
    .map((child) =>
      child instanceof Node ? child : new Text(child === false || child == null ? "" : child),
    );
}

function update(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) {
    old.replaceWith(fresh);
  } else if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else {
    // An element with a model draws its own content.
    if (!("model" in fresh.properties)) {
      updateAttributes(old, fresh);
      patch(old, [...fresh.childNodes]);
    }
    updateProperties(old, fresh);
  }
}

function updateAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue; // the user's to decide
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name))
      old.setAttribute(name, fresh.getAttribute(name));
  }
}

function updateProperties(old, fresh) {
  for (const name of Object.keys(old.properties)) if (name.startsWith("on")) old[name] = null;
  const isInput = old.nodeName === "INPUT" && "value" in fresh.properties;
  if (isInput) updateValue(old, fresh.properties.value);
  old.properties = fresh.properties;
  for (const [name, value] of Object.entries(fresh.properties))
    if (!isInput || name !== "value") old[name] = value;
}

/** What was typed stays until the page wants another value than before, and never goes while it is edited. */
function updateValue(input, wanted) {
  input.given ??= input.properties.value;
  if (input.given !== wanted && input !== document.activeElement) input.value = wanted;
  if (input.value === String(wanted)) input.given = wanted;
}
