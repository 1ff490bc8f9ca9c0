//! The instructions that only compute a value from registers.
//!
//! A register has 64 bits, whatever its declared type. An instruction ignores the bits of an
//! operand that are above its type's width.

use std::cmp::Ordering;

use super::kernel::Computation;
use super::modifiers::Modifiers;
use super::types::{Float, Type};

/// The computation that applies a function to each thread's operands.
pub fn for_each_lane(function: impl Fn(u64, u64, u64) -> u64 + 'static) -> Computation {
    Box::new(function)
}

/// The same for a function whose operands and result all have the type `ty`.
fn typed(ty: Type, function: impl Fn(u64, u64, u64) -> u64 + 'static) -> Computation {
    for_each_lane(move |a, b, c| ty.extend(function(ty.extend(a), ty.extend(b), ty.extend(c))))
}

/// The meaning of an arithmetic instruction, and the number of operands that it reads.
pub fn computation(name: &str, words: &mut Modifiers) -> Option<(Computation, usize)> {
    let ty = words.ty()?;
    let is_bits = ty.is_integer() || ty == Type::Predicate;
    let count = |amount: u64| u64::from(amount as u32);
    Some(match name {
        "mov" => (typed(ty, |a, _, _| a), 1),
        "selp" => (for_each_lane(|a, b, choice| if choice & 1 == 1 { a } else { b }), 3),
        "setp" => (comparison(ty, words)?, 2),
        "cvt" => conversion(ty, words.ty()?, words)?,
        "and" if is_bits => (typed(ty, |a, b, _| a & b), 2),
        "or" if is_bits => (typed(ty, |a, b, _| a | b), 2),
        "xor" if is_bits => (typed(ty, |a, b, _| a ^ b), 2),
        "not" if is_bits => (typed(ty, |a, _, _| !a), 1),
        "abs" | "neg" | "sqrt" | "rcp" if !ty.is_integer() => (float_function(name, ty, words)?, 1),
        _ if !ty.is_integer() => {
            let function = float_operation(name, ty, words)?;
            (for_each_lane(move |a, b, _| function(a, b)), 2)
        }
        "add" => (typed(ty, |a, b, _| a.wrapping_add(b)), 2),
        "sub" => (typed(ty, |a, b, _| a.wrapping_sub(b)), 2),
        "neg" => (typed(ty, |a, _, _| a.wrapping_neg()), 1),
        "abs" => (typed(ty, |a, _, _| (a as i64).unsigned_abs()), 1),
        "min" => (typed(ty, move |a, b, _| if wide(ty, a) < wide(ty, b) { a } else { b }), 2),
        "max" => (typed(ty, move |a, b, _| if wide(ty, a) < wide(ty, b) { b } else { a }), 2),
        "mul" | "mad" => product(ty, name == "mad", words)?,
        // The result of dividing by zero is unspecified. Inactive threads may well compute one.
        "div" => {
            (typed(ty, move |a, b, _| wide(ty, a).checked_div(wide(ty, b)).unwrap_or(-1) as u64), 2)
        }
        "rem" => {
            (typed(ty, move |a, b, _| wide(ty, a).checked_rem(wide(ty, b)).unwrap_or(-1) as u64), 2)
        }
        "shl" => (for_each_lane(move |a, b, _| ty.extend(a.unbounded_shl(b as u32))), 2),
        "shr" => (for_each_lane(move |a, b, _| (wide(ty, a) >> count(b).min(127)) as u64), 2),
        "bfe" => (for_each_lane(move |a, start, length| field(ty, a, start, length)), 3),
        "popc" => (typed(ty, |a, _, _| a.count_ones().into()), 1),
        "prmt" => (for_each_lane(permuted), 3),
        "shf" => (funnel_shift(words)?, 3),
        _ => return None,
    })
}

/// Each nibble of `selectors` picks one of the bytes of two words, or that byte's sign.
fn permuted(low: u64, high: u64, selectors: u64) -> u64 {
    let bytes = (high << 32 | low & 0xffff_ffff).to_le_bytes();
    let pick = |selector: u64| {
        let byte = bytes[selector as usize & 7];
        if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    };
    u32::from_le_bytes([0, 4, 8, 12].map(|shift| pick(selectors >> shift))).into()
}

/// An integer's mathematical value.
#[inline]
fn wide(ty: Type, register: u64) -> i128 {
    let value = ty.extend(register);
    if ty.is_signed() { (value as i64).into() } else { value.into() }
}

fn product(ty: Type, adds: bool, words: &mut Modifiers) -> Option<(Computation, usize)> {
    let shift = if words.one_of(&["lo", "hi", "wide"])? == "hi" { ty.bits() } else { 0 };
    let function = move |a, b, addend: u64| {
        let product = (wide(ty, a).wrapping_mul(wide(ty, b)) >> shift) as u64;
        if adds { product.wrapping_add(addend) } else { product }
    };
    Some((for_each_lane(function), 2 + usize::from(adds)))
}

/// `bfe`, which extracts a bit field and extends it according to the type.
fn field(ty: Type, value: u64, start: u64, length: u64) -> u64 {
    let (shifted, length) = (wide(ty, value) >> (start & 0xff).min(127), (length & 0xff).min(64));
    let unused = 128 - length as u32;
    match length {
        0 => 0,
        _ if ty.is_signed() => (shifted << unused >> unused) as u64,
        _ => ((shifted as u128) << unused >> unused) as u64,
    }
}

fn funnel_shift(words: &mut Modifiers) -> Option<Computation> {
    let is_left = words.one_of(&["l", "r"])? == "l";
    let wraps = words.one_of(&["wrap", "clamp"])? == "wrap";
    Some(typed(Type::Unsigned(32), move |low, high, amount| {
        let (both, amount) = (high << 32 | low, if wraps { amount % 32 } else { amount.min(32) });
        if is_left { both << amount >> 32 } else { both >> amount }
    }))
}

fn comparison(ty: Type, words: &mut Modifiers) -> Option<Computation> {
    // Whether the comparison holds if the first operand is less, equal, greater or unordered.
    let [less, equal, greater, unordered] = words.take_with(|word| {
        let (relation, unordered) = word.strip_suffix('u').map_or((word, 0), |it| (it, 1));
        Some(match relation {
            "lt" => [1, 0, 0, unordered],
            "le" => [1, 1, 0, unordered],
            "eq" => [0, 1, 0, unordered],
            "ne" => [1, 0, 1, unordered],
            "ge" => [0, 1, 1, unordered],
            "gt" => [0, 0, 1, unordered],
            "num" => [1, 1, 1, 0],
            "nan" => [0, 0, 0, 1],
            _ => return None,
        })
    })?;
    let result = move |ordering| match ordering {
        Some(Ordering::Less) => less,
        Some(Ordering::Equal) => equal,
        Some(Ordering::Greater) => greater,
        None => unordered,
    };
    match ty {
        Type::Float(float) => Some(for_each_lane(move |a, b, _| {
            result(float.decode(a).partial_cmp(&float.decode(b)))
        })),
        Type::Pair(_) | Type::Predicate => None,
        _ => Some(for_each_lane(move |a, b, _| result(wide(ty, a).partial_cmp(&wide(ty, b))))),
    }
}

fn conversion(to: Type, from: Type, words: &mut Modifiers) -> Option<(Computation, usize)> {
    let rounds = words.take("rn");
    if matches!(to, Type::Pair(Float::E4M3 | Float::E5M2)) {
        words.require(&["satfinite"])?;
    }
    Some(match (to, from) {
        _ if to.is_integer() && from.is_integer() && !rounds => {
            (for_each_lane(move |a, _, _| to.extend(from.extend(a))), 1)
        }
        (Type::Float(Float::F32), _) if from.is_integer() && rounds => {
            (for_each_lane(move |a, _, _| (wide(from, a) as f32).to_bits().into()), 1)
        }
        (Type::Float(Float::F64), _) if from.is_integer() && rounds => {
            (for_each_lane(move |a, _, _| (wide(from, a) as f64).to_bits()), 1)
        }
        // Rounding an `f64` to 16 bits by way of `f32` would be inexact.
        (Type::Float(to), Type::Float(from)) if from.bits() <= 2 * to.bits() => {
            (for_each_lane(move |a, _, _| to.encode(from.decode(a))), 1)
        }
        (Type::Pair(to), Type::Float(from @ Float::F32)) if rounds => {
            let convert = move |value| to.encode(from.decode(value));
            (for_each_lane(move |high, low, _| convert(high) << to.bits() | convert(low)), 2)
        }
        (Type::Pair(to), Type::Pair(from)) if rounds => {
            let convert = move |value| to.encode(from.decode(value));
            (for_each_lane(move |a, _, _| convert(a >> from.bits()) << to.bits() | convert(a)), 1)
        }
        _ => return None,
    })
}

fn float_function(name: &str, ty: Type, words: &mut Modifiers) -> Option<Computation> {
    let Type::Float(float) = ty else { return None };
    let function: fn(f64) -> f64 = match name {
        "abs" => f64::abs,
        "neg" => |a| -a,
        "sqrt" => words.require(&["rn"]).map(|_| f64::sqrt)?,
        _ => words.require(&["rn"]).map(|_| f64::recip)?,
    };
    Some(for_each_lane(move |a, _, _| float.encode(function(float.decode(a)))))
}

fn float_operation(
    name: &str,
    ty: Type,
    words: &mut Modifiers,
) -> Option<Box<dyn Fn(u64, u64) -> u64>> {
    // Without a rounding mode, the assembler may fuse operations, and the result is not fixed.
    if !matches!(name, "min" | "max") {
        words.require(&["rn"])?;
    }
    binary_operation(name, ty)
}

/// A function of two values of one type, as arithmetic, atomics and switches apply it.
pub fn binary_operation(name: &str, ty: Type) -> Option<Box<dyn Fn(u64, u64) -> u64>> {
    let (Type::Float(float) | Type::Pair(float)) = ty else {
        return match name {
            "add" => Some(Box::new(u64::wrapping_add)),
            "min" => Some(Box::new(move |a, b| wide(ty, a).min(wide(ty, b)) as u64)),
            "max" => Some(Box::new(move |a, b| wide(ty, a).max(wide(ty, b)) as u64)),
            _ => None,
        };
    };
    let function: fn(f64, f64) -> f64 = match name {
        "add" => |a, b| a + b,
        "sub" => |a, b| a - b,
        "mul" => |a, b| a * b,
        "div" => |a, b| a / b,
        // These ignore a single NaN, and take -0 to be less than +0.
        "min" => |a, b| if a.is_nan() || !b.is_nan() && b.total_cmp(&a).is_lt() { b } else { a },
        "max" => |a, b| if a.is_nan() || !b.is_nan() && b.total_cmp(&a).is_gt() { b } else { a },
        _ => return None,
    };
    let one = move |a, b| float.encode(function(float.decode(a), float.decode(b)));
    let width = float.bits();
    Some(match ty {
        Type::Pair(_) => Box::new(move |a, b| one(a >> width, b >> width) << width | one(a, b)),
        _ => Box::new(one),
    })
}
