// Draws the timeline: a row for each lane and a bar for each step, with the critical path and the
// focus on top.

import { CRITICAL, IDLE, INK, RULE, WASH, originColours, pixel } from "colours";
import { byId } from "dom";
import { comesFrom } from "lines";
import { Painter, roundInterval } from "painter";
import { barHeight, barOf, forStepsInView, hasManyLanes, lanesInView } from "plot";
import { layOut, rows, ticks, time } from "plot";
import { domainCount, lanes, moves, ranks, schedule, steps } from "schedule";

/** More arrows than this hide the bars, and take too long to draw. */
const MOST_ARROWS = 2000;
const STRONG = originColours.map((colour) => pixel(colour));
const FAINT = originColours.map((colour) => pixel(colour, 0.22));

const painter = new Painter(byId("timeline"), draw);

const emphasis = {
  /** @type {import("focus").Focus | null} */
  focus: null,
  /** The source line under the pointer. Its moves are shown in place of the focus. */
  previewed: null,
  /** The step that was last shown from a list, or -1. */
  revealed: -1,
  showsPath: true,
};

/** @param {Partial<typeof emphasis>} [changes] */
export function redraw(changes) {
  Object.assign(emphasis, changes);
  painter.redraw();
}

/** @param {import("plot").Box} plot */
function paintBackground({ left, top, width, height }) {
  const [stripe, rule] = [pixel(WASH), pixel(RULE)];
  const [firstLane, endLane] = lanesInView();
  const isTall = rows.scale * (lanes.count / ranks) >= 4;
  for (let lane = firstLane; lane < endLane; lane++) {
    const rank = lanes.rank[lane];
    const group = domainCount > 1 ? schedule.domains[rank] : isTall ? rank : 0;
    if (group % 2) painter.box(left, rows.pixelOf(lane), width, rows.scale, stripe);
  }
  for (const tick of ticks()) painter.box(time.pixelOf(tick), top, 1, height, rule);
}

/**
 * Paints a box with a stripe for each line whose work the move does.
 * @param {number} move
 * @param {number[]} colours of each origin
 * @param {number} x
 * @param {number} y
 * @param {number} width
 * @param {number} height
 */
function paintMove(move, colours, x, y, width, height) {
  const [first, end] = [moves.firstOtherOrigin[move], moves.firstOtherOrigin[move + 1]];
  const stripe = height / (1 + end - first);
  painter.box(x, y, width, height, colours[moves.origin[move]]);
  for (let at = first; at < end; at++) {
    const colour = colours[schedule.otherOrigins[at]];
    painter.box(x, y + (1 + at - first) * stripe, width, stripe, colour);
  }
}

/** Paints a bar for each step. The bar is divided among the moves, coloured by source line. */
function paintSteps() {
  const { focus, previewed } = emphasis;
  const isDimmed = focus || previewed;
  const colours = isDimmed ? FAINT : STRONG;
  const idle = pixel(IDLE, isDimmed ? 0.3 : 1);
  forStepsInView((step) => {
    const { x, y, width, height } = barOf(step);
    const [first, end] = [steps.firstMove[step], steps.firstMove[step + 1]];
    if (first === end) painter.box(x, y, width, height, idle);
    const share = width / (end - first);
    for (let move = first; move < end; move++) {
      paintMove(move, colours, x + (move - first) * share, y, share + 0.01, height);
    }
  });

  let lastStep = -1;
  const highlight = (move) => {
    if (moves.step[move] === lastStep) return;
    lastStep = moves.step[move];
    const { x, y, width, height } = barOf(moves.step[move]);
    paintMove(move, STRONG, x, y, width, Math.max(height, 2));
  };
  if (previewed) {
    moves.step.forEach((_, move) => comesFrom(move, previewed) && highlight(move));
  } else {
    focus?.moves.forEach(highlight);
  }
}

/**
 * Joins the end of one step to the start of another, for each pair that is in view.
 * @param {[number, number][]} pairs
 * @param {string} colour
 * @param {number} thickness
 */
function drawArrows(pairs, colour, thickness) {
  const { context, width, height } = painter;
  const [lines, heads] = [new Path2D(), new Path2D()];
  let drawn = 0;
  for (const [from, to] of pairs) {
    const [tail, head] = [barOf(from), barOf(to)];
    const [x0, y0] = [tail.x + tail.width, tail.y + tail.height / 2];
    const [x1, y1] = [head.x, head.y + head.height / 2];
    if (x1 < 0 || x0 > width || Math.max(y0, y1) < 0 || Math.min(y0, y1) > height) continue;
    if (++drawn > MOST_ARROWS) return;
    lines.moveTo(x0, y0);
    lines.lineTo(x1, y1);
    if (head.height < 6 || Math.hypot(x1 - x0, y1 - y0) < 12) continue;
    const angle = Math.atan2(y1 - y0, x1 - x0);
    heads.moveTo(x1, y1);
    for (const side of [-0.42, 0.42]) {
      heads.lineTo(x1 - 8 * Math.cos(angle + side), y1 - 8 * Math.sin(angle + side));
    }
  }
  Object.assign(context, { strokeStyle: colour, fillStyle: colour, lineWidth: thickness });
  context.globalAlpha *= drawn > 200 && thickness < 2 ? 0.45 : 1;
  context.stroke(lines);
  context.fill(heads);
}

/** @type {(outlined: number[], colour: string, padding?: number) => void} */
function outline(outlined, colour, padding = 0) {
  const { context } = painter;
  Object.assign(context, { strokeStyle: colour, lineWidth: 2 });
  for (const step of outlined) {
    const { x, y, width, height } = barOf(step);
    context.strokeRect(x - padding, y - padding, width + 2 * padding, height + 2 * padding);
  }
}

const path = schedule.criticalPath;
const pathArrows = path.slice(1).map((step, at) => [path[at], step]);

/** @param {import("plot").Box} plot */
function drawOverlays({ left, top, width, height }) {
  const { context } = painter;
  const { focus, previewed, revealed, showsPath } = emphasis;
  context.save();
  context.beginPath();
  context.rect(left - 2, top - 2, width + 4, height + 4);
  context.clip();
  if (barHeight() >= 13 && time.scale >= 8) forStepsInView(labelStep);
  if (showsPath) {
    context.globalAlpha = focus || previewed ? 0.22 : 1;
    drawArrows(pathArrows, CRITICAL, 2);
    // Tiny outlines overlap, and together they would be more visible than the selection.
    if (context.globalAlpha === 1 || barHeight() >= 4) outline(path, CRITICAL);
    context.globalAlpha = 1;
  }
  if (focus && !previewed) drawArrows(focus.arrows, INK, 1.3);
  context.globalAlpha = 1;
  outline(
    [focus?.step ?? -1, revealed].filter((step) => step >= 0),
    INK,
    2,
  );
  context.restore();
}

/** @param {number} step */
function labelStep(step) {
  const { x, y, width, height } = barOf(step);
  const label = String(step - lanes.firstStep[steps.lane[step]]);
  if (width < 7 * label.length + 6) return;
  painter.text(label, x + width / 2, y + height / 2 + 1, "center", INK);
}

/** @param {import("plot").Box} plot */
function drawLabels({ left, top, height }) {
  for (const tick of ticks()) {
    painter.text(String(tick / 1000), time.pixelOf(tick), top + height + 13, "center");
  }
  const namesLanes = hasManyLanes && rows.scale >= 12;
  const rankInterval = roundInterval(18 / (rows.scale * (lanes.count / ranks)));
  const [firstLane, endLane] = lanesInView();
  for (let lane = firstLane; lane < endLane; lane++) {
    const [rank, id, y] = [lanes.rank[lane], lanes.id[lane], rows.pixelOf(lane + 0.5)];
    const isNamed = namesLanes || (id === 0 && rank % rankInterval === 0);
    if (!isNamed || y < top || y > top + height) continue;
    painter.text(`rank ${rank}${namesLanes ? `, lane ${id}` : ""}`, left - 8, y, "right");
  }
}

function draw() {
  const plot = layOut(painter);
  painter.begin(plot, () => {
    paintBackground(plot);
    paintSteps();
  });
  drawOverlays(plot);
  drawLabels(plot);
}
