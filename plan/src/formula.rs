//! Formulas, which say what a move computes from its sources.
//!
//! All arithmetic is in f32, with each result rounded to the nearest. A value gets another type
//! only through a [`Primitive::Round`], so fusing two formulas changes no bit.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Constant, Element, NodeId, Signature, Sum};

/// The most nodes in a formula. A kernel has code for each of them.
pub const MAX_NODES: usize = 1024;
/// The most reductions along a row in one formula. Each needs shared memory.
pub const MAX_ROW_REDUCTIONS: usize = 4;

/// What a node of a formula computes from its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the arithmetic is that of IEEE 754")]
pub enum Primitive {
    /// The move's next source, which has this type.
    Source(Element),
    Constant(Constant),
    /// The collective's argument at this position.
    Argument(u8),
    /// The number of elements in a row.
    RowLength,
    Round(Element),
    Negate,
    Abs,
    Sqrt,
    /// The sum of each row, in every element of that row.
    RowSum,
    /// The greatest element of each row, in every element of that row.
    RowMax,
    /// The call's operator.
    Reduce,
    Add,
    Subtract,
    Multiply,
    Divide,
    /// Like `Max`, this ignores a NaN if the other operand is a number.
    Min,
    Max,
}

impl Primitive {
    /// The number of operands.
    pub fn arity(self) -> usize {
        use Primitive::*;
        match self {
            Source(_) | Constant(_) | Argument(_) | RowLength => 0,
            Round(_) | Negate | Abs | Sqrt | RowSum | RowMax => 1,
            Reduce | Add | Subtract | Multiply | Divide | Min | Max => 2,
        }
    }

    /// The type of a source or of a rounding.
    pub fn element(self) -> Option<Element> {
        match self {
            Self::Source(element) | Self::Round(element) => Some(element),
            _ => None,
        }
    }

    /// Whether the order of the operands makes no difference.
    pub fn commutes(self) -> bool {
        matches!(self, Self::Reduce | Self::Add | Self::Multiply | Self::Min | Self::Max)
    }

    /// Whether each element of the result depends on a whole row.
    pub fn reduces_rows(self) -> bool {
        matches!(self, Self::RowSum | Self::RowMax)
    }

    /// Whether the result depends on where rows end.
    pub fn needs_rows(self) -> bool {
        self.reduces_rows() || self == Self::RowLength
    }

    /// Whether the result is the same along each row, given whether all its operands are.
    pub fn is_row_uniform(self, operands_are: bool, signature: Option<&Signature>) -> bool {
        match self {
            Self::Source(_) | Self::Round(Element::ScaledFp8) => false,
            Self::Argument(at) => {
                signature.is_some_and(|it| it.arguments[usize::from(at)].row.is_none())
            }
            _ => operands_are || self.reduces_rows(),
        }
    }

    /// Writes the primitive with its operands as the language does. A source has itself as its
    /// operand.
    pub fn describe(self, operands: &[String], signature: Option<&Signature>) -> String {
        let call = |name: &dyn fmt::Display| format!("{name}({})", operands.join(", "));
        let infix = |sign| format!("({})", operands.join(sign));
        match self {
            Self::Source(_) => operands.concat(),
            Self::Constant(number) => format!("{:?}", f32::from(number)),
            Self::Argument(at) => (signature.and_then(|it| it.arguments.get(usize::from(at))))
                .map_or_else(|| format!("argument{at}"), |argument| argument.name.clone()),
            Self::RowLength => "row_length".into(),
            Self::Round(element) => call(&element),
            Self::Negate => format!("-{}", operands.concat()),
            Self::Abs => call(&"abs"),
            Self::Sqrt => call(&"sqrt"),
            Self::RowSum => call(&"row_sum"),
            Self::RowMax => call(&"row_max"),
            Self::Reduce => match operands[0].strip_prefix("reduce(") {
                Some(inner) => format!("reduce({}, {})", &inner[..inner.len() - 1], operands[1]),
                None => call(&"reduce"),
            },
            Self::Add => infix(" + "),
            Self::Subtract => infix(" - "),
            Self::Multiply => infix(" * "),
            Self::Divide => infix(" / "),
            Self::Min => call(&"min"),
            Self::Max => call(&"max"),
        }
    }
}

/// A primitive and its operands, which are earlier nodes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Node(pub Primitive, pub SmallVec<[NodeId; 2]>);

/// A primitive with operands that are [terms](crate::Terms), whose chunks are whole parts.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Application(pub Primitive, pub Vec<Sum>);

/// A function from the sources of a move to the values that it writes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Formula {
    /// The nodes. Those that are sources take the move's sources in order.
    pub nodes: Vec<Node>,
    /// The node that each destination gets, which is a source or a rounding. The last of them goes
    /// to all remaining destinations.
    pub results: Vec<NodeId>,
}

impl Formula {
    /// Creates a copy or a reduction of `sources` chunks that all have one type.
    pub fn plain(element: Element, sources: usize) -> Self {
        let mut formula = Self::default();
        let mut total = formula.push(Primitive::Source(element), &[]);
        for _ in 1..sources {
            let next = formula.push(Primitive::Source(element), &[]);
            total = formula.push(Primitive::Reduce, &[total, next]);
        }
        formula.ending_in(total, element)
    }

    /// Adds a node.
    pub fn push(&mut self, primitive: Primitive, operands: &[NodeId]) -> NodeId {
        self.nodes.push(Node(primitive, operands.into()));
        NodeId::at(self.nodes.len() - 1)
    }

    /// Makes `node` the only result, and rounds it to `element` unless it has that type already.
    pub fn ending_in(mut self, mut node: NodeId, element: Element) -> Self {
        if self.element_of(node) != Some(element) {
            node = self.push(Primitive::Round(element), &[node]);
        }
        Self { results: vec![node], ..self }
    }

    /// The type of a node that is a source or a rounding.
    pub fn element_of(&self, node: NodeId) -> Option<Element> {
        self.nodes.get(node.index())?.0.element()
    }

    /// Returns the primitive of each node.
    pub fn primitives(&self) -> impl Iterator<Item = Primitive> {
        self.nodes.iter().map(|node| node.0)
    }

    /// Returns the type of each source.
    pub fn sources(&self) -> impl Iterator<Item = Element> {
        self.primitives().filter_map(|primitive| match primitive {
            Primitive::Source(element) => Some(element),
            _ => None,
        })
    }

    /// The node that the destination at `position` gets.
    pub fn result(&self, position: usize) -> NodeId {
        self.results[position.min(self.results.len() - 1)]
    }

    /// The type of the destination at `position`.
    pub fn result_element(&self, position: usize) -> Element {
        self.element_of(self.result(position)).expect("a result has a type")
    }

    /// If the formula is one that [`Formula::plain`] creates, returns its type. A reduction of
    /// scaled blocks does not count, because it needs new scales.
    pub fn plain_element(&self) -> Option<Element> {
        let (element, sources) = (self.sources().next()?, self.sources().count());
        let is_possible = sources == 1 || element != Element::ScaledFp8;
        (is_possible && *self == Self::plain(element, sources)).then_some(element)
    }

    /// Whether the formula needs to know where rows end, apart from its arguments.
    pub fn has_rows(&self) -> bool {
        self.primitives().any(Primitive::needs_rows)
    }

    /// Computes a value for every node, in order. For a source, `apply` is given the next of
    /// `sources` as the only operand.
    pub fn evaluate<T: Clone, E>(
        &self,
        sources: impl IntoIterator<Item = T>,
        mut apply: impl FnMut(Primitive, &[T]) -> Result<T, E>,
    ) -> Result<Vec<T>, E> {
        let (mut sources, mut values) = (sources.into_iter(), Vec::<T>::new());
        for Node(primitive, operands) in &self.nodes {
            let operands: SmallVec<[T; 2]> = match primitive {
                Primitive::Source(_) => sources.next().into_iter().collect(),
                _ => operands.iter().map(|operand| values[operand.index()].clone()).collect(),
            };
            values.push(apply(*primitive, &operands)?);
        }
        Ok(values)
    }

    /// Returns the number of terms in each node, given that of each source. A rounding keeps the
    /// terms of its operand. The result of any primitive other than a reduction is `one` new term.
    pub fn count_terms<T: Copy>(
        &self,
        sources: impl IntoIterator<Item = T>,
        one: T,
        add: impl Fn(T, T) -> T,
    ) -> Vec<T> {
        let Ok(all) = self.evaluate(sources, |primitive, operands| {
            Ok::<_, std::convert::Infallible>(match primitive {
                Primitive::Source(_) | Primitive::Round(_) => operands[0],
                Primitive::Reduce => add(operands[0], operands[1]),
                _ => one,
            })
        });
        all
    }

    /// Writes the results as the language does, given the names of the sources. A node that is used
    /// more than once is written only once, after the word `where`.
    pub fn describe(&self, sources: Vec<String>, signature: Option<&Signature>) -> String {
        let operands = self.nodes.iter().flat_map(|node| &node.1);
        let uses = operands.chain(&self.results).counts();
        let (mut shared, mut ids) = (Vec::new(), (0..).map(NodeId));
        let Ok(texts) = self.evaluate(sources, |primitive, operands| {
            let text = primitive.describe(operands, signature);
            let is_shared = ids.next().is_some_and(|id| uses.get(&id) > Some(&1));
            if !is_shared || primitive.arity() == 0 {
                return Ok::<_, std::convert::Infallible>(text);
            }
            shared.push(format!("t{} = {text}", shared.len()));
            Ok(format!("t{}", shared.len() - 1))
        });
        let results = self.results.iter().map(|result| &texts[result.index()]).join(", ");
        if shared.is_empty() { results } else { format!("{results} where {}", shared.join(", ")) }
    }

    /// Checks that the formula is well formed, for a collective with so many arguments, and is not
    /// too large.
    pub fn check(&self, arguments: usize, most_nodes: usize) -> Result<(), String> {
        let is_sound = |(own, Node(primitive, operands)): (usize, &Node)| {
            operands.len() == primitive.arity()
                && operands.iter().all(|operand| operand.index() < own)
                && !matches!(*primitive, Primitive::Argument(at) if usize::from(at) >= arguments)
        };
        Err(if self.nodes.len() > most_nodes {
            format!("a formula has at most {most_nodes} sources and operations")
        } else if self.primitives().filter(|it| it.reduces_rows()).count() > MAX_ROW_REDUCTIONS {
            format!("a formula has at most {MAX_ROW_REDUCTIONS} reductions along a row")
        } else if !self.nodes.iter().enumerate().all(is_sound) {
            "a node of a formula has the wrong operands".into()
        } else if self.results.is_empty()
            || self.results.iter().any(|&result| self.element_of(result).is_none())
        {
            "a formula needs results, each of which is a source or a rounding".into()
        } else {
            return Ok(());
        })
    }
}
