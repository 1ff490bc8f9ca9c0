//! The form of a program between the graph and the steps. A *task* is a move with the rank and the
//! lane that make it. It reads and writes [`Location`]s, which get their scratch slots later.
//!
//! Each location is written once. Each task has a *level*, which is higher than the level of every
//! task that it depends on. Lanes that run their tasks in order of level therefore cannot deadlock.

use std::ops::{Index, IndexMut};

use hocket_plan::{Area, LaneId, Move, OriginId, Place, Rank, Sides};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::arena::{List, Lists, Pages, grow_to_hold, id};
use crate::graph::BatchId;

id! {
    /// Identifies a [`Location`].
    LocationId
}
id! {
    /// Identifies a [`Task`].
    TaskId
}

/// A chunk of memory for as long as it holds one value. Locations are to scratch slots what virtual
/// registers are to a processor's registers.
#[derive(Clone, Debug, Default)]
pub struct Location {
    pub writer: Option<TaskId>,
    /// Most locations have only one reader, and storing that reader here saves a list.
    last_reader: Option<TaskId>,
    earlier_readers: List,
    /// The location that used the same memory earlier in the same tile.
    pub replaces: Option<LocationId>,
    /// If this is the first location in its slot, the last location in that slot. An earlier tile
    /// may still be reading that last location.
    pub replaces_in_earlier_tile: Option<LocationId>,
}

/// The rank, the lane and the level at which a move is made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Task {
    pub rank: Rank,
    pub lane: LaneId,
    pub level: u32,
    /// Whether the move is a put or a get.
    pub is_remote: bool,
}

/// The fields of a task's [`Move`] other than its places.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes {
    pub piece: u32,
    pub completes: bool,
    /// The sides of the move that a switch can access in one operation.
    pub multicast: Sides,
    pub origin: OriginId,
}

/// A multicast, with the chunk that it uses on each of its `members` ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Multicast {
    pub batch: BatchId,
    pub members: u32,
    pub area: Area,
    pub chunk: u32,
}

/// A task's positions in [`Moves::operands`]. The sources start at `start`, and the destinations at
/// `middle`.
#[derive(Clone, Copy, Default)]
struct Extent {
    start: u32,
    middle: u32,
    end: u32,
}

/// The part of [`Tasks`] that is needed to write the schedule's moves. It outlives the rest.
pub struct Moves {
    attributes: Vec<Attributes>,
    extents: Vec<Extent>,
    /// The place of each location. A chunk number in scratch means nothing until slots are
    /// allocated.
    places: Vec<Place>,
    /// Each task's sources, then its destinations.
    operands: Vec<LocationId>,
}

impl Moves {
    fn from(&self, task: TaskId) -> &[LocationId] {
        let Extent { start, middle, .. } = self.extents[task.index()];
        &self.operands[start as usize..middle as usize]
    }

    fn to(&self, task: TaskId) -> &[LocationId] {
        let Extent { middle, end, .. } = self.extents[task.index()];
        &self.operands[middle as usize..end as usize]
    }

    pub fn get(&self, id: TaskId) -> Move {
        let Attributes { piece, completes, multicast, origin } = self.attributes[id.index()];
        let place = |location: &LocationId| self.places[location.index()];
        let places = |side: &[LocationId]| match side {
            [only] => SmallVec::from_slice(&[place(only)]),
            _ => side.iter().map(place).collect(),
        };
        let (from, to) = (places(self.from(id)), places(self.to(id)));
        Move { from, to, piece, completes, multicast, origin }
    }
}

pub struct Tasks {
    ranks: u32,
    tasks: Vec<Task>,
    moves: Moves,
    locations: Vec<Location>,
    readers: Lists<TaskId>,
    task_pages: Pages,
    location_pages: Pages,
    operand_pages: Pages,
    /// For each batch of the graph, the puts that are sent as one message. Each put has one
    /// destination.
    pub messages: Vec<Vec<TaskId>>,
    /// Whether messages are *packed*: their sources and their destinations get consecutive slots,
    /// so that a single put can carry each message.
    pub packs_messages: bool,
    /// The locations whose place is fixed because they belong to a multicast.
    pub pinned: FxHashMap<LocationId, Multicast>,
}

impl Tasks {
    /// Reserves the memory that a graph of `values` values usually needs, because growing the
    /// arrays for a large graph would copy gigabytes.
    pub fn with_capacity(ranks: u32, values: usize) -> Self {
        let moves = Moves {
            attributes: Vec::with_capacity(values),
            extents: Vec::with_capacity(values),
            places: Vec::with_capacity(2 * values),
            operands: Vec::with_capacity(3 * values),
        };
        Self {
            ranks,
            tasks: Vec::with_capacity(values),
            moves,
            locations: Vec::with_capacity(2 * values),
            readers: Lists::default(),
            task_pages: Pages::new(ranks),
            location_pages: Pages::new(ranks),
            operand_pages: Pages::new(ranks),
            messages: Vec::new(),
            packs_messages: false,
            pinned: FxHashMap::default(),
        }
    }

    pub fn add_location(&mut self, area: Area, rank: Rank, chunk: u32) -> LocationId {
        let (id, place) =
            (LocationId::at(self.location_pages.take(rank, 1)), Place { area, rank, chunk });
        grow_to_hold(&mut self.locations, id.index(), Location::default);
        grow_to_hold(&mut self.moves.places, id.index(), || place);
        *self.place_mut(id) = place;
        id
    }

    pub fn add(
        &mut self,
        task: Task,
        attributes: Attributes,
        from: &[LocationId],
        to: &[LocationId],
    ) -> TaskId {
        let id = TaskId::at(self.task_pages.take(task.rank, 1));
        for location in from {
            let Location { last_reader, earlier_readers, .. } =
                &mut self.locations[location.index()];
            if let Some(earlier) = last_reader.replace(id) {
                self.readers.push_front(earlier_readers, earlier);
            }
        }
        to.iter().for_each(|&location| self[location].writer = Some(id));

        let Moves { attributes: all_attributes, extents, operands, .. } = &mut self.moves;
        let start = self.operand_pages.take(task.rank, from.len() + to.len());
        let (middle, end) = (start + from.len(), start + from.len() + to.len());
        grow_to_hold(operands, end - 1, || LocationId::at(0));
        for (operand, &location) in operands[start..end].iter_mut().zip(from.iter().chain(to)) {
            *operand = location;
        }
        grow_to_hold(&mut self.tasks, id.index(), Task::default);
        grow_to_hold(all_attributes, id.index(), Attributes::default);
        grow_to_hold(extents, id.index(), Extent::default);
        (self.tasks[id.index()], all_attributes[id.index()]) = (task, attributes);
        extents[id.index()] =
            Extent { start: start as u32, middle: middle as u32, end: end as u32 };
        id
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.ranks).map(Rank)
    }

    /// Runs `work` for all ranks in parallel, and returns the results in order of rank.
    pub fn for_ranks<T: Send>(&self, work: impl Fn(Rank) -> T + Send + Sync) -> Vec<T> {
        (0..self.ranks).into_par_iter().map(Rank).map(work).collect()
    }

    /// Returns the locations in a rank's memory, in order of creation, which is also the order of
    /// their ids.
    pub fn locations_of(&self, rank: Rank) -> impl Iterator<Item = LocationId> {
        self.location_pages.of(rank).map(LocationId::at)
    }

    /// Returns a rank's tasks in order of creation, which is also the order of their ids.
    pub fn tasks_of(&self, rank: Rank) -> impl Iterator<Item = TaskId> {
        self.task_pages.of(rank).map(TaskId::at)
    }

    pub fn ids(&self) -> impl Iterator<Item = TaskId> {
        self.ranks().flat_map(|rank| self.tasks_of(rank))
    }

    /// Returns all tasks in order of level, so that each comes after those that it depends on.
    pub fn by_level(&self) -> Vec<TaskId> {
        let mut all: Vec<_> = self.ids().map(|id| (self[id].level, id)).collect();
        all.par_sort_unstable();
        all.into_iter().map(|(_, id)| id).collect()
    }

    /// Returns the tasks that write the sources of `task`.
    pub fn producers(&self, task: TaskId) -> impl Iterator<Item = TaskId> {
        self.from(task).iter().filter_map(|&location| self[location].writer)
    }

    /// Returns the tasks that read the destinations of `task`.
    pub fn consumers(&self, task: TaskId) -> impl Iterator<Item = TaskId> {
        self.to(task).iter().flat_map(|&location| self.readers(location))
    }

    /// Returns a number that is greater than every location's id.
    pub fn location_bound(&self) -> usize {
        self.location_pages.bound()
    }

    /// Returns a number that is greater than every task's id.
    pub fn task_bound(&self) -> usize {
        self.task_pages.bound()
    }

    pub fn from(&self, task: TaskId) -> &[LocationId] {
        self.moves.from(task)
    }

    pub fn to(&self, task: TaskId) -> &[LocationId] {
        self.moves.to(task)
    }

    /// The places that a task reads, then those that it writes.
    pub fn places(&self, task: TaskId) -> impl Iterator<Item = Place> {
        self.from(task).iter().chain(self.to(task)).map(|&location| self.place(location))
    }

    pub fn place(&self, location: LocationId) -> Place {
        self.moves.places[location.index()]
    }

    pub fn place_mut(&mut self, location: LocationId) -> &mut Place {
        &mut self.moves.places[location.index()]
    }

    pub fn attributes(&self, task: TaskId) -> Attributes {
        self.moves.attributes[task.index()]
    }

    pub fn attributes_mut(&mut self, task: TaskId) -> &mut Attributes {
        &mut self.moves.attributes[task.index()]
    }

    pub fn readers(&self, location: LocationId) -> impl Iterator<Item = TaskId> + Clone {
        let Location { last_reader, earlier_readers, .. } = self[location];
        last_reader.into_iter().chain(self.readers.iter(earlier_readers))
    }

    /// Returns the task that writes `location`, which must not be part of the input.
    pub fn writer(&self, location: LocationId) -> &Task {
        &self[self[location].writer.expect("only the input has no writer")]
    }

    pub fn moves(&self) -> &Moves {
        &self.moves
    }

    /// Frees everything but the moves, to make room for the schedule.
    pub fn into_moves(self) -> Moves {
        self.moves
    }
}

impl Index<LocationId> for Tasks {
    type Output = Location;

    fn index(&self, id: LocationId) -> &Location {
        &self.locations[id.index()]
    }
}

impl IndexMut<LocationId> for Tasks {
    fn index_mut(&mut self, id: LocationId) -> &mut Location {
        &mut self.locations[id.index()]
    }
}

impl Index<TaskId> for Tasks {
    type Output = Task;

    fn index(&self, id: TaskId) -> &Task {
        &self.tasks[id.index()]
    }
}

impl IndexMut<TaskId> for Tasks {
    fn index_mut(&mut self, id: TaskId) -> &mut Task {
        &mut self.tasks[id.index()]
    }
}
