//! The symbolic values of chunks to which formulas have been applied.
//!
//! A [`Sum`] is a multiset of input chunks. The result of any primitive other than a reduction
//! counts as a further input of rank 0, which is numbered after the real ones. Equal applications
//! get equal numbers, so two values are the same term exactly if their sums are equal. Roundings
//! leave no trace in a term.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::{
    Application, Area, Collective, CountOverflow, Definition, Formula, Primitive, Rank, Signature,
    Sum, Term,
};

/// The levels of a term that a message shows.
const SHOWN_DEPTH: u32 = 3;
const SHOWN_TERMS: usize = 4;

/// The applications of a collective's definition, followed by any others that have been made.
pub struct Terms<'a> {
    signature: Option<&'a Signature>,
    input_parts: u32,
    pieces: u32,
    all: Vec<Application>,
    positions: FxHashMap<Application, u32>,
}

impl<'a> Terms<'a> {
    /// Starts with the applications of the definition. Each part is cut into `pieces` chunks.
    pub fn new(collective: &'a Collective, pieces: u32) -> Self {
        let all = match &collective.definition {
            Definition::Custom(custom) => custom.applications.clone(),
            Definition::Standard { .. } => Vec::new(),
        };
        let positions = all.iter().cloned().zip(0..).collect();
        let (signature, input_parts) = (collective.signature(), collective.input_parts());
        Self { signature, input_parts, pieces, all, positions }
    }

    /// Returns all applications. The operands of each refer only to earlier ones.
    pub fn into_applications(self) -> Vec<Application> {
        self.all
    }

    /// The value of an input chunk. An input that is the same on all ranks counts as rank 0's.
    pub fn input(&self, rank: Rank, chunk: u32) -> Sum {
        let located = self.signature.and_then(|it| it.locate(Area::Input, chunk / self.pieces));
        Sum::single(
            if located.is_some_and(|it| it.operand.is_same) { Rank(0) } else { rank },
            chunk,
        )
    }

    /// Returns the value of each node of a formula that is applied to chunks of one piece.
    pub fn evaluate(
        &mut self,
        formula: &Formula,
        sources: impl IntoIterator<Item = Sum>,
        piece: u32,
    ) -> Result<Vec<Sum>, CountOverflow> {
        formula.evaluate(sources, |primitive, operands| match primitive {
            Primitive::Source(_) | Primitive::Round(_) => Ok(operands[0].clone()),
            Primitive::Reduce => Sum::total(operands),
            _ => self.apply(primitive, operands, piece),
        })
    }

    fn apply(
        &mut self,
        primitive: Primitive,
        operands: &[Sum],
        piece: u32,
    ) -> Result<Sum, CountOverflow> {
        let mut operands = operands.iter().map(|sum| self.in_parts(sum)).collect_vec();
        if primitive.commutes() {
            let key = |term: &Term| (term.chunk, term.ranks.start, term.ranks.end, term.times);
            operands.sort_by(|a, b| a.terms().iter().map(key).cmp(b.terms().iter().map(key)));
        }
        let position = self.positions.entry(Application(primitive, operands));
        let position = *position.or_insert_with_key(|application| {
            self.all.push(application.clone());
            self.all.len() as u32 - 1
        });
        let end = (u64::from(self.input_parts) + u64::from(position) + 1) * u64::from(self.pieces);
        let end = u32::try_from(end).or(Err(CountOverflow))?;
        Ok(Sum::single(Rank(0), end - self.pieces + piece))
    }

    fn in_parts(&self, sum: &Sum) -> Sum {
        sum.renumbered(|chunk| chunk / self.pieces)
    }

    fn application(&self, part: u32) -> Option<&Application> {
        self.all.get(part.checked_sub(self.input_parts)? as usize)
    }

    /// The application that a sum of parts consists of, if it is nothing more.
    fn only_application(&self, sum: &Sum) -> Option<&Application> {
        match sum.terms() {
            [Term { chunk, times: 1, .. }] => self.application(*chunk),
            _ => None,
        }
    }

    /// Describes how a chunk's value differs from the one that it should have.
    pub fn difference(&self, held: &Sum, required: &Sum) -> String {
        let (mut own, mut due) = (&self.in_parts(held), &self.in_parts(required));
        let has_names = self.signature.is_some()
            || own.terms().iter().chain(due.terms()).any(|term| term.chunk >= self.input_parts);
        if !has_names || required.is_empty() || own == due {
            return held.difference_from(required);
        }
        // Terms that start alike are followed down to where they differ.
        while let Some((a, b)) = self.only_application(own).zip(self.only_application(due))
            && a.0 == b.0
            && let Some(inner) = a.1.iter().find(|operand| !b.1.contains(operand))
            && let Some(other) = b.1.iter().find(|operand| !a.1.contains(operand))
        {
            (own, due) = (inner, other);
        }
        let [own, due] = [own, due].map(|sum| self.describe(sum, SHOWN_DEPTH));
        format!("has `{own}` where the definition has `{due}`")
    }

    fn describe(&self, sum: &Sum, depth: u32) -> String {
        let describe = |term: &Term| {
            let text = match self.application(term.chunk) {
                Some(Application(_, operands)) if depth == 0 && !operands.is_empty() => {
                    "...".into()
                }
                Some(Application(primitive, operands)) => {
                    let operands = operands.iter().map(|it| self.describe(it, depth - 1));
                    primitive.describe(&operands.collect_vec(), self.signature)
                }
                None => self.describe_input(term),
            };
            if term.times == 1 { text } else { format!("{} times {text}", term.times) }
        };
        match sum.terms() {
            [only @ Term { times: 1, ranks, .. }] if ranks.len() == 1 => describe(only),
            terms => {
                let shown = terms.iter().take(SHOWN_TERMS).map(describe);
                let rest = (terms.len() > SHOWN_TERMS).then(|| "...".into());
                format!("reduce({})", shown.chain(rest).join(", "))
            }
        }
    }

    fn describe_input(&self, Term { chunk, ranks, .. }: &Term) -> String {
        let ranks = if ranks.len() == 1 { ranks.start.to_string() } else { format!("{ranks:?}") };
        let (name, parts, part) = match self.signature.and_then(|it| it.locate(Area::Input, *chunk))
        {
            Some(it) if it.operand.is_same && it.operand.parts == 1 => {
                return it.operand.name.clone();
            }
            Some(it) => (&*it.operand.name, it.operand.parts, it.part),
            None => ("input", self.input_parts, *chunk),
        };
        if parts == 1 { format!("{name}[{ranks}]") } else { format!("{name}[{ranks}][{part}]") }
    }
}
