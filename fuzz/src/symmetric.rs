//! Generates random programs that treat ranks alike, or nearly so. Whenever the interpreter finds a
//! symmetry in one, the images of its trace must be exactly what the program does without symmetry.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;

use hocket_dsl::{Program, Request};
use hocket_engine::{Algorithm, Partition, Rank, Target};
use hocket_plan::{Area, Cell, Read, Shift, Trace, WriteId};
use itertools::Itertools;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, RngExt};

use crate::programs::random_target;

/// Ways to name the rank that is `k` away from rank `r`. Each suits other symmetries.
const STEPS: [&str; 4] = [
    "(r + k) % ranks",
    "r ^ k",
    "nodes[(r / len(rails) + k / len(rails)) % len(nodes)][(r + k) % len(rails)]",
    "rotate(all, r)[k]",
];

/// A random program with a target on which a symmetry is looked for.
pub struct SymmetricProgram {
    /// The program's source text.
    pub text: String,
    /// The target.
    pub target: Target,
}

/// Chooses a random target whose nodes are all alike.
pub fn symmetric_target(nodes: u32, width: u32, random: &mut impl Rng) -> Target {
    let mut target = random_target(nodes * width, random);
    target.nodes = Partition::even(nodes * width, nodes).unwrap();
    target.domains = if target.domains.is_whole() { target.domains } else { target.nodes.clone() };
    target.uses_symmetry = true;
    target
}

impl SymmetricProgram {
    fn new<R: Rng>(random: &mut R, body: impl FnOnce(u32, &mut R) -> String) -> Self {
        let shapes = [(1, 3), (1, 4), (2, 2), (3, 2), (2, 3), (4, 2), (2, 4), (5, 1), (3, 3)];
        let (nodes, width): (u32, u32) = *shapes.choose(random).unwrap();
        let suits = |step: &&&str| (nodes * width).is_power_of_two() || !step.contains('^');
        let step = **STEPS.iter().filter(suits).collect_vec().choose(random).unwrap();
        let text = format!("fn at(r, k) {{ return {step} }}\n{}", body(nodes * width, random));
        Self { text, target: symmetric_target(nodes, width, random) }
    }

    /// Generates a correct allreduce. Each chunk is reduced up a random tree and shared down
    /// another.
    pub fn correct(random: &mut impl Rng) -> Self {
        Self::new(random, |ranks, random| {
            let mut lines = vec!["for s in all { partial[s][r] = input[s][r] }".to_string()];
            let mut holders = (0..ranks).collect_vec();
            if random.random_ratio(1, 4) {
                holders = vec![random.random_range(0..ranks)];
                lines.push(format!("partial[at(r, {})][r] = reduce(input[all][r])", holders[0]));
            }
            while holders.len() > 1 {
                holders.shuffle(random);
                let sources = holders.split_off(random.random_range(0..holders.len() - 1));
                let all = sources.iter().map(|k| format!("partial[at(r, {k})][r]")).join(", ");
                let hints = hints(ranks, random);
                lines.push(format!("{hints}partial[at(r, {})][r] = reduce({all})", sources[0]));
                holders.push(sources[0]);
            }
            lines.push(format!("output[at(r, {0})][r] = partial[at(r, {0})][r]", holders[0]));
            for next in (0..ranks).filter(|&k| k != holders[0]).collect_vec() {
                let (from, hints) = (holders.choose(random).unwrap(), hints(ranks, random));
                lines.push(format!("{hints}output[at(r, {next})][r] = output[at(r, {from})][r]"));
                holders.push(next);
            }
            format!(
                "algorithm random: allreduce(chunks = ranks) {{\nscratch partial[ranks]\n\
                 for r in all {{\n{}\n}}\n}}\n",
                lines.join("\n")
            )
        })
    }

    /// Generates a program that moves chunks at random. Some of its loops depend on their order,
    /// and some of its statements single out a rank.
    pub fn arbitrary(random: &mut impl Rng) -> Self {
        Self::new(random, |ranks, random| {
            let header = ["alltoall", "allreduce(chunks = ranks)"].choose(random).unwrap();
            let loops = (0..random.random_range(1..=3)).map(|_| arbitrary_loop(ranks, random));
            format!(
                "algorithm random: {header} {{\nscratch spare[ranks]\nscratch one[1]\n\
                 output[all] = input[all]\nspare[all] = input[all]\n{}\n}}\n",
                loops.collect_vec().join("\n")
            )
        })
    }

    /// Parses the program.
    pub fn algorithm(&self) -> Algorithm {
        Algorithm::parse("random.coll", &self.text).unwrap()
    }

    /// Expands the program with and without symmetry, and panics unless the results are the same.
    /// Returns whether a symmetry was found.
    pub fn check_expansion(&self) -> bool {
        let program = Program::default().with_text("random.coll".as_ref(), &self.text).unwrap();
        let algorithm = Arc::new(program).main().unwrap();
        expands_alike(&algorithm, &self.target)
            .unwrap_or_else(|| panic!("{:?}\n{}", self.target, self.text))
    }
}

fn hints(ranks: u32, random: &mut impl Rng) -> String {
    let on = format!("on at(r, {}): ", random.random_range(0..ranks));
    let lane = format!("lane {}: ", random.random_range(0..3));
    [on, lane].into_iter().filter(|_| random.random_ratio(1, 4)).collect()
}

fn arbitrary_loop<R: Rng>(ranks: u32, random: &mut R) -> String {
    let has_inner = random.random_ratio(1, 3);
    let index = |random: &mut R| {
        let k = random.random_range(0..ranks);
        match random.random_range(0..40) {
            0 => k.to_string(),
            1 => format!("min(r, at(r, {k}))"),
            2..8 if has_inner => "s".into(),
            8..12 if has_inner => "at(r, s)".into(),
            12..24 => "r".into(),
            _ => format!("at(r, {k})"),
        }
    };
    let chunk = |buffers: &[&str], random: &mut R| {
        format!("{}[{}][{}]", buffers.choose(random).unwrap(), index(random), index(random))
    };
    let statement = |random: &mut R| {
        let (to, readable) =
            (chunk(&["output", "spare"], random), ["input", "input", "output", "spare"]);
        let (a, b) = (chunk(&readable, random), chunk(&readable, random));
        let hints = hints(ranks, random);
        match random.random_range(0..16) {
            0 => format!("if r == {} {{ {to} = {a} }}", random.random_range(0..ranks)),
            1 => format!("if r != {} {{ {to} = {a} }}", index(random)),
            2 => format!("one[{0}] = {a}\n{to} = one[{0}]", index(random)),
            3 => format!("{to} = reduce(input[all][{}])", index(random)),
            4 => format!("output[all][{}] = {a}", index(random)),
            5 => format!("output[{}] = spare[{}]", index(random), index(random)),
            6 => format!("lane r: {to} = {a}"),
            7..11 => format!("{hints}{to} = reduce({a}, {b})"),
            _ => format!("{hints}{to} = {a}"),
        }
    };
    let body = (0..random.random_range(1..=2)).map(|_| statement(random)).join("\n");
    let body = if has_inner { format!("for s in all {{\n{body}\n}}") } else { body };
    let outer = match random.random_range(0..4) {
        0 => format!("for node in nodes {{ for r in node {{\n{body}\n}} }}"),
        1 => format!("for (i, r) in enumerate(rings[0]) {{\n{body}\n}}"),
        _ => format!("for r in all {{\n{body}\n}}"),
    };
    if random.random() { format!("step {{\n{outer}\n}}") } else { outer }
}

/// Returns whether the algorithm has a symmetry on `target`, or `None` if it then does something
/// else than without.
pub fn expands_alike(algorithm: &hocket_dsl::Algorithm, target: &Target) -> Option<bool> {
    let mut plain = target.clone();
    plain.uses_symmetry = false;
    match [target, &plain].map(|target| algorithm.expand(target, &Request::default())) {
        [Ok(own), Ok(full)] => (outputs(&own) == outputs(&full)).then(|| !own.action.is_trivial()),
        [Err(own), Err(full)] => (own.to_string() == full.to_string()).then_some(false),
        _ => None,
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// Hashes the whole history of every output chunk of every rank: which inputs were combined in
/// which order, on which ranks, in which lanes and by which lines.
fn outputs(trace: &Trace) -> HashMap<(Rank, u32), u64> {
    let action = &trace.action;
    let shifts = (0..trace.collective.ranks).map(|rank| action.split(Rank(rank)).shift).unique();
    let shifts = shifts.collect_vec();
    let mut values: HashMap<(WriteId, Rank), u64> = HashMap::new();
    let value = |values: &HashMap<_, u64>, &Read { cell, write }: &Read, shift: Shift| {
        let rank = action.rank(cell.rank, shift);
        match cell.buffer {
            Trace::INPUT => hash((rank, action.chunk(Area::Input, cell.chunk, shift))),
            _ => values[&(write, rank)],
        }
    };
    let mut next = 0;
    for position in trace.groups().flatten() {
        let (operation, sources, destinations) = trace.operation(position);
        for &shift in &shifts {
            let mut read = sources.iter().map(|it| value(&values, it, shift)).collect_vec();
            action.restore_order(&mut read, operation.keeps_order, shift);
            let reducer = (sources.len() > 1).then_some(destinations[0].rank);
            let on = operation.hints.on.or(reducer).map(|rank| action.rank(rank, shift));
            let lane = action.number(operation.hints.lane.0, &trace.lanes, shift);
            let result =
                hash((read, on, lane, trace.origins[operation.origin.index()].to_string()));
            for (&Cell { rank, .. }, write) in destinations.iter().zip(next..) {
                let rank = action.rank(rank, shift);
                values.insert((WriteId(write), rank), hash((result, rank)));
            }
        }
        next += destinations.len() as u32;
    }
    let image = |(read, &shift): (&Read, _)| {
        let Cell { rank, chunk, .. } = read.cell;
        let place = (action.rank(rank, shift), action.chunk(Area::Output, chunk, shift));
        (place, value(&values, read, shift))
    };
    trace.results.iter().cartesian_product(&shifts).map(image).collect()
}
