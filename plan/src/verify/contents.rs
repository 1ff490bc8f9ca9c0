//! Proves that the result is right, by running one tile on symbolic values and comparing the
//! outputs with the collective's definition.
//!
//! Another proof shows that the schedule has no race. Every interleaving therefore gives the same
//! values as this run, whether the call is in place or not.

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable};
use itertools::Itertools;
use smallvec::SmallVec;

use super::events::Events;
use super::finding::{Findings, Proof};
use super::order::Order;
use crate::{Area, Function, Image, Kind, Move, Origin, Place, Shift, Sum, Term, Terms};

/// The contents of a cell. All fields are zero if the cell has not been written.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Value {
    /// The position in [`Memory::sums`] of the sum of which the cell holds an image.
    sum: u32,
    shift: Shift,
    /// The piece of the move that wrote the cell.
    piece: u32,
    /// The line that wrote the cell.
    origin: u32,
}

struct Memory<'a> {
    events: &'a Events<'a>,
    cells: Vec<Value>,
    terms: Terms<'a>,
    /// Each sum, with the number of cells that hold it. The first is the empty sum.
    sums: Vec<(Sum, u32)>,
    /// The positions of the sums that no cell holds any more.
    unused: Vec<u32>,
}

pub(super) fn check(events: &Events, order: &Order, findings: &mut Findings) {
    let cells = bytemuck::zeroed_vec(events.cells());
    let terms = Terms::new(&events.schedule.collective, events.schedule.pieces);
    let mut memory =
        Memory { events, cells, terms, sums: vec![Default::default()], unused: Vec::new() };
    // A wrong piece or a wrong function is reported only if the outputs are right. Otherwise the
    // wrong output is the more useful message for an author.
    let mut secondary = Vec::new();
    for (event, _, moves) in events.walk(&order.events, |_| true) {
        for one in moves {
            let who = || events.describe(event, Some(one));
            match memory.run(one) {
                Err(fault) => {
                    let message = format!("{} {fault}", who());
                    return findings.add(Proof::Result, Some(events.origin(one)), message);
                }
                Ok(Some((proof, fault))) if secondary.is_empty() => {
                    secondary.push((proof, events.origin(one), format!("{} {fault}", who())));
                }
                Ok(_) => {}
            }
        }
    }
    memory.check_outputs(findings);
    if let Some((proof, origin, message)) = secondary.pop().filter(|_| findings.is_empty()) {
        findings.add(proof, Some(origin), message);
    }
}

impl<'a> Memory<'a> {
    /// Returns the contents of any place outside the input, if it has been written.
    fn value(&self, place: Place) -> Option<Value> {
        let Image { of: cell, shift } = self.events.locate(place);
        Some(self.cells[cell]).filter(|value| value.sum != 0).map(|it| self.shifted(it, shift))
    }

    fn shifted(&self, value: Value, by: Shift) -> Value {
        let action = &self.events.action;
        Value { shift: action.add(value.shift, by), piece: action.piece(value.piece, by), ..value }
    }

    fn sum(&self, value: Value) -> Cow<'_, Sum> {
        let (sum, _) = &self.sums[value.sum as usize];
        match value.shift {
            Shift::NONE => Cow::Borrowed(sum),
            shift => Cow::Owned(sum.shifted(&self.events.action, shift)),
        }
    }

    fn add_sum(&mut self, sum: Sum) -> u32 {
        let position = self.unused.pop().unwrap_or(self.sums.len() as u32);
        match self.sums.get_mut(position as usize) {
            Some(unused) => *unused = (sum, 0),
            None => self.sums.push((sum, 0)),
        }
        position
    }

    fn write(&mut self, place: Place, value: Value) {
        let Image { of: cell, shift } = self.events.locate(place);
        let value = self.shifted(value, self.events.action.inverse(shift));
        self.sums[value.sum as usize].1 += 1;
        let old = std::mem::replace(&mut self.cells[cell], value).sum;
        if old != 0 {
            let (_, holders) = &mut self.sums[old as usize];
            *holders -= 1;
            self.unused.extend((*holders == 0).then_some(old));
        }
    }

    /// Runs a move. Fails if the move's result cannot be computed. Otherwise it returns any
    /// secondary fault, which is a wrong piece or a wrong function.
    fn run(&mut self, one: &'a Move) -> Result<Option<(Proof, String)>, String> {
        let schedule = self.events.schedule;
        let read = |&place: &Place| {
            self.value(place).ok_or_else(|| format!("reads {place}, which nothing has written"))
        };
        let sum_at = |place: &Place| match place.area {
            Area::Input => Ok(Cow::Owned(self.terms.input(place.rank, place.chunk))),
            _ => read(place).map(|value| self.sum(value)),
        };
        let (formula, mut others) = (schedule.formula_of(one), Vec::new());
        let (sum, shift, completes) = match (&one.from[..], formula) {
            (all, Some(formula)) => {
                let sources: Vec<Sum> =
                    all.iter().map(|place| sum_at(place).map(Cow::into_owned)).try_collect()?;
                let values = self.terms.evaluate(formula, sources, one.piece);
                let values = values.map_err(|fault| fault.to_string())?;
                others.extend(
                    formula.results.iter().map(|it| self.add_sum(values[it.index()].clone())),
                );
                (others.pop().expect("a formula has a result"), Shift::NONE, false)
            }
            ([only], _) if only.area != Area::Input => {
                read(only).map(|it| (it.sum, it.shift, false))?
            }
            (all, _) => {
                let operands: SmallVec<[_; 10]> = all.iter().map(sum_at).try_collect()?;
                let sum = Sum::total(operands.iter().map(|operand| &**operand));
                let sum = sum.map_err(|fault| fault.to_string())?;
                drop(operands);
                let whole = 0..schedule.collective.ranks;
                let completes = all.len() > 1
                    && !schedule.is_typed()
                    && schedule.collective.kind().is_some_and(Kind::reduces)
                    && matches!(sum.terms(), [Term { ranks, times: 1, .. }] if *ranks == whole);
                (self.add_sum(sum), Shift::NONE, completes)
            }
        };
        let piece = |place: &Place| match place.area.is_callers() {
            true => Some(place.chunk % schedule.pieces),
            false => self.value(*place).map(|value| value.piece),
        };
        let callers = one.to.iter().filter(|place| place.area.is_callers());
        let unlike = one.from.iter().chain(callers).find(|place| piece(place) != Some(one.piece));
        let fault = if let Some(place) = unlike {
            Some((Proof::Bounds, format!("moves piece {}, but {place} is another", one.piece)))
        } else if let due = Function::finishing(completes)
            && due != one.applies
            && formula.is_none()
        {
            Some((Proof::Result, format!("must have `applies: {due:?}`, or averages go wrong")))
        } else {
            None
        };

        for (position, &place) in one.to.iter().enumerate() {
            let origin = one.origin_of_destination(position).0;
            let sum = others.get(position).copied().unwrap_or(sum);
            self.write(place, Value { sum, shift, piece: one.piece, origin });
        }
        Ok(fault)
    }

    fn check_outputs(&self, findings: &mut Findings) {
        let (collective, pieces) = (&self.events.schedule.collective, self.events.schedule.pieces);
        let representatives = self.events.action.representatives(collective.ranks);
        for rank in representatives.filter(|&rank| collective.uses_output(rank)) {
            for part in 0..collective.output_parts() {
                let parts = collective.required(rank, part);
                for piece in 0..pieces {
                    let place = Place { area: Area::Output, rank, chunk: part * pieces + piece };
                    let required = parts.renumbered(|part| part * pieces + piece);
                    if let Some((origin, fault)) = self.compare(place, &required) {
                        findings.add(
                            Proof::Result,
                            origin,
                            format!("{} {fault}", self.events.schedule.name_of(place)),
                        );
                    }
                    if findings.is_full() {
                        return;
                    }
                }
            }
        }
    }

    fn compare(&self, place: Place, required: &Sum) -> Option<(Option<&'a Origin>, String)> {
        let Some(value) = self.value(place) else {
            return (!required.is_empty()).then(|| (None, "is never written".into()));
        };
        let sum = self.sum(value);
        if *sum == *required {
            return None;
        }
        let origin = &self.events.schedule.origins[value.origin as usize];
        Some((
            Some(origin),
            format!("{}; last written at {origin}", self.terms.difference(&sum, required)),
        ))
    }
}
