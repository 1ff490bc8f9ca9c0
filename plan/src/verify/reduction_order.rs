//! Decides whether a schedule is *invariant*, which means that it reduces every element in the same
//! order, wherever the element is in the buffer.
//!
//! The order is represented as a tree whose leaves are the ranks' inputs. Each reducing move is a
//! node, whose children are the move's sources in order. The move combines them from left to right
//! and rounds once. A copy changes nothing, and the proof of the result has shown that an average
//! divides at the root. Equal trees therefore give equal bits. Equal nodes are stored only once, so
//! two trees can be compared by their ids.
//!
//! Swapping even a node's first two children gives a different tree. The swap would not change a
//! sum of numbers, but it could change which NaN is returned, or which zero is the minimum.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use thiserror::Error;

use super::reductions::{Held, Reductions};
use crate::{Area, AxisSet, Image, Partition, Place, Rank, Renumbering, Shift};

/// A printed tree is cut short after about this many characters.
const SHOWN: usize = 60;

/// The number of a node. A node's children have lower numbers than the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct NodeId(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Operand {
    /// A rank's input. `part` is always zero in a standard collective, because an output there
    /// reduces the same part of every rank.
    Input {
        rank: Rank,
        part: u32,
    },
    Result(NodeId),
}

type Node = SmallVec<[Operand; 2]>;

/// How ranks' inputs are combined, and where the partial results are rounded. Schedules with equal
/// orders give equal bits.
///
/// It is displayed with brackets around each result that is rounded, as in `((0 1) (2 3))`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<Node>", into = "Vec<Node>")]
pub struct ReductionOrder {
    /// The nodes of the tree in post-order, so the root is last.
    nodes: Arc<[Node]>,
}

/// The reason why a schedule does not reduce every element in the same order.
#[derive(Clone, Debug, Error, PartialEq, Eq, Serialize, Deserialize)]
#[error("{0}")]
pub struct NotInvariant(pub(super) String);

impl ReductionOrder {
    /// Returns the order that first reduces the ranks of each node in order, and then reduces the
    /// nodes' results in order.
    pub fn by_nodes(ranks: u32, nodes: &Partition) -> Self {
        let mut forest = Forest::default();
        let mut members = vec![Node::new(); nodes.count() as usize];
        for rank in (0..ranks).map(Rank) {
            members[nodes.set_of(rank) as usize].push(Operand::Input { rank, part: 0 });
        }
        let sums = members.into_iter().map(|it| forest.reduce(it, AxisSet::default())).collect();
        let root = forest.reduce(sums, AxisSet::default());
        forest.tree(root)
    }

    /// Whether nothing is reduced.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Returns this order with the ranks under their new numbers.
    pub fn renumbered(&self, renumbering: &Renumbering) -> Self {
        let rename = |&operand: &Operand| match operand {
            Operand::Input { rank, part } => {
                Operand::Input { rank: renumbering.new_rank(rank), part }
            }
            result => result,
        };
        Self { nodes: self.nodes.iter().map(|node| node.iter().map(rename).collect()).collect() }
    }

    /// Appends a subtree to `text`. It stops when the text is long enough, which also limits the
    /// depth of the recursion.
    fn write(&self, node: &Node, text: &mut String) {
        text.push('(');
        for (index, &operand) in node.iter().enumerate() {
            if text.len() > SHOWN {
                return;
            }
            text.extend((index > 0).then_some(' '));
            match operand {
                Operand::Input { rank, part: 0 } => *text += &rank.to_string(),
                Operand::Input { rank, part } => *text += &format!("{rank}[{part}]"),
                Operand::Result(NodeId(id)) => self.write(&self.nodes[id as usize], text),
            }
        }
        text.extend((text.len() <= SHOWN).then_some(')'));
    }
}

impl fmt::Display for ReductionOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(root) = self.nodes.last() else { return f.write_str("()") };
        let mut text = String::new();
        self.write(root, &mut text);
        let is_whole = text.matches('(').count() == text.matches(')').count();
        write!(f, "{text}{}", if is_whole { "" } else { " ..." })
    }
}

impl From<Vec<Node>> for ReductionOrder {
    fn from(nodes: Vec<Node>) -> Self {
        Self { nodes: nodes.into() }
    }
}

impl From<ReductionOrder> for Vec<Node> {
    fn from(order: ReductionOrder) -> Self {
        order.nodes.to_vec()
    }
}

/// Trees that share their equal nodes. A node also has the axes along which it keeps its order, so
/// that the images of equal trees are equal too.
#[derive(Default)]
struct Forest(FxHashMap<(Node, AxisSet), NodeId>);

impl Forest {
    fn reduce(&mut self, operands: Node, keeps_order: AxisSet) -> Operand {
        let next = NodeId(self.0.len() as u32);
        match operands[..] {
            [only] => only,
            _ => Operand::Result(*self.0.entry((operands, keeps_order)).or_insert(next)),
        }
    }

    /// Extracts one tree. Its nodes are renumbered in post-order, so that equal trees compare
    /// equal.
    fn tree(&self, root: Operand) -> ReductionOrder {
        let Operand::Result(root) = root else { return ReductionOrder::default() };
        let mut children = vec![&[][..]; self.0.len()];
        self.0.iter().for_each(|((node, _), id)| children[id.0 as usize] = &node[..]);
        let (mut nodes, mut renumbered) = (Vec::new(), FxHashMap::default());
        let mut path = vec![(root, children[root.0 as usize].iter())];
        while let Some((id, unseen)) = path.last_mut() {
            match unseen.next() {
                Some(&Operand::Result(child)) if !renumbered.contains_key(&child) => {
                    path.push((child, children[child.0 as usize].iter()));
                }
                Some(_) => {}
                None => {
                    let renumber = |&operand: &Operand| match operand {
                        Operand::Result(child) => Operand::Result(renumbered[&child]),
                        input => input,
                    };
                    nodes.push(children[id.0 as usize].iter().map(renumber).collect());
                    renumbered.insert(*id, NodeId(nodes.len() as u32 - 1));
                    path.pop();
                }
            }
        }
        nodes.into()
    }
}

/// Builds the trees of a schedule's reductions and of their images.
struct Trees<'a> {
    reductions: &'a Reductions<'a>,
    forest: Forest,
    known: FxHashMap<Image<u32>, Operand>,
}

impl Trees<'_> {
    fn of(&mut self, root: Image<u32>) -> Operand {
        let events = self.reductions.events;
        let mut pending = vec![root];
        while let Some(&next) = pending.last().filter(|_| !self.known.contains_key(&root)) {
            let ((sources, keeps_order), waiting) = (self.reductions.sources(next), pending.len());
            let operand = |Image { of, shift }| match of {
                Held::Input(place) => {
                    let Place { rank, chunk, .. } = events.action.place(place, shift);
                    let is_standard = events.schedule.collective.kind().is_some();
                    let part = if is_standard { 0 } else { chunk / events.schedule.pieces };
                    Some(Operand::Input { rank, part })
                }
                Held::Result(of) => {
                    let known = self.known.get(&Image { of, shift }).copied();
                    pending.extend(known.is_none().then_some(Image { of, shift }));
                    known
                }
            };
            let operands = sources.into_iter().filter_map(operand).collect();
            if pending.len() == waiting {
                self.known.insert(next, self.forest.reduce(operands, keeps_order));
                pending.pop();
            }
        }
        self.known[&root]
    }
}

/// Checks that all reduced outputs of a correct schedule have the same tree.
///
/// It is enough that the representatives' outputs have one tree, and that a step along any axis
/// maps that tree onto itself.
pub(super) fn find(reductions: &Reductions) -> Result<ReductionOrder, NotInvariant> {
    let (schedule, action) = (reductions.events.schedule, &reductions.events.action);
    if reductions.is_empty() {
        return Ok(ReductionOrder::default());
    }
    let mut moves = schedule.lanes().flat_map(|(.., lane)| &lane.steps).flat_map(|it| &it.moves);
    if let Some(one) = moves.find(|one| one.multicast.from && one.from.len() > 1) {
        let (from, to, origin) = (one.from[0], one.to[0], &schedule.origins[one.origin.index()]);
        return Err(NotInvariant(format!(
            "at {origin}, a switch may reduce {from} into {to} in an order of its own"
        )));
    }
    let ranks = action.representatives(schedule.collective.ranks);
    let mut reduced = (ranks.filter(|&rank| schedule.supplies(rank, Area::Output)))
        .cartesian_product(0..schedule.chunks(Area::Output) as u32)
        .map(|(rank, chunk)| Place { area: Area::Output, rank, chunk })
        .filter_map(|place| Some((place, reductions.result_at(place)?)));
    let Some((first, result)) = reduced.next() else { return Ok(ReductionOrder::default()) };
    let mut trees = Trees { reductions, forest: Forest::default(), known: FxHashMap::default() };
    let root = trees.of(result);
    let image = |shift: Shift| (action.place(first, shift), action.shifted(result, shift));
    let mut differs = |(place, result)| Some((place, trees.of(result))).filter(|it| it.1 != root);
    // Once every shift is known to keep the tree, an image of a reduction need not be looked at.
    let originals = reduced.map(|(place, result)| {
        (action.place(place, action.inverse(result.shift)), Image::from(result.of))
    });
    match action.generators().map(image).chain(originals).find_map(&mut differs) {
        None => Ok(trees.forest.tree(root)),
        Some((second, other)) => Err(NotInvariant(format!(
            "{first} is reduced as {}, but {second} as {}",
            trees.forest.tree(root),
            trees.forest.tree(other)
        ))),
    }
}
