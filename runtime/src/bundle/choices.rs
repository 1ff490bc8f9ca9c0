//! Runs the compiler's selection for every call that a bundle is to cover.

use std::collections::BTreeMap;
use std::num::NonZero;

use hocket_plan::effort::{in_parallel, pass};
use hocket_plan::{DataType, Definition, Kind, Operator, Rank, ReductionOrder, Registered};
use itertools::{Itertools, chain, iproduct};

use super::assembly::Pending;
use super::index::{Case, CaseKey, Launch, ScheduleId, Section, Variant, links};
use super::{Calls, Compiler, Wanted};
use crate::error::Result;
use crate::programs::{Choice, Query, Recipe};
use hocket_topology::Hardware;

/// The base-2 logarithm of the largest size that gets a choice. Calls larger than 4 GiB use the
/// choice for 4 GiB.
const LARGEST_SIZE_LOG: u32 = 32;
/// The number of doublings between the sizes that are sampled first. If two neighbouring samples
/// get the same choice, all sizes between them get that choice too.
const WIDEST_GAP: u32 = 4;
/// With more ranks than this, a simulation takes so long that only every second power of two is
/// sampled.
const MOST_RANKS_FOR_EVERY_SIZE: u32 = 32;
/// With more ranks than this, each choice takes seconds. Only every fourth power of two is then
/// sampled, and registered buffers get the schedules of plain ones, which suit any buffers.
const MOST_RANKS_FOR_EVERY_BUFFER: u32 = 1024;

/// Makes the choices for one shape, and lists the schedules that those choices need.
pub fn draft<'c>(
    wanted: &Wanted,
    has_table: bool,
    compiler: &'c dyn Compiler,
    threads: NonZero<usize>,
) -> Result<Section<Pending<'c>>> {
    let shape = wanted.hardware.shape();
    let by_nodes = ReductionOrder::by_nodes(shape.ranks, &shape.nodes);
    let mut queries = vec![Query::new(&wanted.hardware, Some(Kind::Barrier), DataType::U32, 16)];
    // Finding the roots can require compiling the algorithm. The roots do not depend on the data
    // type or the operator, so they are found once for calls that differ only in those.
    let alike = |a: &Calls, b: &Calls| {
        (&a.algorithm, &a.collective, a.invariant) == (&b.algorithm, &b.collective, b.invariant)
    };
    for calls in wanted.calls.chunk_by(alike) {
        for (root, calls) in iproduct!(roots(&calls[0], &wanted.hardware, compiler), calls) {
            queries.extend(smallest(calls, &wanted.hardware, root, &by_nodes)?);
        }
    }
    let choose = |smallest: &Query| by_size(smallest, compiler, has_table);
    let doing = format!("choosing algorithms for {}", shape.node_sizes());
    let choices = pass(&doing, || in_parallel(&queries, threads, choose))?;

    let mut recipes: Vec<Recipe> = Vec::new();
    let mut launch = |Choice { recipe, engine, blocks, threads, slice_bytes }| {
        let position = recipes.iter().position(|known| *known == recipe).unwrap_or_else(|| {
            recipes.push(recipe);
            recipes.len() - 1
        });
        Launch { schedule: ScheduleId(position), engine, blocks, threads, slice_bytes }
    };
    let cases = queries.iter().zip(choices).map(|(query, choices)| {
        let launches = choices.into_iter().map(|(bytes, choice)| (bytes, launch(choice)));
        Case {
            key: CaseKey::of(query),
            root: query.kind.is_some_and(Kind::has_root).then_some(query.root),
            launches: launches.dedup_by(|a, b| a.1 == b.1).collect(),
        }
    });
    Ok(Section {
        shape,
        links: links(&wanted.hardware.target()),
        algorithms: wanted.algorithms.clone(),
        cases: cases.collect(),
        schedules: recipes.into_iter().map(|recipe| pending(recipe, compiler)).collect(),
    })
}

/// Makes the choices for all sizes from `smallest.bytes` upwards. Each choice is returned with the
/// smallest size to which it applies.
///
/// A choice costs several simulations, so this samples a few sizes and bisects only where
/// neighbouring choices differ. With a table, every power of two is sampled, because the table
/// could have a row for any of them.
fn by_size(
    smallest: &Query,
    compiler: &dyn Compiler,
    has_table: bool,
) -> Result<Vec<(u64, Choice)>> {
    let plain = Query { registered: Registered::NEITHER, in_place: true, ..*smallest };
    let (smallest, widest, narrowest) = match smallest.hardware.ranks {
        _ if has_table => (smallest, 1, 1),
        ..=MOST_RANKS_FOR_EVERY_SIZE => (smallest, WIDEST_GAP, 1),
        ranks if ranks <= MOST_RANKS_FOR_EVERY_BUFFER => (smallest, WIDEST_GAP, 2),
        _ => (&plain, 2 * WIDEST_GAP, WIDEST_GAP),
    };
    let least = smallest.bytes.ilog2();
    let largest = match smallest.kind {
        Some(Kind::Barrier) => least,
        _ => LARGEST_SIZE_LOG,
    };
    let mut to_ask =
        chain([least], (least + 1..=largest).filter(|log| log % widest == 0)).collect_vec();
    let mut known = BTreeMap::<u32, Choice>::new();
    while !to_ask.is_empty() {
        for log in to_ask {
            known.insert(log, compiler.select(&Query { bytes: 1 << log, ..*smallest })?);
        }
        let changes =
            known.iter().tuple_windows().filter(|(a, b)| a.0 + narrowest < *b.0 && a.1 != b.1);
        to_ask = changes.map(|(a, b)| (a.0 + b.0) / 2).collect();
    }
    Ok(known.into_iter().map(|(log, choice)| (1 << log, choice)).collect())
}

pub fn pending(recipe: Recipe, compiler: &dyn Compiler) -> Pending<'_> {
    let (variant, lanes) = (Variant::of(&recipe), recipe.target.lanes);
    Pending { variant, lanes, make: Box::new(move || compiler.schedule(&recipe)) }
}

/// Returns the roots that need schedules of their own. Every other root can use one of those
/// schedules with the ranks renumbered.
fn roots(calls: &Calls, hardware: &Hardware, compiler: &dyn Compiler) -> Vec<Rank> {
    let own = match calls.collective.definition {
        Definition::Standard { kind, root } if kind.has_root() => root,
        _ => return vec![Rank(0)],
    };
    // If some links are missing or the mode is invariant, every root needs its own schedule.
    // Renumbering the ranks would preserve neither the links nor the order of reduction.
    let classes = match hardware.target().gaps().is_some() || calls.invariant {
        true => (0..hardware.ranks).map(Rank).collect(),
        false => hardware.shape().distinct_roots(),
    };
    // A user's algorithm may compile for only one root, so keep just the roots that it accepts. If
    // it accepts none, keep the collective's own root, so that the selection reports the error.
    let takes = |root: Rank, name: &String| {
        let mut target = hardware.target();
        target.root = root;
        compiler.schedule(&Recipe { algorithm: name.clone(), is_built_in: false, target }).is_ok()
    };
    let all = chain(classes, [own]).unique();
    let taken = all.filter(|&it| calls.algorithm.iter().all(|name| takes(it, name))).collect_vec();
    if taken.is_empty() { vec![own] } else { taken }
}

/// Returns one query for each kind of buffer that `calls` covers. Each query has the smallest
/// possible size, which is one element in each part.
fn smallest<'w>(
    calls: &'w Calls,
    hardware: &'w Hardware,
    root: Rank,
    by_nodes: &'w ReductionOrder,
) -> Result<impl Iterator<Item = Query<'w>>> {
    let &Calls { ref collective, data_type, operator, tuning, .. } = calls;
    let parts = u64::from(collective.input_parts().max(collective.output_parts()));
    let plain = Query {
        algorithm: calls.algorithm.as_deref(),
        root,
        operator,
        reduction_order: calls.invariant.then_some(by_nodes),
        max_blocks: tuning.budget(hardware)?,
        tuning,
        ..Query::new(hardware, collective.kind(), data_type, parts * data_type.bytes() as u64)
    };
    Ok(buffers(plain.kind, operator)
        .filter(|&(registered, _)| calls.buffers.is_none_or(|it| it == registered.into()))
        .map(move |(registered, in_place)| Query { registered, in_place, ..plain }))
}

/// Lists the combinations of registered buffers that a call can have, each with a flag that says
/// whether the call may be in place.
///
/// A call is known to be out of place on every rank only if both its buffers are in windows. All
/// other combinations are therefore listed only as possibly in place.
fn buffers(kind: Option<Kind>, operator: Operator) -> impl Iterator<Item = (Registered, bool)> {
    let most = Registered::all_of(kind);
    let inputs = [false, most.input && operator != Operator::PreMulSum].into_iter().dedup();
    let sides = iproduct!(inputs, [false, most.output].into_iter().dedup().collect_vec());
    let all = iproduct!(sides.map(|(input, output)| Registered { input, output }), [true, false]);
    all.filter(|&(registered, in_place)| in_place || registered == Registered::BOTH)
}
