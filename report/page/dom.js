// Small helpers for the document. Strings become text nodes, never markup.

/** @type {(id: string) => HTMLElement} */
export const byId = (id) => document.getElementById(id);

/**
 * @param {string} tag
 * @param {object} properties
 * @param {...(Node | string)} children
 * @returns {HTMLElement}
 */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/**
 * @param {string} tag
 * @param {object} attributes
 * @param {...(Node | string)} children
 * @returns {SVGElement}
 */
export function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/**
 * @param {MouseEvent} event
 * @returns {[number, number]} where it happened in the element that listens
 */
export function pointOf(event) {
  const box = event.currentTarget.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}

/**
 * Shows text beside the pointer while it is over `target`.
 * @param {Element} target
 * @param {(event: MouseEvent) => string | null} describe
 */
export function withTooltip(target, describe) {
  target.addEventListener("pointerleave", () => showTooltip(null));
  target.addEventListener("pointerdown", () => showTooltip(null));
  target.addEventListener("pointermove", (event) => {
    const text = event.buttons ? null : describe(event);
    target.style.cursor = text ? "pointer" : "";
    showTooltip(text, event.clientX, event.clientY);
  });
  target.addEventListener("blur", () => showTooltip(null));
}

/**
 * Shows text beside a point of the window, or hides it if there is none.
 * @param {string | null} text
 * @param {number} [x]
 * @param {number} [y]
 */
export function showTooltip(text, x, y) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !text;
  if (!text) return;
  tooltip.textContent = text;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const fitsBelow = y + height + 24 < innerHeight;
  tooltip.style.left = `${Math.min(x + 14, innerWidth - width - 8)}px`;
  tooltip.style.top = `${y + (fitsBelow ? 16 : -height - 10)}px`;
}
