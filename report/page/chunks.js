// Shows the input and output chunks of all ranks. Clicking a chunk selects the moves that carry it,
// and highlights the chunks at which those moves start and end.

import { ACCENT, CRITICAL, pixel } from "colours";
import { byId } from "dom";
import { chunkFocus, onFocus, setFocus } from "focus";
import { Grid } from "grid";
import { INPUT, OUTPUT, accesses, range, ranks, schedule, writers } from "schedule";
import { placeName } from "words";

const { fault } = schedule;

/**
 * @param {number} area
 * @param {number[]} ends the accesses with which data starts or ends in that area
 * @param {string} hint what a click shows
 * @returns {Grid}
 */
function chunkGrid(area, ends, hint) {
  const { name, chunks } = schedule.areas[area];
  const [used, lit] = [pixel(ACCENT, 0.2), pixel(ACCENT)];
  let chosen = [];
  const grid = new Grid(byId(name), {
    rows: ranks,
    columns: chunks,
    rowTitle: "rank",
    columnTitle: `${name} chunk`,
    paint(fill) {
      for (const at of ends) fill(accesses.rank[at], accesses.chunk[at], used);
      for (const at of chosen) fill(accesses.rank[at], accesses.chunk[at], lit);
      if (area === OUTPUT && fault) fill(fault.rank, fault.chunk, pixel(CRITICAL));
    },
    notable: () =>
      chosen.length === 1 ? [[accesses.rank[chosen[0]], accesses.chunk[chosen[0]]]] : [],
    describe: (rank, chunk) => `${placeName(area, rank, chunk)}: select it to see ${hint}`,
    choose: (rank, chunk) => setFocus(chunkFocus(area, rank, chunk)),
  });
  onFocus((focus) => {
    chosen = focus ? ends.filter((access) => focus.marked[access]) : [];
    grid.redraw();
  });
  return grid;
}

const inputReads = range(0, writers.length).filter((access) => accesses.area[access] === INPUT);

export const grids = {
  input: chunkGrid(INPUT, inputReads, "where it goes"),
  output: chunkGrid(OUTPUT, schedule.results, "what made it"),
};

// With hundreds of ranks a cell is smaller than a pixel, so a chunk can also be typed.
const form = byId("follow");
const { buffer, rank, chunk } = form.elements;
const chosenArea = () => (buffer.value === "input" ? INPUT : OUTPUT);
rank.max = ranks - 1;
buffer.onchange = () => (chunk.max = schedule.areas[chosenArea()].chunks - 1);
buffer.onchange();
form.onsubmit = (event) => {
  event.preventDefault();
  setFocus(chunkFocus(chosenArea(), rank.valueAsNumber, chunk.valueAsNumber));
};
