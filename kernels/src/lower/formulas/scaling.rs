//! The operators that scale: `avg` and `premulsum`.
//!
//! Both use the arithmetic of plain moves, so a term has the same bits whichever kind of move
//! computes it. Under `avg`, every value that is stored or that a formula uses is the mean of its
//! terms. A reduction multiplies its operands by their numbers of terms again.

use hocket_plan::abi::{UNIT_ELEMENTS, flags};
use hocket_plan::{DataType, Element, Operator};

use super::Context;
use super::flagged::Held;
use crate::ir::Val;
use crate::lower::arithmetic::{Arithmetic, Scalars, tag_of};

/// A sum of terms that has not been divided yet.
pub struct Undivided<'a> {
    parts: Vec<Val<'a>>,
    terms: Val<'a>,
}

impl<'a> Undivided<'a> {
    pub fn from_held(held: &[Val<'a>]) -> Self {
        let (&terms, parts) = held.split_last().expect("the number of terms comes last");
        Self { parts: parts.to_vec(), terms }
    }

    pub fn into_held(self) -> Held<'a> {
        [self.parts, vec![self.terms]].concat()
    }
}

impl<'k, 'a> Context<'k, 'a> {
    pub(super) fn arithmetic(self, data_type: DataType, operator: Operator) -> Arithmetic<'k, 'a> {
        let ranks = self.block.ir.u32(1);
        let scalars = Scalars { ranks, factor: self.factor, rounds_products: false };
        Arithmetic::new(self.block, (data_type, operator), scalars)
    }

    /// Converts the words of a unit to f32.
    pub(super) fn widen(self, element: Element, words: Val<'a>) -> Val<'a> {
        let data_type = element.data_type(self.variant.reduction().0);
        let parts = self.arithmetic(data_type, Operator::Sum).start(words, self.block.ir.u32(0));
        let count = parts.len() as u32;
        let elements = (0..UNIT_ELEMENTS).map(|at| parts[(at % count) as usize].lane(at / count));
        Val::join(&elements.collect::<Vec<_>>())
    }

    /// Multiplies a source by the rank's factor, if the operator and the source's tag say so.
    pub(super) fn premultiply(self, element: Element, words: Val<'a>, tag: Val<'a>) -> Val<'a> {
        let operands = self.variant.shape().typing().map_or(&[][..], |typing| &typing.operands);
        let of_input = operands.first().copied().unwrap_or_default();
        if self.variant.operator() != Operator::PreMulSum || element != of_input {
            return words;
        }
        let data_type = element.data_type(self.variant.reduction().0);
        let arithmetic = self.arithmetic(data_type, Operator::PreMulSum);
        let product = arithmetic.finish(arithmetic.start(words, tag), tag);
        tag.has(flags::TAKES_FACTOR).select(product, words)
    }

    fn averaging(self) -> Arithmetic<'k, 'a> {
        self.arithmetic(DataType::F32, Operator::Avg)
    }

    /// Turns the mean of so many terms back into their sum.
    pub(super) fn undivide(self, mean: Val<'a>, terms: Val<'a>) -> Undivided<'a> {
        let words = mean.reinterpret(self.block.ir.words(UNIT_ELEMENTS).ty());
        Undivided { parts: self.averaging().start(words, tag_of(terms)), terms }
    }

    pub(super) fn add(self, a: Undivided<'a>, b: Undivided<'a>) -> Undivided<'a> {
        Undivided { parts: self.averaging().combine(a.parts, b.parts), terms: a.terms + b.terms }
    }

    pub(super) fn mean(self, Undivided { parts, terms }: Undivided<'a>) -> Val<'a> {
        let floats = parts[0].ty();
        self.averaging().finish(parts, tag_of(terms)).reinterpret(floats)
    }
}
