//! The state that all GPUs and NICs of a machine share.

use std::rc::Rc;

use hocket_virtual_protocol::{GpuId, ProcessId};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rustc_hash::FxHashMap;

use crate::hardware::{Fault, Hardware};
use crate::model::{
    Access, Checker, Contents, Delay, Event, Home, Level, Operation, OperationId, Origin, Place,
    SequentialFences, SourceMap, Time, TimelineId, View,
};

/// The machine counts as idle after so many rounds without progress. No delay lasts as long.
const ROUNDS_UNTIL_IDLE: u64 = 100;
const TICKS_PER_ROUND: Time = 16;

/// The machine runs in *rounds*. In each round, every warp, stream and NIC gets one turn, unless
/// the seeded scheduler has chosen to delay it.
pub struct World {
    pub hardware: Hardware,
    pub checker: Checker,
    pub random: Xoshiro256PlusPlus,
    pub host: HostViews,
    pub sequential_fences: SequentialFences,
    /// For each GPU, the multiprocessors that no block is running on.
    pub free_multiprocessors: Vec<u32>,
    /// The source maps that programs have sent, by the bytes of their tables.
    pub source_maps: FxHashMap<Vec<u8>, Rc<SourceMap>>,
    /// How often a warp may repeat a wait in one turn while the machine is idle.
    pub idle_polls: u32,
    pub instructions: u64,
    /// The number of writes to registered host memory, which is where doorbells are.
    pub registered_writes: u64,
    now: Time,
    round: u64,
    last_progress: u64,
    operations: u64,
    timelines: u32,
}

/// What the program's threads on the host know. The machine cannot see how those threads
/// synchronise with each other, so it assumes that they do.
pub struct HostViews {
    /// All that any thread has waited for through the driver.
    synchronised: Rc<View>,
    /// For each GPU, what its kernels have released to host memory. Its proxy may have read that.
    from_gpu: Vec<View>,
    /// For each GPU, `synchronised` and the completions that its proxy has taken from a NIC.
    to_gpu: Vec<Rc<View>>,
}

impl HostViews {
    /// What is ordered before an operation that the program submits now.
    pub fn submitted(&self) -> Rc<View> {
        self.synchronised.clone()
    }

    pub fn synchronise(&mut self, view: &View) {
        Rc::make_mut(&mut self.synchronised).join(view, Level::Aliased);
    }

    pub fn release_from(&mut self, gpu: GpuId, view: &View) {
        self.from_gpu[gpu.index()].join(view, Level::Aliased);
    }

    pub fn complete_for(&mut self, gpu: GpuId, view: &View) {
        Rc::make_mut(&mut self.to_gpu[gpu.index()]).join(view, Level::Aliased);
    }

    /// What is ordered before a transfer that the proxy of `gpu` posts now.
    pub fn posted_by(&self, gpu: GpuId) -> View {
        let mut view = self.from_gpu[gpu.index()].clone();
        self.released_to(gpu).iter().for_each(|other| view.join(other, Level::Aliased));
        view
    }

    /// What a kernel of `gpu` acquires by reading a word that the host has written.
    pub fn released_to(&self, gpu: GpuId) -> [&Rc<View>; 2] {
        [&self.synchronised, &self.to_gpu[gpu.index()]]
    }
}

impl World {
    pub fn new(hardware: Hardware, seed: u64, is_strict: bool) -> Self {
        let gpus = &hardware.description().gpus;
        Self {
            checker: Checker::new(is_strict),
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            host: HostViews {
                synchronised: Rc::default(),
                from_gpu: vec![View::default(); gpus.len()],
                to_gpu: vec![Rc::default(); gpus.len()],
            },
            sequential_fences: SequentialFences::default(),
            free_multiprocessors: gpus.iter().map(|gpu| gpu.multiprocessors).collect(),
            source_maps: FxHashMap::default(),
            idle_polls: 1,
            instructions: 0,
            registered_writes: 0,
            now: 0,
            round: 0,
            last_progress: 0,
            operations: 0,
            timelines: 0,
            hardware,
        }
    }

    /// A time that is later than all earlier ones.
    pub fn tick(&mut self) -> Time {
        self.now += 1;
        self.now
    }

    pub fn start_round(&mut self) {
        self.round += 1;
        self.now += TICKS_PER_ROUND;
    }

    /// Notes that something has happened that another part of the machine may be waiting for.
    pub fn note_progress(&mut self) {
        self.last_progress = self.round;
    }

    /// Whether everything that is running is only waiting, as it would for a rank that is late.
    pub fn is_idle(&self) -> bool {
        self.round - self.last_progress > ROUNDS_UNTIL_IDLE
    }

    pub fn new_timeline(&mut self) -> TimelineId {
        self.timelines += 1;
        TimelineId(self.timelines - 1)
    }

    pub fn new_operation(
        &mut self,
        timeline: TimelineId,
        (process, gpu): (ProcessId, GpuId),
        origin: Origin,
    ) -> Rc<Operation> {
        self.operations += 1;
        Rc::new(Operation { id: OperationId(self.operations), timeline, process, gpu, origin })
    }

    /// Writes memory, unless the link to that memory drops writes.
    pub fn write(&mut self, place: &Place, data: &[u8], access: &Access, delay: Option<Delay>) {
        let (from, home) = (access.event.operation.gpu, place.allocation.home);
        if home != Home::Shared {
            self.note_progress();
        }
        self.registered_writes += u64::from(matches!(place.contents, Contents::Process(..)));
        let drops =
            matches!(home, Home::Gpu(to) if self.hardware.has(Fault::DroppedWrites(from, to)));
        if !drops || matches!(access.event.operation.origin, Origin::Nic) {
            place.write(data, access, delay, &mut self.checker);
        }
    }

    /// Makes an access of an operation that is not a kernel, after all that `view` covers.
    pub fn write_as(&mut self, event: Event, view: &View, place: &Place, data: &[u8]) {
        let access = Access { event: &event.into(), lanes: 1, alias: place.alias, knowledge: view };
        self.write(place, data, &access, None);
    }

    /// The same for a read. If it observes strong writes, it adds what they released to `view`.
    pub fn read_as(&mut self, event: Event, view: &mut View, place: &Place, data: &mut [u8]) {
        let access = Access { event: &event.into(), lanes: 1, alias: place.alias, knowledge: view };
        let observed = place.read(data, &access, false, &mut self.checker);
        let messages = observed.iter().filter_map(|write| write.message.as_ref());
        let mut views: Vec<_> = messages.filter_map(|it| it.released.last()?.as_ref()).collect();
        views.sort_unstable_by_key(|view| Rc::as_ptr(view));
        views.dedup_by_key(|view| Rc::as_ptr(view));
        views.into_iter().for_each(|released| view.join(released, Level::Aliased));
    }

    /// The view with which an operation ends, given what its accesses came after.
    pub fn end_of(&self, operation: &Operation, mut view: View) -> Rc<View> {
        view.add_operation(operation.timeline, operation.id);
        view.promote(if self.checker.is_strict() { Level::Ordered } else { Level::Released });
        view.into()
    }
}

/// Lets the scheduler delay one part of the machine for some rounds.
#[derive(Default)]
pub struct Stall {
    until: u64,
}

impl Stall {
    /// Whether the part misses this round. Once in `odds` turns, a delay of up to `longest` rounds
    /// begins.
    pub fn holds(&mut self, world: &mut World, odds: u32, longest: u64) -> bool {
        if world.round >= self.until && !world.is_idle() && world.random.random_ratio(1, odds) {
            self.until = world.round + world.random.random_range(1..=longest);
        }
        world.round < self.until
    }
}
