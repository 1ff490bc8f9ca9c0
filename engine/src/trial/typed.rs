//! Trials of programs that have types or formulas.
//!
//! The inputs are random fractions. An output is right if it is within the error that the
//! verifier's count of roundings allows, against the definition in f64. All operands lie in one
//! buffer, with gaps that are checked to be unchanged. The rows of a part repeat after a short
//! period.

use hocket_plan::abi::{DEFAULT_ROW, Demands, SPAN_ELEMENTS};
use hocket_plan::{
    Area, DataType, Element, Layout, Operand, Operator, Rank, Roundings, Signature, Target,
};

use super::checking::{Extent, Output, TrialBuffers, float};
use super::description::{GUARD, POISON, Trial, Typed};
use super::numbers::{decode, encode, hash};
use super::reference::{Number, Reference};
use crate::{Algorithm, Buffer, Error, Given};

/// The number of rows after which the values in a part repeat.
const PERIOD: usize = 7;

/// The number of elements between the rows of an operand that may have gaps.
const GAP: usize = 16;

/// The bound on an error is right only to first order, so it is widened by this factor.
const HIGHER_ORDERS: f64 = 1.1;

/// Makes a trial suit an algorithm that is typed.
pub fn complete(
    mut trial: Trial,
    algorithm: &Algorithm,
    target: &Target,
    row: Option<usize>,
) -> Result<Trial, Error> {
    if !Element::CALL_TYPES.contains(&trial.data_type) {
        return Err(Error::Usage(format!("{} needs bf16, f16 or f32", algorithm.name())));
    }
    let verified = algorithm.compile(target)?;
    let mut roundings = verified.precision().expect("the schedule is typed").roundings.clone();
    // A call of a collective may be run by any algorithm for it.
    for other in Algorithm::built_in().filter(|other| other.implements(algorithm, target)) {
        let compiled = other.compile(target).ok();
        let others = compiled.iter().flat_map(|it| it.precision()).flat_map(|it| &it.roundings);
        roundings.iter_mut().zip(others).for_each(|(own, &other)| *own = own.most(other));
    }
    let has_rows = Demands::of(verified.schedule()).is_some_and(|demands| demands.has_rows);
    let row = if has_rows { row.unwrap_or(DEFAULT_ROW as usize) } else { 0 };
    if has_rows && trial.count > 0 {
        trial.count = (trial.count / row).max(1) * row;
    }
    let data_type = signature(&trial).call_type(|_| Some(trial.data_type));
    Ok(Trial {
        data_type,
        typed: Some(Typed { row, has_special_values: false, roundings }),
        ..trial
    })
}

/// The collective's signature, or one that says the same as having none.
fn signature(trial: &Trial) -> Signature {
    let only = |name: &str, parts| {
        let (element, layout, is_same, roundings) = Default::default();
        vec![Operand { name: name.into(), parts, element, layout, is_same, roundings }]
    };
    trial.collective.signature().cloned().unwrap_or_else(|| Signature {
        inputs: only("input", trial.collective.input_parts()),
        outputs: only("output", trial.collective.output_parts()),
        arguments: Vec::new(),
    })
}

impl Typed {
    /// The number of elements in a row, or in the runs that serve as rows if the call has none.
    fn width(&self) -> usize {
        if self.row == 0 { SPAN_ELEMENTS as usize } else { self.row }
    }

    /// Lays out the operands and then the arguments, of which a scalar takes no room.
    fn extents(&self, trial: &Trial, signature: &Signature) -> Vec<Extent> {
        let (row, count, mut all) = (self.width(), trial.count, Vec::<Extent>::new());
        let operands =
            signature.operands().map(|it| (it.element, it.parts as usize, it.layout, count));
        let arguments = signature.arguments.iter();
        let arguments = arguments.map(|it| {
            (it.row.unwrap_or(Element::F32), 1, Layout::Dense, it.row.map_or(0, |_| row))
        });
        for (index, (element, parts, layout, count)) in operands.chain(arguments).enumerate() {
            let (data_type, rows) = (element.data_type(trial.data_type), count / row);
            let (part_stride, row_stride, len, count, width) = match layout {
                Layout::Dense | Layout::List => (count, row, parts * count, count, row),
                Layout::PerRow => (rows, 1, parts * rows, rows, 1),
                Layout::Strided => {
                    (rows * (row + GAP), row + GAP, parts * rows * (row + GAP), count, row)
                }
                Layout::Columns => (row, parts * row + GAP, rows * (parts * row + GAP), count, row),
            };
            let end = all.iter().map(|it| it.end()).fold(0, usize::max);
            let start = match signature.input_under(index).filter(|_| trial.in_place) {
                Some(input) => all[input].start,
                None => (end + GUARD).next_multiple_of(256) + trial.offset * data_type.bytes(),
            };
            all.push(Extent { data_type, start, len, part_stride, row_stride, count, width });
        }
        all
    }

    /// The number of bytes that a rank's buffer needs.
    pub(super) fn bytes(&self, trial: &Trial) -> usize {
        let ends = self.extents(trial, &signature(trial)).into_iter().map(Extent::end);
        (ends.fold(0, usize::max) + GUARD).next_multiple_of(8)
    }

    /// Returns a row of random numbers between -1 and 1, which the type holds exactly.
    fn random_row(&self, data_type: DataType, seed: u64) -> Vec<f64> {
        let (mut bytes, seed) = (Vec::new(), hash(seed));
        for column in 0..self.width() as u64 {
            encode(data_type, hash(seed ^ column) as i64 as f64 / i64::MAX as f64, &mut bytes);
        }
        bytes.chunks(data_type.bytes()).map(|element| decode(float(data_type), element)).collect()
    }

    fn input_row(
        &self,
        trial: &Trial,
        signature: &Signature,
        rank: Rank,
        part: u32,
        row: usize,
    ) -> Vec<f64> {
        let operand = signature.locate(Area::Input, part).expect("the part exists").operand;
        let (rank, data_type) =
            (if operand.is_same { 0 } else { rank.0 }, operand.element.data_type(trial.data_type));
        let seed = hash(trial.seed ^ u64::from(rank) << 32 ^ u64::from(part)) ^ row as u64;
        let mut values = self.random_row(data_type, seed);
        let column = seed as usize % values.len();
        match (self.has_special_values, row, rank) {
            (true, 1, 0) if float(data_type).has_infinity => values[column] = f64::INFINITY,
            (true, 3, 0) => values[column] = f64::NAN,
            (true, 5, _) => values.fill(0.0),
            _ => {}
        }
        if operand.layout == Layout::PerRow { vec![values[0]; values.len()] } else { values }
    }

    fn argument(&self, trial: &Trial, signature: &Signature, position: u8) -> Vec<f64> {
        match signature.arguments[usize::from(position)].row {
            Some(element) => self
                .random_row(element.data_type(trial.data_type), !trial.seed ^ u64::from(position)),
            None => vec![f64::from(position + 1) / 16.0; self.width()],
        }
    }

    pub(super) fn set_up<'b>(
        &self,
        trial: &Trial,
        rank: Rank,
        buffer: &'b Buffer,
    ) -> Result<TrialBuffers<'b>, Error> {
        let signature = &signature(trial);
        let (extents, mut before) =
            (self.extents(trial, signature), vec![POISON; self.bytes(trial)]);
        let mut fill = |extent: Extent, part, rows: &[Vec<f64>]| {
            let encoded = |row: &Vec<f64>| {
                let mut bytes = Vec::new();
                row.iter().for_each(|&value| encode(extent.data_type, value, &mut bytes));
                bytes
            };
            let period: Vec<_> = rows.iter().map(encoded).collect();
            for (bytes, row) in extent.rows(part).zip(period.iter().cycle()) {
                before[bytes.clone()].copy_from_slice(&row[..bytes.len()]);
            }
        };
        let period = 0..trial.count.div_ceil(self.width()).min(PERIOD);
        for ((_, parts), &extent) in signature.side(Area::Input).zip(&extents) {
            for (part, own) in parts.zip(0..) {
                let rows =
                    period.clone().map(|row| self.input_row(trial, signature, rank, part, row));
                fill(extent, own, &rows.collect::<Vec<_>>());
            }
        }
        let view = |it: Extent| {
            buffer.elements_at(it.start as u64, it.data_type, it.len).expect("the buffer has room")
        };
        let (operands, arguments) = extents.split_at(signature.operands().count());
        let mut named = Vec::new();
        for ((argument, &extent), position) in signature.arguments.iter().zip(arguments).zip(0..) {
            let values = self.argument(trial, signature, position);
            let given =
                argument.row.map_or(Given::Scalar(values[0] as f32), |_| view(extent).into());
            named.push((argument.name.clone(), given));
            fill(extent, 0, &[values]);
        }
        for (Operand { name, layout, .. }, &extent) in signature.operands().zip(operands) {
            named.extend(
                (name != "input" && name != "output").then(|| (name.clone(), view(extent).into())),
            );
            let has_gaps = matches!(layout, Layout::Strided | Layout::Columns);
            named.extend(has_gaps.then(|| (name.clone(), Given::RowStride(extent.row_stride))));
        }
        let buffers = TrialBuffers {
            input: view(operands[0]),
            output: view(operands[signature.inputs.len()]),
            checked_range: buffer
                .elements_at(0, DataType::U8, before.len())
                .expect("the buffer has room"),
            after: before.clone(),
            before,
            row: self.row,
            named,
            rounded: self.outputs(trial, signature, rank, &operands[signature.inputs.len()..]),
        };
        buffers.reset().map(|()| buffers)
    }

    fn outputs(
        &self,
        trial: &Trial,
        signature: &Signature,
        rank: Rank,
        extents: &[Extent],
    ) -> Vec<Output> {
        let mut all = Vec::new();
        for (((_, parts), &extent), &roundings) in
            signature.side(Area::Output).zip(extents).zip(&self.roundings)
        {
            for (part, own) in parts.zip(0..) {
                let required = trial.collective.required(rank, part);
                let expected = |row| {
                    let mut reference = Reference {
                        collective: &trial.collective,
                        operator: trial.operator,
                        row: self.width(),
                        input: &|rank, part| {
                            let takes_factor = part < signature.inputs[0].parts;
                            let factor = if takes_factor { trial.factor(rank.0) } else { 1.0 };
                            let values = self.input_row(trial, signature, rank, part, row);
                            values.into_iter().map(|value| value * factor).collect()
                        },
                        argument: &|position| self.argument(trial, signature, position),
                        known: Default::default(),
                    };
                    with_errors(&reference.sum(&required), roundings, trial)
                };
                if !required.is_empty() {
                    let expected =
                        (0..extent.rows(own).count().min(PERIOD)).map(expected).collect();
                    let loses_infinities = roundings.iter().any(|it| it.0 == Element::ScaledFp8);
                    all.push(Output { extent, part: own, expected, loses_infinities });
                }
            }
        }
        all
    }
}

/// Returns each value of a row with the error that `roundings` allow it.
fn with_errors(row: &[Number], roundings: Roundings, trial: &Trial) -> Vec<(f64, f64)> {
    let greatest =
        row.iter().map(|it| it.magnitude).filter(|it| it.is_finite()).fold(0.0, f64::max);
    let error = |number: &Number| {
        let each = roundings.iter().map(|(element, count)| {
            let float = float(element.data_type(trial.data_type));
            // A reduction that averages also multiplies and divides.
            let is_averaged = element == Element::F32 && trial.operator == Operator::Avg;
            let count = if is_averaged { 3 * count } else { count };
            // A subnormal number has the absolute error of the smallest normal one.
            let scale =
                if element == Element::ScaledFp8 { greatest / float.largest() } else { 1.0 };
            let magnitude = number.magnitude.max(scale * 2_f64.powi(1 - float.bias()));
            f64::from(count) * magnitude * 0.5_f64.powi(float.mantissa_bits as i32 + 1)
        });
        if number.value.is_finite() { HIGHER_ORDERS * each.sum::<f64>() } else { 0.0 }
    };
    row.iter().map(|number| (number.value, error(number))).collect()
}
