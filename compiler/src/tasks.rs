//! The form of a program between the graph and the steps. A *task* is a move with the rank and the
//! lane that make it. It reads and writes [`Location`]s, which get their scratch slots later.
//!
//! Each location is written once. Each task has a *level*, which is higher than the level of every
//! task that it depends on. Lanes that run their tasks in order of level therefore cannot deadlock.
//!
//! Only the representatives' tasks and locations are stored. An id means one of those, and a
//! [`TaskRef`] or a [`LocationRef`] means its image on any rank.

use std::ops::{Index, IndexMut};

use hocket_plan::{
    Action, Area, AxisSet, Element, Formula, FormulaId, Function, Fused, Image, LaneId, Move,
    OriginId, Place, Rank, Sides,
};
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

pub type LocationRef = Image<LocationId>;
pub type TaskRef = Image<TaskId>;

/// A chunk of memory for as long as it holds one value. Locations are to scratch slots what virtual
/// registers are to a processor's registers.
#[derive(Clone, Debug, Default)]
pub struct Location {
    pub writer: Option<TaskRef>,
    /// Most locations have only one reader, and storing that reader here saves a list.
    last_reader: Option<TaskRef>,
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
    pub applies: Function,
    /// The sides of the move that a switch can access in one operation.
    pub multicast: Sides,
    pub keeps_order: AxisSet,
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
    action: Action,
    attributes: Vec<Attributes>,
    /// The origins of the tasks that do the work of several lines.
    fused: FxHashMap<TaskId, Fused>,
    extents: Vec<Extent>,
    /// The place of each location. A chunk number in scratch means nothing until slots are
    /// allocated.
    places: Vec<Place>,
    /// Each task's sources, then its destinations.
    operands: Vec<LocationRef>,
    /// The formulas that the tasks apply.
    pub formulas: Vec<Formula>,
}

impl Moves {
    fn from(&self, task: TaskId) -> &[LocationRef] {
        let Extent { start, middle, .. } = self.extents[task.index()];
        &self.operands[start as usize..middle as usize]
    }

    fn to(&self, task: TaskId) -> &[LocationRef] {
        let Extent { middle, end, .. } = self.extents[task.index()];
        &self.operands[middle as usize..end as usize]
    }

    fn place(&self, location: LocationRef) -> Place {
        self.action.place(self.places[location.of.index()], location.shift)
    }

    pub fn get(&self, id: TaskId) -> Move {
        let Attributes { piece, applies, multicast, keeps_order, origin } =
            self.attributes[id.index()];
        let place = |&location: &LocationRef| self.place(location);
        let places = |side: &[LocationRef]| match side {
            [only] => SmallVec::from_slice(&[place(only)]),
            _ => side.iter().map(place).collect(),
        };
        let (from, to) = (places(self.from(id)), places(self.to(id)));
        Move {
            from,
            to,
            piece,
            applies,
            multicast,
            keeps_order,
            origin,
            fused: self.fused.get(&id).cloned().map(Box::new),
        }
    }
}

pub struct Tasks {
    ranks: u32,
    tasks: Vec<Task>,
    moves: Moves,
    locations: Vec<Location>,
    readers: Lists<TaskRef>,
    task_pages: Pages,
    location_pages: Pages,
    operand_pages: Pages,
    /// For each batch of the graph, the puts that are sent as one message. Each put has one
    /// destination.
    pub messages: Vec<Vec<TaskId>>,
    /// Whether messages are *packed*: their sources and their destinations get consecutive slots,
    /// so that a single put can carry each message.
    pub packs_messages: bool,
    /// The locations whose place is fixed because they belong to a multicast. The shift is that of
    /// the multicast's hub.
    pub pinned: FxHashMap<LocationId, Image<Multicast>>,
}

impl Tasks {
    /// Reserves the memory that a graph of `values` values usually needs, because growing the
    /// arrays for a large graph would copy gigabytes.
    pub fn with_capacity(ranks: u32, action: Action, values: usize) -> Self {
        let representatives = action.representatives(ranks).len();
        let moves = Moves {
            action,
            attributes: Vec::with_capacity(values),
            fused: FxHashMap::default(),
            extents: Vec::with_capacity(values),
            places: Vec::with_capacity(2 * values),
            operands: Vec::with_capacity(3 * values),
            formulas: Vec::new(),
        };
        Self {
            ranks,
            tasks: Vec::with_capacity(values),
            moves,
            locations: Vec::with_capacity(2 * values),
            readers: Lists::default(),
            task_pages: Pages::new(representatives),
            location_pages: Pages::new(representatives),
            operand_pages: Pages::new(representatives),
            messages: Vec::new(),
            packs_messages: false,
            pinned: FxHashMap::default(),
        }
    }

    pub fn action(&self) -> &Action {
        &self.moves.action
    }

    pub fn add_location(&mut self, area: Area, rank: Rank, chunk: u32) -> LocationRef {
        let Image { of: place, shift } = self.action().split_place(Place { area, rank, chunk });
        let id = LocationId::at(self.location_pages.take(self.moves.action.position(rank), 1));
        grow_to_hold(&mut self.locations, id.index(), Location::default);
        grow_to_hold(&mut self.moves.places, id.index(), || place);
        *self.place_mut(id) = place;
        Image { of: id, shift }
    }

    /// Adds a task of a representative.
    pub fn add(
        &mut self,
        task: Task,
        attributes: Attributes,
        from: &[LocationRef],
        to: &[LocationRef],
    ) -> TaskId {
        let (action, position) = (&self.moves.action, self.action().position(task.rank));
        let id = TaskId::at(self.task_pages.take(position, 1));
        let seen_from = |location: &LocationRef| action.unshifted(id.into(), location.shift);
        for location in from {
            let Location { last_reader, earlier_readers, .. } =
                &mut self.locations[location.of.index()];
            if let Some(earlier) = last_reader.replace(seen_from(location)) {
                self.readers.push_front(earlier_readers, earlier);
            }
        }
        to.iter().for_each(|it| self.locations[it.of.index()].writer = Some(seen_from(it)));
        let Moves { attributes: all_attributes, extents, operands, .. } = &mut self.moves;
        let start = self.operand_pages.take(position, from.len() + to.len());
        let (middle, end) = (start + from.len(), start + from.len() + to.len());
        grow_to_hold(operands, end - 1, || LocationId::at(0).into());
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

    /// The number of all ranks, including those that are not representatives.
    pub fn rank_count(&self) -> u32 {
        self.ranks
    }

    pub fn representatives(&self) -> impl ExactSizeIterator<Item = Rank> {
        self.action().representatives(self.ranks)
    }

    /// Runs `work` for all representatives in parallel, and returns the results in order of rank.
    pub fn for_ranks<T: Send>(&self, work: impl Fn(Rank) -> T + Send + Sync) -> Vec<T> {
        let positions = (0..self.representatives().len()).into_par_iter();
        positions.map(|position| work(self.action().representative(position))).collect()
    }

    /// Returns the locations in a rank's memory, in order of creation, which is also the order of
    /// their ids.
    pub fn locations_of(&self, rank: Rank) -> impl Iterator<Item = LocationId> {
        self.location_pages.of(self.action().position(rank)).map(LocationId::at)
    }

    /// Returns a rank's tasks in order of creation, which is also the order of their ids.
    pub fn tasks_of(&self, rank: Rank) -> impl Iterator<Item = TaskId> {
        self.task_pages.of(self.action().position(rank)).map(TaskId::at)
    }

    pub fn ids(&self) -> impl Iterator<Item = TaskId> {
        self.representatives().flat_map(|rank| self.tasks_of(rank))
    }

    /// Returns all tasks in order of level, so that each comes after those that it depends on.
    pub fn by_level(&self) -> Vec<TaskId> {
        let mut all: Vec<_> = self.ids().map(|id| (self[id].level, id)).collect();
        all.par_sort_unstable();
        all.into_iter().map(|(_, id)| id).collect()
    }

    /// Returns the tasks whose images write the sources of `task`.
    pub fn producers(&self, task: TaskId) -> impl Iterator<Item = TaskId> {
        self.from(task).iter().filter_map(|location| Some(self[location.of].writer?.of))
    }

    /// Returns the tasks whose images read the destinations of `task`.
    pub fn consumers(&self, task: TaskId) -> impl Iterator<Item = TaskId> {
        self.to(task).iter().flat_map(|location| self.readers(location.of)).map(|it| it.of)
    }

    /// Returns a number that is greater than every location's id.
    pub fn location_bound(&self) -> usize {
        self.location_pages.bound()
    }

    /// Returns a number that is greater than every task's id.
    pub fn task_bound(&self) -> usize {
        self.task_pages.bound()
    }

    pub fn from(&self, task: TaskId) -> &[LocationRef] {
        self.moves.from(task)
    }

    pub fn to(&self, task: TaskId) -> &[LocationRef] {
        self.moves.to(task)
    }

    /// The places that a task reads, then those that it writes.
    pub fn places(&self, task: TaskId) -> impl Iterator<Item = Place> {
        self.from(task).iter().chain(self.to(task)).map(|&location| self.place(location))
    }

    pub fn place(&self, location: impl Into<LocationRef>) -> Place {
        self.moves.place(location.into())
    }

    pub fn area(&self, location: LocationId) -> Area {
        self.moves.places[location.index()].area
    }

    pub fn rank(&self, task: TaskRef) -> Rank {
        self.action().rank(self[task.of].rank, task.shift)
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

    pub fn set_fused(&mut self, task: TaskId, fused: Fused) {
        self.moves.fused.insert(task, fused);
    }

    pub fn fused(&self, task: TaskId) -> Option<&Fused> {
        self.moves.fused.get(&task)
    }

    /// Sets the formulas to which the tasks already refer.
    pub fn set_formulas(&mut self, formulas: Vec<Formula>) {
        self.moves.formulas = formulas;
    }

    /// Returns the function by which a task applies `formula`.
    pub fn function_for(&mut self, formula: Formula) -> Function {
        if formula.plain_element() == Some(Element::OfCall) {
            return Function::Identity;
        }
        let known = self.moves.formulas.iter().position(|known| *known == formula);
        Function::Formula(FormulaId::at(known.unwrap_or_else(|| {
            self.moves.formulas.push(formula);
            self.moves.formulas.len() - 1
        })))
    }

    /// Returns the line that asked for a location to be written.
    pub fn origin_of(&self, location: LocationId) -> OriginId {
        let writer = self[location].writer.expect("only an input has no writer").of;
        let Some(fused) = self.moves.fused.get(&writer) else {
            return self.attributes(writer).origin;
        };
        let position = self.to(writer).iter().position(|it| it.of == location);
        fused.places[self.from(writer).len() + position.expect("the writer writes it")]
    }

    pub fn readers(&self, location: impl Into<LocationRef>) -> impl Iterator<Item = TaskRef> {
        let Image { of, shift } = location.into();
        let Location { last_reader, earlier_readers, .. } = self[of];
        let stored = last_reader.into_iter().chain(self.readers.iter(earlier_readers));
        stored.map(move |reader| self.action().shifted(reader, shift))
    }

    /// Returns the task that writes `location`, unless that is part of the input.
    pub fn writer(&self, location: impl Into<LocationRef>) -> Option<TaskRef> {
        let Image { of, shift } = location.into();
        self[of].writer.map(|writer| self.action().shifted(writer, shift))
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
