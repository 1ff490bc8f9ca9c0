//! What a kernel and a launch need to know about a program that has types or formulas.
//!
//! The lengths in a [`Slicing`](super::Slicing) are *nominal*: they are those of chunks that have
//! the call's type. A place of another type has as many elements, and so more bytes or fewer.

use std::ops::Range;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use crate::{
    Area, Argument, DataType, Element, Formula, Layout, Located, Move, NodeId, Operand, Place,
    Primitive, Registered, Schedule,
};

use super::entry::flags;
use super::shape::{Access, Format, MoveShape, OwnSource, Routine, Typing};

/// The most elements in a row that a formula reduces. Each warp's share of it needs shared memory.
pub const MAX_REDUCED_ROW: u64 = 1 << 16;

/// The length of a row in a simulation or a trial that is given none.
pub const DEFAULT_ROW: u32 = 4096;

/// The consecutive elements that one thread works on in a move that is not plain.
pub const UNIT_ELEMENTS: u32 = 8;

/// The consecutive elements that one warp works on. In [`Element::ScaledFp8`], each such *span* is
/// stored as its elements followed by its two scales.
pub const SPAN_ELEMENTS: u32 = 32 * UNIT_ELEMENTS;

/// The bytes of a span in [`Element::ScaledFp8`].
pub const SCALED_SPAN_BYTES: u32 = SPAN_ELEMENTS + 4 * SPAN_ELEMENTS / Element::BLOCK;

/// Returns the type of a move's places, if a kernel runs the move without a formula. A typed
/// program stores packets and lines span by span, and only the code for formulas knows that form.
/// Only that code can skip tokens, too.
pub(super) fn plain_routine(schedule: &Schedule, one: &Move) -> Option<Element> {
    let has_flags = || one.from.iter().chain(&one.to).any(|place| place.area.is_flagged());
    let needs_formula = schedule.collective.is_routed() || schedule.is_typed() && has_flags();
    schedule.plain_element(one).filter(|_| !needs_formula)
}

/// If a move reduces consecutive sources of one type, of which exactly one is in the caller's
/// buffers, returns the position of that source and the positions of them all.
pub(super) fn own_source(formula: &Formula, one: &Move) -> Option<(usize, Range<usize>)> {
    let reductions = formula.nodes.iter().filter(|node| node.0 == Primitive::Reduce);
    let reduced: FxHashSet<NodeId> = reductions.flat_map(|node| node.1.clone()).collect();
    let sources = formula.primitives().positions(|it| matches!(it, Primitive::Source(_)));
    let (positions, nodes): (Vec<_>, Vec<_>) =
        sources.map(NodeId::at).enumerate().filter(|(_, node)| reduced.contains(node)).unzip();
    let among = *positions.first()?..positions.last()? + 1;
    let own = among.clone().filter(|&at| one.from[at].area.is_callers()).exactly_one().ok()?;
    let are_alike = nodes.iter().map(|&node| formula.element_of(node)).all_equal();
    let can_be_named = among.end <= flags::OWN_SOURCE_MASK as usize;
    (are_alike && can_be_named && among.len() == positions.len()).then_some((own, among))
}

impl Typing {
    pub(super) fn of(schedule: &Schedule) -> Option<Self> {
        let signature = schedule.collective.signature();
        let operands = signature.into_iter().flat_map(|it| it.operands());
        let arguments = signature.into_iter().flat_map(|it| &it.arguments);
        Demands::of(schedule).map(|demands| Self {
            has_rows: demands.has_rows,
            has_lists: operands.clone().any(|operand| operand.layout == Layout::List),
            is_routed: demands.is_routed,
            registered: if demands.is_routed { schedule.registered } else { Registered::NEITHER },
            operands: operands.map(|operand: &Operand| operand.element).collect(),
            arguments: arguments.map(|argument: &Argument| argument.row).collect(),
            routines: Vec::new(),
        })
    }

    /// Returns the shape of a move, and adds the routine that it needs.
    pub(super) fn shape_of(&mut self, schedule: &Schedule, one: &Move) -> MoveShape {
        let (shape, is_routed) = (MoveShape::of(one), self.is_routed);
        let access = |&place: &Place| match schedule.operand_at(place) {
            _ if place.area == Area::Packets => Access::Packets,
            _ if place.area == Area::Lines => Access::Lines,
            None => Access::Dense,
            Some(_) if self.registered.exposes(place.area) => Access::Dense,
            Some(Located { index, operand, .. }) => match operand.layout {
                // The tokens of a routed slice are not consecutive.
                Layout::Dense if !is_routed => Access::Dense,
                Layout::Dense | Layout::Strided | Layout::Columns => Access::Strided(index),
                Layout::PerRow => Access::PerRow,
                Layout::List => Access::List(index),
                Layout::Routed => Access::Routed(index),
                Layout::Weighted => Access::Weighted(index),
            },
        };
        let entry = match plain_routine(schedule, one) {
            Some(Element::OfCall) => return shape,
            Some(element) => (shape, Routine::Plain(element)),
            None => {
                let formula = schedule.whole_formula(one);
                let [mut from, to] =
                    [&one.from, &one.to].map(|places| places.iter().map(access).collect_vec());
                let own = own_source(&formula, one).and_then(|(at, among)| {
                    let others = among.clone().filter(|&other| other != at);
                    let usual = others.map(|other| from[other]).all_equal_value().ok()?;
                    let access = std::mem::replace(&mut from[at], usual);
                    let among = among.start as u32..among.end as u32;
                    (access != usual).then_some(OwnSource { among, access })
                });
                (shape.in_schedule_order(), Routine::Formula { formula, from, to, own })
            }
        };
        let shape = entry.0;
        let position =
            self.routines.iter().position(|known| *known == entry).unwrap_or_else(|| {
                self.routines.push(entry);
                self.routines.len() - 1
            });
        MoveShape { routine: Some(position as u32), ..shape }
    }
}

/// What a whole typed schedule demands of a call. All ranks agree on this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demands {
    /// Whether a call has to give the length of a row.
    pub has_rows: bool,
    /// Whether a formula reduces along rows.
    pub reduces_rows: bool,
    /// Whether any value is rounded to [`Element::ScaledFp8`].
    pub has_blocks: bool,
    /// Whether a slot may have to hold f32 elements, and so be twice as long as a nominal slice.
    pub has_wide_slots: bool,
    /// Whether a call has to give a routing.
    pub is_routed: bool,
}

impl Demands {
    /// Returns `None` unless the schedule is typed.
    pub fn of(schedule: &Schedule) -> Option<Self> {
        let Schedule { formulas, collective, .. } = schedule;
        let elements =
            || formulas.iter().flat_map(Formula::primitives).filter_map(|it| it.element());
        schedule.is_typed().then(|| Self {
            has_rows: formulas.iter().any(Formula::has_rows)
                || collective.signature().is_some_and(|signature| signature.has_rows()),
            reduces_rows: formulas.iter().flat_map(Formula::primitives).any(|it| it.reduces_rows()),
            has_blocks: elements().any(|element| element == Element::ScaledFp8),
            has_wide_slots: elements().any(|element| element == Element::F32),
            is_routed: collective.is_routed(),
        })
    }
}

/// The call's type in estimates, which serve all types.
pub const ASSUMED_TYPE: DataType = DataType::Bf16;

/// Returns the bytes that a chunk of this type has for each nominal byte, in a call of the
/// [`ASSUMED_TYPE`].
pub fn relative_size(element: Element) -> f64 {
    let bytes = match element {
        Element::ScaledFp8 => f64::from(SCALED_SPAN_BYTES) / f64::from(SPAN_ELEMENTS),
        _ => element.data_type(ASSUMED_TYPE).bytes() as f64,
    };
    bytes / ASSUMED_TYPE.bytes() as f64
}

/// The bytes that a span of 16-bit elements takes up as lines, without their flags. That is five
/// lines, and no type takes fewer.
pub(super) const SPAN_BYTES_AS_LINES: u64 = 5 * Format::Lines.unit_bytes().0;

/// Returns the [`relative_size`] of each source of a move, and then of each destination. For lines,
/// that includes the padding of a typed program's spans.
pub fn relative_sizes<'a>(
    schedule: &'a Schedule,
    one: &'a Move,
) -> (impl Iterator<Item = f64> + 'a, impl Iterator<Item = f64> + 'a) {
    let padded = |(size, place): (f64, &Place)| match place.area {
        Area::Lines if schedule.is_typed() => {
            size.max(1.0) * SPAN_BYTES_AS_LINES as f64 / f64::from(2 * SPAN_ELEMENTS)
        }
        _ => size,
    };
    let formula = schedule.formula_of(one);
    let sources = formula.into_iter().flat_map(Formula::sources).map(relative_size);
    let destination = move |at| formula.map_or(1.0, |it| relative_size(it.result_element(at)));
    (
        sources.chain(std::iter::repeat(1.0)).zip(&one.from).map(padded),
        (0..).map(destination).zip(&one.to).map(padded),
    )
}
