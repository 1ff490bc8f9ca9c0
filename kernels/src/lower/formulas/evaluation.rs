//! Computes nodes of a formula for the spans of one strip.
//!
//! A node that has a type is held as the words in which it would be stored, so a copy keeps all its
//! bits. Any other node is held as a vector of f32.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use hocket_plan::abi::{Access, UNIT_ELEMENTS};
use hocket_plan::{Element, Formula, Node, NodeId, Operator, Primitive};
use inkwell::FloatPredicate;
use inkwell::values::InstructionOpcode as Opcode;

use super::Context;
use super::accesses::{Accesses, Place};
use super::flagged::Held;
use super::scaling::Undivided;
use super::teams::Strip;
use super::warp::{PerThread, Warp};
use crate::ir::Val;
use crate::lower::arithmetic::{Arithmetic, divisor_of};
use crate::lower::parameters::{self, typed_work};

/// The number of threads whose elements share a scale.
const THREADS_IN_BLOCK: u32 = Element::BLOCK / UNIT_ELEMENTS;

const LARGEST_FP8: f64 = 448.0;

/// The nodes that a warp has computed for a span.
pub type Known<'a> = BTreeMap<NodeId, Vec<PerThread<'a>>>;

pub struct Evaluator<'k, 'a> {
    pub accesses: Accesses<'k, 'a>,
    pub formula: &'k Formula,
    /// The place of each node that is a source.
    pub sources: BTreeMap<NodeId, Place>,
}

impl<'k, 'a> Evaluator<'k, 'a> {
    pub fn new(accesses: Accesses<'k, 'a>, formula: &'k Formula, from: &[Access]) -> Self {
        let sources = formula.primitives().zip(0..).filter_map(|(primitive, id)| match primitive {
            Primitive::Source(element) => Some((NodeId(id), element)),
            _ => None,
        });
        let place =
            |(((id, element), &access), position)| (id, Place { position, access, element });
        Self { accesses, formula, sources: sources.zip(from).zip(0..).map(place).collect() }
    }

    fn warp(&self) -> Warp<'k, 'a> {
        self.accesses.context.warp()
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> + use<> {
        (0..self.formula.nodes.len()).map(NodeId::at)
    }

    /// The type of a node's elements, if it is an argument that is a row.
    fn row_argument(&self, id: NodeId) -> Option<Element> {
        let Primitive::Argument(at) = self.node(id).0 else { return None };
        self.accesses.context.variant.shape().typing()?.arguments[usize::from(at)]
    }

    pub fn is_row_argument(&self, id: NodeId) -> bool {
        self.row_argument(id).is_some()
    }

    /// The nodes that have the same value all along a row.
    pub fn uniform_nodes(&self) -> impl Iterator<Item = NodeId> {
        let mut uniform = BTreeSet::new();
        for id in self.nodes() {
            let Node(primitive, operands) = self.node(id);
            let is_uniform = match primitive {
                Primitive::Argument(_) => !self.is_row_argument(id),
                _ => primitive.is_row_uniform(operands.iter().all(|it| uniform.contains(it)), None),
            };
            uniform.extend(is_uniform.then_some(id));
        }
        uniform.into_iter()
    }

    /// The registers that a thread needs to read one unit of every source.
    pub fn source_registers(&self) -> u32 {
        self.sources.values().map(|&place| self.accesses.registers(place)).sum::<u32>().max(1)
    }

    /// Adds the `wanted` nodes to what is known of each span. The reductions along rows that they
    /// need must be known. Sources are read ahead of their use for as long as they fit in
    /// `registers`.
    pub fn compute(
        &self,
        strip: Strip<'a>,
        wanted: &[NodeId],
        known: &mut [Known<'a>],
        registers: u32,
    ) {
        let at_once = (registers / self.source_registers()).max(1);
        for (known, first) in
            known.chunks_mut(at_once as usize).zip((0..).step_by(at_once as usize))
        {
            let spans = strip.part(first, known.len() as u32);
            if spans.spans > 1 {
                self.read_ahead(spans, wanted, known);
            }
            for (known, index) in known.iter_mut().zip(0..) {
                self.compute_span(spans.part(index, 1), wanted, known, registers);
            }
        }
    }

    /// Reads all sources that `wanted` needs, in all spans at once.
    fn read_ahead(&self, strip: Strip<'a>, wanted: &[NodeId], known: &mut [Known<'a>]) {
        let needed = self.needed(wanted, &known[0]).into_iter();
        let (ids, places): (Vec<_>, Vec<_>) =
            needed.filter_map(|id| Some((id, *self.sources.get(&id)?))).unzip();
        let all =
            self.warp().map_lists(|thread| self.accesses.read(strip, thread, &places).concat());
        for (id, spans) in ids.into_iter().zip(all.chunks(known.len())) {
            known.iter_mut().zip(spans).for_each(|(known, own)| _ = known.insert(id, own.clone()));
        }
    }

    fn compute_span(
        &self,
        span: Strip<'a>,
        wanted: &[NodeId],
        known: &mut Known<'a>,
        registers: u32,
    ) {
        for id in self.needed(wanted, known) {
            if let Node(Primitive::Round(Element::ScaledFp8), operands) = self.node(id) {
                self.compute_in_threads(span, operands, known, registers);
                known.insert(id, self.quantise(span, operands[0], known));
            }
        }
        self.compute_in_threads(span, wanted, known, registers);
    }

    pub fn node(&self, id: NodeId) -> &'k Node {
        &self.formula.nodes[id.index()]
    }

    /// Returns the nodes that `wanted` depends on and that are not known.
    fn needed(&self, wanted: &[NodeId], known: &Known) -> BTreeSet<NodeId> {
        let (mut needed, mut pending) = (BTreeSet::new(), wanted.to_vec());
        while let Some(id) = pending.pop() {
            if !known.contains_key(&id) && needed.insert(id) {
                pending.extend(&self.node(id).1);
            }
        }
        needed
    }

    /// Computes nodes for which no thread needs another.
    fn compute_in_threads(
        &self,
        span: Strip<'a>,
        wanted: &[NodeId],
        known: &mut Known<'a>,
        most_registers: u32,
    ) {
        let needed = self.needed(wanted, known);
        let wanted: Vec<_> = needed.iter().copied().filter(|id| wanted.contains(id)).collect();
        let results = self.warp().map_lists(|thread| {
            let terms = LazyCell::new(|| self.terms(span));
            let mut values: BTreeMap<NodeId, Held> = BTreeMap::new();
            for &id in &needed {
                if values.contains_key(&id) {
                    continue;
                }
                if self.sources.contains_key(&id) {
                    let next =
                        needed.range(id..).filter_map(|id| Some((*id, *self.sources.get(id)?)));
                    let mut registers = 0;
                    let fits = |&(_, place): &(NodeId, Place)| {
                        registers += self.accesses.registers(place);
                        registers <= most_registers.max(self.accesses.registers(place))
                    };
                    let (ids, places): (Vec<_>, Vec<_>) = next.take_while(fits).unzip();
                    values.extend(
                        ids.into_iter().zip(self.accesses.read(span, thread, &places).concat()),
                    );
                    continue;
                }
                let Node(primitive, operands) = self.node(id);
                let held = |id: NodeId| match values.get(&id) {
                    Some(held) => held.clone(),
                    None => self.held(id, known, thread),
                };
                let result = if self.is_undivided(id) {
                    let [a, b] = [0, 1].map(|at| operands[at]);
                    let [a, b] =
                        [a, b].map(|it| self.undivided(it, &held(it), terms[it.index()], thread));
                    self.accesses.context.add(a, b).into_held()
                } else {
                    let floats = operands.iter().map(|&id| self.decode(id, &held(id), thread));
                    vec![self.apply(*primitive, &floats.collect::<Vec<_>>(), span, thread)]
                };
                values.insert(id, result);
            }
            wanted.iter().map(|id| values[id].clone()).collect()
        });
        known.extend(wanted.into_iter().zip(results));
    }

    /// Returns a known node as one thread holds it.
    pub fn held(&self, id: NodeId, known: &Known<'a>, thread: Val<'a>) -> Held<'a> {
        known[&id].iter().map(|&value| self.warp().own(value, thread)).collect()
    }

    /// Returns one thread's elements of a known node.
    pub fn floats(&self, id: NodeId, known: &Known<'a>, thread: Val<'a>) -> Val<'a> {
        self.decode(id, &self.held(id, known, thread), thread)
    }

    /// Whether a node is held as an [`Undivided`] sum.
    fn is_undivided(&self, id: NodeId) -> bool {
        self.node(id).0 == Primitive::Reduce
            && self.accesses.context.variant.operator() == Operator::Avg
    }

    fn undivided(
        &self,
        id: NodeId,
        held: &[Val<'a>],
        terms: Val<'a>,
        thread: Val<'a>,
    ) -> Undivided<'a> {
        match self.is_undivided(id) {
            true => Undivided::from_held(held),
            false => self.accesses.context.undivide(self.decode(id, held, thread), terms),
        }
    }

    /// Returns the number of terms of which each node is the mean.
    fn terms(&self, span: Strip<'a>) -> Vec<Val<'a>> {
        let (accesses, one) = (self.accesses, self.accesses.context.block.ir.u32(1));
        let sources =
            (0..accesses.sources).map(|position| divisor_of(accesses.tag(span, position)));
        self.formula.count_terms(sources, one, |a, b| a + b)
    }

    fn decode(&self, id: NodeId, held: &[Val<'a>], thread: Val<'a>) -> Val<'a> {
        if self.is_undivided(id) {
            return self.accesses.context.mean(Undivided::from_held(held));
        }
        match (self.formula.element_of(id).or(self.row_argument(id)), held) {
            (Some(element), &[words, scales]) => {
                let scale = thread
                    .below(u64::from(THREADS_IN_BLOCK))
                    .select(scales.lane(0), scales.lane(1));
                self.accesses
                    .context
                    .widen(element, words)
                    .binary(Opcode::FMul, self.repeated(self.as_f32(scale)))
            }
            (Some(element), _) => self.accesses.context.widen(element, held[0]),
            (None, _) => held[0],
        }
    }

    fn as_f32(&self, bits: Val<'a>) -> Val<'a> {
        bits.reinterpret(self.accesses.context.block.ir.f32(0.0).ty())
    }

    /// Fills a unit with one number.
    pub fn repeated(&self, number: Val<'a>) -> Val<'a> {
        Val::join(&[number; UNIT_ELEMENTS as usize])
    }

    fn arithmetic(&self, element: Element) -> Arithmetic<'k, 'a> {
        self.accesses.context.arithmetic(self.accesses.data_type(element), Operator::Sum)
    }

    fn round(&self, element: Element, floats: Val<'a>) -> Val<'a> {
        let (count, all) = (4 / self.accesses.data_type(element).bytes(), floats.split());
        let part = |first: usize| {
            Val::join(&all[first..].iter().copied().step_by(count).collect::<Vec<_>>())
        };
        self.arithmetic(element)
            .finish((0..count).map(part).collect(), self.accesses.context.block.ir.u32(0))
    }

    fn apply(
        &self,
        primitive: Primitive,
        all: &[Val<'a>],
        span: Strip<'a>,
        thread: Val<'a>,
    ) -> Val<'a> {
        let Context { block, variant, .. } = self.accesses.context;
        let ir = block.ir;
        match (primitive, variant.operator()) {
            (Primitive::Constant(number), _) => self.repeated(ir.f32(number.into())),
            (Primitive::RowLength, _) => {
                self.repeated(typed_work!(block, row).convert(Opcode::UIToFP, ir.f32(0.0).ty()))
            }
            (Primitive::Argument(at), _) => self.argument(at, span, thread),
            (Primitive::Round(element), _) => self.round(element, all[0]),
            (Primitive::Negate, _) => {
                let bits = all[0].reinterpret(ir.words(UNIT_ELEMENTS).ty());
                (bits ^ (1 << 31)).reinterpret(all[0].ty())
            }
            (Primitive::Abs, _) => ir.intrinsic("llvm.fabs", all),
            (Primitive::Sqrt, _) => ir.intrinsic("llvm.sqrt", all),
            (Primitive::Min, _) | (Primitive::Reduce, Operator::Min) => {
                ir.intrinsic("llvm.minnum", all)
            }
            (Primitive::Max, _) | (Primitive::Reduce, Operator::Max) => {
                ir.intrinsic("llvm.maxnum", all)
            }
            (Primitive::Multiply, _) | (Primitive::Reduce, Operator::Prod) => {
                all[0].binary(Opcode::FMul, all[1])
            }
            (Primitive::Add | Primitive::Reduce, _) => all[0].binary(Opcode::FAdd, all[1]),
            (Primitive::Subtract, _) => all[0].binary(Opcode::FSub, all[1]),
            (Primitive::Divide, _) => all[0].binary(Opcode::FDiv, all[1]),
            (Primitive::Source(_) | Primitive::RowSum | Primitive::RowMax, _) => {
                unreachable!("sources are read, and reductions along rows are known")
            }
        }
    }

    fn argument(&self, at: u8, span: Strip<'a>, thread: Val<'a>) -> Val<'a> {
        let Context { block, variant, .. } = self.accesses.context;
        let typing = variant.shape().typing().expect("only a typed program has formulas");
        if let Some(element) = typing.arguments[usize::from(at)] {
            return self.accesses.read_row(span, thread, at, element);
        }
        let (word, is_value) =
            (parameters::argument(block, at), typed_work!(block, by_value).has(1 << at));
        let loaded = block.backend.load(word, 4, !is_value).lane(0);
        self.repeated(self.as_f32(is_value.select(word.narrow(), loaded)))
    }

    /// Combines the elements of a unit in a tree. Those beyond the `remaining` ones count as
    /// `neutral`.
    pub fn fold_unit(
        &self,
        floats: Val<'a>,
        remaining: Val<'a>,
        neutral: f32,
        combine: impl Fn(Val<'a>, Val<'a>) -> Val<'a>,
    ) -> Val<'a> {
        let mask = |(number, at)| remaining.at_least(at).select(number, f64::from(neutral));
        let mut level = floats.split();
        // An aligned unit exists either whole or not at all.
        if !self.accesses.context.variant.is_aligned() {
            level = level.into_iter().zip(1..).map(mask).collect();
        }
        while level.len() > 1 {
            level = level.chunks(2).map(|pair| combine(pair[0], pair[1])).collect();
        }
        mask((level[0], 1))
    }

    /// Rounds a known node to scaled blocks. An element that is not finite becomes a NaN, and has
    /// no effect on its block's scale.
    fn quantise(&self, span: Strip<'a>, id: NodeId, known: &Known<'a>) -> Vec<PerThread<'a>> {
        let (ir, warp) = (self.accesses.context.block.ir, self.warp());
        let greater = |a, b| ir.intrinsic("llvm.maxnum", &[a, b]);
        let own = |thread| self.floats(id, known, thread);
        let magnitudes = |floats| ir.intrinsic("llvm.fabs", &[floats]);
        let is_finite =
            |floats| magnitudes(floats).compare_floats(FloatPredicate::OLT, f64::INFINITY);
        let greatest = warp.map(|thread| {
            let floats = own(thread);
            let finite = is_finite(floats).select(magnitudes(floats), 0.0);
            self.fold_unit(finite, span.remaining(0, thread), 0.0, greater)
        });
        let greatest = warp.fold(greatest, THREADS_IN_BLOCK, greater);
        let scale = warp.map(|thread| {
            let scale = warp.own(greatest, thread).binary(Opcode::FMul, 1.0 / LARGEST_FP8);
            greater(scale, ir.f32(f32::MIN_POSITIVE))
        });
        warp.map_all(|thread| {
            let (floats, inverse) =
                (own(thread), ir.f32(1.0).binary(Opcode::FDiv, warp.own(scale, thread)));
            let scaled = floats.binary(Opcode::FMul, self.repeated(inverse));
            let words = self.round(Element::ScaledFp8, is_finite(floats).select(scaled, f64::NAN));
            let scales = [0, THREADS_IN_BLOCK].map(|first| warp.of(scale, ir.u32(first)));
            vec![words, Val::join(&scales).reinterpret(ir.words(2).ty())]
        })
    }
}
