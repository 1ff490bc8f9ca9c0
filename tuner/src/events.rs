//! The discrete-event simulation of a schedule's tiles.
//!
//! Lanes execute their steps in order of time, and queue for the resources that they share. A
//! resource serves requests in the order in which they arrive, so the end of a step is known as
//! soon as the step starts.
//!
//! All blocks of a lane do the same work, and each waits only for the corresponding block of
//! another lane. The simulation therefore tracks only the first and the last block of each lane.
//! The first block can be several steps ahead of the last, which is how one block's latency
//! overlaps with another block's transfers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::model::Model;
use crate::model::costs::{Dependency, StepCost};
use crate::orbits::ResourceId;
use crate::{Processor, Resource};

/// The factors that turn a model's costs into times for one call size and one launch.
pub struct Scale {
    /// The bytes of a chunk that one block moves in one tile.
    pub slice: f64,
    /// The number of blocks in each lane.
    pub blocks: f64,
    /// The fraction of the first accesses to the caller's buffers that miss the cache.
    pub cold: f64,
    /// The fraction of all other accesses that miss the cache.
    pub evicted: f64,
    /// The factor by which cache misses lengthen a block's own time.
    pub slowdown: f64,
}

impl Scale {
    /// The time for which all blocks of a step together occupy their rank's memory.
    pub fn in_memory(&self, step: &StepCost) -> f64 {
        let [cached, cold, evicted] =
            [step.accesses.cached, step.accesses.cold, step.accesses.evicted].map(f64::from);
        (cached + cold * self.cold + evicted * self.evicted) * self.slice * self.blocks
    }

    /// The time that one block needs for a step, if it never has to wait.
    pub fn in_block(&self, step: &StepCost) -> f64 {
        f64::from(step.per_byte) * self.slice * self.slowdown
    }

    /// The time for which all blocks of a step together occupy a link or a proxy.
    pub fn of_load(&self, fixed: f32, per_byte: f64) -> f64 {
        (f64::from(fixed) + per_byte * self.slice) * self.blocks
    }
}

/// The times at which the first and the last block of a lane reach some point.
#[derive(Clone, Copy, Default)]
pub struct BlockTimes {
    pub first: f64,
    pub last: f64,
}

impl BlockTimes {
    const NOT_YET: Self = Self { first: -1.0, last: -1.0 };

    fn after(self, delay: f64) -> Self {
        Self { first: self.first + delay, last: self.last + delay }
    }

    fn max(self, other: Self) -> Self {
        Self { first: self.first.max(other.first), last: self.last.max(other.last) }
    }
}

/// Marks the end of a linked list of waiting lanes.
const NO_LANE: u32 = u32::MAX;

/// How far a lane has got.
struct Cursor {
    tile: u32,
    step: u32,
    /// The number of the step's dependencies that have been met. `ready` is the latest of their
    /// times.
    met: usize,
    ready: BlockTimes,
    memory: ResourceId,
    /// The next lane that waits for the same step.
    next_waiting: u32,
}

/// One simulation of the first tiles of a call.
pub struct Run<'a> {
    model: &'a Model,
    scale: &'a Scale,
    tiles: u32,
    cursors: Vec<Cursor>,
    /// The lanes whose next step can start, earliest first. A time is stored as the bits of its
    /// `f64`, which sort in the same order as the time.
    queue: BinaryHeap<Reverse<(u64, u32)>>,
    /// For each resource, the time at which it will have served all requests so far.
    free: Vec<f64>,
    /// For each step of each tile, the time at which it ends. `waiting` has the same indices, and
    /// holds the first lane that waits for the step.
    ends: Vec<BlockTimes>,
    waiting: Vec<u32>,
}

impl<'a> Run<'a> {
    /// Simulates `tiles` tiles. `observe` is called with the index, start and end of each step.
    pub fn new(
        model: &'a Model,
        scale: &'a Scale,
        tiles: u32,
        mut observe: impl FnMut(usize, BlockTimes, BlockTimes),
    ) -> Self {
        let (orbits, events) = (&model.orbits, model.steps.len() * tiles as usize);
        let cursors = model.lanes.iter().map(|lane| Cursor {
            tile: if lane.steps.is_empty() { tiles } else { 0 },
            step: lane.steps.start,
            met: 0,
            ready: BlockTimes::default().after(lane.opening.into()),
            memory: orbits.id(Resource::Memory(lane.rank)),
            next_waiting: NO_LANE,
        });
        let mut run = Self {
            model,
            scale,
            tiles,
            cursors: cursors.collect(),
            queue: BinaryHeap::with_capacity(model.lanes.len()),
            free: vec![0.0; orbits.all.len()],
            ends: vec![BlockTimes::NOT_YET; events],
            waiting: vec![NO_LANE; events],
        };
        (0..model.lanes.len() as u32).for_each(|lane| run.advance(lane));
        while let Some(Reverse((_, lane))) = run.queue.pop() {
            let Cursor { step, ready, .. } = run.cursors[lane as usize];
            observe(step as usize, ready, run.take_step(lane));
        }
        run
    }

    /// The time at which all lanes would be done if `tile` were the last tile.
    pub fn end_of(&self, tile: u32) -> f64 {
        let end = |step| self.ends[self.event(tile, step)].last;
        let signalled = |awaited: &Dependency| end(awaited.step.0) + f64::from(awaited.latency);
        let ends = self.model.lanes.iter().flat_map(|lane| {
            let own = lane.steps.clone().next_back().map(end);
            self.model.dependencies(&lane.closing).iter().map(signalled).chain(own)
        });
        ends.fold(0.0, f64::max)
    }

    fn event(&self, tile: u32, step: u32) -> usize {
        tile as usize * self.model.steps.len() + step as usize
    }

    /// Queues a lane's next step. If that step depends on a step that has not started, the lane is
    /// added to that step's waiting list instead.
    fn advance(&mut self, lane: u32) {
        let Cursor { tile, step, met, mut ready, .. } = self.cursors[lane as usize];
        if tile == self.tiles {
            return;
        }
        let dependencies = self.model.dependencies(&self.model.steps[step as usize].dependencies);
        for (met, awaited) in dependencies.iter().enumerate().skip(met) {
            let ago = if awaited.is_credit { self.model.program.scratch.depth } else { 0 };
            let Some(tile) = tile.checked_sub(ago) else { continue };
            let event = self.event(tile, awaited.step.0);
            if self.ends[event].first < 0.0 {
                let next_waiting = std::mem::replace(&mut self.waiting[event], lane);
                let cursor = &mut self.cursors[lane as usize];
                (cursor.met, cursor.ready, cursor.next_waiting) = (met, ready, next_waiting);
                return;
            }
            ready = ready.max(self.ends[event].after(awaited.latency.into()));
        }
        self.cursors[lane as usize].ready = ready;
        self.queue.push(Reverse((ready.first.to_bits(), lane)));
    }

    fn take_step(&mut self, lane: u32) -> BlockTimes {
        let Cursor { tile, step, ready, memory, .. } = self.cursors[lane as usize];
        let end = self.serve(&self.model.steps[step as usize], ready, memory);
        let event = self.event(tile, step);
        self.ends[event] = end;
        let mut waiting = self.waiting[event];
        while waiting != NO_LANE {
            let next = self.cursors[waiting as usize].next_waiting;
            self.advance(waiting);
            waiting = next;
        }

        let (steps, cursor) =
            (&self.model.lanes[lane as usize].steps, &mut self.cursors[lane as usize]);
        let flushed = end.after(self.model.steps[step as usize].flush.into());
        (cursor.step, cursor.met, cursor.ready) = (step + 1, 0, flushed);
        if cursor.step == steps.end {
            let Processor { tile: tile_setup, .. } = self.model.machine.constants.processor;
            (cursor.tile, cursor.step, cursor.ready) =
                (tile + 1, steps.start, flushed.after(tile_setup));
        }
        self.advance(lane);
        end
    }

    /// Reserves time on every resource that a step uses, and returns the step's end. The resources
    /// work in parallel, so the slowest one decides.
    fn serve(&mut self, step: &StepCost, ready: BlockTimes, memory: ResourceId) -> BlockTimes {
        let Processor { lockstep, link_lockstep, stall, .. } =
            self.model.machine.constants.processor;
        let (scale, own) = (self.scale, self.scale.in_block(step));
        let start = ready.after(step.before.into());
        let mut end = start.after(own);
        let mut reserve = |resource: ResourceId, start: BlockTimes, lockstep: f64, time: f64| {
            // The fraction of the reserved time after which the first block is done.
            let lead = lockstep + (1.0 - lockstep) / scale.blocks;
            let free = &mut self.free[resource.index()];
            let begins = free.max(start.first);
            *free = begins + time;
            let last = free.max(start.last + time / scale.blocks);
            end = end.max(BlockTimes { first: begins + time * lead, last });
        };
        let in_memory = scale.in_memory(step) * self.model.orbits.weight(memory);
        if in_memory > 0.0 {
            reserve(memory, start.after(own * stall), lockstep, in_memory);
        }
        let lockstep = if step.posts { 0.0 } else { link_lockstep.min(1.0) };
        for load in self.model.loads(step) {
            reserve(load.resource, start, lockstep, scale.of_load(load.fixed, load.per_byte));
        }
        end.after(step.after.into())
    }
}
