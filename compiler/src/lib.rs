//! Compiles a [`Trace`], which lists a program's copies and reductions, into a [`Schedule`].
//!
//! The compiler keeps the route that the author gave each chunk from rank to rank. It decides
//! everything else: where values are stored, which rank moves them, and what waits for what. It
//! does not know whether the program is right. The verifier decides that from the schedule.
//!
//! A program takes three forms between the trace and the schedule:
//!
//! 1. The *graph* has a node for each value that a rank holds, and says nothing about memory.
//! 2. *Tasks* are moves with a rank, a lane and places in memory, but without waits or signals.
//! 3. *Steps* are the groups of tasks that a lane runs together.
//!
//! If the trace has a symmetry, each form holds only what the representative ranks do, and refers
//! to the other ranks' values, tasks and steps as images of those.
//!
//! Each [`Pass`] is a module, which opens with what the pass guarantees. [`print_after`] shows the
//! program after any pass, and the files in `tests/passes` test each pass in that way.

mod agreement;
mod aliasing;
mod arena;
mod conflicts;
mod dataflow;
mod dead_values;
mod formulas;
mod fusion;
mod graph;
mod graphviz;
mod lanes;
mod levels;
pub mod msccl;
mod multicast;
mod ordering;
mod pass;
mod phases;
mod placement;
mod routing;
mod scratch;
mod search;
mod steps;
mod tasks;
mod text;
mod transposition;
mod uses;
mod waves;

use std::ops::ControlFlow::{self, Continue};

use hocket_plan::effort::{pass, with_threads};
use hocket_plan::{Links, NicReach, Schedule, Scratch, Target, Trace};

use graph::Graph;
use pass::Stop;
use steps::Steps;

pub use pass::Pass;
pub use text::{print_schedule, print_trace};
pub use transposition::transpose;

/// Compiles a trace. `target` must be the one that the trace was expanded for.
pub fn compile(trace: Trace, target: &Target) -> Schedule {
    let _span = tracing::debug_span!("compile", algorithm = trace.name).entered();
    let outcome = with_threads(trace.size(), || run_passes(trace, target, &Stop::NEVER));
    outcome.continue_value().expect("nothing stops the passes")
}

/// Runs the passes up to and including `last`, and returns the program at that point as text. The
/// program need not be correct.
pub fn print_after(last: Pass, trace: Trace, target: &Target) -> String {
    let stop = Stop::at(last, &trace, target);
    let outcome = with_threads(trace.size(), || run_passes(trace, target, &stop));
    outcome.break_value().expect("`run_passes` can stop after every pass")
}

/// Returns the dataflow graph after fusion, in Graphviz's language. The trace must have no
/// symmetry.
pub fn graphviz(trace: &Trace, target: &Target) -> String {
    let graph = run_graph_passes(trace, target, &Stop::NEVER).continue_value();
    graphviz::write(&graph.expect("nothing stops the passes"), trace)
}

/// Continues with the schedule, or breaks with the printed program at the pass that `stop` names.
fn run_passes(mut trace: Trace, target: &Target, stop: &Stop) -> ControlFlow<String, Schedule> {
    let mut target = std::borrow::Cow::Borrowed(target);
    if let Some(signature) = trace.collective.signature() {
        let own = target.to_mut();
        own.registered = own.registered.and(signature.registrable(own.ranks, &own.domains));
        own.nic_reach = NicReach::Scratch;
    }
    let target = &*target;
    let graph = pass("building the graph", || run_graph_passes(&trace, target, stop))?;
    // Each form is dropped as soon as the next one exists, because memory is what limits the number
    // of ranks that can be compiled for.
    let lane_axes = trace.lanes.iter().map(|digit| digit.axis).collect();
    let (is_typed, is_lossy) = (trace.is_typed(), trace.is_lossy);
    let written = std::mem::take(&mut trace.formulas);
    let (name, collective, pieces, origins) = trace.into_header();

    let is_routed = collective.is_routed();
    let mut tasks = pass("placing values", move || placement::place(&graph, target, is_routed));
    tasks.set_formulas(written);
    stop.after(Pass::Placement, |print| print.tasks(&tasks, None))?;
    if is_typed {
        tasks = formulas::assign(tasks, &collective, pieces);
    }
    stop.after(Pass::Formulas, |print| print.tasks(&tasks, None))?;
    let (slots, depth) = pass("allocating scratch", || {
        levels::align_messages(&mut tasks);
        stop.after(Pass::Levels, |print| print.tasks(&tasks, None))?;
        let has_waves = target.is_pipelined && waves::spread(&mut tasks);
        stop.after(Pass::Waves, |print| print.tasks(&tasks, None))?;
        if target.in_place {
            aliasing::protect_inputs(&mut tasks, &collective, pieces);
        }
        stop.after(Pass::Aliasing, |print| print.tasks(&tasks, None))?;
        multicast::mark_sides(&mut tasks);
        stop.after(Pass::Multicast, |print| print.tasks(&tasks, None))?;
        let has_phases = target.is_pipelined && phases::split_lanes(&mut tasks, target.lanes);
        stop.after(Pass::Phases, |print| print.tasks(&tasks, None))?;
        Continue(scratch::allocate(&mut tasks, has_waves || has_phases, lane_axes))
    })?;
    stop.after(Pass::Scratch, |print| print.tasks(&tasks, Some(slots)))?;

    let steps = pass("forming steps", || Steps::group(&tasks));
    stop.after(Pass::Steps, |print| print.steps(&steps, tasks.moves()))?;
    let conflicts = pass("finding conflicts", || conflicts::find(&tasks, &steps));
    let formulas = tasks.moves().formulas.clone();
    let moves = tasks.into_moves();
    stop.after(Pass::Conflicts, |print| print.conflicts(&steps, &moves, &conflicts))?;
    let ordering = pass("ordering steps", || ordering::order(&steps, &conflicts, depth));
    stop.after(Pass::Ordering, |print| print.ordering(&steps, &moves, &ordering))?;

    let scratch = Scratch { slots, depth: ordering.depth };
    let peers = conflicts.into_iter().map(Into::into).collect();
    let ranks = pass("writing lanes", || {
        let mut ranks = lanes::write(&steps, moves, &ordering);
        stop.after(Pass::Lanes, |print| print.lanes(&ranks, &formulas, scratch.depth))?;
        agreement::add(&mut ranks, &steps.symmetry, peers);
        stop.after(Pass::Agreement, |print| print.lanes(&ranks, &formulas, scratch.depth))?;
        Continue(ranks)
    })?;
    Continue(Schedule {
        name,
        collective,
        links: target.wiring.as_ref().map_or(Links::All, |it| it.allowed(&target.domains)),
        domains: target.domains.clone(),
        nic_reach: if target.domains.is_whole() { NicReach::Scratch } else { target.nic_reach },
        pieces,
        registered: target.registered,
        in_place: target.in_place,
        scratch,
        formulas,
        is_lossy,
        origins,
        symmetry: steps.symmetry,
        ranks,
    })
}

fn run_graph_passes(trace: &Trace, target: &Target, stop: &Stop) -> ControlFlow<String, Graph> {
    let mut graph = dataflow::build(trace, target);
    stop.after(Pass::Dataflow, |print| print.graph(&graph))?;
    dead_values::remove(&mut graph);
    stop.after(Pass::DeadValues, |print| print.graph(&graph))?;
    fusion::fuse_reductions(&mut graph);
    stop.after(Pass::Fusion, |print| print.graph(&graph))?;
    Continue(graph)
}
