// What a scenario of `report.rs` can do to a page. It is appended to the page, and as a classic
// script it runs before the page's own modules, so it sees their errors too.

const errors = [];
addEventListener("error", (event) => errors.push(event.message), true);
addEventListener("unhandledrejection", (event) => errors.push(String(event.reason)));
addEventListener("securitypolicyviolation", (event) => errors.push(event.blockedURI));

/** @type {() => Promise<void>} waits until the canvases are drawn */
async function settle() {
  // A canvas is drawn in the frame after the one in which it gets its size.
  for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
}

/** @type {(selector: string) => string[]} */
const texts = (selector) => [...document.querySelectorAll(selector)].map((one) => one.textContent);

/** @type {(selector: string) => string} */
const text = (selector) => texts(selector)[0];

/**
 * Sends mouse events to whatever is on top at a point, so a covered target is missed as a user
 * would miss it.
 * @param {string[]} types
 * @param {string} selector
 * @param {[number, number]} [point] within that element, by default its middle
 * @param {object} [options]
 */
async function mouse(types, selector, point, options) {
  const box = document.querySelector(selector).getBoundingClientRect();
  const [x, y] = point ?? [box.width / 2, box.height / 2];
  const at = { clientX: box.left + x, clientY: box.top + y };
  for (const type of types) {
    const Kind = type === "wheel" ? WheelEvent : PointerEvent;
    const event = new Kind(type, { bubbles: true, pointerId: 1, ...at, ...options });
    document.elementFromPoint(at.clientX, at.clientY).dispatchEvent(event);
  }
  await settle();
}

/** @type {(selector: string, point?: [number, number]) => Promise<void>} */
const click = (selector, point) => mouse(["pointerdown", "pointerup", "click"], selector, point);

const KEY_CODES = { Tab: 9, Enter: 13, ArrowLeft: 37, ArrowUp: 38, ArrowRight: 39, ArrowDown: 40 };

/** The test calls this when it has pressed a key. */
let resume;

/**
 * Has the browser press keys, so that they do all that they do for a user.
 * @param {...string} keys such as "Tab", "7" or "Control+f"
 */
async function press(...keys) {
  for (const name of keys) {
    const [key, held] = name.split("+").reverse();
    const modifiers = { Control: 2, Shift: 8 }[held] ?? 0;
    const text = key === "Enter" ? "\r" : key.length === 1 && !held ? key : "";
    const windowsVirtualKeyCode = KEY_CODES[key] ?? key.toUpperCase().charCodeAt(0);
    const event = { key, text, modifiers, windowsVirtualKeyCode };
    await new Promise((resolve) => {
      resume = resolve;
      tellTest(JSON.stringify({ keyEvents: ["keyDown", "keyUp"].map((type) => ({ type, ...event })) }));
    });
  }
  await settle();
}

/** @param {string} selector presses Tab until the keyboard's focus is on such an element */
async function tabTo(selector) {
  for (let presses = 0; !document.activeElement.matches(selector); presses++) {
    if (presses > 50) throw new Error(`Tab does not reach ${selector}`);
    await press("Tab");
  }
}

/** @returns {object} for each line that can be selected, the chunks that it sends */
const sentByLine = () =>
  Object.fromEntries(
    [...document.querySelectorAll(".line.moves")].map((line) => [
      `${line.parentElement.firstChild.textContent}:${line.firstChild.textContent}`,
      Number(line.lastChild.textContent.replaceAll(",", "")),
    ]),
  );

/** @type {(buffer: string, rank: number, chunk: number) => Promise<void>} */
const clickChunk = async (buffer, rank, chunk) =>
  click(`#${buffer}`, (await import("chunks")).grids[buffer].centreOf(rank, chunk));

/** @type {(rank: number, step: number) => Promise<[number, number]>} in the rank's first lane */
async function stepPoint(rank, step) {
  const [{ lanes }, { barOf }] = [await import("schedule"), await import("plot")];
  const { x, y, width, height } = barOf(lanes.firstStep[lanes.rank.indexOf(rank)] + step);
  return [x + width / 2, y + height / 2];
}

/** @type {() => number} how many pixels of the timeline have the critical path's colour */
function redPixels() {
  const canvas = document.querySelector("#timeline");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((red, at) => at % 4 === 0 && red > 200 && data[at + 1] < 50).length;
}

/** @returns {object} what the panels say of the selection */
const panels = () => ({
  title: text("#details-title"),
  summary: text("#details-summary"),
  steps: texts("#details a"),
  routes: texts("#details .route"),
  origins: texts("#details .origin"),
  lines: texts(".line.lit .number"),
  arrows: texts("#picture .flow:not(.dim) text"),
  traffic: text("#traffic"),
});

/**
 * Runs a scenario, and tells the test its result.
 * @param {() => Promise<any>} scenario
 */
function play(scenario) {
  addEventListener("DOMContentLoaded", async () => {
    const result = await import("main")
      .then(settle)
      .then(scenario)
      .catch((error) => errors.push(error.stack));
    tellTest(JSON.stringify({ result, errors }));
  });
}
