// Shows how much each rank sends to each other rank, as a picture for a few ranks or as a matrix
// for any number.

import { ACCENT, IDLE, NETWORK, pixel } from "colours";
import { byId, withTooltip } from "dom";
import { onFocus, pairFocus, setFocus } from "focus";
import { Grid } from "grid";
import { withKeys, within } from "keys";
import { drawPicture } from "picture";
import { areFar, domainCount, endsOf, pairOf, range, ranks, schedule, traffic } from "schedule";
import { counted, figure } from "words";

const MOST_PICTURED = 16;
const MOST_CIRCLED = 16;
const SHADES = 16;

const picture = byId("picture");
const linked =
  schedule.links && new Set(schedule.links.flatMap(([a, b]) => [pairOf(a, b), pairOf(b, a)]));

/** The traffic of the focus, or all of it. */
let shown = traffic;
let isPictured = ranks <= MOST_PICTURED;

/** @type {(colour: string) => number[]} from the least traffic to the most */
const shadesOf = (colour) =>
  range(0, SHADES + 1).map((shade) => pixel(colour, 0.45 + (0.55 * shade) / SHADES));
const [nearShades, farShades] = [shadesOf(ACCENT), shadesOf(NETWORK)];

/** @returns {[number, number]} the fewest and the most chunks of a pair that is shown */
function extremes() {
  let [fewest, most] = [Infinity, 0];
  for (const chunks of shown.values()) {
    [fewest, most] = [Math.min(fewest, chunks), Math.max(most, chunks)];
  }
  return [fewest, most];
}

/** @param {import("grid").Fill} fill */
function paintMatrix(fill) {
  const [link, dimmed] = [pixel(IDLE, 0.7), pixel(ACCENT, 0.2)];
  for (const pair of linked ?? []) fill(...endsOf(pair), link);
  if (shown !== traffic) for (const pair of traffic.keys()) fill(...endsOf(pair), dimmed);
  const [, most] = extremes();
  for (const [pair, chunks] of shown) {
    const [from, to] = endsOf(pair);
    const shades = areFar(from, to) ? farShades : nearShades;
    fill(from, to, shades[Math.round((SHADES * chunks) / most)], String(chunks));
  }
}

/**
 * @param {number} from
 * @param {number} to
 * @returns {string}
 */
function describe(from, to) {
  const pair = pairOf(from, to);
  const name = (rank) =>
    `rank ${rank}${domainCount > 1 ? ` (domain ${schedule.domains[rank]})` : ""}`;
  const part = shown === traffic ? "" : `${figure(shown.get(pair) ?? 0)} of `;
  const isUnlinked = linked && from !== to && !linked.has(pair);
  const amount = isUnlinked ? "no link" : part + counted(traffic.get(pair) ?? 0, "chunk");
  return `${name(from)} → ${name(to)}: ${amount}`;
}

/** @type {(from: number, to: number) => void} */
const choose = (from, to) => setFocus(pairFocus(from, to));

const matrix = new Grid(byId("matrix"), {
  rows: ranks,
  columns: ranks,
  rowTitle: "from rank",
  columnTitle: "to rank",
  paint: paintMatrix,
  notable: () => (shown.size <= MOST_CIRCLED ? [...shown.keys()].map(endsOf) : []),
  describe,
  choose,
});

/** @returns {string} */
function caption() {
  if (!shown.size) return "Nothing goes between ranks";
  const [fewest, most] = extremes();
  const amount = `${fewest < most ? `${figure(fewest)} to ` : ""}${counted(most, "chunk")}`;
  const legend = domainCount > 1 ? "; orange: network" : "";
  return `${counted(shown.size, "pair")} with ${amount}${shown.size > 1 ? " each" : ""}${legend}`;
}

function draw() {
  picture.toggleAttribute("hidden", !isPictured);
  byId("matrix").hidden = isPictured;
  byId("topology-switch").textContent = isPictured ? "Matrix" : "Picture";
  byId("traffic").textContent = caption();
  if (isPictured) drawPicture(picture, shown);
  else matrix.redraw();
}

/** @type {(event: MouseEvent, action: (from: number, to: number) => any) => any} */
function withArrow(event, action) {
  const flow = event.target.closest(".flow");
  return flow && action(...endsOf(Number(flow.dataset.pair)));
}

const links = linked ? counted(schedule.links.length, "link") : "all pairs linked";
byId("machine").textContent = `${counted(domainCount, "domain")}, ${links}`;
byId("topology-switch").hidden = !isPictured;
byId("topology-switch").onclick = () => {
  isPictured = !isPictured;
  draw();
};
picture.onclick = (event) => withArrow(event, choose);
withTooltip(picture, (event) => withArrow(event, describe));
const pairs = [...traffic.keys()].sort((a, b) => a - b);
let cursor = -1;
/** @param {number} change how many arrows further the keyboard's choice is */
function chooseArrow(change) {
  cursor = within(cursor + change, pairs.length);
  if (pairs.length) choose(...endsOf(pairs[cursor]));
}
withKeys(picture, {
  move: (down, across) => chooseArrow(down + across),
  choose: () => chooseArrow(0),
});
new ResizeObserver(draw).observe(picture.parentElement);
onFocus((focus) => {
  shown = focus?.traffic ?? traffic;
  draw();
});
