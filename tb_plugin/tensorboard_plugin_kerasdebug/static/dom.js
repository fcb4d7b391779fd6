// Builds elements. Children are nodes or text, never markup, so names from a log stay text.

export function h(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function fill(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value === true ? "" : value);
  }
  for (const child of present(children)) element.append(child);
  return element;
}

export function present(children) {
  return [children]
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "");
}

/** Gives an inline style that places an element, from lengths in pixels. */
export function box(lengths) {
  return Object.entries(lengths)
    .map(([key, value]) => `${key}:${value}px`)
    .join(";");
}

const shown = new WeakMap();

/**
 * Fills an element from `view()`, but only if one of its inputs has changed. A part with an id
 * keeps its focus, and one marked `data-keep` also stays open and scrolled as it was.
 */
export function show(element, inputs, view) {
  const before = shown.get(element);
  if (before?.length === inputs.length && before.every((input, i) => input === inputs[i]))
    return false;
  shown.set(element, inputs);
  const focused = element.contains(document.activeElement) && document.activeElement.id;
  const parts = [...element.querySelectorAll("[data-keep]")];
  const kept = parts.map(({id, open, scrollTop}) => ({id, open, scrollTop}));
  element.replaceChildren(...present(view()));
  for (const part of kept) Object.assign(document.getElementById(part.id) ?? {}, part);
  if (focused) document.getElementById(focused)?.focus({preventScroll: true});
  return true;
}

/** Gives the pointer's place within an element. */
export function pointer(event, element) {
  const {left, top} = element.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

const tooltip = h("div", {id: "tooltip", role: "tooltip", hidden: true});

/** Shows a title and [label, value] lines beside the pointer. */
export function showTooltip({clientX, clientY}, title, lines) {
  const facts = lines
    .filter(Boolean)
    .map(([label, value]) => [h("dt", {}, label), h("dd", {}, value)]);
  tooltip.replaceChildren(h("strong", {}, title), h("dl", {}, facts));
  tooltip.hidden = false;
  if (!tooltip.isConnected) document.body.append(tooltip);
  const {offsetWidth: width, offsetHeight: height} = tooltip;
  const left = clientX + width + 32 < innerWidth ? clientX + 14 : clientX - width - 14;
  const top = clientY + height + 24 < innerHeight ? clientY + 14 : clientY - height - 14;
  tooltip.style.cssText = box({left: Math.max(left, 0), top: Math.max(top, 0)});
}

export function hideTooltip() {
  tooltip.hidden = true;
}
