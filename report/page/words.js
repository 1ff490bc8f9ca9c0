// Describes the parts of a schedule in words, using the same nouns as the verifier's messages.

import { element } from "dom";
import { originsOf } from "lines";
import { accesses, lanes, moves, schedule, steps } from "schedule";
import { awaitedBy, firstWrite, range, rankOf, signalledBy } from "schedule";

/** The most items that are named. A move can have hundreds of places, or a step as many waits. */
const LISTED = 4;

const numberFormat = new Intl.NumberFormat("en");
const listFormat = new Intl.ListFormat("en-GB");

/** @type {(value: number) => string} */
export const figure = (value) => numberFormat.format(value);

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(nanoseconds: number) => string} in microseconds, without the unit */
export const microseconds = (nanoseconds) => (nanoseconds / 1000).toFixed(3);

/** @type {(start: number, end: number) => string} */
export const timeSpan = (start, end) => `from ${microseconds(start)} to ${microseconds(end)} µs`;

/** @type {(step: number) => string} */
export const durationOf = (step) => `${microseconds(steps.end[step] - steps.start[step])} µs`;

/** @type {(area: number, rank: number, chunk: number) => string} */
export const placeName = (area, rank, chunk) => `${schedule.areas[area].name}[${rank}][${chunk}]`;

/**
 * Names the lines that some moves come from, such as "ring.coll:7 and 10".
 * @param {number[]} shown
 * @returns {string}
 */
export function originNames(shown) {
  const all = [...new Set(shown.flatMap(originsOf))].sort((a, b) => a - b);
  const lines = new Map(
    all.map((at) => schedule.origins[at]).map((one) => [`${one.file}:${one.line}`, one]),
  );
  const name = ([whole, { file, line }], at, list) =>
    list[at - 1]?.[1].file === file ? String(line) : whole;
  return listFormat.format([...lines].map(name));
}

/**
 * @param {number} step
 * @returns {string}
 */
export function stepName(step) {
  const lane = steps.lane[step];
  return `rank ${rankOf(step)}, lane ${lanes.id[lane]}, step ${step - lanes.firstStep[lane]}`;
}

/**
 * Names the first few items. A button such as "4 more" then shows the rest.
 * @param {number[]} items
 * @param {(item: number) => string} name
 * @param {string} separator
 * @param {number[]} [preferred] the items to name, if not the first ones
 * @returns {HTMLElement}
 */
export function some(items, name, separator, preferred = items) {
  const names = preferred.slice(0, LISTED).map(name);
  const list = element("span", {}, names.join(separator));
  if (items.length > names.length) {
    const onclick = () => {
      Object.assign(list, { textContent: items.map(name).join(separator), tabIndex: -1 }).focus();
    };
    const label = `${figure(items.length - names.length)} more`;
    list.append(separator, element("button", { className: "expand", onclick }, label));
  }
  return list;
}

/**
 * Such as "scratch[0][1] + input[0][2] → scratch[1][1]".
 * @param {number} move
 * @param {Uint8Array} [marked] the accesses to prefer where there are too many to name
 * @returns {HTMLElement}
 */
export function route(move, marked) {
  const name = (at) => placeName(accesses.area[at], accesses.rank[at], accesses.chunk[at]);
  const side = (all, separator) => {
    const preferred = all.length > LISTED && marked ? all.filter((at) => marked[at]) : [];
    return some(all, name, separator, preferred.length ? preferred : all);
  };
  const hasFormula = moves.hasFormula[move];
  const from = side(range(moves.firstAccess[move], firstWrite(move)), hasFormula ? ", " : " + ");
  const to = side(range(firstWrite(move), moves.firstAccess[move + 1]), ", ");
  const note = moves.isMulticast[move] ? " (multicast)" : "";
  return element("span", {}, hasFormula ? "a formula of " : "", from, " → ", to, note);
}

/**
 * @param {number} step
 * @param {string} separator
 * @returns {HTMLElement} sentences on its time, its waits and its signals
 */
export function stepFacts(step, separator) {
  const [awaited, signalled] = [awaitedBy(step), signalledBy(step)];
  const time = `Takes ${durationOf(step)}, ${timeSpan(steps.start[step], steps.end[step])}.`;
  const facts = element("span", {}, time);
  if (schedule.criticalPath.includes(step)) facts.append(separator, "On the critical path.");
  if (awaited.length) facts.append(separator, "Waits for ", some(awaited, stepName, "; "), ".");
  const rankName = (rank) => `rank ${rank}`;
  if (signalled.length) facts.append(separator, "Signals ", some(signalled, rankName, ", "), ".");
  return facts;
}
