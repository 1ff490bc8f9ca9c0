//! Checks what a call passes against the signature of its collective, and finds where it lies.

use std::ops::Range;

use hocket_plan::abi::{
    MAX_TENSORS, OperandMemory, SPAN_ELEMENTS, Tensor, TypedWork, VECTOR_BYTES,
};
use hocket_plan::{DataType, Element, Layout, MAX_ARGUMENTS, MAX_OPERANDS, Operand, Signature};
use smallvec::{SmallVec, smallvec};

use super::routed::RoutedOperands;
use crate::calls::{Arguments, Given, View};
use crate::error::{Error, Result, usage};
use crate::resources::Resources;

/// A call's operands and arguments, once they are known to fit.
pub struct Bound {
    pub data_type: DataType,
    /// The number of elements in a part.
    pub count: usize,
    /// The kernel's parameters, apart from those that depend on the slicing. The granule of an
    /// operand is a row if the call gives one, and a span otherwise.
    pub work: TypedWork,
}

/// One operand as a call passes it.
struct Passed<'a> {
    operand: &'a Operand,
    /// Each tensor with the elements that it has in a part. Only a list can have several.
    tensors: SmallVec<[(View<'a>, usize); 1]>,
    row_stride: Option<usize>,
}

impl Arguments<'_> {
    fn elements(&self, name: &str) -> Option<View<'_>> {
        self.given(name)
            .find_map(|it| if let Given::Elements(view) = it { Some(view) } else { None })
    }

    fn given(&self, name: &str) -> impl Iterator<Item = Given<'_>> {
        self.named.iter().filter(move |it| it.0 == name).map(|it| it.1)
    }

    /// Checks that each name is in the signature, with the right kind of value, and only once.
    fn check_names(&self, signature: &Signature, resources: &Resources) -> Result<()> {
        for (position, &(name, given)) in self.named.iter().enumerate() {
            let operand = signature.operands().find(|it| it.name == name);
            let argument = signature.arguments.iter().find(|it| it.name == name);
            let is_stride = |given: Given| matches!(given, Given::RowStride(_));
            let is_same = |it: &(&str, Given)| it.0 == name && is_stride(it.1) == is_stride(given);
            let has_stride =
                operand.is_some_and(|it| matches!(it.layout, Layout::Strided | Layout::Columns));
            let is_routing = signature.is_routed() && name == Signature::ROUTING;
            let is_implied = is_routing || signature.is_routed() && name == Signature::SCALES;
            let fault = match given {
                _ if operand.is_none() && argument.is_none() && !is_implied => {
                    "is not in the collective's header"
                }
                _ if self.named[..position].iter().any(is_same) => "is given twice",
                Given::Routing(routing) if is_routing => {
                    routing.memory.check_device(resources.device())?;
                    routing.check_ranks(resources.hardware().ranks)?;
                    continue;
                }
                Given::Routing(_) => "is not a routing",
                _ if is_routing => "must be a routing",
                Given::Elements(_) if matches!(name, "input" | "output") => "is given twice",
                Given::List(_) if operand.is_none_or(|it| it.layout != Layout::List) => {
                    "is not declared `list`"
                }
                Given::List([]) => "is an empty list",
                Given::List(tensors) => {
                    tensors.iter().try_for_each(|it| it.0.check_device(resources.device()))?;
                    continue;
                }
                Given::Scalar(_) if argument.is_none_or(|it| it.row.is_some()) => "is not a scalar",
                Given::RowStride(_) if !has_stride => "is not declared `strided` or `columns`",
                Given::Elements(view) => {
                    view.check_device(resources.device())?;
                    continue;
                }
                _ => continue,
            };
            return usage(format!("`{name}` {fault}"));
        }
        Ok(())
    }
}

fn missing(name: &str) -> Error {
    Error::Usage(format!("the call does not give `{name}`"))
}

fn check_type(name: &str, view: View, due: DataType) -> Result<()> {
    match view.data_type() == due {
        true => Ok(()),
        false => usage(format!("`{name}` must hold {due}, not {}", view.data_type())),
    }
}

impl Passed<'_> {
    /// Returns the number of elements in a part, and where the operand lies. `granule` is the
    /// number of elements in a row, or in a span if the call has no rows.
    fn locate(&self, granule: usize) -> Result<(usize, OperandMemory)> {
        let (Operand { name, layout, .. }, view) = (self.operand, self.tensors[0].0);
        let len = view.len();
        let parts = self.operand.parts as usize;
        let width = if *layout == Layout::Columns { granule * parts } else { granule };
        let stride = self.row_stride.unwrap_or(width);
        if stride < width || stride > u32::MAX as usize {
            return usage(format!(
                "the rows of `{name}` have {width} elements, and cannot be {stride} apart"
            ));
        }
        // The gap after the last row may be missing.
        let rows = len.div_ceil(stride);
        let has_whole_rows = len == 0 || len - (rows - 1) * stride >= width;
        let (count, part_stride, granule_stride, fits) = match layout {
            Layout::Dense | Layout::List => (len / parts, len / parts, granule, len % parts == 0),
            Layout::PerRow => (len / parts * granule, len / parts, 1, len % parts == 0),
            Layout::Strided => (
                rows / parts * granule,
                rows / parts * stride,
                stride,
                has_whole_rows && rows % parts == 0,
            ),
            Layout::Columns => (rows * granule, granule, stride, has_whole_rows),
            Layout::Routed | Layout::Weighted => unreachable!("the routing has its rows"),
        };
        if !fits {
            return usage(format!(
                "the {len} elements of `{name}` are not {parts} equal parts of whole rows"
            ));
        }
        let bytes = |elements: usize| (elements * view.data_type().bytes()) as u64;
        let (part_stride, granule_stride) = (bytes(part_stride), bytes(granule_stride));
        let (address, element_stride) = (view.address(), bytes((*layout != Layout::PerRow).into()));
        Ok((count, OperandMemory { address, part_stride, granule_stride, element_stride }))
    }

    /// Does the same as [`Self::locate`] for a list, whose tensors it adds to `all`.
    fn locate_list(&self, granule: usize, all: &mut Vec<Tensor>) -> Result<(usize, OperandMemory)> {
        let (Operand { name, parts, .. }, mut count) = (self.operand, 0_usize);
        for &(view, piece) in &self.tensors {
            if view.len() > piece.saturating_mul(*parts as usize) {
                return usage(format!(
                    "{parts} pieces of {piece} cannot hold a tensor of `{name}` with {} elements",
                    view.len()
                ));
            }
            let [start, len] = [count, view.len()].map(|number| number as u64);
            all.extend((piece > 0).then_some(Tensor {
                address: view.address(),
                start,
                piece: piece as u64,
                len,
            }));
            count = count.saturating_add(piece);
        }
        if all.len() > MAX_TENSORS || count >> (Tensor::PART_SHIFT - 1) > 0 {
            return usage(format!(
                "a call has at most {MAX_TENSORS} tensors, with 2^43 elements in a part"
            ));
        }
        let (part_stride, granule_stride) = (1 << Tensor::PART_SHIFT, granule as u64);
        Ok((count, OperandMemory { address: 0, part_stride, granule_stride, element_stride: 1 }))
    }
}

/// The tensors of any lists replace the contents of `tensors`.
pub fn bind(
    signature: &Signature,
    resources: &Resources,
    [input, output]: [Option<View>; 2],
    arguments: &Arguments,
    tensors: &mut Vec<Tensor>,
) -> Result<Bound> {
    tensors.clear();
    arguments.check_names(signature, resources)?;
    if signature.has_rows() && arguments.row == 0 {
        return usage("this collective needs the length of a row");
    }
    let mut all = SmallVec::<[Passed; MAX_OPERANDS]>::new();
    for (index, operand) in signature.operands().enumerate() {
        let view = match index {
            0 => input,
            _ if index == signature.inputs.len() => output,
            _ => arguments.elements(&operand.name),
        };
        let stride = |given| if let Given::RowStride(stride) = given { Some(stride) } else { None };
        let row_stride = arguments.given(&operand.name).find_map(stride);
        let list = |given| if let Given::List(list) = given { Some(list) } else { None };
        let tensors = match (view, arguments.given(&operand.name).find_map(list)) {
            (Some(view), None) => smallvec![(view, view.len() / operand.parts as usize)],
            (None, Some(list)) => list.into(),
            (None, None) => return Err(missing(&operand.name)),
            _ => return usage(format!("`{}` is given twice", operand.name)),
        };
        all.push(Passed { operand, tensors, row_stride });
    }
    let data_type =
        signature.call_type(|name| match all.iter().find(|it| it.operand.name == name) {
            Some(passed) => Some(passed.tensors[0].0.data_type()),
            None => arguments.elements(name).map(|view| view.data_type()),
        });

    let granule = if arguments.row == 0 { SPAN_ELEMENTS as usize } else { arguments.row };
    let (mut work, mut count, mut misaligned) = (TypedWork::default(), None, 0);
    let mut routed = match arguments.given(Signature::ROUTING).next() {
        Some(Given::Routing(routing)) => {
            Some(RoutedOperands::new(routing, granule, arguments.elements(Signature::SCALES)))
        }
        _ if signature.is_routed() => return Err(missing(Signature::ROUTING)),
        _ => None,
    };
    for (index, passed) in all.iter().enumerate() {
        let Operand { name, element, layout, .. } = passed.operand;
        passed
            .tensors
            .iter()
            .try_for_each(|it| check_type(name, it.0, element.data_type(data_type)))?;
        if let Some(routed) = &mut routed {
            let (view, is_input) = (passed.tensors[0].0, index < signature.inputs.len());
            routed.check_overlap(name, view, !is_input)?;
            if layout.is_routed() {
                work.operands[index] = routed.locate(passed.operand, view, is_input)?;
                misaligned |= view.address() | work.operands[index].granule_stride;
                continue;
            }
        }
        let first = tensors.len() as u32;
        let (own, located) = match layout {
            Layout::List => passed.locate_list(granule, tensors)?,
            _ => passed.locate(granule)?,
        };
        if let (other, due) = *count.get_or_insert((name, own))
            && due != own
        {
            return usage(format!(
                "a part of `{name}` has {own} elements, but one of `{other}` has {due}"
            ));
        }
        (work.operands[index], work.lists[index]) = (located, [first, tensors.len() as u32]);
        if !matches!(layout, Layout::PerRow | Layout::List) {
            misaligned |= located.address | located.part_stride | located.granule_stride;
        }
    }

    let mut read = SmallVec::<[(&str, Range<u64>); MAX_ARGUMENTS]>::new();
    for (position, argument) in signature.arguments.iter().enumerate() {
        let name = &*argument.name;
        let default = argument.default.map(|number| Given::Scalar(number.into()));
        let given = arguments.given(name).next().or(default).ok_or_else(|| missing(name))?;
        work.arguments[position] = match given {
            Given::Scalar(number) => {
                work.by_value |= 1 << position;
                number.to_bits().into()
            }
            Given::Elements(view) => {
                let due = argument.row.map_or(1, |_| arguments.row);
                check_type(name, view, argument.row.unwrap_or(Element::F32).data_type(data_type))?;
                if view.len() != due {
                    return usage(format!("`{name}` must have {due} elements, not {}", view.len()));
                }
                misaligned |= argument.row.map_or(0, |_| view.address());
                read.push((name, view.addresses()));
                view.address()
            }
            Given::RowStride(_) | Given::List(_) | Given::Routing(_) => {
                unreachable!("the names have been checked")
            }
        };
    }
    check_overlaps(signature, &all, &read)?;
    work.is_aligned = misaligned.is_multiple_of(VECTOR_BYTES).into();
    let mut count = count.map_or(0, |it| it.1);
    if let Some(routed) = routed {
        (work.routing, count) = (routed.work(signature, count)?, routed.count());
    }
    Ok(Bound { data_type, count, work })
}

/// Checks that no output overlaps anything else, except that it may be the input under it.
fn check_overlaps<'a>(
    signature: &Signature,
    all: &'a [Passed],
    read: &[(&str, Range<u64>)],
) -> Result<()> {
    let tensors = || {
        let each = |(index, passed): (usize, &'a Passed)| {
            passed.tensors.iter().map(move |it| (index, it.0.addresses()))
        };
        all.iter().enumerate().flat_map(each)
    };
    let outputs = tensors().enumerate().filter(|(_, it)| it.0 >= signature.inputs.len());
    for (position, (index, own)) in outputs {
        let is_in_place = |at: usize| {
            let extent = |(view, piece): &(View, usize)| (view.address(), *piece);
            let [input, output] = [&all[at], &all[index]];
            signature.input_under(index) == Some(at)
                && input.row_stride == output.row_stride
                && input.tensors.iter().map(extent).eq(output.tensors.iter().map(extent))
        };
        let overlaps = |other: &Range<u64>| own.start.max(other.start) < own.end.min(other.end);
        let earlier =
            tensors().take(position).find(|(at, other)| overlaps(other) && !is_in_place(*at));
        let argument = || read.iter().find(|it| overlaps(&it.1)).map(|it| it.0);
        if let Some(other) = earlier.map(|(at, _)| &*all[at].operand.name).or_else(argument) {
            let name = &all[index].operand.name;
            return usage(format!("`{name}` overlaps `{other}`, but not as in a call in place"));
        }
    }
    Ok(())
}
