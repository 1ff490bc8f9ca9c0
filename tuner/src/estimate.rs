//! Predicts the time of one call.
//!
//! A long call has too many tiles to simulate them all. The first few tiles are simulated, and the
//! remaining tiles are assumed to follow at the same interval.

use hocket_plan::abi::{
    ASSUMED_TYPE, ChannelBudget, ChannelLayout, DEFAULT_ROW, Demands, Format, Granule,
    SPAN_ELEMENTS, Slicing,
};
use hocket_plan::{Area, Definition, LaneId, Rank, StepId};

use crate::events::{Run, Scale};
use crate::{Error, Launch, Limits, Model, Resource, SimulatedMachine};

/// The most steps to simulate for one estimate. Normally the simulation continues until the scratch
/// has been reused, and then measures the interval over two more tiles. A schedule with many steps
/// gets fewer tiles, but at least two.
const MAX_EVENTS: usize = 1 << 16;

/// How long one resource is busy during a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    /// The resource.
    pub resource: Resource,
    /// The total time for which the resource is busy, in microseconds.
    pub busy_us: f64,
}

/// When the last block of a lane runs a step, in microseconds from the start of the kernel. The
/// times are rounded to nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct StepTime {
    /// The rank that runs the step.
    pub rank: Rank,
    /// The step's lane.
    pub lane: LaneId,
    /// The step's position in its lane.
    pub step: StepId,
    /// When the step's waits are over.
    pub start_us: f64,
    /// When its moves are done.
    pub end_us: f64,
}

/// What limits the time of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bottleneck {
    /// A resource, which is busy for longer than the call's latencies add up to.
    Busy(Resource),
    /// The launch, and the signals and fences of steps that wait for each other.
    Latency,
}

impl Bottleneck {
    /// Describes the bottleneck for people to read.
    pub fn name(self, machine: &SimulatedMachine) -> String {
        match self {
            Self::Busy(resource) => machine.name(resource),
            Self::Latency => "latency".into(),
        }
    }
}

/// The outcome of a simulation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    /// The microseconds that the call takes when identical calls run back to back.
    pub time_us: f64,
    /// The resource that is busy for longest.
    pub busiest: Usage,
    /// The link that is busy for longest, if the call uses any link.
    pub busiest_link: Option<Usage>,
    /// The launch that was simulated.
    pub launch: Launch,
    /// The number of blocks that the launch starts on the rank with the most lanes.
    pub blocks: u32,
    /// How the call is divided into tiles and slices.
    pub slicing: Slicing,
}

impl Model {
    /// Simulates a call with a given launch. `bytes` is the size of a rank's larger buffer.
    pub fn simulate(&self, bytes: u64, launch: Launch) -> Result<Estimate, Error> {
        Ok(self.simulate_sliced(self.slicing(bytes, launch)?, launch))
    }

    /// Simulates a single point-to-point send from the first rank to the last. The model must be of
    /// a schedule that makes this transfer.
    ///
    /// A send uses the lanes and slots of the runtime's point-to-point channel, whereas a
    /// collective uses the scratch.
    pub fn transfer(&self, bytes: u64, limits: Limits) -> Estimate {
        let (target, has_gpus) = (&self.machine.hardware, !self.machine.is_cpu());
        let is_remote = target.domains.separates(Rank(0), Rank(target.ranks - 1));
        let budget = ChannelBudget::usual(has_gpus);
        let layout =
            ChannelLayout::for_ranks(target.ranks, &target.domains, budget)[usize::from(is_remote)];
        let (lanes, slot_bytes) = match layout.lanes_for(bytes) {
            _ if self.program.scratch.slots_of(Area::Packets) > 0 => {
                (1, layout.packet_bytes.into())
            }
            lanes if layout.wants_lease(bytes.div_ceil(lanes.into())) => {
                (lanes, layout.lease_bytes(lanes).max(layout.slot_bytes.into()))
            }
            lanes => (lanes, layout.slot_bytes.into()),
        };
        // One block can serve several of the channel's lanes, and then moves a slot of each at
        // once.
        let blocks = lanes.min(limits.blocks.unwrap_or(limits.max_blocks));
        let step_bytes = slot_bytes.min(limits.slice_bytes.unwrap_or(u64::MAX)).max(1);
        let tiles = bytes.div_ceil(u64::from(lanes) * step_bytes).clamp(1, u32::MAX.into());
        let slice_bytes = bytes.div_ceil(tiles * u64::from(blocks));
        let slicing = Slicing {
            part_bytes: bytes,
            chunk_bytes: bytes,
            slice_bytes: slice_bytes as u32,
            slices: blocks,
            tiles: tiles as u32,
            sharers: 1,
            padded_bytes: slice_bytes,
        };
        self.simulate_sliced(slicing, Launch { blocks, slice_bytes })
    }

    fn simulate_sliced(&self, slicing: Slicing, launch: Launch) -> Estimate {
        let (scale, tiles) = (self.scale(&slicing), slicing.tiles);
        let (busiest, busiest_link) = self.usage(&scale, tiles);
        let running = self.running_us(&scale, tiles, busiest.busy_us);
        let time_us = self.launch_us(&slicing, running) + running;
        let blocks = slicing.slices * self.program.widest;
        Estimate { time_us, busiest, busiest_link, launch, blocks, slicing }
    }

    /// Finds what limits an estimate's time. Returns that with the microseconds that it needs.
    pub fn bottleneck(&self, estimate: &Estimate) -> (Bottleneck, f64) {
        let without_data = Scale { slice: 0.0, blocks: 1.0, ..self.scale(&estimate.slicing) };
        let running = self.running_us(&without_data, estimate.slicing.tiles, 0.0);
        let latency = self.launch_us(&estimate.slicing, running) + running;
        match estimate.busiest {
            Usage { resource, busy_us } if busy_us >= latency => {
                (Bottleneck::Busy(resource), busy_us)
            }
            _ => (Bottleneck::Latency, latency.min(estimate.time_us)),
        }
    }

    fn simulated_tiles(&self, tiles: u32) -> u32 {
        let max_tiles = (MAX_EVENTS / self.steps.len().max(1)).max(2) as u32;
        // On an ideal machine, blocks drift apart until the busiest link is never idle. That link
        // then sets the interval between tiles, so simulating one tile is enough.
        let wanted = if self.machine.is_ideal { 1 } else { self.program.scratch.depth + 3 };
        tiles.min(wanted).min(max_tiles)
    }

    /// The time of `tiles` tiles, for which the busiest resource needs `busy_us`.
    fn running_us(&self, scale: &Scale, tiles: u32, busy_us: f64) -> f64 {
        let simulated = self.simulated_tiles(tiles);
        let run = Run::new(self, scale, simulated, |_, _, _| {});
        let (end, earlier) = (run.end_of(simulated - 1), simulated.saturating_sub(3));
        let interval = (end - run.end_of(earlier)) / f64::from((simulated - 1 - earlier).max(1));
        // The last simulated tiles have no later tiles to compete with, so they may seem too fast.
        // Tiles cannot follow each other faster than the bottleneck serves them.
        end + interval.max(busy_us / f64::from(tiles)) * f64::from(tiles - simulated)
    }

    /// Returns a function from a call's size to the least microseconds that any schedule could take
    /// on this topology. There is no bound for a collective that the user defined, or if the ranks
    /// are not exactly the topology's GPUs.
    pub fn bound(&self) -> Option<impl Fn(u64) -> f64 + use<>> {
        let Definition::Standard { kind, root } = self.program.collective.definition else {
            return None;
        };
        let topology = self.machine.is_whole().then(|| self.machine.topology())?;
        let rate = match self.multicasts {
            true => topology.multicast_bound(kind, root),
            false => topology.bandwidth_bound(kind, root),
        };
        let path = (!self.machine.is_ideal).then(|| topology.latency_bound(kind, root));
        let latency = path.map_or(0.0, |path| path.latency.as_secs_f64() * 1e6);
        Some(move |bytes| rate.as_ref().map_or(0.0, |rate| rate.time_us(bytes)).max(latency))
    }

    /// Returns when each step of an estimate's first tile runs, lane after lane. Only the ranks
    /// that are [simulated](Self::simulated_for) are listed.
    pub fn timeline(&self, estimate: &Estimate) -> Vec<StepTime> {
        let (scale, tiles) = (self.scale(&estimate.slicing), estimate.slicing.tiles);
        let mut spans = vec![None; self.steps.len()];
        Run::new(self, &scale, self.simulated_tiles(tiles), |step, start, end| {
            spans[step].get_or_insert([start, end].map(|time| (time.last * 1e3).round() / 1e3));
        });
        let mut times = Vec::with_capacity(spans.len());
        for lanes in self.lanes.chunk_by(|a, b| a.rank == b.rank) {
            for (own, lane) in lanes.iter().zip((0..).map(LaneId)) {
                times.extend(own.steps.clone().zip((0..).map(StepId)).map(|(index, step)| {
                    let [start_us, end_us] = spans[index as usize].expect("every step runs");
                    StepTime { rank: own.rank, lane, step, start_us, end_us }
                }));
            }
        }
        times
    }

    /// Returns the rank that is simulated in place of `rank`, and whose steps take the same times.
    pub fn simulated_for(&self, rank: Rank) -> Rank {
        self.orbits.representative(rank)
    }

    pub(crate) fn slicing(&self, bytes: u64, launch: Launch) -> Result<Slicing, Error> {
        let (program, workspace) = (&self.program, self.machine.hardware.workspace());
        let part_bytes = bytes.div_ceil(program.collective.parts().into());
        let clusters = (launch.blocks / program.widest.max(1), 1);
        let granule = program.demands.map(|Demands { has_rows, .. }| Granule {
            elements: if has_rows { DEFAULT_ROW } else { SPAN_ELEMENTS }.into(),
            element_bytes: ASSUMED_TYPE.bytes() as u64,
            is_on_gpu: !self.machine.is_cpu(),
        });
        Slicing::new(program, &workspace, part_bytes, clusters, launch.slice_bytes, granule)
            .ok_or_else(|| Error(format!("{} does not fit in the scratch", program.name)))
    }

    fn scale(&self, slicing: &Slicing) -> Scale {
        let (program, machine) = (&self.program, &self.machine);
        let (blocks, tiles) = (f64::from(slicing.slices), f64::from(slicing.tiles));
        // With few rows, the first chunks have them all.
        let chunk = match program.demands.is_some_and(|demands| demands.has_rows) {
            true => slicing.chunk_bytes as f64,
            false => slicing.part_bytes as f64 / f64::from(program.pieces),
        };

        let parts = program.collective.input_parts() + program.collective.output_parts();
        let callers = f64::from(parts) * f64::from(program.pieces);
        let stored = |area: Area| {
            let (data, stored) = Format::of(area).unit_bytes();
            f64::from(program.scratch.slots_of(area)) * stored as f64 / data as f64
        };
        let staged: f64 = Area::STAGING.map(stored).iter().sum();
        let copies = f64::from(slicing.tiles.min(program.scratch.depth));
        let processor = &machine.constants.processor;
        let missing = |chunks: f64, cache: f64| {
            let fullness = chunks * chunk * f64::from(machine.ranks_per_processor()) / 1e6 / cache;
            1.0 - 1.0 / (1.0 + fullness * fullness * fullness)
        };
        // Consecutive calls alternate between the two halves of the scratch, so both halves count.
        let cold = missing(callers + 2.0 * staged * copies / tiles, processor.cache);
        let evicted = missing((callers + staged * copies) / tiles, processor.tile_cache);
        let slowdown = 1.0 + processor.block_miss * cold;
        Scale { slice: chunk / (blocks * tiles), blocks, cold, evicted, slowdown }
    }

    fn launch_us(&self, slicing: &Slicing, running: f64) -> f64 {
        let (machine, processor) = (&self.machine, &self.machine.constants.processor);
        let leaves_room = 2 * slicing.slices * self.program.widest <= machine.hardware.blocks;
        let late = processor.late_launch / (1.0 + running / processor.launch_overlap);
        let each = processor.shared_launch + if leaves_room { 0.0 } else { late };
        processor.launch + each * f64::from(machine.ranks_per_processor() - 1)
    }

    /// Returns the busiest of all resources, and the busiest link.
    fn usage(&self, scale: &Scale, tiles: u32) -> (Usage, Option<Usage>) {
        let orbits = &self.orbits;
        let mut busy = vec![0.0; orbits.all.len()];
        for lane in &self.lanes {
            let (memory, mut own) = (orbits.id(Resource::Memory(lane.rank)), 0.0);
            for step in &self.steps[lane.steps.start as usize..lane.steps.end as usize] {
                own += scale.in_block(step);
                busy[memory.index()] += scale.in_memory(step) * orbits.weight(memory);
                for load in self.loads(step) {
                    busy[load.resource.index()] += scale.of_load(load.fixed, load.per_byte);
                }
            }
            let blocks = &mut busy[orbits.id(Resource::Blocks(lane.rank)).index()];
            *blocks = own.max(*blocks);
        }
        let busiest = |count: usize| {
            let index = (0..count).rev().max_by(|&a, &b| busy[a].total_cmp(&busy[b]))?;
            let busy_us = busy[index] * f64::from(tiles);
            Some(Usage { resource: orbits.all[index].0, busy_us })
        };
        let link = busiest(orbits.links).filter(|link| link.busy_us > 0.0);
        (busiest(busy.len()).expect("a machine has a rank"), link)
    }
}
