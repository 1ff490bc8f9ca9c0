//! The form between graph and schedule: moves whose memory is not yet shared out.
//!
//! Each [`Spot`] is written once. A task's level exceeds that of everything it depends on, so lanes
//! that run their tasks by level cannot deadlock.

use std::ops::{Index, IndexMut};

use hocket_plan::{Area, LaneId, Move, OriginId, Place, Rank, Sides};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::arena::{List, Lists, Pages, cover, id};
use crate::multicast::Multicast;

id! {
    /// A position among the spots.
    SpotId
}
id! {
    /// A position among the tasks.
    TaskId
}

/// A chunk of memory for as long as it holds one value.
#[derive(Clone, Debug, Default)]
pub struct Spot {
    pub writer: Option<TaskId>,
    /// Most spots have one reader, which then needs no list.
    last_reader: Option<TaskId>,
    earlier_readers: List,
    /// The spot that had the same memory earlier in the tile.
    pub replaces: Option<SpotId>,
    /// For a slot's first spot, its last one, which an earlier tile may still be reading.
    pub wraps: Option<SpotId>,
}

/// Where and when a move is made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Task {
    pub rank: Rank,
    pub lane: LaneId,
    pub level: u32,
    /// Whether it is a put or a get.
    pub is_remote: bool,
}

/// What a task's [`Move`] says besides its places.
#[derive(Clone, Copy, Debug, Default)]
pub struct Label {
    pub piece: u32,
    pub completes: bool,
    /// The sides that are a whole multicast.
    pub multicast: Sides,
    pub origin: OriginId,
}

/// Where a task's sources and destinations are among the operands.
#[derive(Clone, Copy, Default)]
struct Extent {
    start: u32,
    middle: u32,
    end: u32,
}

/// What is left to know about tasks once they are ordered.
pub struct Moves {
    labels: Vec<Label>,
    extents: Vec<Extent>,
    /// In scratch, a spot's chunk is meaningless until slots are allocated.
    places: Vec<Place>,
    /// Each task's sources, then its destinations.
    operands: Vec<SpotId>,
}

impl Moves {
    fn from(&self, task: TaskId) -> &[SpotId] {
        let Extent { start, middle, .. } = self.extents[task.index()];
        &self.operands[start as usize..middle as usize]
    }

    fn to(&self, task: TaskId) -> &[SpotId] {
        let Extent { middle, end, .. } = self.extents[task.index()];
        &self.operands[middle as usize..end as usize]
    }

    pub fn get(&self, id: TaskId) -> Move {
        let Label { piece, completes, multicast, origin } = self.labels[id.index()];
        let place = |spot: &SpotId| self.places[spot.index()];
        let places = |side: &[SpotId]| match side {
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
    spots: Vec<Spot>,
    readers: Lists<TaskId>,
    task_pages: Pages,
    spot_pages: Pages,
    operand_pages: Pages,
    /// The puts that leave together, each to one spot.
    pub messages: Vec<Vec<TaskId>>,
    /// Whether each message goes from consecutive slots to consecutive slots, as one put.
    pub packs_messages: bool,
    /// The spots whose place a multicast has fixed.
    pub pinned: FxHashMap<SpotId, Multicast>,
}

impl Tasks {
    /// With room for what so many values usually need, since growing would copy gigabytes.
    pub fn with_room(ranks: u32, values: usize) -> Self {
        let moves = Moves {
            labels: Vec::with_capacity(values),
            extents: Vec::with_capacity(values),
            places: Vec::with_capacity(2 * values),
            operands: Vec::with_capacity(3 * values),
        };
        Self {
            ranks,
            tasks: Vec::with_capacity(values),
            moves,
            spots: Vec::with_capacity(2 * values),
            readers: Lists::default(),
            task_pages: Pages::new(ranks),
            spot_pages: Pages::new(ranks),
            operand_pages: Pages::new(ranks),
            messages: Vec::new(),
            packs_messages: false,
            pinned: FxHashMap::default(),
        }
    }

    pub fn add_spot(&mut self, area: Area, rank: Rank, chunk: u32) -> SpotId {
        let (id, place) = (SpotId::at(self.spot_pages.take(rank, 1)), Place { area, rank, chunk });
        cover(&mut self.spots, id.index(), Spot::default);
        cover(&mut self.moves.places, id.index(), || place);
        *self.place_mut(id) = place;
        id
    }

    pub fn add(&mut self, task: Task, label: Label, from: &[SpotId], to: &[SpotId]) -> TaskId {
        let id = TaskId::at(self.task_pages.take(task.rank, 1));
        for spot in from {
            let Spot { last_reader, earlier_readers, .. } = &mut self.spots[spot.index()];
            if let Some(earlier) = last_reader.replace(id) {
                self.readers.push_front(earlier_readers, earlier);
            }
        }
        to.iter().for_each(|&spot| self[spot].writer = Some(id));

        let Moves { labels, extents, operands, .. } = &mut self.moves;
        let start = self.operand_pages.take(task.rank, from.len() + to.len());
        let (middle, end) = (start + from.len(), start + from.len() + to.len());
        cover(operands, end - 1, || SpotId::at(0));
        for (operand, &spot) in operands[start..end].iter_mut().zip(from.iter().chain(to)) {
            *operand = spot;
        }
        cover(&mut self.tasks, id.index(), Task::default);
        cover(labels, id.index(), Label::default);
        cover(extents, id.index(), Extent::default);
        (self.tasks[id.index()], labels[id.index()]) = (task, label);
        extents[id.index()] =
            Extent { start: start as u32, middle: middle as u32, end: end as u32 };
        id
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.ranks).map(Rank)
    }

    /// The result of `work` for each rank, worked out side by side.
    pub fn for_ranks<T: Send>(&self, work: impl Fn(Rank) -> T + Send + Sync) -> Vec<T> {
        (0..self.ranks).into_par_iter().map(Rank).map(work).collect()
    }

    /// The spots in a rank's memory, oldest first. Their ids rise.
    pub fn spots_of(&self, rank: Rank) -> impl Iterator<Item = SpotId> {
        self.spot_pages.of(rank).map(SpotId::at)
    }

    /// A rank's tasks, oldest first. Their ids rise.
    pub fn tasks_of(&self, rank: Rank) -> impl Iterator<Item = TaskId> {
        self.task_pages.of(rank).map(TaskId::at)
    }

    /// A number above every spot's id.
    pub fn spot_bound(&self) -> usize {
        self.spot_pages.bound()
    }

    /// A number above every task's id.
    pub fn task_bound(&self) -> usize {
        self.task_pages.bound()
    }

    pub fn from(&self, task: TaskId) -> &[SpotId] {
        self.moves.from(task)
    }

    pub fn to(&self, task: TaskId) -> &[SpotId] {
        self.moves.to(task)
    }

    /// The places that a task reads, then those that it writes.
    pub fn places(&self, task: TaskId) -> impl Iterator<Item = Place> {
        self.from(task).iter().chain(self.to(task)).map(|&spot| self.place(spot))
    }

    pub fn place(&self, spot: SpotId) -> Place {
        self.moves.places[spot.index()]
    }

    pub fn place_mut(&mut self, spot: SpotId) -> &mut Place {
        &mut self.moves.places[spot.index()]
    }

    pub fn label(&self, task: TaskId) -> Label {
        self.moves.labels[task.index()]
    }

    pub fn label_mut(&mut self, task: TaskId) -> &mut Label {
        &mut self.moves.labels[task.index()]
    }

    pub fn readers(&self, spot: SpotId) -> impl Iterator<Item = TaskId> + Clone {
        let Spot { last_reader, earlier_readers, .. } = self[spot];
        last_reader.into_iter().chain(self.readers.iter(earlier_readers))
    }

    /// The task that writes a spot which is not part of the input.
    pub fn writer(&self, spot: SpotId) -> &Task {
        &self[self[spot].writer.expect("only the input has no writer")]
    }

    /// Frees the rest, to make room for the schedule.
    pub fn into_moves(self) -> Moves {
        self.moves
    }
}

impl Index<SpotId> for Tasks {
    type Output = Spot;

    fn index(&self, id: SpotId) -> &Spot {
        &self.spots[id.index()]
    }
}

impl IndexMut<SpotId> for Tasks {
    fn index_mut(&mut self, id: SpotId) -> &mut Spot {
        &mut self.spots[id.index()]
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
