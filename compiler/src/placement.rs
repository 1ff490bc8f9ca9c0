//! Turns the graph into tasks, by deciding where each value is stored and which rank moves it.
//!
//! In the result, every location is written at most once, every task accesses only memory that its
//! rank or the network can reach, and every task has a higher level than the writers of its
//! sources.
//!
//! A value normally gets one task on its rank. That task reduces the value's operands, or reads the
//! value where it arrived. It then writes the value to all the outputs, peers and scratch that need
//! it. "Receive, reduce and send" is thus one move, and a value that is only read where it already
//! lies gets no task. Transfers over the network or in other lanes get tasks of their own.

use std::iter::repeat;

use hocket_plan::{
    Area, AxisSet, Function, Fused, Image, OriginId, Place, Protocol, Rank, Shift, Sides, Target,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::graph::{BatchId, Graph, Source, ValueId, ValueRef};
use crate::multicast;
use crate::tasks::{Attributes, LocationRef, Multicast, Task, TaskId, Tasks};
use crate::uses::{Transfer, UseAnalysis, UseTable, Uses, by_lane};

type Locations = SmallVec<[LocationRef; 10]>;
type Origins = SmallVec<[OriginId; 12]>;

/// The number of values whose uses are analysed in one batch. A batch is large enough to be worth
/// waking a thread, and small enough to stay in that thread's cache.
const ANALYSED_AT_ONCE: usize = 1 << 14;

pub fn place(graph: &Graph, target: &Target, is_routed: bool) -> Tasks {
    let analysis = &UseAnalysis::new(graph, target);
    let multicasts = multicast::assign(graph, target);
    let action = multicast::action(graph, target, &multicasts);
    let mut placer = Placer {
        graph,
        target,
        is_routed,
        analysis,
        multicasts,
        tasks: Tasks::with_capacity(target.ranks, action, graph.bound()),
        location_of: vec![None; graph.bound()],
    };
    placer.tasks.messages = vec![Vec::new(); graph.batches.len()];
    // Packing a message's chunks into consecutive slots costs a copy, unless they have to be copied
    // to the network's scratch anyway.
    placer.tasks.packs_messages =
        !placer.nic_reaches(Area::Input, true) && !placer.nic_reaches(Area::Output, true);
    let mut analysed = UseTable::default();
    // Each iteration places one batch while it analyses the next. The last iteration only places.
    for first in (0..graph.bound()).step_by(ANALYSED_AT_ONCE).chain([graph.bound()]) {
        let place = || analysed.iter().for_each(|(id, uses)| placer.place(id, &uses));
        let next = first..graph.bound().min(first + ANALYSED_AT_ONCE);
        ((), analysed) = rayon::join(place, || analysis.analyse(next));
    }
    placer.tasks
}

fn transfer_origins(graph: &Graph, transfers: &[Transfer]) -> impl Iterator<Item = OriginId> {
    transfers.iter().map(|transfer| graph[transfer.id.of].origin)
}

struct Placer<'a> {
    graph: &'a Graph,
    target: &'a Target,
    /// Whether the collective is routed, so that a location holds only some of a value's tokens.
    is_routed: bool,
    analysis: &'a UseAnalysis<'a>,
    multicasts: FxHashMap<BatchId, Multicast>,
    tasks: Tasks,
    /// For each placed value, the location at which its users read it. For a transfer whose operand
    /// has been placed but which has not been placed itself, the location that it is read from.
    location_of: Vec<Option<LocationRef>>,
}

impl Placer<'_> {
    fn place(&mut self, id: ValueId, uses: &Uses) {
        let (graph, rank) = (self.graph, self.graph[id].rank);
        let mut from = Locations::new();
        match graph[id].source {
            Source::Input(chunk) => from.push(self.tasks.add_location(Area::Input, rank, chunk)),
            Source::Transfer { .. } => from.push(self.arrival(id.into())),
            _ => graph.operands(id).for_each(|operand| from.push(self.location(operand))),
        };
        let arrival = (!graph[id].is_computed()).then(|| from[0]);
        let local = arrival.filter(|&location| self.tasks.place(location).rank == rank);
        let arrived_in_output = local.is_some_and(|location| {
            let Place { area, chunk, .. } = self.tasks.place(location);
            area == Area::Output && graph.outputs(id).next() == Some(chunk)
        });

        let mut to = Locations::new();
        for chunk in graph.outputs(id).skip(arrived_in_output.into()) {
            to.push(self.tasks.add_location(Area::Output, rank, chunk));
        }
        self.expose(id, uses, local, &mut to);
        let send_buffer = self.send_buffer(id, uses, local, &mut to);
        let mut message_sources = Locations::new();
        for _ in uses.messages {
            let shared = send_buffer.filter(|_| !self.tasks.packs_messages);
            message_sources.push(shared.unwrap_or_else(|| self.add(Area::Network, id, &mut to)));
        }

        // A put sends all tokens that its source holds, so each receiver gets a source of its own.
        let (own_puts, shared_puts) =
            uses.puts.split_at(usize::from(self.is_routed) * uses.puts.len());
        let put_sources: Locations =
            own_puts.iter().map(|_| self.add(Area::Network, id, &mut to)).collect();

        // A pulled value is read from the peer only once. If it has a single user, that user reads
        // it directly. Otherwise it is first copied into local memory.
        let later_reads = uses.reductions + by_lane(uses.other_lanes).count();
        let is_read_once = later_reads == 1 && to.is_empty() && uses.pushes.is_empty();
        let is_readable =
            |it: &LocationRef| !self.is_routed || self.tasks.area(it.of) == Area::Scratch;
        let stored = to.iter().copied().find(is_readable);
        let read_from = local.or(arrival.filter(|_| is_read_once)).or(stored);
        let read_from =
            read_from.or_else(|| (later_reads > 0).then(|| self.add(Area::Scratch, id, &mut to)));
        self.location_of[id.index()] = read_from;

        // The switch can write a move's destinations only if they all belong to one multicast.
        let is_multicast = uses.pushes.iter().all(|push| graph.multicast(push.id.of).is_some());
        let (pushes, multicasts) = match is_multicast && !to.is_empty() {
            true => (&[][..], uses.pushes),
            false => (uses.pushes, &[][..]),
        };
        let origins_of = |pushes| transfer_origins(graph, pushes);
        let outputs = graph.output_origins(id).skip(arrived_in_output.into());
        let own = outputs.chain(repeat(graph[id].origin)).take(to.len());
        let origins = own.chain(origins_of(pushes));
        pushes.iter().for_each(|push| to.push(self.add_destination(rank, push.id)));
        if !to.is_empty() {
            let task = self.add_task(rank, id.into(), &from, &to);
            let is_computed = graph[id].is_computed() || local.is_none();
            self.credit(task, is_computed.then_some(id), origins);
        }
        let later =
            [(read_from, multicasts), (read_from, uses.other_lanes), (send_buffer, shared_puts)];
        let own_puts = put_sources.into_iter().map(Some).zip(own_puts.chunks(1));
        for (from, transfers) in later.into_iter().chain(own_puts) {
            for pushes in by_lane(transfers) {
                let to: Locations =
                    pushes.iter().map(|push| self.add_destination(rank, push.id)).collect();
                let task = self.add_task(rank, pushes[0].id, from.as_slice(), &to);
                self.credit(task, None, origins_of(pushes));
            }
        }
        for (put, &source) in uses.messages.iter().zip(&message_sources) {
            let destination = self.add_destination(rank, put.id);
            let task = self.add_task(rank, put.id, &[source], &[destination]);
            let message = graph.message(put.id.of).expect("that is why it is among these");
            self.tasks.messages[message.index()].push(task);
        }
    }

    /// Records the lines whose work a task does. `computed` is the value that the task reduces or
    /// pulls, if it does more than pass a value on. `to` has the line of each destination.
    fn credit(
        &mut self,
        task: TaskId,
        computed: Option<ValueId>,
        to: impl Iterator<Item = OriginId>,
    ) {
        let (graph, tasks, to) = (self.graph, &mut self.tasks, Origins::from_iter(to));
        let origin = computed.map_or(to[0], |id| graph[id].origin);
        tasks.attributes_mut(task).origin = origin;
        let is_own = |&source: &LocationRef| tasks.place(source).rank == tasks[task].rank;
        let reduction = computed.filter(|&id| graph[id].is_computed());
        let mut places = match reduction {
            Some(id) => (graph.operands(id).zip(tasks.from(task)))
                .map(|(operand, at)| if is_own(at) { origin } else { graph[operand.of].origin })
                .collect(),
            None => Origins::from_slice(&[origin]),
        };
        places.extend(to);
        let absorbed = reduction.and_then(|id| graph.absorbed_origins.get(&id));
        if absorbed.is_some() || places.iter().any(|&it| it != origin) {
            let reductions = absorbed.cloned().unwrap_or_default();
            tasks.set_fused(task, Fused { places: places.into_vec(), reductions });
        }
    }

    /// Returns the location at which a transfer's rank can read the transferred value. If the value
    /// is pulled over the network, this adds the get that fetches it.
    fn arrival(&mut self, transfer: ValueRef) -> LocationRef {
        let (location, rank) = (self.location(transfer), self.graph.rank(transfer));
        let owner = self.tasks.place(location).rank;
        if !self.target.domains.separates(rank, owner) {
            return location;
        }
        let destination = self.add_destination(owner, transfer);
        self.add_task(rank, transfer, &[location], &[destination]);
        destination
    }

    /// Gives each transfer that pulls the value `id` a location that peers can read. `local` is
    /// where the value already lies on its own rank. New locations are added to the destinations
    /// `to`.
    fn expose(&mut self, id: ValueId, uses: &Uses, local: Option<LocationRef>, to: &mut Locations) {
        for pull in uses.pulls {
            let multicast = self.multicast(pull.id);
            let location = match multicast {
                Some(Multicast { area: Area::Input, .. }) => {
                    local.expect("an input is on its rank")
                }
                Some(Multicast { area, chunk, .. }) => {
                    to.push(self.tasks.add_location(area, self.graph[id].rank, chunk));
                    to[to.len() - 1]
                }
                None => {
                    let exposed =
                        local.iter().chain(&*to).copied().find(|&location| self.can_pull(location));
                    exposed.unwrap_or_else(|| self.add(Area::Scratch, id, to))
                }
            };
            self.pin(location, multicast, pull.id.shift);
            self.set_location(pull.id, location);
        }
    }

    /// Returns a location from which the network can read the value `id`, if a put or a get needs
    /// one. A new location is added to the destinations `to`.
    fn send_buffer(
        &mut self,
        id: ValueId,
        uses: &Uses,
        local: Option<LocationRef>,
        to: &mut Locations,
    ) -> Option<LocationRef> {
        let has_unpacked_messages = !uses.messages.is_empty() && !self.tasks.packs_messages;
        let has_shared_puts = !uses.puts.is_empty() && !self.is_routed;
        (has_shared_puts || !uses.gets.is_empty() || has_unpacked_messages).then_some(())?;
        // The aliasing pass may move an output into scratch, and no area of scratch is reachable
        // both by peers and by the network. So an output qualifies only if no peer accesses it.
        let is_suitable = |&location: &LocationRef| {
            let Place { area, rank, .. } = self.tasks.place(location);
            let is_own = |task| self.tasks.rank(task) == rank;
            let is_private = uses.pulls.is_empty()
                && (self.is_sent(location) || self.tasks.writer(location).is_none_or(is_own));
            let can_be_fetched = uses.gets.is_empty() || !self.is_sent(location);
            self.nic_reaches(area, uses.gets.is_empty())
                && (area != Area::Output || is_private)
                && can_be_fetched
        };
        let stored = local.iter().chain(&*to).copied().find(is_suitable);
        let send_buffer = stored.unwrap_or_else(|| self.add(Area::Network, id, to));
        uses.gets.iter().for_each(|get| self.set_location(get.id, send_buffer));
        Some(send_buffer)
    }

    fn nic_reaches(&self, area: Area, is_own: bool) -> bool {
        self.target.nic_reach.includes(area, self.target.registered, is_own)
    }

    fn multicast(&self, transfer: ValueRef) -> Option<Multicast> {
        self.graph.multicast(transfer.of).map(|batch| self.multicasts[&batch])
    }

    fn pin(&mut self, location: LocationRef, multicast: Option<Multicast>, hub: Shift) {
        if let Some(multicast) = multicast {
            let image = Image { of: multicast, shift: hub };
            self.tasks
                .pinned
                .insert(location.of, self.graph.action.unshifted(image, location.shift));
        }
    }

    fn location(&self, value: ValueRef) -> LocationRef {
        let stored = self.location_of[value.of.index()];
        self.graph.action.shifted(stored.expect("operands are placed first"), value.shift)
    }

    fn set_location(&mut self, value: ValueRef, location: LocationRef) {
        self.location_of[value.of.index()] =
            Some(self.graph.action.unshifted(location, value.shift));
    }

    /// Whether a put or a get writes `location`. Only the location's own rank learns that such data
    /// has arrived, so no other rank may read it there.
    fn is_sent(&self, location: LocationRef) -> bool {
        self.tasks[location.of].writer.is_some_and(|writer| self.tasks[writer.of].is_remote)
    }

    fn can_pull(&self, location: LocationRef) -> bool {
        let area = self.tasks.area(location.of);
        let lacks_tokens = self.is_routed && area == Area::Output;
        self.target.registered.exposes(area) && !self.is_sent(location) && !lacks_tokens
    }

    fn add(&mut self, area: Area, value: ValueId, to: &mut Locations) -> LocationRef {
        to.push(self.tasks.add_location(area, self.graph[value].rank, 0));
        to[to.len() - 1]
    }

    /// Creates the location on the receiving rank to which `transfer` is written.
    fn add_destination(&mut self, sender: Rank, transfer: ValueRef) -> LocationRef {
        let Target { protocol, registered, .. } = self.target;
        let is_remote = self.target.domains.separates(sender, self.graph.rank(transfer));
        let is_fetched = self.location_of[transfer.of.index()].is_some();
        let (is_direct, staging) = match is_remote {
            true => (self.nic_reaches(Area::Output, is_fetched), Area::Network),
            false => (*protocol == Protocol::Bulk && registered.output, protocol.area()),
        };
        // A routed output lacks some tokens, so nothing may be passed on from there.
        let is_passed_on = || {
            self.graph.uses(transfer.of).next().is_some()
                || self.graph.outputs(transfer).count() > 1
        };
        let is_direct = is_direct && !(self.is_routed && is_passed_on());
        let multicast = self.multicast(transfer).filter(|_| !is_remote);
        let (area, chunk) = match (multicast, self.graph.outputs(transfer).next()) {
            (Some(Multicast { area, chunk, .. }), _) => (area, chunk),
            (None, Some(chunk)) if is_direct => (Area::Output, chunk),
            _ => (staging, 0),
        };
        let location = self.tasks.add_location(area, self.graph.rank(transfer), chunk);
        self.pin(location, multicast, Shift::NONE);
        self.set_location(transfer, location);
        location
    }

    /// Adds a task on `rank`, at the lowest level that its sources allow. The task gets the lane
    /// and the origin of the value `id`.
    fn add_task(
        &mut self,
        rank: Rank,
        id: ValueRef,
        from: &[LocationRef],
        to: &[LocationRef],
    ) -> TaskId {
        let value = &self.graph[id.of];
        let is_far = |&location: &LocationRef| {
            self.target.domains.separates(rank, self.tasks.place(location).rank)
        };
        let writers = from.iter().filter_map(|location| self.tasks[location.of].writer);
        let task = Task {
            rank,
            lane: self.analysis.lane(id),
            level: writers.map(|writer| self.tasks[writer.of].level + 1).fold(0, u32::max),
            is_remote: from.iter().chain(to).any(is_far),
        };
        let (applies, keeps_order) = match value.source {
            Source::Reduce { completes, keeps_order } => {
                (Function::finishing(completes), keeps_order)
            }
            Source::Formula(formula) => (Function::Formula(formula), AxisSet::default()),
            _ => (Function::Identity, AxisSet::default()),
        };
        let attributes = Attributes {
            piece: self.graph.piece(id),
            applies,
            keeps_order,
            multicast: Sides::default(),
            origin: value.origin,
        };
        self.tasks.add(task, attributes, from, to)
    }
}
