// Lists the selected moves with their source lines, or the critical path if nothing is selected.

import { originColours } from "colours";
import { byId, element } from "dom";
import { onFocus, setFocus, stepFocus } from "focus";
import { duration, moves, movesOf, schedule, steps } from "schedule";
import { hoverMoves } from "source";
import { reveal } from "timeline";
import { counted, durationOf, figure, originNames, route, stepName, timeSpan } from "words";

/** The rows shown at a time. One source line can have 65,000 moves, which take seconds to list. */
const PAGE = 100;

/**
 * @param {number} step
 * @param {number[]} shown its moves that the row is about
 * @param {(Node | string)[]} text
 * @param {() => void} choose
 * @returns {HTMLElement}
 */
function row(step, shown, text, choose) {
  const link = element("a", { href: "#", title: "Show on the timeline" }, stepName(step));
  link.onclick = (event) => {
    event.preventDefault();
    choose();
    reveal(step);
  };
  const origin = moves.origin[shown[0]];
  const item = element(
    "li",
    { onpointerenter: () => hoverMoves(shown), onpointerleave: () => hoverMoves([]) },
    element("span", {}, link, ` takes ${durationOf(step)}`),
    element("span", { className: "origin" }, originNames(shown)),
    element("span", { className: "route" }, ...text),
  );
  if (shown.length) item.style.borderLeftColor = originColours[origin];
  return item;
}

/**
 * @param {number} step
 * @returns {HTMLElement}
 */
function stepRow(step) {
  const all = movesOf(step);
  const choose = () => setFocus(stepFocus(step));
  const label = counted(all.length - 1, "more move");
  const more = element("button", { className: "expand", onclick: choose }, label);
  const rest = all.length > 1 ? [" and ", more] : [];
  return row(step, all, all.length ? [route(all[0]), ...rest] : ["only waits and signals"], choose);
}

/**
 * @param {string} title
 * @param {Node | string} summary
 * @param {number[]} items
 * @param {(item: number) => HTMLElement} rowOf
 */
function show(title, summary, items, rowOf) {
  byId("details-title").textContent = title;
  // The element that has the keyboard's focus may be about to go.
  const hadKeyboard = byId("details-panel").contains(document.activeElement);
  byId("details-summary").replaceChildren(summary);
  const list = element("ol", {});
  const more = element("button", { className: "more" });
  more.onclick = () => {
    const listed = list.childElementCount;
    list.append(...items.slice(listed, listed + PAGE).map((item) => rowOf(item)));
    const left = items.length - list.childElementCount;
    if (document.activeElement === more) list.children[listed].querySelector("a").focus();
    more.hidden = left === 0;
    more.textContent = `Show more (${figure(left)} left)`;
  };
  more.onclick();
  byId("details").replaceChildren(list, more);
  byId("details").scrollTop = 0;
  if (hadKeyboard) byId("details-title").focus();
}

onFocus((focus) => {
  byId("clear").hidden = !focus;
  if (focus) {
    const moveRow = (move) => row(moves.step[move], [move], [route(move, focus.marked)], () => {});
    show(focus.title, focus.summary, focus.moves, moveRow);
  } else {
    const path = schedule.criticalPath;
    const summary = `${counted(path.length, "step")}, ${timeSpan(0, duration)}.`;
    show("Critical path", `${summary} Each is held up by the one before.`, path, stepRow);
  }
});
byId("clear").onclick = () => setFocus(null);
addEventListener("keydown", (event) => event.key === "Escape" && setFocus(null));
