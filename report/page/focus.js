// The *focus* is the part of the schedule that the user has selected. Panels share a selection only
// through this module: one panel sets the focus, and every panel draws it.

import { comesFrom, linesOf, originsOf } from "lines";
import { INPUT, accesses, moves, movesInOrder, schedule, steps, writers } from "schedule";
import { awaitedBy, firstWrite, hopOf, movesOf, pairOf, rankOf, stepOf, trafficOf } from "schedule";
import { counted, placeName, stepFacts, stepName, timeSpan } from "words";

/**
 * @typedef {object} Focus
 * @property {string} title
 * @property {Node | string} summary
 * @property {number[]} moves in order of time
 * @property {Uint8Array} marked for each access, whether it is part of the focus
 * @property {Map<number, number>} traffic the chunks that it sends between each pair
 * @property {[number, number][]} arrows the pairs of steps to join on the timeline
 * @property {import("lines").Line[]} lines those that ask for its accesses
 * @property {number} [step] the step, if it is about one
 * @property {import("lines").Line} [line] the line, if it is about one
 */

/** @type {((focus: Focus | null) => void)[]} */
const listeners = [];

/**
 * Calls `listener` now, and whenever the focus changes.
 * @param {(focus: Focus | null) => void} listener
 */
export function onFocus(listener) {
  listeners.push(listener);
  listener(null);
}

/** @param {Focus | null} focus */
export function setFocus(focus) {
  for (const listener of listeners) listener(focus);
}

/**
 * @param {string} title
 * @param {number[]} chosen moves, in order of time
 * @param {Uint8Array} marked
 * @returns {Focus}
 */
function focusOn(title, chosen, marked) {
  const traffic = trafficOf(marked);
  const sent = [...traffic.values()].reduce((sum, chunks) => sum + chunks, 0);
  const end = chosen.reduce((latest, move) => Math.max(latest, steps.end[moves.step[move]]), 0);
  const summary = chosen.length
    ? `${counted(chosen.length, "move")}, with ${counted(sent, "chunk")} sent between ranks, ` +
      `${timeSpan(steps.start[moves.step[chosen[0]]], end)}.`
    : "No move touches it.";
  const origins = new Set();
  for (let at = 0; at < marked.length; at++) if (marked[at]) origins.add(accesses.origin[at]);
  return { title, summary, moves: chosen, marked, traffic, arrows: [], lines: linesOfAll(origins) };
}

/** @type {(origins: Set<number>) => import("lines").Line[]} */
const linesOfAll = (origins) => [...origins].flatMap((origin) => linesOf[origin]);

/**
 * @param {string} title
 * @param {number[]} chosen moves, all of whose accesses count
 * @returns {Focus}
 */
function wholeMoves(title, chosen) {
  const marked = new Uint8Array(writers.length);
  for (const move of chosen) marked.fill(1, moves.firstAccess[move], moves.firstAccess[move + 1]);
  const lines = linesOfAll(new Set(chosen.flatMap(originsOf)));
  return { ...focusOn(title, chosen, marked), lines };
}

/** @type {(step: number) => Focus} */
export const stepFocus = (step) => ({
  ...wholeMoves(`Step: ${stepName(step)}`, movesOf(step)),
  summary: stepFacts(step, " "),
  arrows: awaitedBy(step).map((awaited) => [awaited, step]),
  step,
});

/** @type {(rank: number) => Focus} */
export const rankFocus = (rank) =>
  wholeMoves(
    `Moves of rank ${rank}`,
    movesInOrder.filter((move) => rankOf(moves.step[move]) === rank),
  );

/**
 * Selects the accesses for which a line asks, itself or through what it calls.
 * @param {import("lines").Line} line
 * @returns {Focus}
 */
export function lineFocus(line) {
  const chosen = movesInOrder.filter((move) => comesFrom(move, line));
  const marked = Uint8Array.from(accesses.origin, (origin) => line.origins.has(origin));
  const focus = focusOn(`Moves of ${line.file}:${line.number}`, chosen, marked);
  if (!chosen.length) {
    focus.summary =
      "This line needs no move. It copies within a rank, or its result reaches no output.";
  }
  return { ...focus, line, lines: [line, ...focus.lines] };
}

/**
 * @param {number} from
 * @param {number} to
 * @returns {Focus}
 */
export function pairFocus(from, to) {
  const marked = new Uint8Array(writers.length);
  const pair = pairOf(from, to);
  for (let access = 0; access < marked.length; access++) marked[access] = hopOf(access) === pair;
  return focusOn(`From rank ${from} to rank ${to}`, movesWith(marked), marked);
}

/**
 * @param {Uint8Array} marked
 * @returns {number[]} the moves that have a marked access, in order of time
 */
function movesWith(marked) {
  const isChosen = new Uint8Array(moves.step.length);
  for (let access = 0; access < marked.length; access++) {
    if (marked[access]) isChosen[accesses.move[access]] = 1;
  }
  return movesInOrder.filter((move) => isChosen[move]);
}

/**
 * Follows an input chunk forwards, marking its reads and every access that depends on them.
 * @param {(access: number) => boolean} isChunk
 * @returns {Uint8Array}
 */
function forward(isChunk) {
  const marked = new Uint8Array(writers.length);
  for (const move of movesInOrder) {
    let isReached = false;
    for (let read = moves.firstAccess[move]; read < firstWrite(move); read++) {
      marked[read] = writers[read] < 0 ? isChunk(read) : marked[writers[read]];
      isReached ||= marked[read];
    }
    if (isReached) marked.fill(1, firstWrite(move), moves.firstAccess[move + 1]);
  }
  return marked;
}

/**
 * Follows an output chunk backwards, marking its last write and every access that led to it.
 * @param {(access: number) => boolean} isChunk
 * @returns {Uint8Array}
 */
function backward(isChunk) {
  const marked = new Uint8Array(writers.length);
  const pending = schedule.results.filter(isChunk);
  while (pending.length) {
    const write = pending.pop();
    const move = accesses.move[write];
    marked[write] = 1;
    for (let read = moves.firstAccess[move]; read < firstWrite(move) && !marked[read]; read++) {
      marked[read] = 1;
      if (writers[read] >= 0) pending.push(writers[read]);
    }
  }
  return marked;
}

/**
 * Selects every move that carries an input chunk, or that contributes to an output chunk.
 * @param {number} area
 * @param {number} rank
 * @param {number} chunk
 * @returns {Focus}
 */
export function chunkFocus(area, rank, chunk) {
  const isChunk = (at) =>
    accesses.area[at] === area && accesses.rank[at] === rank && accesses.chunk[at] === chunk;
  const name = placeName(area, rank, chunk);
  const title = area === INPUT ? `Where ${name} goes` : `What made ${name}`;
  const marked = area === INPUT ? forward(isChunk) : backward(isChunk);
  const arrows = [];
  for (let read = 0; read < marked.length; read++) {
    if (marked[read] && writers[read] >= 0) arrows.push([stepOf(writers[read]), stepOf(read)]);
  }
  return { ...focusOn(title, movesWith(marked), marked), arrows };
}
