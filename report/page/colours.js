// The colours of the canvases. Those that the style sheet also has are read from it.

import { linesOf } from "lines";
import { moves, schedule } from "schedule";

/** @type {(name: string) => string} */
const styled = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

export const INK = styled("--ink");
export const MUTED = styled("--muted");
export const RULE = styled("--rule");
export const WASH = styled("--wash");
export const ACCENT = styled("--accent");
export const CRITICAL = styled("--critical");
export const NETWORK = styled("--network");
export const IDLE = "#b4bcca";

/** The palette has no red, because red marks the critical path. */
const PALETTE = [
  "#5b8def",
  "#3dbb9a",
  "#f0b03f",
  "#a481e0",
  "#54bfe0",
  "#9bbf45",
  "#c08f6b",
  "#de8fcb",
];

/** @type {string[]} the colour of each origin's line. Only origins that have moves get one. */
export const originColours = [];
const lineColours = new Map();
const used = new Set(moves.origin);
schedule.otherOrigins.forEach((origin) => used.add(origin));
for (const origin of [...used].sort((a, b) => a - b)) {
  const [line] = linesOf[origin];
  if (!lineColours.has(line)) lineColours.set(line, PALETTE[lineColours.size % PALETTE.length]);
  originColours[origin] = lineColours.get(line);
}

/**
 * Mixes a colour with white, and returns it as one 32-bit pixel of an image.
 * @param {string} colour as `#rrggbb`
 * @param {number} [strength] from 0 to 1
 * @returns {number}
 */
export function pixel(colour, strength = 1) {
  const channel = (at) => 255 - (255 - parseInt(colour.slice(at, at + 2), 16)) * strength;
  return new Uint32Array(Uint8Array.of(channel(1), channel(3), channel(5), 255).buffer)[0];
}
