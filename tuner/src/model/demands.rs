//! Computes how much time a step's moves need from its block, its memory, its proxy and the links.
//!
//! A rank's memory is charged for everything that the rank reads and writes, even in a peer's
//! memory. This is accurate enough because, in a collective, the peers access this rank's memory
//! about as much.

use std::ops::Range;

use hocket_plan::abi::{Format, MoveShape, posts, relative_size, relative_sizes};
use hocket_plan::{
    Action, Area, Move, Place, Rank, Schedule, Sides, SignalKind, Step, StepPresence,
};
use hocket_topology::{DeviceId, DeviceKind, LinkId, NetworkKind};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::costs::{Accesses, Load, StepCost};
use super::dependencies::path_latency;
use crate::constants::per_byte;
use crate::machine::Routes;
use crate::orbits::Orbits;
use crate::{Error, Processor, Resource, SimulatedMachine, Switching};

/// Link times are multiplied by this factor, so that rounding errors cannot make an optimal
/// schedule seem faster than the exact bound.
const ROUNDED_UP: f64 = 1.0 + 1e-10;

/// An access through a switch takes a block as long as this many accesses to a peer. NCCL's model
/// has 1.8 for its own kernels. Hocket's have not been timed on a switch, and too few blocks cost
/// far more than too many.
const SWITCHED_ACCESS: f64 = 4.0;

/// The number of experts that a token of a routed collective is taken to choose, at random.
const ASSUMED_CHOICES: u32 = 8;

/// Collects the costs of all steps of a schedule, one step at a time.
pub struct Demands<'a> {
    schedule: &'a Schedule,
    machine: &'a SimulatedMachine,
    orbits: &'a Orbits,
    action: Action,
    switching: Switching,
    /// The chunks of the representatives' inputs that have been read, and so may be in the cache.
    read: FxHashSet<Place>,
    /// For each resource, the index in `loads` of its latest load.
    latest: Vec<Option<u32>>,
    pub loads: Vec<Load>,
    pub multicasts: bool,
    /// The presence of the places of the step that is next.
    pub presence: StepPresence,
    /// The index in `loads` of the current step's first load.
    first: u32,
}

/// The bytes that an area stores for each byte of data. Flags make this more than 1.
fn storage_ratio(area: Area) -> f64 {
    let (data, stored) = Format::of(area).unit_bytes();
    stored as f64 / data as f64
}

impl<'a> Demands<'a> {
    pub fn new(
        schedule: &'a Schedule,
        machine: &'a SimulatedMachine,
        orbits: &'a Orbits,
        switching: Switching,
    ) -> Self {
        let (action, read) = (schedule.action(), FxHashSet::default());
        let switching = if machine.hardware.has_multicast { switching } else { Switching::None };
        let latest = vec![None; orbits.all.len()];
        let (loads, multicasts) = (Vec::new(), false);
        Self {
            schedule,
            machine,
            orbits,
            action,
            switching,
            read,
            latest,
            loads,
            multicasts,
            presence: StepPresence::default(),
            first: 0,
        }
    }

    /// The share of its tokens that a place is expected to hold.
    fn fullness(&self, place: Place) -> f64 {
        let Some(ranks) = self.presence.of(place).and_then(|it| it.routed_to) else { return 1.0 };
        let all = self.schedule.collective.ranks;
        let elsewhere = f64::from(all - (ranks.last.0 - ranks.first.0 + 1)) / f64::from(all);
        let not_hot = if ranks.first == Rank(0) { 1.0 - self.machine.skew } else { 1.0 };
        1.0 - (0..ASSUMED_CHOICES).fold(not_hot, |missing, _| missing * elsewhere)
    }

    /// The bytes that a move reads from each source for each nominal byte, and those that it writes
    /// to each destination. A move reads only the tokens that it writes somewhere.
    fn sizes(&self, one: &Move) -> [SmallVec<[f64; 8]>; 2] {
        let (read, written) = relative_sizes(self.schedule, one);
        let most = one.to.iter().map(|&place| self.fullness(place)).fold(0.0, f64::max);
        let held = |(size, &place): (f64, &Place)| size * self.fullness(place).min(most);
        [read.zip(&one.from).map(held).collect(), written.zip(&one.to).map(held).collect()]
    }

    pub fn of_step(
        &mut self,
        routes: &mut Routes,
        rank: Rank,
        step: &Step,
        dependencies: Range<u32>,
    ) -> Result<StepCost, Error> {
        let (schedule, machine) = (self.schedule, self.machine);
        let (processor, proxy) = (&machine.constants.processor, &machine.constants.proxy);
        self.first = self.loads.len() as u32;
        let (accesses, loads) = (Accesses::default(), 0..0);
        let (before, per_byte, after, flush, posts) = (0.0, 0.0, 0.0, 0.0, false);
        let mut cost =
            StepCost { dependencies, loads, accesses, before, per_byte, after, flush, posts };

        let mut shapes = SmallVec::<[MoveShape; 4]>::new();
        let (mut farthest_read, mut farthest_write) = (0.0_f64, 0.0_f64);
        for one in step.moves.iter().filter(|one| !schedule.crosses_network(rank, one)) {
            let shape = MoveShape::of(one);
            shapes.extend((!shapes.contains(&shape)).then_some(shape));
            let [read, written] = &self.sizes(one);
            let least = cost.per_byte + self.over_links(rank, one, [read, written]);
            farthest_read = farthest_read.max(self.read(routes, rank, one, read, &mut cost)?);
            farthest_write = farthest_write.max(self.write(routes, rank, one, written, &mut cost)?);
            cost.per_byte = cost.per_byte.max(least);
        }
        let far = step.moves.iter().filter(|one| schedule.crosses_network(rank, one));
        for post in self::posts(schedule, far) {
            let (from, to) = (post.from.rank, post.to.rank);
            let slots =
                f64::from(post.slots) * relative_size(post.element) * self.fullness(post.from);
            let latency = self.send(routes, from, to, slots)?;
            self.add(Resource::Proxy(rank), proxy.message, slots * self::per_byte(proxy.copy));
            farthest_read = farthest_read.max(if to == rank { latency } else { 0.0 });
            // A NIC's put completes with its acknowledgement, and a socket's once it has been sent.
            if from == rank && machine.hardware.network == NetworkKind::Rdma {
                cost.flush = cost.flush.max((2.0 * latency - proxy.latency) as f32);
            }
            cost.posts = true;
        }
        if machine.is_cpu() {
            // One thread runs all of a rank's lanes.
            self.add(Resource::Blocks(rank), 0.0, cost.per_byte.into());
        }

        let batches = shapes.len() + usize::from(cost.posts);
        let lines = shapes.iter().filter(|shape| shape.format == Format::Lines).count();
        let reduces_lines =
            |one: &Move| one.from.len() > 1 && one.from.iter().any(|it| it.area == Area::Lines);
        let starting = batches as f64 * processor.batch
            + lines as f64 * processor.line_batch
            + if step.moves.iter().any(reduces_lines) { processor.line_reduction } else { 0.0 };
        // A remote read is a round trip. So is the fence that waits for remote writes to arrive.
        cost.before = (starting + 2.0 * farthest_read) as f32;
        if step.signals.iter().any(|signal| signal.kind == SignalKind::Data) {
            let fence = processor.fence
                + if machine.ranks_per_processor() > 2 { processor.shared_fence } else { 0.0 };
            cost.after = (fence + 2.0 * farthest_write) as f32;
        }
        cost.loads = self.first..self.loads.len() as u32;
        Ok(cost)
    }

    /// Charges a step for reading a move's sources. Returns the latency from the farthest source.
    fn read(
        &mut self,
        routes: &mut Routes,
        rank: Rank,
        one: &Move,
        sizes: &[f64],
        cost: &mut StepCost,
    ) -> Result<f64, Error> {
        let processor = &self.machine.constants.processor;
        let is_switched = self.switched_sides(one).from;
        let rates = [processor.cache_read, processor.memory_read, processor.polled_read];
        let mut farthest = 0.0_f64;
        for ((index, place), &size) in one.from.iter().enumerate().zip(sizes) {
            let is_cold =
                place.area == Area::Input && self.read.insert(self.action.split_place(*place).of);
            cost.accesses.add(place.area, size, rates, processor, is_cold);
            if !is_switched || index == 0 {
                cost.per_byte += self.work(place, size, processor.block_read);
            }
            let bytes = if is_switched { 0.0 } else { size * storage_ratio(place.area) };
            farthest = farthest.max(self.send(routes, place.rank, rank, bytes)?);
        }
        if is_switched {
            self.through_switch(one.from.iter().map(|place| place.rank), [rank]);
        }
        Ok(farthest)
    }

    /// Charges a step for writing a move's destinations. Returns the latency to the farthest
    /// destination.
    fn write(
        &mut self,
        routes: &mut Routes,
        rank: Rank,
        one: &Move,
        sizes: &[f64],
        cost: &mut StepCost,
    ) -> Result<f64, Error> {
        let processor = &self.machine.constants.processor;
        let is_switched = self.switched_sides(one).to;
        let rates = [processor.cache_write, processor.memory_write, processor.polled_write];
        let mut farthest = 0.0_f64;
        for ((index, place), &size) in one.to.iter().enumerate().zip(sizes) {
            cost.accesses.add(place.area, size, rates, processor, place.area.is_callers());
            if !is_switched || index == 0 {
                let is_staged = place.area == Area::Network && !self.machine.is_cpu();
                let most =
                    if is_staged { self.machine.constants.proxy.staging } else { f64::INFINITY };
                cost.per_byte += self.work(place, size, processor.block_write.min(most));
            }
            let bytes = if is_switched { 0.0 } else { size * storage_ratio(place.area) };
            farthest = farthest.max(self.send(routes, rank, place.rank, bytes)?);
        }
        if is_switched {
            self.through_switch([rank], one.to.iter().map(|place| place.rank));
        }
        Ok(farthest)
    }

    /// The least time that a block needs for one byte of a move, because it can keep only so many
    /// accesses to other GPUs in flight. Reads and writes travel in opposite directions.
    fn over_links(&self, rank: Rank, one: &Move, [read, written]: [&[f64]; 2]) -> f32 {
        let machine = self.machine;
        let bytes = |side: &[Place], sizes: &[f64], is_switched: bool| {
            let is_far =
                |(place, _): &(&Place, &f64)| machine.gpu_of(place.rank) != machine.gpu_of(rank);
            let far = side.iter().zip(sizes).filter(is_far);
            let bytes: f64 = far.map(|(place, size)| size * storage_ratio(place.area)).sum();
            if is_switched { bytes.min(SWITCHED_ACCESS) } else { bytes }
        };
        let Sides { from, to } = self.switched_sides(one);
        let most = bytes(&one.from, read, from).max(bytes(&one.to, written, to));
        (most * per_byte(machine.constants.processor.block_link)) as f32
    }

    fn switched_sides(&self, one: &Move) -> Sides {
        let Sides { from, to } = MoveShape::of(one).multicast;
        let (reduces, multicasts) =
            (self.switching == Switching::Reduces, self.switching != Switching::None);
        Sides { from: from && reduces, to: to && multicasts }
    }

    /// A block's time for `size` bytes of data in `place`. `rate` is the block's rate for bulk
    /// data.
    fn work(&self, place: &Place, size: f64, rate: f64) -> f32 {
        let flag_work = self.machine.constants.processor.flag_work;
        let work = if place.area.is_flagged() { flag_work } else { 1.0 };
        (size * per_byte(rate) * storage_ratio(place.area) * work) as f32
    }

    /// Charges the links between two ranks with `bytes` bytes for each byte of a slice. Returns the
    /// latency of the route.
    fn send(
        &mut self,
        routes: &mut Routes,
        from: Rank,
        to: Rank,
        bytes: f64,
    ) -> Result<f64, Error> {
        let machine = self.machine;
        if machine.gpu_of(from) == machine.gpu_of(to) {
            return Ok(0.0);
        }
        for hop in &machine.route(routes, from, to)?.hops {
            let efficiency = machine.constants.efficiency.of(machine.topology()[hop.link].kind);
            self.carry(hop.link, bytes * hop.share / efficiency);
        }
        path_latency(machine, routes, from, to)
    }

    /// Charges the links of a multicast switch. The switch receives one copy of the data from each
    /// sender, and sends one copy to each receiver.
    fn through_switch(
        &mut self,
        senders: impl IntoIterator<Item = Rank>,
        receivers: impl IntoIterator<Item = Rank>,
    ) {
        let (machine, topology) = (self.machine, self.machine.topology());
        self.multicasts = true;
        let is_switch =
            |end: DeviceId| topology[end].kind == DeviceKind::Switch { multicast: true };
        let up = senders.into_iter().map(|rank| topology.leaving(machine.gpu_of(rank).into()));
        let down = receivers.into_iter().map(|rank| topology.entering(machine.gpu_of(rank).into()));
        for links in up.chain(down) {
            let has_switch =
                |&&link: &&LinkId| is_switch(topology[link].from) || is_switch(topology[link].to);
            let share = 1.0 / links.iter().filter(has_switch).count() as f64;
            for &link in links.iter().filter(has_switch) {
                self.carry(link, share / machine.constants.efficiency.multicast);
            }
        }
    }

    fn carry(&mut self, link: LinkId, bytes: f64) {
        let rate = self.machine.topology()[link].bandwidth.gigabytes_per_second();
        self.add(Resource::Link(link), 0.0, bytes * per_byte(rate) * ROUNDED_UP);
    }

    fn add(&mut self, resource: Resource, fixed: f64, per_byte: f64) {
        let resource = self.orbits.id(resource);
        let latest = &mut self.latest[resource.index()];
        let index = latest.filter(|&index| index >= self.first).unwrap_or_else(|| {
            self.loads.push(Load { resource, fixed: 0.0, per_byte: 0.0 });
            self.loads.len() as u32 - 1
        });
        *latest = Some(index);
        self.loads[index as usize].fixed += fixed as f32;
        self.loads[index as usize].per_byte += per_byte * self.orbits.weight(resource);
    }
}

impl Accesses {
    /// Adds an access of `size` bytes. `rates` are the rates for a cache hit, for a miss and for
    /// polled data. `is_cold` means that nothing has touched the place since the previous call.
    fn add(
        &mut self,
        area: Area,
        size: f64,
        rates: [f64; 3],
        processor: &Processor,
        is_cold: bool,
    ) {
        let (bytes, [hit, miss, polled]) = (size * storage_ratio(area), rates.map(per_byte));
        let each = match Format::of(area) {
            Format::Bare => hit,
            Format::Lines => polled,
            Format::Packets => polled * processor.packet_polling,
        };
        self.cached += (bytes * each) as f32;
        let extra = if is_cold { &mut self.cold } else { &mut self.evicted };
        *extra += (bytes * (miss - hit).max(0.0)) as f32;
    }
}
