//! Turns the replay of a verified file into a trace. The file has no races, so the replay's order
//! gives the same result as any other.
//!
//! The compiler uses the same lane at both ends of a transfer, just as the file uses the same
//! channel. So each channel becomes a lane, and the work of that channel's blocks becomes the moves
//! of the lane's steps.

use hocket_plan::{
    BufferId, Cell, Hints, LaneId, Operation, Origin, OriginId, Place, Rank, Read, TooLarge, Trace,
    WriteId,
};
use itertools::{Itertools, iproduct};
use rustc_hash::FxHashMap;

use super::replay::Replay;
use crate::msccl::program::{Position, Program};

pub fn build(program: &Program, replay: &Replay) -> Result<Trace, TooLarge> {
    let (collective, pieces) = replay.collective();
    let trace = Trace::new(program.name.clone(), collective, pieces.into(), Default::default())?;
    let cell = |Place { rank, chunk, .. }| Cell {
        buffer: BufferId(Trace::OUTPUT.0 + 1 + rank.0),
        rank,
        chunk,
    };
    // A slot that no step has written still holds its chunk of the input.
    let read = |written: &FxHashMap<Place, WriteId>, slot: Place| match written.get(&slot) {
        Some(&write) => Read { cell: cell(slot), write },
        None => Read::input(slot.rank, slot.chunk),
    };
    let (mut writer, mut written) =
        (Writer { program, trace, origins: FxHashMap::default() }, FxHashMap::default());
    for one in &replay.moves {
        let from = one.from.iter().map(|&slot| read(&written, slot)).collect_vec();
        let to = one.to.iter().copied().map(cell).collect_vec();
        written.extend(one.to.iter().copied().zip((writer.trace.next_write().0..).map(WriteId)));
        writer.add(one.step.rank, Some(one.step), &from, &to)?;
    }
    for (rank, chunk) in iproduct!((0..program.ranks()).map(Rank), 0..replay.layout.outputs) {
        if !writer.trace.collective.required(rank, chunk / pieces).is_empty() {
            let slot = replay.layout.output(rank, chunk);
            let (cell, write) =
                (Cell { buffer: Trace::OUTPUT, rank, chunk }, writer.trace.next_write());
            writer.add(rank, replay.contents(slot).writer, &[read(&written, slot)], &[cell])?;
            writer.trace.results.push(Read { cell, write });
        }
    }
    Ok(writer.trace)
}

struct Writer<'a> {
    program: &'a Program,
    trace: Trace,
    /// The origin of each line of the file that has been used so far.
    origins: FxHashMap<u32, OriginId>,
}

impl Writer<'_> {
    /// Adds an operation on `rank`. `step` is the file's step that it comes from, if there is one.
    fn add(
        &mut self,
        rank: Rank,
        step: Option<Position>,
        from: &[Read],
        to: &[Cell],
    ) -> Result<(), TooLarge> {
        let Self { program, trace, origins } = self;
        let line = step.map_or(program.gpus[rank.index()].line, |at| program[at].line);
        let origin = *origins.entry(line).or_insert_with(|| {
            trace.origins.push(Origin::new(program.file.clone(), line));
            OriginId::at(trace.origins.len() - 1)
        });
        let hints = Hints {
            // Only a reduction is pinned to its rank. On a copy, the hint would decide between
            // pushing and pulling, which should depend on the target.
            on: (from.len() > 1).then_some(rank),
            lane: LaneId(step.map_or(0, |at| program.block(at).channel.0)),
            ..Hints::default()
        };
        trace.push(
            from,
            to,
            Operation { hints, formula: None, keeps_order: Default::default(), origin },
        )?;
        trace.commit();
        Ok(())
    }
}
