//! Runs a file once on symbolic values, chunk by chunk.
//!
//! This yields the file's moves. It also reveals what the file does not state: the root of its
//! collective, or the result of a custom collective.

use std::cmp::Reverse;

use hocket_plan::{Area, Collective, Custom, Definition, Kind, Place, Rank, Sum};
use itertools::iproduct;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::layout::Layout;
use crate::msccl::error::Error;
use crate::msccl::matching::Matching;
use crate::msccl::program::{Action, MAX_CHUNKS, Position};

/// The limit on the terms of all sums together. It bounds the work for a file that keeps adding
/// unrelated chunks to its sums.
const MAX_TERMS: usize = 8 * MAX_CHUNKS as usize;

/// What a step does to one chunk. It reduces the slots in `from` in order, and writes the result to
/// the slots in `to`.
pub struct ChunkMove {
    pub step: Position,
    pub from: SmallVec<[Place; 2]>,
    pub to: SmallVec<[Place; 2]>,
}

#[derive(Clone, Default)]
pub struct Contents {
    pub sum: Sum,
    pub writer: Option<Position>,
}

pub struct Replay<'a> {
    pub layout: Layout<'a>,
    /// The moves in an order in which they can run, followed by any that a deadlock blocks.
    pub moves: Vec<ChunkMove>,
    /// The contents of each rank's slots at the end of the run.
    pub memory: Vec<Vec<Contents>>,
}

impl<'a> Replay<'a> {
    /// Replays the file. `order` lists the steps that can run, in an order in which they can.
    pub fn new(layout: Layout<'a>, matching: &Matching, order: &[Position]) -> Result<Self, Error> {
        let program = layout.program;
        let memory =
            (0..program.ranks()).map(|rank| memory_on_entry(&layout, Rank(rank))).collect();
        let mut replay = Self { layout, moves: Vec::new(), memory };
        let messages = replay.add_message_slots(matching);
        let can_run: FxHashSet<Position> = order.iter().copied().collect();
        let stuck = program.steps().map(|(at, _)| at).filter(|at| !can_run.contains(at));
        for at in order.iter().copied().chain(stuck) {
            let received = matching.sender.get(&at).map(|sender| messages[sender]);
            replay.add_moves(at, received, messages.get(&at).copied())?;
        }
        replay.make_moves()?;
        Ok(replay)
    }

    pub fn contents(&self, slot: Place) -> &Contents {
        &self.memory[slot.rank.index()][slot.chunk as usize]
    }

    /// Allocates slots for each message on the rank that receives it. Returns a map from each
    /// sending step to the first slot of its message.
    fn add_message_slots(&mut self, matching: &Matching) -> FxHashMap<Position, Place> {
        let mut messages = FxHashMap::default();
        for (at, step) in self.layout.program.steps() {
            if let Some(&sender) = matching.sender.get(&at) {
                let slots = &mut self.memory[at.rank.index()];
                let chunk = slots.len() as u32;
                slots.resize((chunk + step.count) as usize, Contents::default());
                messages.insert(sender, Place { area: Area::Scratch, rank: at.rank, chunk });
            }
        }
        messages
    }

    fn add_moves(
        &mut self,
        at: Position,
        received: Option<Place>,
        sent: Option<Place>,
    ) -> Result<(), Error> {
        let program = self.layout.program;
        let step = &program[at];
        for location in step.locations() {
            let (buffer, last) = (location.buffer, location.chunk + step.count - 1);
            let length = program.length(at.rank, buffer);
            if last >= length {
                let user = program.describe(at);
                return Err(Error::wrong(format!(
                    "{user} uses {buffer}[{last}], but that buffer has {length} chunks"
                )));
            }
        }
        for offset in 0..step.count {
            let [received, sent] = [received, sent]
                .map(|first| first.map(|first| Place { chunk: first.chunk + offset, ..first }));
            let [source, destination] = [step.source, step.destination]
                .map(|first| first.map(|first| self.layout.slot(at.rank, first.plus(offset))));
            // Skip the copy of a chunk onto itself, which in-place calls make. It changes nothing,
            // and so must not count as a race with readers.
            if step.action == Action::Copy && source == destination {
                continue;
            }
            let partial = destination.filter(|_| step.action == Action::Reduce);
            let from = [received, partial, source].into_iter().flatten().collect();
            let to = [destination, sent].into_iter().flatten().collect();
            self.moves.push(ChunkMove { step: at, from, to });
        }
        Ok(())
    }

    fn make_moves(&mut self) -> Result<(), Error> {
        let mut terms = 0;
        for one in &self.moves {
            let sum = Sum::total(one.from.iter().map(|&slot| &self.contents(slot).sum));
            let step = || self.layout.program.describe(one.step);
            let sum = sum.map_err(|fault| Error::wrong(format!("{} {fault}", step())))?;
            terms += sum.terms().len();
            if terms > MAX_TERMS {
                let step = step();
                return Err(Error::Refused(format!(
                    "by {step}, the file's sums pass the limit of {MAX_TERMS} terms"
                )));
            }
            for slot in &one.to {
                self.memory[slot.rank.index()][slot.chunk as usize] =
                    Contents { sum: sum.clone(), writer: Some(one.step) };
            }
        }
        Ok(())
    }

    /// The collective that the file must compute, and the number of chunks in each of its parts.
    pub fn collective(&self) -> (Collective, u32) {
        let program = self.layout.program;
        match program.kind {
            Some(kind) => {
                let collective = Collective::standard(kind, program.ranks(), self.root(kind));
                let pieces = self.layout.inputs / collective.input_parts();
                (collective, pieces)
            }
            None => (self.custom(|rank, chunk| self.output(rank, chunk).clone()), 1),
        }
    }

    /// Makes a custom collective that has one part for each of the file's chunks.
    pub fn custom(&self, required: impl Fn(Rank, u32) -> Sum) -> Collective {
        let ranks = self.layout.program.ranks();
        let chunks = iproduct!((0..ranks).map(Rank), 0..self.layout.outputs);
        let custom = Custom {
            name: "custom".into(),
            input_parts: self.layout.inputs,
            output_parts: self.layout.outputs,
            outputs: chunks.map(|(rank, chunk)| required(rank, chunk)).collect(),
            ..Custom::default()
        };
        Collective { ranks, definition: Definition::Custom(custom) }
    }

    fn output(&self, rank: Rank, chunk: u32) -> &Sum {
        &self.contents(self.layout.output(rank, chunk)).sum
    }

    /// Infers the root. For a broadcast or a scatter, it is the rank whose input another rank
    /// received. Otherwise it is the rank whose output holds the most inputs.
    fn root(&self, kind: Kind) -> Rank {
        let mut ranks = (0..self.layout.program.ranks()).map(Rank);
        let terms =
            |rank| (0..self.layout.outputs).flat_map(move |chunk| self.output(rank, chunk).terms());
        let root = match kind {
            Kind::Broadcast | Kind::Scatter => ranks.find_map(|rank| {
                terms(rank).map(|term| Rank(term.ranks.start)).find(|&owner| owner != rank)
            }),
            _ => ranks.min_by_key(|&rank| {
                Reverse(terms(rank).map(|term| term.ranks.len()).sum::<usize>())
            }),
        };
        root.unwrap_or_default()
    }
}

fn memory_on_entry(layout: &Layout, rank: Rank) -> Vec<Contents> {
    let mut slots = vec![Contents::default(); layout.buffer_slots(rank) as usize];
    for chunk in 0..layout.inputs {
        slots[layout.input(rank, chunk).chunk as usize].sum = Sum::single(rank, chunk);
    }
    slots
}
