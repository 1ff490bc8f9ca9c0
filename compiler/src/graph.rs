//! The dataflow graph, which has a node for each value that a rank holds and an edge from each of
//! the value's operands.
//!
//! The author's buffers do not appear in the graph, because they are only names for values. A copy
//! within a rank therefore costs nothing, and writing a scratch buffer twice causes no false
//! dependency. Only a transfer has an operand on another rank. Every value has a higher id than its
//! operands.
//!
//! Only the values of the symmetry's representatives are stored. An edge can lead to a value of any
//! rank, so it is a [`ValueRef`]. Adding a value or an edge adds all its images too.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut, Range};

use hocket_plan::{
    Action, Area, AxisSet, Digits, Direction, FormulaId, Image, LaneId, OriginId, Rank, Shift,
};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::arena::{List, Lists, id, narrow};

/// A value of any rank.
pub type ValueRef = Image<ValueId>;
pub type ValueRefs = SmallVec<[ValueRef; 10]>;

id! {
    /// Identifies a [`Value`]. Ids rise in the order in which values are added.
    ValueId
}
id! {
    /// A position in [`Graph::batches`].
    BatchId
}

/// How a value is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A chunk of the rank's input.
    Input(u32),
    /// The reduction of the operands, in order. `completes` says that the result includes the
    /// inputs of all ranks.
    Reduce { completes: bool, keeps_order: AxisSet },
    /// The result of one of the trace's formulas, whose sources are the operands.
    Formula(FormulaId),
    /// A copy of the only operand, which is on another rank unless the transfer is part of a
    /// multicast. `direction` is the author's hint.
    Transfer { direction: Option<Direction>, batch: Option<BatchId> },
    /// The value is no longer computed. Its node stays, so that the other values keep their ids.
    Removed,
}

/// A set of transfers that are made together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Batch {
    /// The transfers that an NVLink switch makes between one rank and all `members` ranks of the
    /// domain, including that rank itself.
    Multicast { members: u32 },
    /// The transfers that one statement or `step` block sends from one rank to another over the
    /// network.
    Message,
}

#[derive(Clone, Debug)]
pub struct Value {
    pub rank: Rank,
    pub source: Source,
    pub lane: LaneId,
    /// The line that computes the value. An input has that of its first use.
    pub origin: OriginId,
    /// The position, within its part, of the chunk that the value derives from.
    pub piece: u32,
    /// The chunks of the rank's output that hold the value at the end.
    pub outputs: List,
}

impl Value {
    pub fn is_reduction(&self) -> bool {
        matches!(self.source, Source::Reduce { .. })
    }

    /// Whether the value is computed from operands on its own rank.
    pub fn is_computed(&self) -> bool {
        matches!(self.source, Source::Reduce { .. } | Source::Formula(_))
    }

    pub fn batch(&self) -> Option<BatchId> {
        match self.source {
            Source::Transfer { batch, .. } => batch,
            _ => None,
        }
    }
}

/// A value with its edges.
struct Node {
    value: Value,
    /// The value's part of [`Graph::operands`].
    operands: Range<u32>,
    /// The value's list in [`Graph::users`].
    users: List,
}

pub struct Graph {
    pub action: Action,
    lane_digits: Digits,
    nodes: Vec<Node>,
    /// The operands of all values. The operands of one value are consecutive and in order. That
    /// order decides the bits of a floating-point result.
    operands: Vec<ValueRef>,
    /// For each value, the values that have it as an operand, with the newest first.
    users: Lists<ValueRef>,
    /// For each value, the output chunks that hold it, each with the line that wrote it last.
    outputs: Lists<(u32, OriginId)>,
    /// For each reduction that has absorbed reductions of other lines, those lines.
    pub absorbed_origins: FxHashMap<ValueId, Vec<OriginId>>,
    pub batches: Vec<Batch>,
}

impl Graph {
    /// Reserves memory for `values` values and as many operands, because growing the arrays of a
    /// large graph would copy gigabytes.
    pub fn with_capacity(action: Action, lane_digits: Digits, values: usize) -> Self {
        Self {
            action,
            lane_digits,
            nodes: Vec::with_capacity(values),
            operands: Vec::with_capacity(values),
            users: Lists::with_capacity(values),
            outputs: Lists::default(),
            absorbed_origins: FxHashMap::default(),
            batches: Vec::new(),
        }
    }

    /// Adds a value of any rank, by storing its image on the representative.
    pub fn add(&mut self, mut value: Value, operands: &[ValueRef]) -> ValueRef {
        let (id, Image { of: rank, shift }) =
            (ValueId::at(self.nodes.len()), self.action.split(value.rank));
        let back = self.action.inverse(shift);
        let mut operands: ValueRefs =
            operands.iter().map(|&operand| self.action.shifted(operand, back)).collect();
        match &mut value.source {
            Source::Input(chunk) => *chunk = self.action.chunk(Area::Input, *chunk, back),
            Source::Reduce { keeps_order, .. } => {
                self.action.restore_order(&mut operands, *keeps_order, back);
            }
            _ => {}
        }
        let (lane, piece) =
            (self.shift_lane(value.lane, back), self.action.piece(value.piece, back));
        let value = Value { rank, lane, piece, ..value };
        self.nodes.push(Node { value, operands: 0..0, users: List::default() });
        self.set_operands(id, &operands);
        Image { of: id, shift }
    }

    pub fn rank(&self, value: ValueRef) -> Rank {
        self.action.rank(self[value.of].rank, value.shift)
    }

    pub fn piece(&self, value: ValueRef) -> u32 {
        self.action.piece(self[value.of].piece, value.shift)
    }

    pub fn lane(&self, value: ValueRef) -> LaneId {
        self.shift_lane(self[value.of].lane, value.shift)
    }

    pub fn shift_lane(&self, lane: LaneId, shift: Shift) -> LaneId {
        LaneId(self.action.number(lane.0, &self.lane_digits, shift))
    }

    pub fn add_batch(&mut self, batch: Batch) -> BatchId {
        self.batches.push(batch);
        BatchId::at(self.batches.len() - 1)
    }

    /// Records that output chunk `chunk` holds `value`. The chunk comes first in the value's list.
    pub fn add_output(&mut self, value: ValueId, chunk: u32, origin: OriginId) {
        self.outputs.push_front(&mut self.nodes[value.index()].value.outputs, (chunk, origin));
    }

    /// Replaces the operands of `value`, and updates the users of the old and the new operands.
    pub fn set_operands(&mut self, value: ValueId, operands: &[ValueRef]) {
        let user = |operand: &ValueRef| self.action.unshifted(value.into(), operand.shift);
        for position in self.nodes[value.index()].operands.clone() {
            let old = &self.operands[position as usize];
            self.users.remove(&mut self.nodes[old.of.index()].users, user(old));
        }
        for operand in operands {
            self.users.push_front(&mut self.nodes[operand.of.index()].users, user(operand));
        }
        let start = self.operands.len() as u32;
        self.operands.extend_from_slice(operands);
        self.nodes[value.index()].operands = start..narrow(self.operands.len()).get();
    }

    /// Returns a number that is greater than every value's id.
    pub fn bound(&self) -> usize {
        self.nodes.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = ValueId> {
        self.ids_in(0..self.bound())
    }

    pub fn ids_in(&self, indices: Range<usize>) -> impl Iterator<Item = ValueId> {
        indices.map(ValueId::at).filter(|&id| self[id].source != Source::Removed)
    }

    pub fn par_ids(&self) -> impl ParallelIterator<Item = ValueId> {
        let all = (0..self.bound()).into_par_iter().map(ValueId::at);
        all.filter(|&id| self[id].source != Source::Removed)
    }

    /// Returns the lane numbers that the author used on any rank.
    pub fn lanes(&self) -> BTreeSet<LaneId> {
        // Consecutive values are mostly in the same lane, so skipping repeats keeps the lists
        // short.
        let parts = self.par_ids().fold(Vec::new, |mut lanes, id| {
            if lanes.last() != Some(&self[id].lane) {
                lanes.push(self[id].lane);
            }
            lanes
        });
        let mut lanes: BTreeSet<LaneId> = parts.flatten_iter().collect();
        for shift in self.action.generators() {
            let mut new = Vec::from_iter(lanes.iter().copied());
            while let Some(lane) = new.pop() {
                let image = self.shift_lane(lane, shift);
                new.extend(lanes.insert(image).then_some(image));
            }
        }
        lanes
    }

    /// Returns the operands of `value`. If that is a representative's value, they are in the order
    /// in which a reduction combines them.
    pub fn operands(&self, value: impl Into<ValueRef>) -> impl Iterator<Item = ValueRef> {
        let Image { of, shift } = value.into();
        let Range { start, end } = self.nodes[of.index()].operands;
        let stored = self.operands[start as usize..end as usize].iter();
        stored.map(move |&operand| self.action.shifted(operand, shift))
    }

    pub fn first_operand(&self, value: impl Into<ValueRef>) -> ValueRef {
        self.operands(value).next().expect("only an input has no operand")
    }

    /// Returns the values that have `value` as an operand, with the newest first. A user appears
    /// once for each time that it has the operand.
    pub fn uses(&self, value: impl Into<ValueRef>) -> impl Iterator<Item = ValueRef> {
        let Image { of, shift } = value.into();
        let all = self.users.iter(self.nodes[of.index()].users);
        let live = all.filter(|user| self[user.of].source != Source::Removed);
        live.map(move |user| self.action.shifted(user, shift))
    }

    pub fn outputs(&self, value: impl Into<ValueRef>) -> impl Iterator<Item = u32> {
        let Image { of, shift } = value.into();
        let stored = self.outputs.iter(self[of].outputs);
        stored.map(move |(chunk, _)| self.action.chunk(Area::Output, chunk, shift))
    }

    /// Returns the line that wrote each of [`Self::outputs`].
    pub fn output_origins(&self, value: ValueId) -> impl Iterator<Item = OriginId> {
        self.outputs.iter(self[value].outputs).map(|(_, origin)| origin)
    }

    pub fn multicast(&self, value: ValueId) -> Option<BatchId> {
        self[value].batch().filter(|batch| self.batches[batch.index()] != Batch::Message)
    }

    pub fn message(&self, value: ValueId) -> Option<BatchId> {
        self[value].batch().filter(|batch| self.batches[batch.index()] == Batch::Message)
    }
}

impl Index<ValueId> for Graph {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.nodes[id.index()].value
    }
}

impl IndexMut<ValueId> for Graph {
    fn index_mut(&mut self, id: ValueId) -> &mut Value {
        &mut self.nodes[id.index()].value
    }
}

#[cfg(test)]
mod tests {
    use hocket_plan::{Collective, Kind};
    use itertools::Itertools;

    use super::*;

    fn add(graph: &mut Graph, source: Source, operands: &[ValueRef]) -> ValueRef {
        let (rank, lane, origin, piece, outputs) = Default::default();
        graph.add(Value { rank, source, lane, origin, piece, outputs }, operands)
    }

    #[test]
    fn operands_keep_their_order_and_users_follow_them() {
        let collective = Collective::standard(Kind::AllReduce, 1, Rank(0));
        let action = Action::new(Default::default(), &collective, 3);
        let mut graph = Graph::with_capacity(action, Digits::new(), 0);
        let [a, b, c] = [0, 1, 2].map(|chunk| add(&mut graph, Source::Input(chunk), &[]));
        let reduce = Source::Reduce { completes: false, keeps_order: AxisSet::default() };
        let [first, second, third] =
            [[b, a, c], [c, a, a], [a, c, b]].map(|operands| add(&mut graph, reduce, &operands));
        assert_eq!(graph.operands(second).collect_vec(), [c, a, a]);
        assert_eq!(graph.uses(a).collect_vec(), [third, second, second, first]);

        graph.set_operands(second.of, &[b, c, b, first]);
        assert_eq!(graph.operands(first).collect_vec(), [b, a, c]);
        assert_eq!(graph.operands(second).collect_vec(), [b, c, b, first]);
        assert_eq!(graph.operands(third).collect_vec(), [a, c, b]);
        assert_eq!(graph.uses(a).collect_vec(), [third, first]);
        assert_eq!(graph.uses(c).collect_vec(), [second, third, first]);

        graph.set_operands(second.of, &[a, a]);
        assert_eq!(graph.uses(b).collect_vec(), [third, first]);
        assert_eq!(graph.uses(first).count(), 0);
    }
}
