// Relates moves to the lines of the program. An *origin* is a line as one chain of calls reaches it,
// and a line is responsible for its own origins and for all that they call.

import { accesses, hopOf, moves, schedule } from "schedule";

/**
 * @typedef {object} Line
 * @property {string} file
 * @property {number} number
 * @property {Set<number>} origins those for which the line is responsible
 * @property {number} sent the chunks that these send between ranks
 */

/** @type {Map<string, Map<number, Line>>} the lines that have an origin, by file and number */
export const files = new Map(schedule.sources.map(({ name }) => [name, new Map()]));

/** @type {Line[][]} for each origin, its own line and then those of its callers */
export const linesOf = [];

schedule.origins.forEach(({ file, line: number, caller }, origin) => {
  const lines = files.get(file) ?? new Map();
  const line = lines.get(number) ?? { file, number, origins: new Set(), sent: 0 };
  files.set(file, lines.set(number, line));
  linesOf[origin] = [...new Set([line, ...(linesOf[caller] ?? [])])];
  for (const responsible of linesOf[origin]) responsible.origins.add(origin);
});

const sentBy = new Uint32Array(schedule.origins.length);
accesses.origin.forEach((origin, access) => hopOf(access) >= 0 && sentBy[origin]++);
sentBy.forEach((sent, origin) => linesOf[origin].forEach((line) => (line.sent += sent)));

/** @type {(move: number) => number[]} all origins whose work a move does, with its own first */
export function originsOf(move) {
  const [first, end] = [moves.firstOtherOrigin[move], moves.firstOtherOrigin[move + 1]];
  return [moves.origin[move], ...schedule.otherOrigins.slice(first, end)];
}

/** @type {(move: number, line: Line) => boolean} */
export function comesFrom(move, { origins }) {
  for (let at = moves.firstOtherOrigin[move]; at < moves.firstOtherOrigin[move + 1]; at++) {
    if (origins.has(schedule.otherOrigins[at])) return true;
  }
  return origins.has(moves.origin[move]);
}
