//! The arithmetic of reductions, for every data type and operator.
//!
//! A reduction has three steps. [`Arithmetic::start`] turns a source's words into an operand,
//! [`Arithmetic::combine`] applies the operator to two operands, and [`Arithmetic::finish`] turns
//! the total back into words.
//!
//! Types that are narrower than a word are widened to 32 bits, combined at that width, and rounded
//! once at the end. Widening puts element `j` of every word into a vector of its own, called *part*
//! `j`. That takes only shifts, so no processor needs a shuffle.

use hocket_plan::abi::{flags, reduction_code};
use hocket_plan::{DataType, Encoding, Float, Operator};
use inkwell::FloatPredicate;
use inkwell::values::InstructionOpcode as Opcode;
use strum::VariantArray;

use super::block::ThreadBlock;
use super::parameters::work;
use crate::backend::{Backend, Order};
use crate::ir::{Ir, Val, vector_of};

/// A factor so small that finite floats from any number of ranks, each multiplied by it, have a
/// finite sum.
const OVERFLOW_SCALE: f64 = 1.0 / (1_u64 << 33) as f64;

/// An operand or an intermediate result of a reduction, as a list of parts.
pub type Partial<'a> = Vec<Val<'a>>;

/// A data type and an operator.
pub type Reduction = (DataType, Operator);

/// Every reduction, each with its [`reduction_code`].
pub fn reductions() -> impl Iterator<Item = (u32, Reduction)> {
    DataType::VARIANTS.iter().flat_map(|&data_type| {
        let with = move |&operator| (reduction_code(data_type, operator), (data_type, operator));
        Operator::VARIANTS.iter().map(with)
    })
}

/// Reads the factor of a pre-multiplied sum into the low bits of a 64-bit word. The launch passes
/// either the factor itself or its address.
pub fn load_factor<'a>(block: ThreadBlock<'_, 'a>) -> Val<'a> {
    let (given, factor) = (work!(block, factor), block.ir.var(work!(block, factor)));
    block.ir.when(work!(block, is_factor_address).is_not(0), || {
        // The factor is aligned to its size, so it lies within one aligned 64-bit word.
        let word = block.atomics().load_word(given & !7, Order::Relaxed);
        factor.set(word >> ((given & 7) * 8));
    });
    factor.get()
}

/// Emits the arithmetic for one data type and operator.
#[derive(Clone, Copy)]
pub struct Arithmetic<'k, 'a> {
    ir: &'k Ir<'a>,
    backend: &'k dyn Backend<'a>,
    data_type: DataType,
    operator: Operator,
    scalars: Scalars<'a>,
}

/// The arguments of a call that its arithmetic depends on.
#[derive(Clone, Copy)]
pub struct Scalars<'a> {
    /// The number of ranks, which an average divides by.
    pub ranks: Val<'a>,
    /// The result of [`load_factor`].
    pub factor: Val<'a>,
    /// Whether a product with the factor is rounded even if it is not stored. A typed program needs
    /// that, because its own input must get the same bits as the copy that a peer reads.
    pub rounds_products: bool,
}

impl<'k, 'a> Arithmetic<'k, 'a> {
    pub fn new(block: ThreadBlock<'k, 'a>, reduction: Reduction, scalars: Scalars<'a>) -> Self {
        let (data_type, operator) = reduction;
        Self { ir: block.ir, backend: block.backend, data_type, operator, scalars }
    }

    fn bits(&self) -> u64 {
        8 * self.data_type.bytes() as u64
    }

    /// Whether inputs are multiplied by a factor, so that even a move with one source computes.
    pub fn scales_inputs(&self) -> bool {
        self.operator == Operator::PreMulSum
    }

    /// Turns the words of a source into an operand. `tag` is the tag of the source's table entry.
    pub fn start(&self, words: Val<'a>, tag: Val<'a>) -> Partial<'a> {
        let parts = self.widen(words);
        let times = |factor: Val<'a>| {
            let scale = move |&part| self.apply(Operator::Prod, part, factor.splat_like(part));
            parts.iter().map(scale)
        };
        match (self.operator, self.data_type.encoding()) {
            (Operator::PreMulSum, _) => {
                let factor =
                    self.widen(self.scalars.factor.reinterpret(self.ir.words(2).ty()))[0].lane(0);
                let is_input = tag.has(flags::TAKES_FACTOR);
                let products = match self.data_type.is_float() {
                    true => times(is_input.select(factor, 1.0)).collect(),
                    false => times(is_input.select(factor, 1)).collect(),
                };
                match self.scalars.rounds_products {
                    true => self.widen(self.finish(products, tag)),
                    false => products,
                }
            }
            (Operator::Avg, Encoding::Float(float)) => {
                let divisor = self.divisor(tag, parts[0]);
                let scaled =
                    can_overflow(float).then(|| divisor.binary(Opcode::FMul, OVERFLOW_SCALE));
                [divisor].into_iter().chain(scaled).flat_map(times).collect()
            }
            _ => parts,
        }
    }

    pub fn combine(&self, a: Partial<'a>, b: Partial<'a>) -> Partial<'a> {
        a.into_iter().zip(b).map(|(a, b)| self.apply(self.operator, a, b)).collect()
    }

    /// Turns a total into words. `tag` holds the total's divisor, and says whether
    /// the reduction is complete.
    pub fn finish(&self, total: Partial<'a>, tag: Val<'a>) -> Val<'a> {
        let total = match (self.operator, self.data_type.encoding()) {
            (Operator::Avg, Encoding::Float(float)) => self.divide_floats(total, tag, float),
            (Operator::Avg, _) => {
                let ranks = tag.has(flags::COMPLETES).select(self.scalars.ranks, 1);
                total.into_iter().map(|part| self.divide_integers(part, ranks)).collect()
            }
            _ => total,
        };
        if self.bits() >= 32 {
            let words = total[0].lanes().expect("a vector") * self.bits() as u32 / 32;
            return total[0].reinterpret(self.ir.words(words).ty());
        }
        if let Some(words) = self.backend.round(self.data_type, &total) {
            return words;
        }
        let placed = total
            .into_iter()
            .zip(0..)
            .map(|(part, index)| self.round(part) << (index * self.bits()));
        placed.reduce(|a, b| a | b).expect("a word has elements")
    }

    /// The number by which a sum of a float average is divided while it is stored.
    fn divisor(&self, tag: Val<'a>, like: Val<'a>) -> Val<'a> {
        divisor_of(tag).convert(Opcode::UIToFP, like.lane(0).ty())
    }

    /// Divides the sums of a float average. For a type whose sums can overflow, the second half of
    /// `total` holds the same sums times [`OVERFLOW_SCALE`], which replace any that overflowed.
    fn divide_floats(&self, total: Partial<'a>, tag: Val<'a>, float: Float) -> Partial<'a> {
        let (sums, scaled) = total.split_at(total.len() >> usize::from(can_overflow(float)));
        let divisor = self.divisor(tag, sums[0]).splat_like(sums[0]);
        let magnitude = |part| self.ir.intrinsic("llvm.fabs", &[part]);
        let is_finite = |part| magnitude(part).compare_floats(FloatPredicate::OLT, f64::INFINITY);
        let divide = |(index, &sum): (usize, &Val<'a>)| {
            let (sum, divisor) = scaled.get(index).map_or((sum, divisor), |&scaled| {
                let fits = is_finite(sum);
                (
                    fits.select(sum, scaled),
                    fits.select(divisor, divisor.binary(Opcode::FMul, OVERFLOW_SCALE)),
                )
            });
            // Rounding errors can push an average of very large numbers beyond the largest finite
            // value, so the quotient is clamped.
            let quotient = sum.binary(Opcode::FDiv, divisor);
            let bounded =
                [(FloatPredicate::OLE, float.largest()), (FloatPredicate::OGE, -float.largest())]
                    .into_iter()
                    .fold(quotient, |value, (within, bound)| {
                        value.compare_floats(within, bound).select(value, bound)
                    });
            is_finite(sum).select(bounded, quotient)
        };
        sums.iter().enumerate().map(divide).collect()
    }

    fn divide_integers(&self, part: Val<'a>, ranks: Val<'a>) -> Val<'a> {
        let division = if self.data_type.is_unsigned() { Opcode::UDiv } else { Opcode::SDiv };
        let ranks = ranks.convert(Opcode::ZExt, part.lane(0).ty()).splat_like(part);
        // A sum of narrow integers wraps around before it is divided. That matches NCCL, and also
        // what happens when a ring stores the sum between its moves.
        self.wrap(part).binary(division, ranks)
    }

    /// Extends the narrow integer in the low bits of each word to 32 bits. Values of other types
    /// are returned unchanged.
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
            self.ir.intrinsic(&name, &[a, b])
        };
        match operator {
            Operator::Min => extreme("min"),
            Operator::Max => extreme("max"),
            Operator::Prod => a.binary(if is_float { Opcode::FMul } else { Opcode::Mul }, b),
            _ => a.binary(if is_float { Opcode::FAdd } else { Opcode::Add }, b),
        }
    }

    fn as_f32(&self, bits: Val<'a>) -> Val<'a> {
        bits.convert(Opcode::BitCast, self.ir.context.f32_type())
    }

    fn as_bits(&self, float: Val<'a>) -> Val<'a> {
        float.convert(Opcode::BitCast, self.ir.context.i32_type())
    }

    fn widen(&self, words: Val<'a>) -> Partial<'a> {
        if let Some(parts) = self.backend.widen(self.data_type, words) {
            return parts.into_iter().map(|bits| self.as_f32(bits)).collect();
        }
        let context = self.ir.context;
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

    /// Converts the narrow float in the low bits of each word to an f32.
    fn widen_float(&self, low: Val<'a>, float: Float) -> Val<'a> {
        let (context, bits) = (self.ir.context, self.bits());
        let half = |bits: Val<'a>| {
            bits.resize(16)
                .convert(Opcode::BitCast, context.f16_type())
                .convert(Opcode::FPExt, context.f32_type())
        };
        match (float.exponent_bits, float.has_infinity) {
            (8, true) => self.as_f32(low << (32 - bits)),
            (5, true) if bits == 16 => half(low),
            (5, true) => half(low << (16 - bits)),
            // Placing these bits in an f16 gives the right number, except that it is too small by a
            // power of two. Only NaN is encoded differently.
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

    /// Narrows a part to the data type, and leaves each element in the low bits of its word. Floats
    /// are rounded to the nearest value, with ties to even.
    fn round(&self, part: Val<'a>) -> Val<'a> {
        let (context, bits) = (self.ir.context, self.bits());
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

    /// Rounds to an 8-bit float as CUDA does: a number that is too large becomes the largest finite
    /// value.
    fn round_saturating(&self, number: Val<'a>, float: Float) -> Val<'a> {
        let (mantissa_bits, bias) = (u64::from(float.mantissa_bits), float.bias() as u64);
        let largest = float.largest() as f32;
        let bits = self.as_bits(number);
        let magnitude = (bits & 0x7fff_ffff).min(u64::from(largest.to_bits()));
        let normal = drop_bits(magnitude, 23 - mantissa_bits) - ((127 - bias) << mantissa_bits);
        // After `addend` is added, the last bit of the f32 is worth the distance between two
        // subnormal numbers of the narrow type. The addition therefore does the rounding.
        let addend = 2_f32.powi(24 - (bias + mantissa_bits) as i32);
        let rounded = self.as_f32(magnitude).binary(Opcode::FAdd, f64::from(addend));
        let subnormal = self.as_bits(rounded) - u64::from(addend.to_bits());
        magnitude.below((128 - bias) << 23).select(subnormal, normal)
            | (bits >> 31) << (self.bits() - 1)
    }
}

/// Reads the field at [`flags::DIVISOR_SHIFT`].
pub fn divisor_of(tag: Val<'_>) -> Val<'_> {
    (tag >> u64::from(flags::DIVISOR_SHIFT) & u64::from(flags::DIVISOR_MASK)) + 1
}

/// Makes a tag that holds only a divisor.
pub fn tag_of(divisor: Val<'_>) -> Val<'_> {
    (divisor - 1) << u64::from(flags::DIVISOR_SHIFT)
}

/// Whether a sum of finite values can overflow. That is so if the type in which the values are
/// added has no more range than the values' own type.
fn can_overflow(float: Float) -> bool {
    float.exponent_bits >= 8
}

fn ones(count: u64) -> u64 {
    (1 << count) - 1
}

/// Shifts right by `count`, rounding to the nearest and ties to even.
fn drop_bits(bits: Val<'_>, count: u64) -> Val<'_> {
    (bits + ((1 << (count - 1)) - 1) + (bits >> count & 1)) >> count
}
