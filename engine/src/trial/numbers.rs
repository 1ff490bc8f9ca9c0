//! Makes random numbers, and converts numbers to and from the bytes of each type.

use hocket_plan::{DataType, Encoding, Float, Sum};

/// Hashes a number with the finaliser of SplitMix64.
pub fn hash(number: u64) -> u64 {
    let mix =
        |number: u64, shift: u32, factor: u64| (number ^ number >> shift).wrapping_mul(factor);
    let mixed = mix(
        mix(number.wrapping_add(0x9e37_79b9_7f4a_7c15), 30, 0xbf58_476d_1ce4_e5b9),
        27,
        0x94d0_49bb_1331_11eb,
    );
    mixed ^ mixed >> 31
}

/// Appends the element nearest to `value`. Integers round towards zero.
pub fn encode(data_type: DataType, value: f64, bytes: &mut Vec<u8>) {
    let bits = match (data_type.encoding(), data_type.bytes()) {
        (Encoding::Float(_), 8) => value.to_bits(),
        (Encoding::Float(float), _) => float_bits(float, value as f32),
        _ => value as i64 as u64,
    };
    bytes.extend(&bits.to_le_bytes()[..data_type.bytes()]);
}

/// Returns the number in the little-endian `bytes` of a float.
pub fn decode(float: Float, bytes: &[u8]) -> f64 {
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    let [top, full] = [float.exponent_bits, float.mantissa_bits].map(|width| (1 << width) - 1);
    let (exponent, mantissa) = (bits >> float.mantissa_bits & top, bits & full);
    let magnitude = match (exponent == top, float.has_infinity) {
        (true, true) if mantissa == 0 => f64::INFINITY,
        (true, _) if float.has_infinity || mantissa == full => f64::NAN,
        _ => {
            let scale = exponent.max(1) as i32 - float.bias() - float.mantissa_bits as i32;
            (mantissa + exponent.min(1) * (full + 1)) as f64 * 2_f64.powi(scale)
        }
    };
    if bits >> (float.exponent_bits + float.mantissa_bits) == 1 { -magnitude } else { magnitude }
}

/// Returns the bits of the float that is nearest to `value`, with ties to even. A finite `value`
/// must be within the range of the format. An infinity that is negative, or that the format lacks,
/// becomes a NaN.
fn float_bits(float: Float, value: f32) -> u64 {
    let (top, width) = ((1 << float.exponent_bits) - 1, float.mantissa_bits);
    match value {
        f32::INFINITY if float.has_infinity => return top << width,
        _ if !value.is_finite() => return (top << width) | ((1 << width) - 1),
        _ => {}
    }
    let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).max(1 - float.bias());
    let steps = f64::from(value.abs()) * 2_f64.powi(float.mantissa_bits as i32 - exponent);
    // The exponent field starts one too low, because `steps` includes the hidden bit. Adding
    // `steps` corrects the field, and also handles a carry from rounding.
    let below = ((exponent + float.bias() - 1) as u64) << float.mantissa_bits;
    let sign = u64::from(value.is_sign_negative()) << (float.exponent_bits + float.mantissa_bits);
    sign | (below + steps.round_ties_even() as u64)
}

pub fn count_terms(sum: &Sum) -> u64 {
    let counts = sum.terms().iter().map(|term| term.times.saturating_mul(term.ranks.len() as u64));
    counts.fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_encoded_as_other_libraries_do() {
        for value in (-28_672..=28_672).flat_map(|it| [it as f32 / 64.0, it as f32 / 3e6]) {
            let others = [
                (DataType::F8E4M3, float8::F8E4M3::from_f32(value).to_bits().into()),
                (DataType::F8E5M2, float8::F8E5M2::from_f32(value).to_bits().into()),
                (DataType::F16, half::f16::from_f32(value).to_bits().into()),
                (DataType::Bf16, half::bf16::from_f32(value).to_bits().into()),
                (DataType::F32, value.to_bits()),
            ];
            for (data_type, bits) in others {
                let mut own = Vec::new();
                encode(data_type, value.into(), &mut own);
                assert_eq!(own, bits.to_le_bytes()[..own.len()], "{value} as {data_type}");
            }
        }
    }
}
