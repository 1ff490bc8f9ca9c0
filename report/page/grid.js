// Draws a table of coloured cells on a canvas. The pointer or the keyboard can choose a cell.

import { INK, RULE, pixel } from "colours";
import { pointOf, showTooltip, withTooltip } from "dom";
import { withKeys, within } from "keys";
import { Painter, roundInterval } from "painter";

const MARGIN = { left: 46, top: 40, right: 12, bottom: 10 };
const LARGEST_CELL = 48;

/** @typedef {(row: number, column: number, colour: number, text?: string) => void} Fill */

/**
 * @typedef {object} Table
 * @property {number} rows
 * @property {number} columns
 * @property {string} rowTitle
 * @property {string} columnTitle
 * @property {(fill: Fill) => void} paint fills the cells that are not blank
 * @property {() => [number, number][]} notable the cells to circle if they are tiny
 * @property {(row: number, column: number) => string} describe
 * @property {(row: number, column: number) => void} choose
 */

export class Grid {
  /** The cell that the keyboard would choose. */
  #cursor = [0, 0];

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {Table} table
   */
  constructor(canvas, table) {
    this.table = table;
    this.painter = new Painter(canvas, () => this.#draw());
    withTooltip(canvas, (event) => {
      const cell = this.#cellAt(...pointOf(event));
      return cell && table.describe(...cell);
    });
    canvas.addEventListener("click", (event) => {
      const cell = this.#cellAt(...pointOf(event));
      if (cell) table.choose(...(this.#cursor = cell));
    });
    canvas.tabIndex = 0;
    canvas.onfocus = canvas.onblur = () => this.redraw();
    withKeys(canvas, {
      move: (down, across) => this.#moveCursor(down, across),
      choose: () => table.choose(...this.#cursor),
    });
  }

  /** @type {(down: number, across: number) => void} */
  #moveCursor(down, across) {
    const { rows, columns, describe } = this.table;
    const [row, column] = this.#cursor;
    this.#cursor = [within(row + down, rows), within(column + across, columns)];
    const box = this.painter.canvas.getBoundingClientRect();
    const [x, y] = this.centreOf(...this.#cursor);
    showTooltip(describe(...this.#cursor), box.left + x, box.top + y);
    this.redraw();
  }

  redraw() {
    this.painter.redraw();
  }

  /** @type {(row: number, column: number) => [number, number]} the middle of a cell */
  centreOf(row, column) {
    const { left, top, across, down } = this.#layout();
    return [left + (column + 0.5) * across, top + (row + 0.5) * down];
  }

  /** @returns {object} the box that holds all cells, and one cell's size `across` and `down` */
  #layout() {
    const { rows, columns } = this.table;
    const room = this.painter.width - MARGIN.left - MARGIN.right;
    const width = Math.min(room, columns * LARGEST_CELL);
    const height = Math.min(this.painter.height - MARGIN.top - MARGIN.bottom, rows * LARGEST_CELL);
    const left = MARGIN.left + Math.floor((room - width) / 2);
    return { left, top: MARGIN.top, width, height, across: width / columns, down: height / rows };
  }

  /** @type {(x: number, y: number) => [number, number] | null} */
  #cellAt(x, y) {
    const { left, top, across, down } = this.#layout();
    const [row, column] = [Math.floor((y - top) / down), Math.floor((x - left) / across)];
    const isInside =
      row >= 0 && row < this.table.rows && column >= 0 && column < this.table.columns;
    return isInside ? [row, column] : null;
  }

  #draw() {
    const { painter, table } = this;
    const layout = this.#layout();
    const { left, top, width, height, across, down } = layout;
    const [blank, white] = [pixel(RULE, 0.7), pixel(RULE, 0)];
    const texts = [];
    painter.begin(layout, () => {
      painter.box(left, top, width, height, blank);
      table.paint((row, column, colour, text) => {
        // A cell is at least two pixels wide, so that it stays visible among thousands.
        const [x, y] = [left + column * across, top + row * down];
        painter.box(x, y, Math.max(across, 2), Math.max(down, 2), colour);
        if (text && across > 7 * text.length + 4 && down > 13) texts.push([text, row, column]);
      });
      for (let row = 1; down > 5 && row < table.rows; row++) {
        painter.box(left, top + row * down, width, 1, white);
      }
      for (let column = 1; across > 5 && column < table.columns; column++) {
        painter.box(left + column * across, top, 1, height, white);
      }
    });
    for (const [text, ...cell] of texts) {
      painter.text(text, ...this.centreOf(...cell), "center", "white");
    }
    for (const cell of Math.min(across, down) < 5 ? table.notable() : []) {
      painter.context.beginPath();
      painter.context.arc(...this.centreOf(...cell), 7, 0, 2 * Math.PI);
      painter.context.stroke();
    }
    if (painter.canvas.matches(":focus-visible")) {
      const [x, y] = this.centreOf(...this.#cursor);
      const [wide, high] = [Math.max(across, 6), Math.max(down, 6)];
      Object.assign(painter.context, { strokeStyle: INK, lineWidth: 2 });
      painter.context.strokeRect(x - wide / 2, y - high / 2, wide, high);
    }
    this.#drawLabels(layout);
  }

  /** @param {object} layout */
  #drawLabels({ left, top, width, height, across, down }) {
    const { painter, table } = this;
    const columnInterval = roundInterval((8 + 7 * String(table.columns).length) / across);
    for (let column = 0; column < table.columns; column += columnInterval) {
      painter.text(String(column), left + (column + 0.5) * across, top - 9, "center");
    }
    for (let row = 0; row < table.rows; row += roundInterval(22 / down)) {
      painter.text(String(row), left - 5, top + (row + 0.5) * down, "right");
    }
    painter.text(table.columnTitle, left + width / 2, top - 25, "center", INK);
    painter.context.rotate(-Math.PI / 2);
    painter.text(table.rowTitle, -top - height / 2, left - 34, "center", INK);
  }
}
