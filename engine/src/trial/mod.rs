//! Checks that a call computes the right result. A *trial* is one call with random inputs, for
//! which the expected outputs are computed from the collective's definition.
//!
//! The inputs are whole numbers that are small enough for every partial result to be exact. Outputs
//! can therefore be compared bit for bit, in whatever order an algorithm reduces. The values in
//! each part of a buffer repeat with a prime period, so checking gigabytes takes no longer than
//! comparing them.
//!
//! A program with types or formulas rounds, so its trials are checked in another way. See `typed`.

mod checking;
mod description;
mod numbers;
mod reference;
pub mod routing;
mod typed;

use hocket_plan::{Area, Collective, DataType, Encoding, Operator, Rank, Sum, Target};

use crate::{Algorithm, Buffer, Call, Communicator, Error};
pub use checking::TrialBuffers;
use description::{GUARD, POISON};
pub use description::{Trial, Typed};
use numbers::{count_terms, encode, hash};
use typed::RankTrial;

/// The number of elements after which the values in a part repeat.
const PERIOD: usize = 16_381;
/// Allocates two buffers of `len` elements, which are either both plain or both windows.
pub fn buffers(
    communicator: &mut Communicator,
    is_registered: bool,
    data_type: DataType,
    len: usize,
) -> Result<[Buffer; 2], Error> {
    let mut one = || match is_registered {
        true => communicator.window(data_type, len),
        false => communicator.allocate(data_type, len),
    };
    Ok([one()?, one()?])
}

impl Trial {
    /// Creates a trial of an out-of-place sum. Its larger buffer has at most `bytes` bytes, except
    /// that each part has at least one element if `bytes` is not zero.
    pub fn new(collective: Collective, data_type: DataType, bytes: u64) -> Self {
        let parts = collective.parts() as usize;
        let count = (bytes as usize / data_type.bytes() / parts).max(usize::from(bytes > 0));
        Self {
            collective,
            data_type,
            operator: Operator::Sum,
            count,
            in_place: false,
            offset: 0,
            seed: 0,
            typed: None,
        }
    }

    /// Creates a trial of an algorithm, as [`Trial::new`] does. If the algorithm has rows, `row`
    /// may give their length, and each part gets at least one.
    pub fn of_algorithm(
        algorithm: &Algorithm,
        target: &Target,
        data_type: DataType,
        bytes: u64,
        row: Option<usize>,
    ) -> Result<Self, Error> {
        let trial = Self::new(algorithm.collective(target)?, data_type, bytes);
        match algorithm.is_typed(target)? {
            true => typed::complete(trial, algorithm, target, row),
            false => Ok(trial),
        }
    }

    /// The number of elements in the larger of the input and the output.
    pub fn elements(&self) -> usize {
        self.count * self.collective.parts() as usize
    }

    /// The number of elements to allocate for each of a rank's two buffers.
    pub fn capacity(&self) -> usize {
        match &self.typed {
            // Setting an impossible trial up fails before it needs any room.
            Some(typed) => RankTrial::new(self, typed, Rank(0))
                .map_or(0, |first| first.bytes().div_ceil(self.data_type.bytes())),
            None => self.elements().saturating_add(self.offset + GUARD),
        }
    }

    /// Sets the operator of `call` to the trial's. For a premultiplied sum, this also sets the
    /// rank's factor.
    pub fn configure<'c>(&self, call: Call<'c>, rank: Rank) -> Call<'c> {
        let (mut factor, of_input) = (Vec::new(), self.collective.element(Area::Input, 0));
        encode(of_input.data_type(self.data_type), self.factor(rank.0), &mut factor);
        match (self.operator, factor.len()) {
            (Operator::PreMulSum, 1) => call.premultiplied(factor[0]),
            (Operator::PreMulSum, 2) => {
                call.premultiplied(bytemuck::pod_read_unaligned::<half::f16>(&factor))
            }
            (Operator::PreMulSum, 4) => {
                call.premultiplied(bytemuck::pod_read_unaligned::<u32>(&factor))
            }
            (Operator::PreMulSum, _) => {
                call.premultiplied(bytemuck::pod_read_unaligned::<u64>(&factor))
            }
            (operator, _) => call.operator(operator),
        }
    }

    /// Writes a rank's input and computes its expected output. Both buffers must have
    /// [`Trial::capacity`] elements. An in-place trial uses only the second buffer.
    pub fn set_up<'b>(
        &self,
        rank: Rank,
        [first, last]: &'b [Buffer; 2],
    ) -> Result<TrialBuffers<'b>, Error> {
        if let Some(typed) = &self.typed {
            return RankTrial::new(self, typed, rank)?.set_up(last);
        }
        let (collective, count, size) = (&self.collective, self.count, self.data_type.bytes());
        let shift = if self.in_place { collective.in_place_shift(rank) * count as i64 } else { 0 };
        let [input_start, output_start] =
            [-shift, shift].map(|shift| self.offset + shift.max(0) as usize);
        let [input_len, output_len] = [collective.input_parts(), collective.output_parts()]
            .map(|parts| parts as usize * count);
        let input =
            if self.in_place { last } else { first }.slice(input_start..input_start + input_len);
        let output = last.slice(output_start..output_start + output_len);
        let checked_range = last.slice(
            0..if self.in_place { self.capacity() } else { self.offset + output_len + GUARD },
        );

        let max_terms = self.max_terms();
        let fill_input = |bytes: &mut [u8]| {
            for (part, bytes) in
                bytes[..input_len * size].chunks_mut((count * size).max(1)).enumerate()
            {
                self.fill(bytes, |index| self.value(rank.0, part as u32, index, max_terms));
            }
        };
        let mut before = vec![POISON; checked_range.len() * size];
        if self.in_place {
            fill_input(&mut before[input_start * size..]);
        } else {
            let mut bytes = vec![0; input_len * size];
            fill_input(&mut bytes);
            input.write(&bytes)?;
        }
        let mut after = before.clone();
        for part in 0..collective.output_parts() {
            let required = collective.required(rank, part);
            let bytes = &mut after[(output_start + part as usize * count) * size..][..count * size];
            if !required.is_empty() {
                self.fill(bytes, |index| self.result(&required, index, max_terms));
            }
        }
        let (row, named, rounded) = Default::default();
        let buffers =
            TrialBuffers { input, output, checked_range, before, after, row, named, rounded };
        buffers.reset().map(|()| buffers)
    }

    fn fill(&self, bytes: &mut [u8], value: impl Fn(usize) -> f64) {
        let mut period = Vec::new();
        (0..self.count.min(PERIOD))
            .for_each(|index| encode(self.data_type, value(index), &mut period));
        for piece in bytes.chunks_mut(period.len().max(1)) {
            piece.copy_from_slice(&period[..piece.len()]);
        }
    }

    /// The factor by which a premultiplied sum scales a rank's input. It is 1 for other operators.
    fn factor(&self, rank: u32) -> f64 {
        let scales = self.operator == Operator::PreMulSum
            && self.collective.kind().is_none_or(|kind| kind.reduces());
        f64::from(1 + (rank + 1) % 2 * u32::from(scales))
    }

    /// The largest number of inputs that are added up in any output, times the largest factor.
    fn max_terms(&self) -> u64 {
        let collective = &self.collective;
        let terms = |rank, part| count_terms(&collective.required(Rank(rank), part));
        let all = (0..collective.ranks)
            .flat_map(|rank| (0..collective.output_parts()).map(move |part| terms(rank, part)));
        all.fold(1, u64::max).saturating_mul(self.factor(0) as u64)
    }

    /// The value of one input element.
    fn value(&self, rank: u32, part: u32, index: usize, max_terms: u64) -> f64 {
        let random = hash(hash(self.seed ^ u64::from(rank) << 32 ^ u64::from(part)) ^ index as u64);
        let sign = if random & 1 == 1 && !self.data_type.is_unsigned() { -1 } else { 1 };
        // The expected results are computed in f64, so wider types use only part of their range.
        let bits = (8 * self.data_type.bytes()).min(50);
        let exact: u64 = match self.data_type.encoding() {
            Encoding::Float(float) => 2 << float.mantissa_bits.min(49),
            Encoding::Signed => (1 << (bits - 1)) - 1,
            Encoding::Unsigned => (1 << bits) - 1,
        };
        // If the type cannot hold a contribution from every rank exactly, only some ranks
        // contribute to each element. Which ranks do depends on the element's index.
        let position = (u64::from(rank) + index as u64) % u64::from(self.collective.ranks);
        let magnitude = match self.operator {
            Operator::Min | Operator::Max => (random >> 1) % (exact + 1),
            Operator::Prod if max_terms > 1 => 1 + u64::from(position < 3),
            _ if max_terms > exact => u64::from(position < exact / 2),
            _ => (random >> 1) % (exact / max_terms + 1),
        };
        (sign * magnitude as i64) as f64
    }

    /// The expected value of one output element, which combines the `required` inputs.
    fn result(&self, required: &Sum, index: usize, max_terms: u64) -> f64 {
        let values = required.terms().iter().flat_map(|term| {
            let value =
                move |rank| self.value(rank, term.chunk, index, max_terms) * self.factor(rank);
            term.ranks.clone().map(move |rank| (value(rank), term.times))
        });
        let total = match self.operator {
            Operator::Min => values.fold(f64::INFINITY, |least, (value, _)| least.min(value)),
            Operator::Max => values.fold(f64::NEG_INFINITY, |most, (value, _)| most.max(value)),
            Operator::Prod => {
                values.fold(1.0, |product, (value, times)| product * value.powf(times as f64))
            }
            _ => values.fold(0.0, |sum, (value, times)| sum + value * times as f64),
        };
        let divides = self.operator == Operator::Avg
            && self.collective.kind().is_none_or(|kind| kind.reduces());
        if divides { total / count_terms(required) as f64 } else { total }
    }
}
