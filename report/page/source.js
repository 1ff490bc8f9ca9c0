// Shows the program's text. A line that assigns chunks, or calls something that does, can be
// selected, and is highlighted together with its steps.

import { originColours } from "colours";
import { byId, element } from "dom";
import { lineFocus, onFocus, setFocus } from "focus";
import { withKeys, within } from "keys";
import { files, linesOf, originsOf } from "lines";
import { schedule } from "schedule";
import { counted, figure } from "words";

/** @typedef {import("lines").Line} Line */

/** In a file with more lines than this, only the visible lines are laid out. */
const LONG_FILE = 1000;

const panel = byId("source");

/** @type {Map<Line, HTMLElement>} the row of each line that can be selected, from the top */
const rows = new Map();

/**
 * @param {number} number
 * @param {string} text
 * @param {Line} [line] if it can be selected
 * @returns {HTMLElement}
 */
function listLine(number, text, line) {
  const [, code, comment] = text.match(/^((?:[^#"]+|"[^"]*")*)(.*)$/s);
  const row = element(
    "div",
    { className: "line" },
    element("span", { className: "number" }, String(number)),
    element("code", {}, code, element("span", { className: "comment" }, comment)),
  );
  row.style.setProperty("--hang", `${Math.min(text.match(/^ */)[0].length, 24) + 3}ch`);
  if (!line) return row;

  const title = `${counted(line.sent, "chunk")} sent between ranks`;
  row.append(element("span", { className: "count", title }, figure(line.sent)));
  row.classList.add("moves");
  const own = [...line.origins].find((at) => linesOf[at][0] === line && originColours[at]);
  row.style.borderColor = originColours[own] ?? "";
  row.role = "button";
  row.tabIndex = rows.size ? -1 : 0;
  row.onclick = () => setFocus(lineFocus(line));
  row.onpointerenter = () => hoverLine(line);
  row.onpointerleave = () => hoverLine(null);
  rows.set(line, row);
  return row;
}

/**
 * @param {string} name
 * @param {Map<number, Line>} lines by number
 * @returns {HTMLElement}
 */
function listFile(name, lines) {
  const file = element("div", {}, element("h3", {}, name));
  const source = schedule.sources.find((candidate) => candidate.name === name);
  const texts = source?.text.trimEnd().split("\n") ?? [];
  file.classList.toggle("long", texts.length > LONG_FILE);
  texts.forEach((text, at) => file.append(listLine(at + 1, text, lines.get(at + 1))));
  const unseen = [...lines.keys()].filter((number) => texts[number - 1] === undefined);
  for (const number of unseen.sort((a, b) => a - b)) {
    file.append(listLine(number, "# The text is not part of the schedule.", lines.get(number)));
  }
  return file;
}

/**
 * Gives these lines a class, and takes it from all others.
 * @param {string} className
 * @param {Line[]} lines
 */
function markLines(className, lines) {
  for (const row of panel.querySelectorAll(`.${className}`)) row.classList.remove(className);
  for (const line of lines) rows.get(line).classList.add(className);
}

/** @type {((line: Line | null) => void)[]} */
const hoverListeners = [];

/** @param {(line: Line | null) => void} listener told which line the pointer is over */
export function onLineHover(listener) {
  hoverListeners.push(listener);
}

/** @param {Line | null} line */
function hoverLine(line) {
  markLines("hovered", line ? [line] : []);
  for (const listener of hoverListeners) listener(line);
}

/** @param {number[]} pointedAt the moves under the pointer in another panel */
export function hoverMoves(pointedAt) {
  const origins = [...new Set(pointedAt.flatMap(originsOf))];
  markLines(
    "hovered",
    origins.flatMap((origin) => linesOf[origin]),
  );
}

for (const [name, lines] of files) panel.append(listFile(name, lines));

const selectable = [...rows.values()];
let current = selectable[0];
panel.addEventListener("focusin", ({ target }) => {
  if (!target.classList.contains("moves")) return;
  current.tabIndex = -1;
  current = Object.assign(target, { tabIndex: 0 });
});
if (current) {
  withKeys(panel, {
    move: (down) => selectable[within(selectable.indexOf(current) + down, rows.size)].focus(),
    choose: () => current.click(),
  });
}

onFocus((focus) => {
  markLines("lit", focus?.lines ?? []);
  const first = rows.get(focus?.line) ?? panel.querySelector(".lit");
  const top = first ? first.offsetTop - panel.scrollTop : null;
  if (first && (top < first.offsetHeight || top + first.offsetHeight > panel.clientHeight)) {
    panel.scrollTop = first.offsetTop - panel.clientHeight / 3;
  }
});
