//! Evaluates arithmetic on chunks, and turns it into the formulas of assignments.

use std::rc::Rc;

use hocket_plan::{BufferId, Element, Formula, FormulaId, MAX_NODES, Node, NodeId, Primitive};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::expander::{Assignment, Expander};
use super::outcome::{Outcome, Stop, fail, mismatch};
use super::value::{Expression, ExpressionKind, Region, Value};
use crate::ast::{Builtin, Operator};
use crate::sources::Span;

/// How deeply a formula may nest. There is a limit because dropping a formula is recursive.
const MAX_DEPTH: u32 = 256;

/// Whether a value makes the arithmetic that it takes part in a formula.
pub fn is_data(value: &Value) -> bool {
    matches!(value, Value::Chunks(_) | Value::Reduction(_) | Value::Formula(_))
}

/// A formula that is the same for all chunks, such as a constant.
pub fn leaf(primitive: Primitive) -> Value {
    let kind = ExpressionKind::Apply(primitive, Vec::new());
    Value::Formula(Rc::new(Expression { kind, width: 1, depth: 0 }))
}

fn expression(value: Value, span: Span) -> Outcome<Rc<Expression>> {
    let chunks = |region: &Rc<Region>| {
        let kind = ExpressionKind::Chunks(region.clone());
        Rc::new(Expression { kind, width: region.rank_count(), depth: 0 })
    };
    match value {
        Value::Formula(expression) => Ok(expression),
        Value::Chunks(region) => Ok(chunks(&region)),
        Value::Reduction(regions) => {
            let kind = ExpressionKind::Reduction(regions.iter().map(chunks).collect());
            Ok(Rc::new(Expression { kind, width: 1, depth: 1 }))
        }
        Value::Integer(number) => {
            expression(leaf(Primitive::Constant((number as f32).into())), span)
        }
        Value::Varying(_) => Err(Stop::Asymmetric(span)),
        other => mismatch(span, "chunks or a number", &other),
    }
}

fn formula(kind: ExpressionKind, width: u32, span: Span) -> Outcome<Value> {
    let (ExpressionKind::Apply(_, inner) | ExpressionKind::Reduction(inner)) = &kind else {
        unreachable!("chunks have no operands")
    };
    match inner.iter().map(|operand| operand.depth + 1).max().unwrap_or(0) {
        depth @ ..=MAX_DEPTH => Ok(Value::Formula(Rc::new(Expression { kind, width, depth }))),
        _ => fail(span, format!("a formula nests at most {MAX_DEPTH} deep"), "store part of it"),
    }
}

/// Applies a primitive to the values of each rank.
pub fn apply(
    primitive: Primitive,
    operands: impl IntoIterator<Item = Value>,
    span: Span,
) -> Outcome<Value> {
    let operands: Vec<_> = operands.into_iter().map(|it| expression(it, span)).try_collect()?;
    let widths = operands.iter().map(|operand| operand.width).filter(|&width| width != 1);
    match widths.dedup().collect_vec()[..] {
        [a, b, ..] => fail(
            span,
            format!("the chunks of {a} ranks cannot be combined with those of {b}"),
            "name one rank or as many, or combine them with `reduce(...)`",
        ),
        ref width => {
            formula(ExpressionKind::Apply(primitive, operands), *width.first().unwrap_or(&1), span)
        }
    }
}

/// Reduces formulas over all their ranks.
pub fn reduce(operands: impl Iterator<Item = Value>, span: Span) -> Outcome<Value> {
    let operands = operands.map(|operand| expression(operand, span)).try_collect()?;
    formula(ExpressionKind::Reduction(operands), 1, span)
}

/// The primitive of an operator that formulas can use.
pub fn primitive_of(operator: Operator) -> Option<Primitive> {
    Some(match operator {
        Operator::Add => Primitive::Add,
        Operator::Subtract => Primitive::Subtract,
        Operator::Multiply => Primitive::Multiply,
        Operator::Divide => Primitive::Divide,
        _ => return None,
    })
}

/// Calls a built-in function, if it is one for formulas and has suitable arguments.
pub fn builtin(builtin: Builtin, arguments: &[Value], span: Span) -> Option<Outcome<Value>> {
    use Primitive::*;
    let of_all = |primitive| apply(primitive, arguments.iter().cloned(), span);
    let has_data = arguments.iter().any(is_data);
    Some(match (builtin, arguments.len()) {
        (Builtin::Abs, 1) if has_data => of_all(Abs),
        (Builtin::Min, 2) if has_data => of_all(Min),
        (Builtin::Max, 2) if has_data => of_all(Max),
        (Builtin::Sqrt, 1) => of_all(Sqrt),
        (Builtin::RowSum, 1) => of_all(RowSum),
        (Builtin::RowMax, 1) => of_all(RowMax),
        (Builtin::RowMean, 1) => {
            of_all(RowSum).and_then(|sum| apply(Divide, [sum, leaf(RowLength)], span))
        }
        (Builtin::Rsqrt, 1) => {
            of_all(Sqrt).and_then(|root| apply(Divide, [Value::Integer(1), root], span))
        }
        _ => return None,
    })
}

/// Writes out the formula that an expression gives for one of its ranks.
#[derive(Default)]
struct Builder {
    most_nodes: usize,
    formula: Formula,
    /// The chunks of each source, which are on one rank.
    sources: Vec<Rc<Region>>,
    by_chunks: FxHashMap<(BufferId, u32, Vec<u32>), NodeId>,
    by_node: FxHashMap<Node, NodeId>,
    by_expression: FxHashMap<(*const Expression, u32), NodeId>,
}

impl Builder {
    /// Returns `None` if the formula gets too large, or if it reduces nothing.
    fn add(&mut self, expression: &Rc<Expression>, member: u32) -> Option<NodeId> {
        let key = (Rc::as_ptr(expression), if expression.width == 1 { 0 } else { member });
        if let Some(&known) = self.by_expression.get(&key) {
            return Some(known);
        }
        let node = match &expression.kind {
            ExpressionKind::Chunks(region) => self.source(region.only(key.1)),
            ExpressionKind::Apply(primitive, operands) => {
                let operands =
                    operands.iter().map(|it| self.add(it, key.1)).collect::<Option<_>>()?;
                self.node(Node(*primitive, operands))
            }
            ExpressionKind::Reduction(operands) => {
                let mut total = None;
                for (operand, member) in
                    operands.iter().flat_map(|it| (0..it.width).map(move |member| (it, member)))
                {
                    let next = self.add(operand, member)?;
                    let both = |total| self.node(Node(Primitive::Reduce, [total, next].into()));
                    total = Some(total.map_or(next, both));
                }
                total?
            }
        };
        self.by_expression.insert(key, node);
        (self.formula.nodes.len() <= self.most_nodes).then_some(node)
    }

    fn source(&mut self, region: Region) -> NodeId {
        let key = (region.buffer, region.ranks.index_at(0), region.chunks.indices().collect());
        *self.by_chunks.entry(key).or_insert_with(|| {
            let node = self.formula.push(Primitive::Source(region.element), &[]);
            self.sources.push(Rc::new(region));
            node
        })
    }

    fn node(&mut self, node: Node) -> NodeId {
        *self.by_node.entry(node).or_insert_with_key(|node| self.formula.push(node.0, &node.1))
    }
}

impl Expander<'_> {
    /// Assigns a formula, or chunks whose type differs from that of `target`.
    pub(super) fn assign_formula(
        &mut self,
        target: Rc<Region>,
        value: Value,
        span: Span,
    ) -> Outcome<()> {
        if !self.symmetry().is_trivial() {
            return Err(Stop::Asymmetric(span));
        }
        let (value, ranks) = (expression(value, span)?, target.rank_count());
        match value.width {
            _ if ranks == 0 => Ok(()),
            1 => self.assign_member(&value, 0, target, span),
            width if width == ranks => self.simultaneously(|this| {
                (0..ranks).try_for_each(|member| {
                    this.assign_member(&value, member, Rc::new(target.only(member)), span)
                })
            }),
            width => fail(
                span,
                format!("the values of {width} ranks cannot be assigned to {ranks}"),
                "name one rank or as many, or combine them with `reduce(...)`",
            ),
        }
    }

    fn assign_member(
        &mut self,
        value: &Rc<Expression>,
        member: u32,
        target: Rc<Region>,
        span: Span,
    ) -> Outcome<()> {
        let most_nodes = if self.is_defining { usize::MAX } else { MAX_NODES };
        let mut builder = Builder { most_nodes, ..Builder::default() };
        let result = builder.add(value, member);
        let Builder { formula, sources, by_expression, .. } = builder;
        self.charge(by_expression.len() as u64 * target.chunks.len().max(1), span)?;
        let formula = match result {
            Some(result) if !sources.is_empty() => formula.ending_in(result, target.element),
            None if formula.nodes.len() > most_nodes => formula,
            _ => return fail(span, "this formula reads no chunk", ""),
        };
        if let Err(fault) = formula.check(usize::MAX, most_nodes) {
            return fail(span, fault, "compute it in several assignments");
        }
        self.check_chunk_counts(&sources, &target, span)?;
        let formula = formula.plain_element().is_none().then(|| self.formula_id(formula));
        let (sources, hints) = (sources.into(), self.hints.clone());
        self.combine(Assignment { sources, target, formula, hints, span })
    }

    fn formula_id(&mut self, formula: Formula) -> FormulaId {
        let all =
            &mut self.trace.as_mut().expect("chunks exist only once there is a trace").formulas;
        FormulaId::at(all.iter().position(|known| *known == formula).unwrap_or_else(|| {
            all.push(formula);
            all.len() - 1
        }))
    }

    /// The type of a scratch buffer that declares none, which is the finer of the algorithm's
    /// input's and output's.
    pub(super) fn default_element(&self, span: Span) -> Outcome<Element> {
        let buffers = self.group.buffers(span)?;
        let (input, output) = (buffers.input.element, buffers.output.element);
        Ok(if input.precision() > output.precision() { input } else { output })
    }
}
