// Fills in the page's header with the verifier's result, the call's time and the schedule's key
// numbers.

import { byId, element } from "dom";
import { INPUT, OUTPUT, areFar, endsOf, lanes, moves, ranks } from "schedule";
import { domainCount, schedule, traffic } from "schedule";
import { counted, figure } from "words";

/**
 * @param {(from: number, to: number) => boolean} isCounted
 * @returns {number} the most chunks that one rank sends
 */
function mostSent(isCounted) {
  const sent = new Array(ranks).fill(0);
  for (const [pair, chunks] of traffic) {
    const [from, to] = endsOf(pair);
    if (isCounted(from, to)) sent[from] += chunks;
  }
  return Math.max(...sent);
}

const longestLane = lanes.rank.reduce(
  (most, _, lane) => Math.max(most, lanes.firstStep[lane + 1] - lanes.firstStep[lane]),
  0,
);
const scratch = schedule.areas
  .filter((_, area) => area !== INPUT && area !== OUTPUT)
  .reduce((sum, area) => sum + area.chunks, 0);

const figures = [
  ["lanes", lanes.count, "Of all ranks"],
  ["steps a lane", longestLane, "In the longest lane"],
  ["critical steps", schedule.criticalPath.length, "The steps on the critical path"],
  ["moves", moves.step.length, "Of all ranks, in one tile"],
  ["input chunks", schedule.areas[INPUT].chunks, "Of one rank"],
  ["chunks a rank sends", mostSent(() => true), "The most that one rank sends"],
  domainCount > 1 && [
    "of them by network",
    mostSent(areFar),
    "The most that one rank sends by network",
  ],
  ["scratch chunks", scratch, "Of one rank, for one tile"],
].filter(Boolean);

const root = schedule.root === null ? "" : ` with root ${schedule.root}`;
document.title = `${schedule.name} · Hocket`;
byId("name").textContent = schedule.name;
const subject = `${schedule.collective} on ${counted(ranks, "rank")}${root}`;
const { fault, call } = schedule;
byId("verdict").textContent = fault
  ? `✗ A wrong ${subject}. The page shows what the program does as it is written.`
  : `✓ A correct ${subject}: right result, no deadlock, no race, in bounds`;
document.body.classList.toggle("wrong", Boolean(fault));
Object.assign(byId("fault"), { hidden: !fault, textContent: fault?.message ?? "" });

/** @type {(usage: [string, number]) => string} */
const busy = ([name, share]) => `${name}, ${(100 * share).toFixed(1)}% of the time`;
byId("answers").hidden = Boolean(fault);
byId("total").textContent = `${call.timeUs.toFixed(2)} µs`;
byId("call").textContent = `for ${call.size} on ${call.machine}, simulated.`;
byId("busiest").textContent = call.busiestLink ? busy(call.busiestLink) : "none";
byId("bottleneck").textContent = busy(call.bottleneck);

for (const [name, value, title] of figures) {
  const parts = [element("dt", {}, name), element("dd", {}, figure(value))];
  byId("figures").append(element("div", { title }, ...parts));
}
