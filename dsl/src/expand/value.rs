//! The values that expressions have.

use std::rc::Rc;

use hocket_plan::{BufferId, Element, Primitive};

use super::number::Number;
use crate::ast::{Builtin, ItemId};

#[derive(Clone, Debug)]
pub enum Value {
    Integer(i64),
    /// A number that differs between the iterations that one iteration stands for.
    Varying(Number),
    Boolean(bool),
    List(List),
    Chunks(Rc<Region>),
    /// The result of `reduce`, which only an assignment can use.
    Reduction(Rc<[Rc<Region>]>),
    /// Arithmetic on chunks, which only an assignment evaluates.
    Formula(Rc<Expression>),
    Item(ItemId),
    Builtin(Builtin),
    /// The function that rounds to a type.
    Cast(Element),
    /// The result of a function that returns nothing.
    Nothing,
}

/// A formula as the program has written it, with chunks on any number of ranks as its leaves.
#[derive(Debug)]
pub struct Expression {
    pub kind: ExpressionKind,
    /// The number of ranks for which the expression has a value each. An expression with one value
    /// serves any number of ranks.
    pub width: u32,
    pub depth: u32,
}

#[derive(Debug)]
pub enum ExpressionKind {
    Chunks(Rc<Region>),
    /// The reduction of all values of all these expressions.
    Reduction(Vec<Rc<Expression>>),
    Apply(Primitive, Vec<Rc<Expression>>),
}

/// Some chunks of a buffer on some ranks.
#[derive(Clone, Debug)]
pub struct Region {
    /// The buffer's name in the program.
    pub name: Rc<str>,
    pub buffer: BufferId,
    /// The selected ranks.
    pub ranks: List,
    /// The selected chunks of the trace. One chunk in the program is `unit` of them.
    pub chunks: List,
    pub unit: u32,
    /// Whether the ranks have been selected already, so that the next index selects chunks.
    pub has_ranks: bool,
    pub is_input: bool,
    pub element: Element,
}

/// A list. A range stores only its bounds, so even a huge one costs nothing until it is used.
#[derive(Clone, Debug)]
pub enum List {
    Range {
        start: Number,
        len: u64,
    },
    /// The items, and the depth to which lists nest in this list.
    Items(Rc<[Value]>, u32),
}

impl Value {
    pub fn describe(&self) -> &'static str {
        match self {
            Self::Integer(_) | Self::Varying(_) => "a number",
            Self::Boolean(_) => "a truth value",
            Self::List(_) => "a list",
            Self::Chunks(_) => "chunks",
            Self::Reduction(_) => "a reduction",
            Self::Formula(it)
                if matches!(it.kind, ExpressionKind::Apply(Primitive::Constant(_), _)) =>
            {
                "a fraction, which only a formula can use"
            }
            Self::Formula(_) => "a formula",
            Self::Item(_) | Self::Builtin(_) | Self::Cast(_) => "a function or an algorithm",
            Self::Nothing => "nothing",
        }
    }

    pub fn number(&self) -> Option<Number> {
        match self {
            Self::Integer(number) => Some((*number).into()),
            Self::Varying(number) => Some(number.clone()),
            _ => None,
        }
    }

    pub fn nesting(&self) -> u32 {
        match self {
            Self::List(List::Items(_, nesting)) => *nesting,
            Self::List(List::Range { .. }) => 1,
            _ => 0,
        }
    }
}

impl List {
    pub fn range(start: i64, end: i64) -> Self {
        Self::Range { start: start.into(), len: if end > start { end.abs_diff(start) } else { 0 } }
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::Range { len, .. } => *len,
            Self::Items(items, _) => items.len() as u64,
        }
    }

    pub fn at(&self, index: u64) -> Value {
        match self {
            Self::Range { start, .. } => start.offset(index).into(),
            Self::Items(items, _) => items[index as usize].clone(),
        }
    }

    /// Returns an item of a list that holds only numbers, such as a region's ranks.
    pub fn number_at(&self, index: u64) -> Number {
        match self {
            Self::Range { start, .. } => start.offset(index),
            Self::Items(items, _) => items[index as usize].number().expect("it holds numbers"),
        }
    }

    pub fn numbers(&self) -> impl Iterator<Item = Number> + Clone {
        (0..self.len()).map(|index| self.number_at(index))
    }

    /// Returns an item of a list of ranks or chunks, as it is when nothing is shifted.
    pub fn index_at(&self, index: u32) -> u32 {
        match self {
            Self::Range { start, .. } => start.value as u32 + index,
            Self::Items(..) => self.number_at(index.into()).value as u32,
        }
    }

    pub fn indices(&self) -> impl Iterator<Item = u32> + Clone {
        (0..self.len() as u32).map(|index| self.index_at(index))
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Value> + Clone {
        (0..self.len()).map(|index| self.at(index))
    }
}

impl From<Number> for Value {
    fn from(number: Number) -> Self {
        if number.varies() { Self::Varying(number) } else { Self::Integer(number.value) }
    }
}

impl FromIterator<Value> for List {
    fn from_iter<T: IntoIterator<Item = Value>>(items: T) -> Self {
        let items: Rc<[Value]> = items.into_iter().collect();
        let nesting = items.iter().map(Value::nesting).max().unwrap_or(0) + 1;
        Self::Items(items, nesting)
    }
}

impl FromIterator<Value> for Value {
    fn from_iter<T: IntoIterator<Item = Value>>(items: T) -> Self {
        Self::List(items.into_iter().collect())
    }
}
