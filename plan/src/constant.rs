//! The numbers that formulas and signatures hold.

use serde::{Deserialize, Serialize};

/// A finite f32. It is held as its bits, so that it can be hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "f32", into = "f32")]
pub struct Constant(u32);

impl From<f32> for Constant {
    fn from(number: f32) -> Self {
        Self(number.to_bits())
    }
}

impl From<Constant> for f32 {
    fn from(constant: Constant) -> Self {
        Self::from_bits(constant.0)
    }
}
