// Lets the keyboard do what the pointer does. Each panel is one stop for the Tab key, and the arrow
// keys move within it.

const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

/**
 * Handles the arrow keys, and Enter and Space, while the keyboard's focus is in `target`. All other
 * keys, and all keys with Ctrl, Alt or Meta, are left to the browser.
 * @param {Element} target
 * @param {{move: (down: number, across: number) => void, choose: () => void}} handlers
 */
export function withKeys(target, { move, choose }) {
  target.addEventListener("keydown", (event) => {
    const [arrow, isChoice] = [ARROWS[event.key], event.key === "Enter" || event.key === " "];
    if (event.ctrlKey || event.altKey || event.metaKey || !(arrow || isChoice)) return;
    event.preventDefault();
    if (arrow) move(...arrow);
    else choose();
  });
}

/** @type {(index: number, count: number) => number} the nearest valid index */
export const within = (index, count) => Math.max(0, Math.min(index, count - 1));
