//! Writes a solution as a program in Hocket's language.
//!
//! A lane runs its steps one after another, so some links are idle during a step that loads the
//! links unevenly. The program therefore puts the steps on different lanes, where they all run at
//! once on different tiles.

use std::collections::BTreeMap;
use std::ops::Range;

use hocket_plan::{Axis, Collective, Definition, Kind, Rank};
use itertools::Itertools;

use crate::Solution;
use crate::forest::{Forest, Tree};
use crate::phase::{Phase, is_shared};
use crate::translations::Translations;

const PASS_ON: &str = "
# One step. Each transfer names a sender, a receiver, and the chunks that go between them.
fn pass_on(transfers) {
    step {
        for (from, to, some) in transfers { output[to][some] = output[from][some] }
    }
}
";

const ADD_UP: &str = "
# One step. Each transfer names a sender, a receiver, and the sums that the receiver adds to its own.
fn add_up(sums, transfers) {
    for (from, to, some) in transfers { sums[to][some] = reduce(sums[to][some], sums[from][some]) }
}
";

const CARRY: &str = "
# Takes some chunks of an input part along a path of ranks, into an output part of the last.
fn carry(relay, lanes, path, from_part, to_part, some) {
    let (first, last) = (path[0], path[len(path) - 1])
    relay[first][some] = input[first][[from_part * chunks + piece for piece in some]]
    for (hop, (from, to)) in enumerate(pairs(path)) {
        lane hop % lanes: relay[to][some] = relay[from][some]
    }
    output[last][[to_part * chunks + piece for piece in some]] = relay[last][some]
}
";

const SHIFTED_CHUNKS: &str = "
# The chunks that are to rank r what `some` are to rank 0.
fn shifted_chunks(r, some) {
    let each = max(len(input[0]), len(output[0])) / ranks
    return [shifted(r, chunk / each) * each + chunk % each for chunk in some]
}
";

const SHIFTED_PASS_ON: &str = "
# One step. Each transfer names a sender, a receiver and chunks, and is shifted to every rank.
fn pass_on(transfers) {
    step {
        for (from, to, some) in transfers {
            for r in all {
                let own = shifted_chunks(r, some)
                output[shifted(r, to)][own] = output[shifted(r, from)][own]
            }
        }
    }
}
";

const SHIFTED_ADD_UP: &str = "
# One step. Each transfer names a sender, a receiver and sums, and is shifted to every rank.
fn add_up(sums, transfers) {
    for (from, to, some) in transfers {
        step {
            for r in all {
                let (sender, receiver) = (shifted(r, from), shifted(r, to))
                let own = shifted_chunks(r, some)
                sums[receiver][own] = reduce(sums[receiver][own], sums[sender][own])
            }
        }
    }
}
";

const SHIFTED_CARRY: &str = "
fn hop(relay, by, some) {
    step {
        for r in all { relay[shifted(r, by)][some] = relay[r][some] }
    }
}

# Takes some chunks from every rank to the rank `end` places away, in hops of these offsets.
fn carry(relay, lanes, hops, end, some) {
    for r in all { relay[r][some] = input[r][[shifted(r, end) * chunks + piece for piece in some]] }
    for (number, by) in enumerate(hops) { lane number % lanes: hop(relay, by, some) }
    for r in all {
        let last = shifted(r, end)
        output[last][[r * chunks + piece for piece in some]] = relay[last][some]
    }
}
";

const WIDTH: usize = 100;

/// Writes the program. `name` must be a valid name in the language. `description` may be any text,
/// and becomes the algorithm's comment.
pub fn write(
    collective: &Collective,
    phases: &[Phase],
    solution: &Solution,
    (name, description): (&str, &str),
) -> String {
    let Collective { ranks, definition } = collective;
    let Solution { forests, lanes, .. } = solution;
    let (kind, mut chunks) = (collective.kind(), solution.chunks());
    let mut body = vec![format!("require ranks == {ranks}, \"this is for {ranks} ranks\"")];
    if let Definition::Standard { kind, root } = definition
        && kind.has_root()
    {
        body.push(format!("require root == {root}, \"this is for the root {root}\""));
    }
    let steps = |phase: usize, call: &str| {
        let earlier = forests[..phase].iter().map(Forest::steps).sum();
        steps(&phases[phase], &forests[phase], earlier, call)
    };
    let translations = forests[0].translations.as_ref();
    let [pass_on, add_up, carry] = match translations {
        Some(_) => [SHIFTED_PASS_ON, SHIFTED_ADD_UP, SHIFTED_CARRY],
        None => [PASS_ON, ADD_UP, CARRY],
    };
    let own_part = "[r * chunks..(r + 1) * chunks]";
    let (mut text, lines) = match kind {
        _ if !is_shared(collective) => {
            let lines = match translations {
                Some(translations) => shifted_paths(&phases[0], &forests[0], translations),
                None => paths(&phases[0], &forests[0]),
            };
            (carry.to_string(), [vec!["scratch relay[chunks]".into()], lines].concat())
        }
        Some(Kind::AllReduce) => {
            chunks *= ranks;
            let start = vec!["output[all] = input[all]".into()];
            let lines = [start, steps(0, "add_up(output, "), steps(1, "pass_on(")].concat();
            ([add_up, pass_on].concat(), lines)
        }
        Some(kind) if kind.reduces() => {
            let (size, end) = match kind.has_root() {
                true => ("chunks", "output[root] = sums[root]".into()),
                false => {
                    ("ranks * chunks", format!("for r in all {{ output[r] = sums[r]{own_part} }}"))
                }
            };
            let start = vec![format!("scratch sums[{size}]"), "sums[all] = input[all]".into()];
            (add_up.into(), [start, steps(0, "add_up(sums, "), vec![end]].concat())
        }
        _ => {
            let start = match kind.is_some_and(Kind::has_root) {
                true => "output[root] = input[root]".into(),
                false => format!("for r in all {{ output[r]{own_part} = input[r] }}"),
            };
            (pass_on.into(), [vec![start], steps(0, "pass_on(")].concat())
        }
    };
    body.extend(lines);
    if let Some(translations) = translations {
        let of_chunks = if is_shared(collective) { SHIFTED_CHUNKS } else { "" };
        text = shifting_function(translations) + of_chunks + &text;
    }
    if kind.is_none() {
        text += &definition_of(collective, &phases[0]);
    }
    text += "\n";
    text.extend(description.split(char::is_control).map(|line| format!("## {line}\n")));
    let header = format!("{name}(lanes = {lanes}): {}(chunks = {chunks})", name_of(collective));
    text += &format!("algorithm {header} {{\n");
    text.extend(body.iter().map(|line| format!("    {line}\n")));
    text.trim_start().to_string() + "}\n"
}

/// Returns the collective's name in the program. A user's collective is renamed if its name would
/// hide a function that the program calls, or a standard collective.
fn name_of(collective: &Collective) -> String {
    let name = collective.name();
    let is_taken =
        ["carry", "enumerate", "len", "pairs"].contains(&&*name) || name.parse::<Kind>().is_ok();
    if is_taken && collective.kind().is_none() { format!("my_{name}") } else { name }
}

/// Writes out the user's collective for these ranks, so that the program needs no other file.
fn definition_of(collective: &Collective, phase: &Phase) -> String {
    let (inputs, outputs) = (collective.input_parts(), collective.output_parts());
    let mut text =
        format!("\ncollective {}: input[{inputs}] -> output[{outputs}] {{\n", name_of(collective));
    for demand in &phase.demands {
        let source = format!("input[{}][{}]", demand.source.rank, demand.source.index);
        let sinks = demand.sinks.iter();
        text.extend(sinks.map(|to| format!("    output[{}][{}] = {source}\n", to.rank, to.index)));
    }
    text + "}\n"
}

/// Writes one function call for each step. The steps of a reduction are written in reverse order,
/// with their senders and receivers exchanged.
fn steps(phase: &Phase, forest: &Forest, earlier: u32, call: &str) -> Vec<String> {
    let fabric = &phase.fabric;
    let mut steps = vec![BTreeMap::<(Rank, Rank), Vec<u32>>::new(); forest.steps() as usize];
    for Tree { demand, pieces, transfers } in &forest.trees {
        for transfer in transfers {
            let (mut from, mut to) = (fabric[transfer.route].from, fabric[transfer.route].to);
            let mut part = Rank::at(*demand);
            if fabric.is_reversed {
                (from, to) = (to, from);
            }
            // All transfers with one offset are shifted to one sender, and so become one message.
            if let Some(translations) = &forest.translations {
                [from, to, part] = [from, to, part].map(|it| translations.seen_from(from, it));
            }
            let sent = steps[transfer.step as usize].entry((from, to)).or_default();
            sent.extend(pieces.clone().map(|piece| part.0 * forest.chunks + piece));
        }
    }
    if fabric.is_reversed {
        steps.reverse();
    }
    let mut lines = Vec::new();
    for (number, step) in (earlier..).zip(steps).filter(|(_, step)| !step.is_empty()) {
        lines.push(format!("lane {number} % lanes: {call}["));
        let transfers = step.into_iter().map(|((from, to), mut sent)| {
            sent.sort_unstable();
            let some = match (&sent[..], &forest.translations) {
                ([only], None) => only.to_string(),
                _ => list(&sent),
            };
            format!("({from}, {to}, {some}),")
        });
        let fill = |line: String, next: String| match line.len() + next.len() + 9 <= WIDTH {
            true => Ok(line + " " + &next),
            false => Err((line, next)),
        };
        lines.extend(transfers.coalesce(fill).map(|line| format!("    {line}")));
        lines.push("])".into());
    }
    lines
}

fn list(chunks: &[u32]) -> String {
    match chunks {
        [first, .., last] if (last - first) as usize + 1 == chunks.len() => {
            range(&(*first..last + 1))
        }
        _ => format!("[{}]", chunks.iter().join(", ")),
    }
}

fn range(Range { start, end }: &Range<u32>) -> String {
    format!("{start}..{end}")
}

/// Writes one function call for each sink of each tree. If several paths start with the same hops,
/// the compiler sends the data over those hops only once.
fn paths(phase: &Phase, forest: &Forest) -> Vec<String> {
    let (mut lines, mut senders) = (Vec::new(), BTreeMap::new());
    for tree in &forest.trees {
        let routes = tree.transfers.iter().map(|transfer| &phase.fabric[transfer.route]);
        senders.clear();
        senders.extend(routes.map(|route| (route.to, route.from)));
        let (demand, some) = (&phase.demands[tree.demand], range(&tree.pieces));
        for sink in &demand.sinks {
            let back = std::iter::successors(Some(&sink.rank), |rank| senders.get(rank));
            let path = back.collect_vec().iter().rev().join(", ");
            let (from, to) = (demand.source.index, sink.index);
            lines.push(format!("carry(relay, lanes, [{path}], {from}, {to}, {some})"));
        }
    }
    lines
}

fn shifting_function(Translations(symmetry): &Translations) -> String {
    let digit = |Axis { size, ranks, .. }| match ranks {
        1 => format!("(r + by) % {size}"),
        _ => format!("(r / {ranks} + by / {ranks}) % {size} * {ranks}"),
    };
    let mut text = "# The rank that is to rank r what rank `by` is to rank 0.\n".to_string();
    text += "fn shifted(r, by) {\n";
    for (position, axis) in symmetry.axes().enumerate() {
        text += &format!("    let d{position} = {}\n", digit(axis));
    }
    let digits = (0..symmetry.axes().len()).map(|position| format!("d{position}")).join(" + ");
    text + &format!("    return {digits}\n}}\n")
}

/// Writes one function call for each of rank 0's paths.
fn shifted_paths(phase: &Phase, forest: &Forest, translations: &Translations) -> Vec<String> {
    let call = |Tree { demand, pieces, transfers }: &Tree| {
        let mut hops = transfers.iter().map(|it| translations.offset(&phase.fabric[it.route]));
        format!("carry(relay, lanes, [{}], {demand}, {})", hops.join(", "), range(pieces))
    };
    forest.trees.iter().map(call).collect()
}
