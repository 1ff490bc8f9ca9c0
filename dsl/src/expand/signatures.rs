//! Evaluates the operands and the arguments in the header of a collective.

use std::rc::Rc;

use hocket_plan::{
    Area, Argument, Custom, Element, Layout, Operand, Primitive, Read, Signature, Trace,
};
use itertools::Itertools;

use super::expander::Expander;
use super::formulas::leaf;
use super::outcome::{Outcome, fail};
use super::value::{List, Region, Value};
use crate::ast::{Declaration, Name, Role};

impl Expander<'_> {
    /// Returns a collective that has its parts and its signature, but no required outputs yet.
    pub(super) fn declare(&mut self, name: &Name, all: &[Declaration]) -> Outcome<Custom> {
        let (inputs, outputs, arguments) = Default::default();
        let mut signature = Signature { inputs, outputs, arguments };
        for &Declaration { ref name, element, ref role } in all {
            let name = name.text.to_string();
            match *role {
                Role::Scalar { default } => {
                    let default = default.map(Into::into);
                    signature.arguments.push(Argument { name, row: None, default })
                }
                Role::Row => {
                    signature.arguments.push(Argument { name, row: Some(element), default: None })
                }
                Role::Operand { ref parts, is_output, layout, is_same } => {
                    let parts = self.count(parts, &format!("parts of {name}"))?;
                    let side =
                        if is_output { &mut signature.outputs } else { &mut signature.inputs };
                    side.push(Operand {
                        name,
                        parts,
                        element,
                        layout,
                        is_same,
                        roundings: Vec::new(),
                    });
                }
            }
        }
        signature.check().or_else(|fault| fail(name.span, fault, ""))?;
        let parts = |area| signature.side(area).last().map_or(0, |(_, parts)| parts.end);
        Ok(Custom {
            name: name.text.to_string(),
            input_parts: parts(Area::Input),
            output_parts: parts(Area::Output),
            signature: Some(Box::new(signature)),
            ..Custom::default()
        })
    }
}

/// Removes the signature of a collective of copies and reductions, if it gives only the parts.
pub fn simplify(custom: &mut Custom) {
    let is_plain = |it: &Operand| {
        (it.element, it.layout, it.is_same) == Default::default() && it.roundings.is_empty()
    };
    let has_formulas = !custom.applications.is_empty();
    custom.signature.take_if(|it| {
        !has_formulas
            && it.operands().count() == 2
            && it.arguments.is_empty()
            && it.operands().all(is_plain)
    });
}

/// Whether an algorithm for this collective can be called with one source and one destination.
pub fn is_callable(signature: &Signature) -> bool {
    signature.operands().count() == 2
        && signature.arguments.is_empty()
        && !signature.is_routed()
        && signature.operands().all(|operand| operand.layout != Layout::PerRow)
}

/// Returns the value of each operand and argument, with its name. `whole` has all chunks of the
/// input and of the output.
pub fn values(
    signature: &Signature,
    whole: [&Region; 2],
    pieces: u32,
    unit: u32,
) -> Vec<(Box<str>, Value)> {
    let operands = [Area::Input, Area::Output].into_iter().zip(whole).flat_map(|(area, whole)| {
        signature.side(area).map(move |(operand, parts)| {
            let [start, end] = [parts.start, parts.end].map(|part| i64::from(part * pieces));
            let region = Region {
                chunks: List::range(start, end),
                is_input: area == Area::Input,
                element: operand.value_element(),
                ..whole.rename(&operand.name, unit)
            };
            (&operand.name, Value::Chunks(Rc::new(region)))
        })
    });
    let arguments = signature.arguments.iter().zip(0..);
    let arguments = arguments.map(|(argument, at)| (&argument.name, leaf(Primitive::Argument(at))));
    operands.chain(arguments).map(|(name, value)| (name.as_str().into(), value)).collect()
}

/// Notes in `signature` the types to which the trace of a definition rounds on the way to each
/// output, where those are coarser than the output's own.
pub fn note_roundings(signature: &mut Signature, trace: &Trace) {
    // For each write, its type and the types that it has been rounded to.
    let mut writes: Vec<(Element, Vec<Element>)> = Vec::new();
    for position in 0..trace.len() {
        let (operation, sources, destinations) = trace.operation(position);
        let read = |&Read { cell, write }: &Read| match cell.buffer {
            Trace::INPUT => (trace.collective.element(Area::Input, cell.chunk), Vec::new()),
            _ => writes[write.index()].clone(),
        };
        let formula = operation.formula.map(|id| &trace.formulas[id.index()]);
        let element = formula.map_or_else(|| read(&sources[0]).0, |it| it.result_element(0));
        let own = formula.into_iter().flat_map(|it| it.primitives()).filter_map(|it| match it {
            Primitive::Round(element) => Some(element),
            _ => None,
        });
        let own = own.chain((sources.len() > 1).then_some(element));
        let all = sources.iter().flat_map(|source| read(source).1).chain(own).unique().collect();
        writes.extend(std::iter::repeat_n((element, all), destinations.len()));
    }
    for Read { cell, write } in &trace.results {
        let index = signature.locate(Area::Output, cell.chunk).expect("it is an output").index;
        let output = &mut signature.outputs[index - signature.inputs.len()];
        let coarser = writes[write.index()].1.iter().filter(|it| !it.is_as_fine_as(output.element));
        output.roundings =
            output.roundings.iter().chain(coarser).copied().sorted().dedup().collect();
    }
}
