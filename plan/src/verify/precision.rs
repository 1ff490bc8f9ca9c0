//! Proves the claims about a schedule's types and roundings, by running one tile on values that
//! record every operation in its exact order.
//!
//! - Each move reads its sources as the types in which they were written.
//! - Only whole rows are reduced, and an operand with one element for each row gets only such
//!   values.
//! - No output is rounded more coarsely than by the definition, unless the schedule is lossy.
//! - Outputs that the definition makes equal have the same bits on all ranks.
//!
//! A schedule with formulas has no symmetry, and a schedule without them needs none of this.

use std::fmt;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use strum::VariantArray;

use super::events::Events;
use super::finding::{Findings, Proof};
use super::order::Order;
use super::reduction_order::NotInvariant;
use crate::digest::digest;
use crate::{
    Area, Element, Layout, MAX_CHOICES, Move, OriginId, Place, Primitive, Rank, ReductionOrder,
    Schedule,
};

/// For each type, the most roundings to that type on any way from an input to a value. An operation
/// of a formula counts as a rounding to f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Roundings([u32; Element::VARIANTS.len()]);

impl Roundings {
    /// Returns each type with its count, unless that is zero.
    pub fn iter(self) -> impl Iterator<Item = (Element, u32)> {
        Element::VARIANTS.iter().copied().zip(self.0).filter(|&(_, count)| count > 0)
    }

    /// Returns the greater count for each type.
    pub fn most(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].max(other.0[at])))
    }

    fn and(mut self, element: Element, count: u32) -> Self {
        self.0[element as usize] = self.0[element as usize].saturating_add(count);
        self
    }
}

impl fmt::Display for Roundings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |(element, count)| match element {
            Element::OfCall => format!("{count} to the call's type"),
            _ => format!("{count} to {element}"),
        };
        match self.iter().map(describe).join(", ") {
            none if none.is_empty() => f.write_str("none"),
            list => f.write_str(&list),
        }
    }
}

/// The most additions on the way from an element to the sum of its row.
const ROW_SUM_DEPTH: u32 = 21;

/// What the verifier has found out about the arithmetic of a typed schedule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Precision {
    /// The roundings of each output operand.
    pub roundings: Vec<Roundings>,
    /// A hash of all operations that lead to the outputs, in their exact order. Invariant schedules
    /// with equal hashes give equal bits.
    pub bits: u64,
    pub(super) order: Result<ReductionOrder, NotInvariant>,
}

/// Identifies an [`Exact`]. Values with equal ids have equal bits at equal positions of a part.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct ExactId {
    /// A hash of the whole term, which is the same in every schedule.
    digest: u64,
    number: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Exact {
    Input(Rank, u32),
    Apply(Primitive, SmallVec<[ExactId; 2]>),
    /// A reduction by a switch, which promises no order. The number tells such reductions apart.
    Unordered(usize),
}

#[derive(Clone, Copy)]
struct Value {
    exact: ExactId,
    /// The type in which the value is stored. In a formula, a type that holds it exactly.
    element: Element,
    roundings: Roundings,
    /// For each type, a line that has rounded to it.
    rounded_at: [Option<OriginId>; Element::VARIANTS.len()],
    is_row_uniform: bool,
    /// An operand whose rows are cut among its parts, if the value comes from one.
    cut_from: Option<usize>,
    origin: OriginId,
}

struct Memory<'a> {
    schedule: &'a Schedule,
    cells: FxHashMap<Place, Value>,
    ids: FxHashMap<Exact, ExactId>,
}

pub(super) fn check(events: &Events, order: &Order, findings: &mut Findings) -> Option<Precision> {
    let schedule = events.schedule;
    let mut memory = Memory { schedule, cells: Default::default(), ids: Default::default() };
    for (event, _, moves) in events.walk(&order.events, |_| true) {
        for one in moves {
            if let Err(fault) = memory.run(one) {
                let message = format!("{} {fault}", events.describe(event, Some(one)));
                findings.add(Proof::Precision, Some(events.origin(one)), message);
                return None;
            }
        }
    }
    Some(memory.check_outputs(findings))
}

impl Memory<'_> {
    fn id(&mut self, exact: Exact) -> ExactId {
        let number = self.ids.len();
        *self.ids.entry(exact).or_insert_with_key(|exact| {
            let digest = match exact {
                Exact::Apply(primitive, operands) => {
                    digest((primitive, operands.iter().map(|it| it.digest).collect_vec()))
                }
                leaf => digest(leaf),
            };
            ExactId { digest, number }
        })
    }

    fn read(&mut self, place: Place, origin: OriginId) -> Value {
        if place.area != Area::Input {
            return self.cells[&place];
        }
        let located = self.schedule.operand_at(place);
        let rank = if located.is_some_and(|it| it.operand.is_same) { Rank(0) } else { place.rank };
        let layout = located.map(|it| it.operand.layout);
        Value {
            exact: self.id(Exact::Input(rank, place.chunk / self.schedule.pieces)),
            element: located.map_or(Element::OfCall, |it| it.operand.value_element()),
            // A weighted row is multiplied once, and then added up with the token's other rows.
            roundings: Roundings::default()
                .and(Element::F32, if layout == Some(Layout::Weighted) { MAX_CHOICES } else { 0 }),
            rounded_at: Default::default(),
            is_row_uniform: layout == Some(Layout::PerRow),
            cut_from: (located
                .filter(|it| layout == Some(Layout::Columns) && it.operand.parts > 1))
            .map(|it| it.index),
            origin,
        }
    }

    fn run(&mut self, one: &Move) -> Result<(), String> {
        let formula = &self.schedule.whole_formula(one);
        let sources = one.from.iter().map(|&place| self.read(place, one.origin)).collect_vec();
        for ((place, source), due) in one.from.iter().zip(&sources).zip(formula.sources()) {
            if source.element != due {
                return Err(format!("reads {place} as {due}, but it holds {}", source.element));
            }
        }
        let values = formula.evaluate(sources, |primitive, all| self.apply(primitive, all, one))?;
        let unordered = one.multicast.from.then(|| self.id(Exact::Unordered(self.ids.len())));
        for (position, &place) in one.to.iter().enumerate() {
            let (value, element) =
                (values[formula.result(position).index()], formula.result_element(position));
            let operand = self.schedule.operand_at(place).map(|it| it.operand);
            let due = operand.map_or(Element::OfCall, |operand| operand.element);
            if place.area.is_callers() && element != due {
                return Err(format!("writes {element} to {place}, which holds {due}"));
            }
            if let Some(operand) = operand.filter(|it| it.layout == Layout::PerRow)
                && !value.is_row_uniform
            {
                let name = &operand.name;
                return Err(format!(
                    "writes whole rows to `{name}`, which has one number for each"
                ));
            }
            let (exact, origin) =
                (unordered.unwrap_or(value.exact), one.origin_of_destination(position));
            self.cells.insert(place, Value { exact, element, origin, ..value });
        }
        Ok(())
    }

    fn apply(&mut self, primitive: Primitive, all: &[Value], one: &Move) -> Result<Value, String> {
        let signature = self.schedule.collective.signature();
        let cut_from = all.iter().find_map(|operand| operand.cut_from);
        let (element, count) = match primitive {
            Primitive::Source(_) => return Ok(all[0]),
            Primitive::Round(element) if element.holds(all[0].element) => return Ok(all[0]),
            Primitive::Round(element) => (element, 1),
            _ if primitive.reduces_rows() && cut_from.is_some() => {
                let operand = signature.zip(cut_from).and_then(|(it, at)| it.operands().nth(at));
                return Err(format!(
                    "reduces along a row of `{}`, but each part holds only a piece of that row",
                    operand.map_or("", |operand| &operand.name),
                ));
            }
            Primitive::RowSum => (Element::F32, ROW_SUM_DEPTH),
            Primitive::Negate | Primitive::Abs | Primitive::Min | Primitive::Max => {
                (Element::F32, 0)
            }
            Primitive::RowMax => (Element::F32, 0),
            _ => (Element::F32, u32::from(!all.is_empty())),
        };
        let mut operands: SmallVec<_> = all.iter().map(|operand| operand.exact).collect();
        // The minimum of two zeros may depend on their order.
        if primitive.commutes() && !matches!(primitive, Primitive::Min | Primitive::Max) {
            operands.sort_unstable();
        }
        let mut rounded_at = std::array::from_fn(|at| all.iter().find_map(|it| it.rounded_at[at]));
        let line: &mut Option<_> = &mut rounded_at[element as usize];
        line.get_or_insert(one.origin);
        let before = all.iter().fold(Roundings::default(), |most, it| most.most(it.roundings));
        let are_uniform = all.iter().all(|operand| operand.is_row_uniform);
        Ok(Value {
            exact: self.id(Exact::Apply(primitive, operands)),
            element,
            roundings: before.and(element, count),
            rounded_at,
            is_row_uniform: primitive.is_row_uniform(are_uniform, signature),
            cut_from,
            origin: one.origin,
        })
    }

    fn check_outputs(&self, findings: &mut Findings) -> Precision {
        let Schedule { collective, pieces, origins, is_lossy, .. } = self.schedule;
        let signature = collective.signature();
        let (inputs, outputs) = signature.map_or((0, 1), |it| (it.inputs.len(), it.outputs.len()));
        let mut roundings = vec![Roundings::default(); outputs];
        let (mut first_holders, mut is_invariant) = (FxHashMap::default(), true);
        let mut digests = Vec::new();
        let outputs = self.cells.iter().filter(|(place, _)| place.area == Area::Output);
        for (&place, value) in outputs.sorted_by_key(|(place, _)| (place.rank, place.chunk)) {
            let (name, located) = (self.schedule.name_of(place), self.schedule.operand_at(place));
            let (index, piece) = (located.map_or(0, |it| it.index - inputs), place.chunk % pieces);
            roundings[index] = roundings[index].most(value.roundings);

            let allowed =
                located.iter().flat_map(|it| &it.operand.roundings).chain([&value.element]);
            let is_coarse = |own: &Element| !allowed.clone().any(|&due| own.is_as_fine_as(due));
            if let Some(coarse) = value.roundings.iter().map(|it| it.0).find(is_coarse)
                && !is_lossy
            {
                let origin =
                    &origins[value.rounded_at[coarse as usize].unwrap_or_default().index()];
                let message = format!(
                    "{name} is rounded to {coarse} at {origin}, which loses precision; if that is \
                     meant, add `lossy = true` to the algorithm's header"
                );
                findings.add(Proof::Precision, Some(origin), message);
            }

            let required = collective.required(place.rank, place.chunk / pieces);
            let (other, exact) =
                *first_holders.entry((required, index, piece)).or_insert((place, value.exact));
            if exact != value.exact {
                let (other, origin) =
                    (self.schedule.name_of(other), &origins[value.origin.index()]);
                let message = format!(
                    "{name} and {other} must have the same bits, but are rounded in different \
                     ways; last written at {origin}"
                );
                findings.add(Proof::Precision, Some(origin), message);
            }
            let first_piece = self.cells.get(&Place { chunk: place.chunk - piece, ..place });
            digests.extend((piece == 0).then_some(value.exact.digest));
            is_invariant &= first_piece.is_some_and(|first| first.exact == value.exact);
        }
        let is_scaled = |it: &Roundings| it.iter().any(|it| it.0 == Element::ScaledFp8);
        let is_switched = self.ids.keys().any(|exact| matches!(exact, Exact::Unordered(_)));
        let order = match () {
            _ if roundings.iter().any(is_scaled) => Err("an element's scale depends on its block"),
            _ if is_switched => Err("a switch chooses the order of its reductions"),
            _ if !is_invariant => Err("its chunks are rounded in different ways"),
            _ => Ok(ReductionOrder::default()),
        };
        Precision {
            roundings,
            bits: digest(digests),
            order: order.map_err(|why| NotInvariant(String::from(why))),
        }
    }
}
