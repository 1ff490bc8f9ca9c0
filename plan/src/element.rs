//! The types that the chunks of a program can have.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray, VariantNames};

use crate::DataType;

/// The type of a chunk's elements.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Display,
    EnumString,
    VariantArray,
    VariantNames,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs, reason = "the names are those of `DataType`")]
pub enum Element {
    /// The type that the call names.
    #[default]
    #[strum(serialize = "of_call")]
    OfCall,
    F32,
    F16,
    Bf16,
    /// [`Element::F8E4M3`], with an f32 scale for every [`Element::BLOCK`] elements. Only scratch
    /// and a [routed](crate::Layout::Routed) output can have this type.
    #[strum(serialize = "scaled_fp8")]
    ScaledFp8,
    F8E4M3,
    F8E5M2,
}

impl Element {
    /// The number of consecutive elements that share a scale in [`Element::ScaledFp8`].
    pub const BLOCK: u32 = 128;

    /// The types that a call may name if its program has types or formulas.
    pub const CALL_TYPES: [DataType; 3] = [DataType::Bf16, DataType::F16, DataType::F32];

    /// The type in which the elements are stored, in a call that names the type `of_call`.
    pub fn data_type(self, of_call: DataType) -> DataType {
        match self {
            Self::OfCall => of_call,
            Self::F32 => DataType::F32,
            Self::F16 => DataType::F16,
            Self::Bf16 => DataType::Bf16,
            Self::ScaledFp8 | Self::F8E4M3 => DataType::F8E4M3,
            Self::F8E5M2 => DataType::F8E5M2,
        }
    }

    /// Orders the types by the length of their mantissas. The call's type is between f32 and the
    /// 16-bit types, because it can be any of them.
    pub fn precision(self) -> u32 {
        match self {
            Self::F32 => 5,
            Self::OfCall => 4,
            Self::F16 => 3,
            Self::Bf16 => 2,
            Self::ScaledFp8 | Self::F8E4M3 => 1,
            Self::F8E5M2 => 0,
        }
    }

    /// Whether every number of the type `other` is also one of this type, whatever the call's type.
    pub fn holds(self, other: Self) -> bool {
        match other {
            Self::F8E4M3 | Self::F8E5M2 if self.precision() > 1 => true,
            Self::ScaledFp8 => self == Self::F32,
            _ => self == other || self == Self::F32,
        }
    }

    /// Whether rounding to this type is no worse than rounding to `other`, in precision and in
    /// range, whatever the call's type.
    pub fn is_as_fine_as(self, other: Self) -> bool {
        self == other || self.holds(other) || other == Self::ScaledFp8 && self == Self::Bf16
    }
}
