//! The axes of a symmetry, sets of them, and the digits that they rotate.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A digit of a rank's number that a symmetry rotates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Axis {
    /// The number of values that the digit has.
    pub size: u32,
    /// The distance between two ranks whose digits differ by one.
    pub ranks: u32,
    /// The same distance for the digit of a piece's number that rotates with this axis. It is zero
    /// if the axis leaves the pieces in place.
    #[serde(default, skip_serializing_if = "crate::defaults::is_default")]
    pub pieces: u32,
    /// The same for the slots of [`Area::Scratch`](crate::Area::Scratch). They rotate if the
    /// schedule multicasts, because the images of a multicast in one domain need different slots.
    #[serde(default, skip_serializing_if = "crate::defaults::is_default")]
    pub slots: u32,
}

impl Axis {
    /// Creates an axis that rotates only ranks.
    pub fn new(size: u32, ranks: u32) -> Self {
        Self { size, ranks, pieces: 0, slots: 0 }
    }
}

/// A digit of any number, such as that of a chunk or a lane, which rotates with an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digit {
    /// The position of the axis in [`Symmetry::axes`].
    pub axis: usize,
    /// The distance between two numbers whose digits differ by one.
    pub stride: u32,
}

/// The digits of a number that a symmetry rotates.
pub type Digits = SmallVec<[Digit; 2]>;

/// A set of a symmetry's axes. It is stored as a list of their positions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<usize>", into = "Vec<usize>")]
pub struct AxisSet(pub(super) u32);

impl AxisSet {
    /// Whether the set holds no axis.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether the set holds the axis at this position.
    pub fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }

    /// Returns the axes that are not in `other`.
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Returns the positions of the axes in ascending order.
    pub fn iter(self) -> impl DoubleEndedIterator<Item = usize> + Clone {
        (0..(u32::BITS - self.0.leading_zeros()) as usize).filter(move |&it| self.contains(it))
    }
}

impl FromIterator<usize> for AxisSet {
    fn from_iter<T: IntoIterator<Item = usize>>(axes: T) -> Self {
        Self(axes.into_iter().fold(0, |set, axis| set | 1 << axis))
    }
}

impl TryFrom<Vec<usize>> for AxisSet {
    type Error = String;

    fn try_from(axes: Vec<usize>) -> Result<Self, String> {
        match axes.iter().find(|&&axis| axis >= u32::BITS as usize) {
            Some(axis) => Err(format!("no symmetry has an axis {axis}")),
            None => Ok(axes.into_iter().collect()),
        }
    }
}

impl From<AxisSet> for Vec<usize> {
    fn from(axes: AxisSet) -> Self {
        axes.iter().collect()
    }
}
