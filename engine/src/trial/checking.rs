//! One rank's buffers in a trial, and the check of their contents.

use std::ops::Range;

use hocket_plan::{DataType, Element, Encoding, Float};
use hocket_runtime::Choice;

use super::numbers::decode;
use crate::{Arguments, Call, Communicator, Error, Given, View};

/// One rank's buffers for a trial, with their contents before the call and their expected contents
/// after it.
pub struct TrialBuffers<'b> {
    /// The call's input.
    pub input: View<'b>,
    /// The call's output.
    pub output: View<'b>,
    /// The part of the output buffer that is checked: the output and the elements around it.
    pub(super) checked_range: View<'b>,
    pub(super) before: Vec<u8>,
    pub(super) after: Vec<u8>,
    pub(super) row: usize,
    pub(super) named: Vec<(String, Given<'b>)>,
    /// The outputs that are rounded. They count as unchanged in `after`.
    pub(super) rounded: Vec<Output>,
}

impl TrialBuffers<'_> {
    /// Passes the call's further operands and its arguments to `work`.
    pub fn with_arguments<T>(&self, work: impl FnOnce(&Arguments) -> T) -> T {
        let named: Vec<_> = self.named.iter().map(|(name, given)| (&**name, *given)).collect();
        work(&Arguments { row: self.row, named: &named })
    }

    /// Makes a call with these buffers.
    pub fn run(&self, communicator: &mut Communicator, call: &Call) -> Result<(), Error> {
        self.with_arguments(|it| {
            communicator.run_with(call, Some(self.input), Some(self.output), it)
        })
    }

    /// How a call with these buffers would be run.
    pub fn choice(&self, communicator: &mut Communicator, call: &Call) -> Result<Choice, Error> {
        self.with_arguments(|it| {
            communicator.choice_with(call, Some(self.input), Some(self.output), it)
        })
    }

    /// Restores the contents that the output buffer had before the call.
    pub fn reset(&self) -> Result<(), Error> {
        self.checked_range.write(&self.before)
    }

    /// Counts the elements, in the output and around it, that differ from what one call should
    /// leave there.
    pub fn wrong(&self) -> Result<usize, Error> {
        let (mut found, size) = (self.checked_range.read::<u8>()?, self.output.data_type().bytes());
        let inexact: usize =
            self.rounded.iter().map(|it| it.take_wrong(&mut found, &self.after)).sum();
        let differs = |(found, expected): &(&[u8], &[u8])| found != expected;
        Ok(inexact
            + if found == self.after {
                0
            } else {
                found.chunks(size).zip(self.after.chunks(size)).filter(differs).count()
            })
    }
}

pub fn float(data_type: DataType) -> Float {
    let Encoding::Float(float) = data_type.encoding() else {
        unreachable!("all elements are floats")
    };
    float
}

/// Where an operand or an argument lies in the buffer. The strides count elements.
#[derive(Clone, Copy)]
pub struct Extent {
    pub(super) data_type: DataType,
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) part_stride: usize,
    pub(super) row_stride: usize,
    /// The number of elements in a part, and in one of its rows.
    pub(super) count: usize,
    pub(super) width: usize,
}

impl Extent {
    pub fn end(self) -> usize {
        self.start + self.len * self.data_type.bytes()
    }

    /// Returns the bytes of one row of a part.
    pub fn row(self, part: u32, row: usize) -> Range<usize> {
        let first = part as usize * self.part_stride + row * self.row_stride;
        let [start, end] = [first, first + self.width.min(self.count - row * self.width)]
            .map(|element| self.start + element * self.data_type.bytes());
        start..end
    }

    /// Returns the bytes of each row of a part.
    pub fn rows(self, part: u32) -> impl Iterator<Item = Range<usize>> {
        (0..self.count.div_ceil(self.width)).map(move |row| self.row(part, row))
    }
}

/// What one part of an output has to hold.
pub struct Output {
    pub(super) data_type: DataType,
    pub(super) rows: Vec<OutputRow>,
    /// For each row of a period, each element's value and the error that it may have.
    pub(super) expected: Vec<Vec<(f64, f64)>>,
    /// Whether an infinity may have become a NaN, or the largest finite number.
    pub(super) loses_infinities: bool,
}

/// Where a row of an output lies in the buffer.
pub struct OutputRow {
    pub(super) bytes: Range<usize>,
    /// The row's position in its part.
    pub(super) position: usize,
    /// The offset of each of the row's scales, if it has any.
    pub(super) scales: Vec<usize>,
}

impl Output {
    /// Counts the wrong elements in `found`, and then replaces all elements with those of `filler`.
    pub fn take_wrong(&self, found: &mut [u8], filler: &[u8]) -> usize {
        let (float, size) = (float(self.data_type), self.data_type.bytes());
        let mut wrong = 0;
        for OutputRow { bytes, position, scales } in &self.rows {
            let scale =
                |&at: &usize| f64::from(bytemuck::pod_read_unaligned::<f32>(&found[at..at + 4]));
            let is_wrong = |&(column, (bytes, &(value, error))): &(usize, (&[u8], &(f64, f64)))| {
                let scale = scales.get(column / Element::BLOCK as usize).map(scale);
                let own = decode(float, bytes) * scale.unwrap_or(1.0);
                let saturated = match size == 1 && scale.is_none() {
                    true => value.clamp(-float.largest(), float.largest()),
                    false => value,
                };
                let is_lost = own.is_nan() && value.is_infinite() && self.loses_infinities;
                !(own == saturated
                    || (own - saturated).abs() <= error
                    || own.is_nan() && value.is_nan()
                    || is_lost)
            };
            let expected = &self.expected[position % self.expected.len()];
            let elements = found[bytes.clone()].chunks(size).zip(expected).enumerate();
            wrong += elements.filter(is_wrong).count();
            for bytes in scales.iter().map(|&at| at..at + 4).chain([bytes.clone()]) {
                found[bytes.clone()].copy_from_slice(&filler[bytes]);
            }
        }
        wrong
    }
}
