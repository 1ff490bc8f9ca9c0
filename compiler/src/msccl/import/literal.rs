//! Translates a file literally into a schedule, which is only verified and never run.
//!
//! Each `tb` becomes the lane with the same number, and each `step` becomes one step of that lane.
//! An extra lane represents the caller. It copies the input to its slots before the other lanes
//! start, and copies the output from its slots after they end. The translation adds no ordering
//! between the file's steps within a tile, so any race in the file is also in the schedule.

use std::collections::BTreeSet;

use hocket_plan::{
    Area, Collective, Lane, LaneId, Links, Move, Origin, OriginId, Place, Rank, Schedule, Scratch,
    Signal, SignalKind, Step, StepId, Wait,
};
use rustc_hash::FxHashMap;

use super::findings::origin_of;
use super::replay::Replay;
use crate::msccl::matching::Matching;
use crate::msccl::program::{Gpu, Position, Program};

const ON_ENTRY: StepId = StepId(0);
const ON_EXIT: StepId = StepId(1);

struct Lowering<'a> {
    program: &'a Program,
    replay: &'a Replay<'a>,
    ranks: Vec<Vec<Lane>>,
    origins: Vec<Origin>,
    origin_ids: FxHashMap<Position, OriginId>,
}

pub fn lower(program: &Program, matching: &Matching, replay: &Replay) -> Schedule {
    // Make each chunk a part of a custom collective. All chunks are then equally long and nothing
    // is averaged, as in MSCCL.
    let (named, pieces) = replay.collective();
    let collective = replay.custom(|rank, chunk| {
        named.required(rank, chunk / pieces).renumbered(|part| part * pieces + chunk % pieces)
    });
    let mut lowering = Lowering {
        program,
        replay,
        ranks: program.gpus.iter().map(empty_lanes).collect(),
        origins: Vec::new(),
        origin_ids: FxHashMap::default(),
    };
    for one in &replay.moves {
        lowering.add_move(one.step, &one.from, &one.to, one.step);
    }
    for (at, _) in program.steps() {
        for &before in matching.releaser.get(&at).into_iter().chain(matching.sender.get(&at)) {
            lowering.add_wait(before, at, false);
        }
    }
    (0..program.ranks()).for_each(|rank| lowering.add_caller(Rank(rank), &collective));
    lowering.add_credits();

    let slots = replay.memory.iter().map(|slots| slots.len() as u32).fold(0, u32::max);
    Schedule {
        formulas: Vec::new(),
        is_lossy: false,
        name: program.name.clone(),
        collective,
        links: Links::All,
        domains: Default::default(),
        nic_reach: Default::default(),
        pieces: 1,
        registered: Default::default(),
        in_place: false,
        scratch: Scratch { slots: [slots, 0, 0, 0], depth: 1 },
        origins: lowering.origins,
        symmetry: Default::default(),
        ranks: lowering.ranks,
    }
}

fn empty_lanes(gpu: &Gpu) -> Vec<Lane> {
    let lengths = gpu.blocks.iter().map(|block| block.steps.len()).chain([ON_EXIT.index() + 1]);
    lengths.map(|steps| Lane { steps: vec![Step::default(); steps], ..Lane::default() }).collect()
}

impl Lowering<'_> {
    fn lane(&mut self, at: Position) -> &mut Lane {
        &mut self.ranks[at.rank.index()][at.block.index()]
    }

    fn step(&mut self, at: Position) -> &mut Step {
        &mut self.lane(at).steps[at.step.index()]
    }

    fn last_of_block(&self, at: Position) -> Position {
        Position { step: StepId::at(self.program.block(at).steps.len() - 1), ..at }
    }

    fn add_move(&mut self, at: Position, from: &[Place], to: &[Place], origin_step: Position) {
        let origin = *self.origin_ids.entry(origin_step).or_insert_with(|| {
            self.origins.push(origin_of(origin_step));
            OriginId::at(self.origins.len() - 1)
        });
        self.step(at).moves.push(Move {
            from: from.into(),
            to: to.into(),
            piece: 0,
            applies: Default::default(),
            multicast: Default::default(),
            keeps_order: Default::default(),
            origin,
            fused: None,
        });
    }

    fn add_wait(&mut self, before: Position, after: Position, credit: bool) {
        let wait = Wait { rank: before.rank, lane: before.block, step: before.step, credit };
        self.step(after).waits.push(wait);
        let signal = Signal { to: after.rank, kind: SignalKind::Data };
        if !self.step(before).signals.contains(&signal) {
            self.step(before).signals.push(signal);
        }
        if before.rank != after.rank && !self.lane(after).agree_first.contains(&before.rank) {
            self.lane(after).agree_first.push(before.rank);
        }
    }

    fn add_caller(&mut self, rank: Rank, collective: &Collective) {
        let (layout, blocks) = (&self.replay.layout, &self.program.gpus[rank.index()].blocks);
        let caller = |step| Position { rank, block: LaneId::at(blocks.len()), step };
        let (entry, exit) = (caller(ON_ENTRY), caller(ON_EXIT));
        for chunk in 0..layout.inputs {
            let input = Place { area: Area::Input, rank, chunk };
            self.add_move(entry, &[input], &[layout.input(rank, chunk)], entry);
        }
        for chunk in 0..layout.outputs {
            let (slot, output) =
                (layout.output(rank, chunk), Place { area: Area::Output, rank, chunk });
            let contents = self.replay.contents(slot);
            if !contents.sum.is_empty() && !collective.required(rank, chunk).is_empty() {
                self.add_move(exit, &[slot], &[output], contents.writer.unwrap_or(entry));
            }
        }
        for block in (0..blocks.len()).filter(|&block| !blocks[block].steps.is_empty()) {
            let first = Position { rank, block: LaneId::at(block), step: StepId(0) };
            self.add_wait(entry, first, false);
            self.add_wait(self.last_of_block(first), exit, false);
        }
    }

    /// Adds the waits that make it safe to reuse slots in the next tile. MSCCL has separate scratch
    /// for every tile of a call, but a schedule's tiles share theirs. So the first block that
    /// writes a slot must wait until all the slot's users have finished the previous tile.
    fn add_credits(&mut self) {
        let mut first_writers: FxHashMap<Place, Position> = FxHashMap::default();
        let mut credits = BTreeSet::new();
        for one in &self.replay.moves {
            let user = Position { step: StepId(0), ..one.step };
            for &slot in &one.to {
                first_writers.entry(slot).or_insert(user);
            }
            let writers = one.from.iter().chain(&one.to).filter_map(|slot| first_writers.get(slot));
            credits.extend(writers.filter(|&&writer| writer != user).map(|&writer| (user, writer)));
        }
        for (user, writer) in credits {
            self.add_wait(self.last_of_block(user), writer, true);
        }
    }
}
