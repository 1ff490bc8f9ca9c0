//! Evaluates the terms of a collective's definition in f64, for one row.
//!
//! Each number comes with a *magnitude*. If every way from an input to the number has roundings
//! whose relative errors add up to at most `e`, then the number's error is at most `e` times its
//! magnitude, to first order.

use std::collections::HashMap;

use hocket_plan::{Application, Collective, Definition, Operator, Primitive, Rank, Sum};

use super::numbers::count_terms;

#[derive(Clone, Copy, Debug)]
pub struct Number {
    pub value: f64,
    pub magnitude: f64,
}

impl Number {
    /// `inherited` is the magnitude that the operands' errors give the number.
    fn new(value: f64, inherited: f64) -> Self {
        // An operand that is infinite has no error, so it gives no magnitude either.
        let inherited = if inherited.is_finite() { inherited } else { 0.0 };
        Self { value, magnitude: value.abs().max(inherited) }
    }

    fn combine(self, primitive: Primitive, other: Self) -> Self {
        let (Self { value: a, magnitude: own }, Self { value: b, magnitude: its }) = (self, other);
        match primitive {
            Primitive::Add => Self::new(a + b, own + its),
            Primitive::Subtract => Self::new(a - b, own + its),
            Primitive::Multiply => Self::new(a * b, own * b.abs() + a.abs() * its),
            Primitive::Divide => Self::new(a / b, own / b.abs() + a.abs() * its / (b * b)),
            Primitive::Min => Self::new(a.min(b), own.max(its)),
            _ => Self::new(a.max(b), own.max(its)),
        }
    }
}

pub struct Reference<'a> {
    pub collective: &'a Collective,
    pub operator: Operator,
    /// The number of elements in the row.
    pub row: usize,
    /// Returns the row in a part of a rank's input.
    pub input: &'a dyn Fn(Rank, u32) -> Vec<f64>,
    /// Returns an argument, with a value for each element of the row.
    pub argument: &'a dyn Fn(u8) -> Vec<f64>,
    /// The rows of the inputs and applications that have been needed so far.
    pub known: HashMap<(Rank, u32), Vec<Number>>,
}

impl Reference<'_> {
    /// Returns the row of a sum that is not empty.
    pub fn sum(&mut self, sum: &Sum) -> Vec<Number> {
        let primitive = match self.operator {
            Operator::Prod => Primitive::Multiply,
            Operator::Min => Primitive::Min,
            Operator::Max => Primitive::Max,
            _ => Primitive::Add,
        };
        let operands = sum.terms().iter().flat_map(|term| {
            let ranks = term.ranks.clone().map(|rank| (Rank(rank), term.chunk));
            ranks.flat_map(|operand| std::iter::repeat_n(operand, term.times as usize))
        });
        let rows = operands.map(|(rank, part)| self.term(rank, part));
        let total = rows.reduce(|a, b| pairwise(primitive, a, b)).expect("the sum is not empty");
        let terms = if self.operator == Operator::Avg { count_terms(sum) as f64 } else { 1.0 };
        let divided =
            |it: Number| Number { value: it.value / terms, magnitude: it.magnitude / terms };
        total.into_iter().map(divided).collect()
    }

    fn term(&mut self, rank: Rank, part: u32) -> Vec<Number> {
        if let Some(known) = self.known.get(&(rank, part)) {
            return known.clone();
        }
        let row =
            match (part.checked_sub(self.collective.input_parts()), &self.collective.definition) {
                (Some(position), Definition::Custom(custom)) => {
                    self.apply(&custom.applications[position as usize])
                }
                _ => exact((self.input)(rank, part)),
            };
        self.known.entry((rank, part)).or_insert(row).clone()
    }

    fn apply(&mut self, &Application(primitive, ref operands): &Application) -> Vec<Number> {
        let (row, mut operands) =
            (self.row, operands.iter().map(|it| self.sum(it)).collect::<Vec<_>>());
        let mut next = || operands.remove(0);
        let mut each = |function: fn(Number) -> Number| next().into_iter().map(function).collect();
        match primitive {
            Primitive::Constant(number) => exact(vec![f32::from(number).into(); row]),
            Primitive::RowLength => exact(vec![row as f64; row]),
            Primitive::Argument(position) => exact((self.argument)(position)),
            Primitive::Negate => each(|it| Number { value: -it.value, ..it }),
            Primitive::Abs => each(|it| Number { value: it.value.abs(), ..it }),
            Primitive::Sqrt => {
                each(|it| Number::new(it.value.sqrt(), it.magnitude / it.value.sqrt() / 2.0))
            }
            Primitive::RowSum | Primitive::RowMax => {
                let how =
                    if primitive == Primitive::RowSum { Primitive::Add } else { Primitive::Max };
                vec![
                    next().into_iter().reduce(|a, b| a.combine(how, b)).expect("a row has elements");
                    row
                ]
            }
            _ => pairwise(primitive, next(), next()),
        }
    }
}

fn exact(row: Vec<f64>) -> Vec<Number> {
    row.into_iter().map(|value| Number::new(value, 0.0)).collect()
}

fn pairwise(primitive: Primitive, a: Vec<Number>, b: Vec<Number>) -> Vec<Number> {
    a.into_iter().zip(b).map(|(a, b)| a.combine(primitive, b)).collect()
}
