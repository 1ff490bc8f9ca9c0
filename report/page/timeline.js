// Handles pointing, clicking, zooming, dragging and the keyboard on the timeline.

import { byId, pointOf, withTooltip } from "dom";
import { redraw } from "drawing";
import { onFocus, rankFocus, setFocus, stepFocus } from "focus";
import { withKeys } from "keys";
import { layOut, rows, stepAt, time } from "plot";
import { lanes, movesOf, range, ranks, schedule, steps } from "schedule";
import { hoverMoves, onLineHover } from "source";
import { enablePanAndZoom } from "viewport";
import { counted, originNames, route, some, stepFacts, stepName } from "words";

const canvas = byId("timeline");

/**
 * Brings a step to the middle, large enough to see.
 * @param {number} step
 */
export function reveal(step) {
  const length = Math.max(steps.end[step] - steps.start[step], 1);
  time.centre((steps.start[step] + steps.end[step]) / 2, 30 / length);
  rows.centre(steps.lane[step] + 0.5, 20);
  redraw({ revealed: step });
}

/** @param {number} factor */
function zoom(factor) {
  time.zoom(factor);
  rows.zoom(factor);
  redraw();
}

/**
 * Finds a step's neighbour: the next step of its lane, or the step of the next lane that starts at
 * the nearest time.
 * @param {number} step
 * @param {number} down
 * @param {number} across
 * @returns {number} the step itself if it is the last in that direction
 */
function neighbour(step, down, across) {
  if (across) return steps.lane[step + across] === steps.lane[step] ? step + across : step;
  const own = steps.lane[step];
  const lane = steps.lane[down > 0 ? lanes.firstStep[own + 1] : lanes.firstStep[own] - 1];
  if (lane === undefined) return step;
  const distance = (other) => Math.abs(steps.start[other] - steps.start[step]);
  const candidates = range(lanes.firstStep[lane], lanes.firstStep[lane + 1]);
  return candidates.reduce((best, other) => (distance(other) < distance(best) ? other : best));
}

/** The step from which the arrow keys go on. */
let cursor = 0;

/** @param {number} step */
function choose(step) {
  setFocus(stepFocus(step));
  reveal(step);
}

if (steps.lane.length) {
  withKeys(canvas, {
    move: (down, across) => choose(neighbour(cursor, down, across)),
    choose: () => choose(cursor),
  });
}

const goTo = byId("go-to");
goTo.elements.rank.max = ranks - 1;
goTo.onsubmit = (event) => {
  event.preventDefault();
  const rank = goTo.elements.rank.valueAsNumber;
  const [first, last] = [lanes.rank.indexOf(rank), lanes.rank.lastIndexOf(rank)];
  setFocus(rankFocus(rank));
  if (first < 0) return;
  cursor = Math.min(lanes.firstStep[first], steps.lane.length - 1);
  rows.centre((first + last + 1) / 2, 20);
  redraw();
};

layOut(canvas.getBoundingClientRect());
const { tiles, blocks } = schedule.call;
byId("time-label").textContent =
  `Microseconds since the kernel started, simulated, not measured, on ${counted(blocks, "block")}` +
  (tiles > 1 ? `. This is the first of ${counted(tiles, "tile")}.` : ".");
byId("zoom-in").onclick = () => zoom(2);
byId("zoom-out").onclick = () => zoom(1 / 2);
byId("zoom-fit").onclick = () => {
  for (const axis of [time, rows]) axis.show(0, axis.total);
  redraw();
};
byId("show-path").onchange = (event) => redraw({ showsPath: event.target.checked });
enablePanAndZoom(canvas, time, rows, {
  moved: () => redraw(),
  clicked(x, y) {
    const step = stepAt(x, y);
    setFocus(step < 0 ? null : stepFocus(step));
  },
});
canvas.onpointerleave = () => hoverMoves([]);
withTooltip(canvas, (event) => {
  const step = stepAt(...pointOf(event));
  const own = step < 0 ? [] : movesOf(step);
  hoverMoves(own);
  if (step < 0) return null;
  const routes = some(own, (move) => `${route(move).textContent}  ${originNames([move])}`, "\n");
  const parts = [stepName(step), routes.textContent, stepFacts(step, "\n").textContent];
  return parts.filter(Boolean).join("\n");
});
onLineHover((previewed) => redraw({ previewed }));
onFocus((focus) => {
  cursor = focus?.step ?? cursor;
  redraw({ focus, revealed: -1 });
});
