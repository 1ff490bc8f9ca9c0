//! Trials of programs that have types or formulas.
//!
//! The inputs are random fractions. An output is right if it is within the error that the
//! verifier's count of roundings allows, against the definition in f64. All operands lie in one
//! buffer, with gaps that are checked to be unchanged. The rows of a part repeat after a short
//! period.

use std::collections::HashMap;
use std::ops::Range;

use hocket_plan::abi::{DEFAULT_ROW, Demands, SPAN_ELEMENTS};
use hocket_plan::{
    Area, Argument, DataType, Element, Layout, Operand, Operator, Rank, Roundings, RowFor,
    Signature, Target,
};

use super::checking::{Extent, Output, OutputRow, TrialBuffers, float};
use super::description::{GUARD, POISON, Trial, Typed};
use super::numbers::{decode, encode, hash};
use super::reference::{Number, Reference};
use super::routing::{self, Choices, RandomRouting, Row};
use crate::{Algorithm, Buffer, Error, Given, Routing};

/// The number of rows after which the values in a part repeat.
const PERIOD: usize = 7;
const _: () = assert!(routing::PERIOD.is_multiple_of(PERIOD));

/// The number of experts on each rank, and the number that a token chooses, unless they are given.
const DEFAULT_EXPERTS: u32 = 8;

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
    let signature = signature(&trial);
    let data_type = signature.call_type(|_| Some(trial.data_type));
    let needs_one_row = signature.inputs.iter().any(|it| it.layout == Layout::Routed);
    let routing = signature.is_routed().then_some(RandomRouting {
        experts: DEFAULT_EXPERTS * target.ranks,
        choices: DEFAULT_EXPERTS,
        row_for: if needs_one_row { RowFor::Rank } else { RowFor::Expert },
        skew: 0.0,
        has_gaps: false,
    });
    Ok(Trial {
        data_type,
        typed: Some(Typed { row, has_special_values: false, routing, roundings }),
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

/// One rank's part in a typed trial.
pub struct RankTrial<'a> {
    trial: &'a Trial,
    typed: &'a Typed,
    signature: Signature,
    rank: Rank,
    choices: Option<Choices>,
    /// The rows of the rank's routed operands that hold tokens.
    routed_rows: Vec<Row>,
}

/// Where everything lies in a rank's buffer.
struct Extents {
    operands: Vec<Extent>,
    /// A scalar takes no room.
    arguments: Vec<Extent>,
    routing: Extent,
    scales: Extent,
    end: usize,
}

impl<'a> RankTrial<'a> {
    pub fn new(trial: &'a Trial, typed: &'a Typed, rank: Rank) -> Result<Self, Error> {
        let choose = |routing: RandomRouting| {
            let layout = routing.layout(trial.collective.ranks, trial.count / typed.row);
            Ok::<_, Error>(routing.choose(layout.map_err(Error::Usage)?, trial.seed))
        };
        let choices = typed.routing.map(choose).transpose()?;
        let routed_rows = choices.as_ref().map(|it| it.rows(rank)).unwrap_or_default();
        Ok(Self { trial, typed, signature: signature(trial), rank, choices, routed_rows })
    }

    /// The number of elements in a row, or in the runs that serve as rows if the call has none.
    fn width(&self) -> usize {
        if self.typed.row == 0 { SPAN_ELEMENTS as usize } else { self.typed.row }
    }

    /// Everything starts where it does on a rank with all its tokens, as operands in a window must.
    fn extents(&self) -> Extents {
        let mut extents = self.extents_for(self.trial.count);
        if let Some(choices) = &self.choices {
            let own = self.extents_for(choices.tokens(self.rank) * self.width());
            for (extent, own) in extents.operands.iter_mut().zip(own.operands) {
                *extent = Extent { start: extent.start, ..own };
            }
        }
        extents
    }

    /// `own` is the number of elements in a part of each operand that is not routed.
    fn extents_for(&self, own: usize) -> Extents {
        let (Self { trial, signature, choices, .. }, row) = (self, self.width());
        let routed = choices.as_ref().map_or(0, |it| it.layout.most_rows() * row);
        let mut end = 0;
        let mut add = |data_type: DataType, parts: usize, layout: Layout, count: usize| {
            let rows = count / row;
            let (part_stride, row_stride, len, count, width) = match layout {
                Layout::Dense | Layout::List => (count, row, parts * count, count, row),
                Layout::PerRow => (rows, 1, parts * rows, rows, 1),
                Layout::Strided => {
                    (rows * (row + GAP), row + GAP, parts * rows * (row + GAP), count, row)
                }
                Layout::Columns => (row, parts * row + GAP, rows * (parts * row + GAP), count, row),
                Layout::Routed | Layout::Weighted => (0, row, routed, routed, row),
            };
            let offset = if data_type == DataType::I32 { 0 } else { trial.offset };
            let start = (end + GUARD).next_multiple_of(256) + offset * data_type.bytes();
            let extent = Extent { data_type, start, len, part_stride, row_stride, count, width };
            end = extent.end();
            extent
        };
        let mut operands = Vec::<Extent>::new();
        for (index, it) in signature.operands().enumerate() {
            let data_type = it.element.data_type(trial.data_type);
            operands.push(match signature.input_under(index).filter(|_| trial.in_place) {
                Some(input) => operands[input],
                None => add(data_type, it.parts as usize, it.layout, own),
            });
        }
        let argument = |it: &Argument| {
            let data_type = it.row.unwrap_or(Element::F32).data_type(trial.data_type);
            add(data_type, 1, Layout::Dense, it.row.map_or(0, |_| row))
        };
        let arguments = signature.arguments.iter().map(argument).collect();
        let words = choices.as_ref().map_or(0, |it| it.layout.words());
        let scales = if self.has_scales() { routed / Element::BLOCK as usize } else { 0 };
        let [routing, scales] = [(DataType::I32, words), (DataType::F32, scales)]
            .map(|(data_type, len)| add(data_type, 1, Layout::Dense, len));
        Extents { operands, arguments, routing, scales, end }
    }

    fn has_scales(&self) -> bool {
        self.signature.outputs.iter().any(|it| it.element == Element::ScaledFp8)
    }

    /// The number of bytes that the rank's buffer needs.
    pub fn bytes(&self) -> usize {
        (self.extents().end + GUARD).next_multiple_of(8)
    }

    /// Returns a row of random numbers between -1 and 1, which the type holds exactly.
    fn random_row(&self, data_type: DataType, seed: u64) -> Vec<f64> {
        let (mut bytes, seed) = (Vec::new(), hash(seed));
        for column in 0..self.width() as u64 {
            encode(data_type, hash(seed ^ column) as i64 as f64 / i64::MAX as f64, &mut bytes);
        }
        bytes.chunks(data_type.bytes()).map(|element| decode(float(data_type), element)).collect()
    }

    fn input_row(&self, rank: Rank, part: u32, row: usize) -> Vec<f64> {
        let (trial, row) = (self.trial, row % PERIOD);
        let operand = self.signature.locate(Area::Input, part).expect("the part exists").operand;
        let (rank, data_type) =
            (if operand.is_same { 0 } else { rank.0 }, operand.element.data_type(trial.data_type));
        let seed = hash(trial.seed ^ u64::from(rank) << 32 ^ u64::from(part)) ^ row as u64;
        let mut values = self.random_row(data_type, seed);
        let column = seed as usize % values.len();
        match (self.typed.has_special_values, row, rank) {
            (true, 1, 0) if float(data_type).has_infinity => values[column] = f64::INFINITY,
            (true, 3, 0) => values[column] = f64::NAN,
            (true, 5, _) => values.fill(0.0),
            _ => {}
        }
        if operand.layout == Layout::PerRow { vec![values[0]; values.len()] } else { values }
    }

    /// The value that the definition reads for a row of an input.
    fn input_value(&self, rank: Rank, part: u32, row: usize) -> Vec<f64> {
        let located = self.signature.locate(Area::Input, part).expect("the part exists");
        let home = Rank(located.part);
        let factor = match (&self.choices, located.operand.layout) {
            (Some(choices), layout) if layout.is_routed() => {
                let weight = |(choice, _)| match layout {
                    Layout::Weighted => {
                        multiple(choice) * f64::from(Choices::weight(home, row, choice))
                    }
                    _ => 1.0,
                };
                choices.on_rank(rank, home, row).into_iter().map(weight).sum()
            }
            _ if located.index == 0 => self.trial.factor(rank.0),
            _ => 1.0,
        };
        match factor {
            0.0 => vec![0.0; self.width()],
            _ => self.input_row(rank, part, row).into_iter().map(|it| it * factor).collect(),
        }
    }

    fn argument(&self, position: u8) -> Vec<f64> {
        let (data_type, seed) = (self.trial.data_type, !self.trial.seed ^ u64::from(position));
        match self.signature.arguments[usize::from(position)].row {
            Some(element) => self.random_row(element.data_type(data_type), seed),
            None => vec![f64::from(position + 1) / 16.0; self.width()],
        }
    }

    /// Returns the bytes of each row of a part of an operand, with the row's position in the part
    /// and its choice.
    fn rows(&self, operand: &Operand, extent: Extent, part: u32) -> Vec<(Range<usize>, Row)> {
        if operand.layout.is_routed() {
            let own = self.routed_rows.iter().filter(|it| it.home == Rank(part));
            return own.map(|&it| (extent.row(0, it.row), it)).collect();
        }
        let row = |row| Row { row, home: self.rank, token: row, choice: 0 };
        extent.rows(part).zip((0..).map(row)).collect()
    }

    /// The buffer's contents before the call.
    fn contents(&self, extents: &Extents) -> Vec<u8> {
        let mut all = vec![POISON; self.bytes()];
        let encoded = |data_type, row: Vec<f64>, factor: f64| {
            let mut bytes = Vec::new();
            row.into_iter().for_each(|value| encode(data_type, value * factor, &mut bytes));
            bytes
        };
        for ((operand, parts), &extent) in self.signature.side(Area::Input).zip(&extents.operands) {
            for (part, own) in parts.zip(0..) {
                let mut known = HashMap::new();
                for (bytes, Row { token, choice, .. }) in self.rows(operand, extent, own) {
                    let row = known.entry((token % PERIOD, choice)).or_insert_with(|| {
                        let values = self.input_row(self.rank, part, token);
                        encoded(extent.data_type, values, multiple(choice))
                    });
                    all[bytes.clone()].copy_from_slice(&row[..bytes.len()]);
                }
            }
        }
        for (extent, position) in extents.arguments.iter().zip(0..).filter(|it| it.0.len > 0) {
            let row = encoded(extent.data_type, self.argument(position), 1.0);
            all[extent.start..extent.end()].copy_from_slice(&row);
        }
        let tables = self.choices.as_ref().map(|it| it.tables(self.rank)).unwrap_or_default();
        all[extents.routing.start..extents.routing.end()]
            .copy_from_slice(bytemuck::cast_slice(&tables));
        all
    }

    pub fn set_up<'b>(&self, buffer: &'b Buffer) -> Result<TrialBuffers<'b>, Error> {
        let (signature, extents, mut named) = (&self.signature, self.extents(), Vec::new());
        let view = |it: Extent| {
            buffer.elements_at(it.start as u64, it.data_type, it.len).expect("the buffer has room")
        };
        for ((it, &extent), position) in signature.arguments.iter().zip(&extents.arguments).zip(0..)
        {
            let scalar = || Given::Scalar(self.argument(position)[0] as f32);
            named.push((it.name.clone(), it.row.map_or_else(scalar, |_| view(extent).into())));
        }
        for (Operand { name, layout, .. }, &extent) in signature.operands().zip(&extents.operands) {
            named.extend(
                (name != "input" && name != "output").then(|| (name.clone(), view(extent).into())),
            );
            let has_gaps = matches!(layout, Layout::Strided | Layout::Columns);
            named.extend(has_gaps.then(|| (name.clone(), Given::RowStride(extent.row_stride))));
        }
        if let Some(Choices { layout, .. }) = &self.choices {
            let (memory, is_weighted) = (view(extents.routing), !layout.weights.is_empty());
            let routing = Routing::in_memory(layout.experts, layout.ranks, memory, is_weighted)?;
            named.push((Signature::ROUTING.into(), routing.into()));
            let scales = || (Signature::SCALES.into(), view(extents.scales).into());
            named.extend(self.has_scales().then(scales));
        }
        let before = self.contents(&extents);
        let buffers = TrialBuffers {
            input: view(extents.operands[0]),
            output: view(extents.operands[signature.inputs.len()]),
            checked_range: buffer
                .elements_at(0, DataType::U8, before.len())
                .expect("the buffer has room"),
            after: before.clone(),
            before,
            row: self.typed.row,
            named,
            rounded: self.outputs(&extents),
        };
        buffers.reset().map(|()| buffers)
    }

    /// The offsets of the scales of a row of a routed output.
    fn scales(&self, scales: Extent, row: usize) -> Vec<usize> {
        let height = self.choices.as_ref().map_or(1, |it| it.layout.work(0, 0, 0).scale_rows);
        let (height, columns) = (height as usize, self.width() / Element::BLOCK as usize);
        let index = |column| (row / height * columns + column) * height + row % height;
        (0..columns).map(|column| scales.start + 4 * index(column)).collect()
    }

    fn outputs(&self, extents: &Extents) -> Vec<Output> {
        let Self { trial, signature, .. } = self;
        let has_routed_input = signature.inputs.iter().any(|it| it.layout.is_routed());
        let period = if has_routed_input { routing::PERIOD } else { PERIOD };
        let (outputs, mut all) = (&extents.operands[signature.inputs.len()..], Vec::new());
        for (((operand, parts), &extent), &roundings) in
            signature.side(Area::Output).zip(outputs).zip(&self.typed.roundings)
        {
            for (part, own) in parts.zip(0..) {
                let required = trial.collective.required(self.rank, part);
                let expected = |row| {
                    let mut reference = Reference {
                        collective: &trial.collective,
                        operator: trial.operator,
                        row: self.width(),
                        input: &|rank, part| self.input_value(rank, part, row),
                        argument: &|position| self.argument(position),
                        known: Default::default(),
                    };
                    with_errors(&reference.sum(&required), roundings, trial)
                };
                let row = |(bytes, Row { row, token, .. })| {
                    let is_scaled = operand.element == Element::ScaledFp8;
                    let scales = if is_scaled { self.scales(extents.scales, row) } else { vec![] };
                    OutputRow { bytes, position: token, scales }
                };
                if !required.is_empty() {
                    let rows = trial.count.div_ceil(self.width()).min(period);
                    all.push(Output {
                        data_type: extent.data_type,
                        rows: self.rows(operand, extent, own).into_iter().map(row).collect(),
                        expected: (0..rows).map(expected).collect(),
                        loses_infinities: roundings.iter().any(|it| it.0 == Element::ScaledFp8),
                    });
                }
            }
        }
        all
    }
}

/// The factor by which the row for a token's choice differs from the token's random row. Rows that
/// are swapped then give a wrong sum.
fn multiple(choice: usize) -> f64 {
    f64::from(1 << (choice % 4))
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
