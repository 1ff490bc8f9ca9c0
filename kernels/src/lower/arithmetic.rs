//! Reductions on vectors of words, for every type and operator.
//!
//! Types narrower than a word are widened to 32 bits, combined there, and rounded once. They are
//! taken apart by shifts, element `j` of every word into part `j`, which needs no shuffle on any
//! target.

use hocket_plan::{DataType, Encoding, Float, Operator};
use inkwell::FloatPredicate;
use inkwell::values::InstructionOpcode as Opcode;

use super::{Kernel, work};
use crate::ir::{Val, vector_of};

/// A reduction under way: a vector for each element of a word.
pub type Partial<'a> = Vec<Val<'a>>;

#[derive(Clone, Copy)]
pub struct Arithmetic<'m, 'a> {
    kernel: &'m Kernel<'m, 'a>,
    data_type: DataType,
    operator: Operator,
}

impl<'m, 'a> Arithmetic<'m, 'a> {
    pub(super) fn new(kernel: &'m Kernel<'m, 'a>) -> Self {
        Self { kernel, data_type: kernel.spec.data_type, operator: kernel.spec.operator }
    }

    fn bits(&self) -> u64 {
        8 * self.data_type.bytes() as u64
    }

    pub fn scales_inputs(&self) -> bool {
        self.operator == Operator::PreMulSum
    }

    /// A source as an operand.
    pub fn start(&self, words: Val<'a>, is_input: Val<'a>) -> Partial<'a> {
        let parts = self.widen(words);
        if !self.scales_inputs() {
            return parts;
        }
        let factor = self.kernel.factor.reinterpret(self.kernel.ir.words(2).ty());
        let factor = self.widen(factor)[0].lane(0);
        let factor = match self.data_type.is_float() {
            true => is_input.select(factor, 1.0),
            false => is_input.select(factor, 1),
        };
        parts
            .into_iter()
            .map(|part| self.apply(Operator::Prod, part, factor.spread_like(part)))
            .collect()
    }

    pub fn combine(&self, a: Partial<'a>, b: Partial<'a>) -> Partial<'a> {
        a.into_iter().zip(b).map(|(a, b)| self.apply(self.operator, a, b)).collect()
    }

    /// The result as words. An average divides if the move `completes` it.
    pub fn finish(&self, mut total: Partial<'a>, completes: Val<'a>) -> Val<'a> {
        if self.operator == Operator::Avg {
            let ranks = completes.select(work!(self.kernel, ranks), 1);
            total = total.into_iter().map(|part| self.divide(part, ranks)).collect();
        }
        if self.bits() >= 32 {
            let words = total[0].lanes().expect("a vector") * self.bits() as u32 / 32;
            return total[0].reinterpret(self.kernel.ir.words(words).ty());
        }
        if let Some(words) = self.kernel.target.round(self.data_type, &total) {
            return words;
        }
        let placed = total
            .into_iter()
            .zip(0..)
            .map(|(part, index)| self.round(part) << (index * self.bits()));
        placed.reduce(|a, b| a | b).expect("a word has elements")
    }

    fn divide(&self, part: Val<'a>, ranks: Val<'a>) -> Val<'a> {
        let (conversion, division) = match self.data_type {
            float if float.is_float() => (Opcode::UIToFP, Opcode::FDiv),
            unsigned if unsigned.is_unsigned() => (Opcode::ZExt, Opcode::UDiv),
            _ => (Opcode::ZExt, Opcode::SDiv),
        };
        let ranks = ranks.convert(conversion, part.lane(0).ty()).spread_like(part);
        // A narrow sum wraps first, as it does between the moves of a ring, and in NCCL.
        self.wrap(part).binary(division, ranks)
    }

    /// Extends the narrow integer in the low bits of each word. Other types stay as they are.
    fn wrap(&self, low: Val<'a>) -> Val<'a> {
        match (self.data_type.encoding(), self.bits()) {
            (Encoding::Float(_), _) | (_, 32..) => low,
            (Encoding::Signed, bits) => (low << (32 - bits)).binary(Opcode::AShr, 32 - bits),
            (Encoding::Unsigned, bits) => low & ones(bits),
        }
    }

    fn apply(&self, operator: Operator, a: Val<'a>, b: Val<'a>) -> Val<'a> {
        let is_float = self.data_type.is_float();
        let extreme = |which: &str| {
            let name = match self.data_type.is_unsigned() {
                _ if is_float => format!("llvm.{which}num"),
                true => format!("llvm.u{which}"),
                false => format!("llvm.s{which}"),
            };
            self.kernel.ir.intrinsic(&name, &[a, b])
        };
        match operator {
            Operator::Min => extreme("min"),
            Operator::Max => extreme("max"),
            Operator::Prod => a.binary(if is_float { Opcode::FMul } else { Opcode::Mul }, b),
            _ => a.binary(if is_float { Opcode::FAdd } else { Opcode::Add }, b),
        }
    }

    fn as_f32(&self, bits: Val<'a>) -> Val<'a> {
        bits.convert(Opcode::BitCast, self.kernel.ir.context.f32_type())
    }

    fn as_bits(&self, float: Val<'a>) -> Val<'a> {
        float.convert(Opcode::BitCast, self.kernel.ir.context.i32_type())
    }

    fn widen(&self, words: Val<'a>) -> Partial<'a> {
        if let Some(parts) = self.kernel.target.widen(self.data_type, words) {
            return parts.into_iter().map(|bits| self.as_f32(bits)).collect();
        }
        let context = self.kernel.ir.context;
        let pairs =
            |element| words.reinterpret(vector_of(element, words.lanes().expect("a vector") / 2));
        let part = |index: u64| {
            let low = words >> (index * self.bits());
            match (self.data_type.encoding(), self.bits()) {
                (Encoding::Float(_), 64) => pairs(context.f64_type().into()),
                (_, 64) => pairs(context.i64_type().into()),
                (Encoding::Float(_), 32) => self.as_f32(words),
                (_, 32) => words,
                (Encoding::Float(float), _) => self.widen_float(low, float),
                _ => self.wrap(low),
            }
        };
        (0..(32 / self.bits()).max(1)).map(part).collect()
    }

    /// The narrow float in the low bits of each word, as an f32.
    fn widen_float(&self, low: Val<'a>, float: Float) -> Val<'a> {
        let (context, bits) = (self.kernel.ir.context, self.bits());
        let half = |bits: Val<'a>| {
            bits.resize(16)
                .convert(Opcode::BitCast, context.f16_type())
                .convert(Opcode::FPExt, context.f32_type())
        };
        match (float.exponent_bits, float.has_infinity) {
            (8, true) => self.as_f32(low << (32 - bits)),
            (5, true) if bits == 16 => half(low),
            (5, true) => half(low << (16 - bits)),
            // As an f16 it is too small by a power of two, and only its NaN looks different.
            (..5, false) => {
                let (magnitude, shift) = (ones(bits - 1), u64::from(10 - float.mantissa_bits));
                let small =
                    half((low & (magnitude + 1)) << (16 - bits) | (low & magnitude) << shift);
                let number = small.binary(Opcode::FMul, 2_f64.powi(15 - float.bias()));
                (low & magnitude).is_not(magnitude).select(number, f64::NAN)
            }
            _ => unreachable!("{} is neither part of an f32 nor of an f16", self.data_type),
        }
    }

    /// Rounds to the nearest, ties to even, leaving the element in the low bits of each word.
    fn round(&self, part: Val<'a>) -> Val<'a> {
        let (context, bits) = (self.kernel.ir.context, self.bits());
        let Encoding::Float(float) = self.data_type.encoding() else { return part & ones(bits) };
        if (bits, float.exponent_bits) == (16, 5) {
            let half = part.convert(Opcode::FPTrunc, context.f16_type());
            return half.convert(Opcode::BitCast, context.i16_type()).narrow();
        }
        let is_number = part.compare_floats(FloatPredicate::ORD, part);
        let number = match float.exponent_bits {
            8 => drop_bits(self.as_bits(part), 32 - bits),
            _ => self.round_saturating(part, float),
        };
        is_number.select(number, ones(bits - 1))
    }

    /// As CUDA's conversions to 8 bits do.
    fn round_saturating(&self, number: Val<'a>, float: Float) -> Val<'a> {
        let (mantissa_bits, bias) = (u64::from(float.mantissa_bits), float.bias() as u64);
        let largest = float.largest() as f32;
        let bits = self.as_bits(number);
        let magnitude = (bits & 0x7fff_ffff).min(u64::from(largest.to_bits()));
        let normal = drop_bits(magnitude, 23 - mantissa_bits) - ((127 - bias) << mantissa_bits);
        // Adding this makes the f32's last bit worth one subnormal step, so the adder does the
        // rounding.
        let anchor = 2_f32.powi(24 - (bias + mantissa_bits) as i32);
        let anchored = self.as_f32(magnitude).binary(Opcode::FAdd, f64::from(anchor));
        let subnormal = self.as_bits(anchored) - u64::from(anchor.to_bits());
        magnitude.below((128 - bias) << 23).select(subnormal, normal)
            | (bits >> 31) << (self.bits() - 1)
    }
}

fn ones(count: u64) -> u64 {
    (1 << count) - 1
}

/// Shifts right by `count`, rounding to the nearest and ties to even.
fn drop_bits(bits: Val<'_>, count: u64) -> Val<'_> {
    (bits + ((1 << (count - 1)) - 1) + (bits >> count & 1)) >> count
}
