//! Finds the symmetries of a machine, which are those that map nodes onto nodes, domains onto
//! domains and links onto links. A program may have any of them.
//!
//! The digits of a rank's number are guessed from the first ranks, and every axis is then checked
//! on all ranks.

use std::cmp::Reverse;

use itertools::{Itertools, chain};

use super::{Axis, AxisSet, Symmetry};
use crate::{Partition, Rank, Target};

/// With more digits than this, such as those of a hypercube, all axes form one family.
const MAX_FAMILIES: usize = 3;

/// A symmetry whose axes are divided into *families*. A family holds the axes of one level of the
/// machine, such as the bits of a node's number. A program's loop runs over whole families.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Families {
    /// The symmetry, which leaves all pieces in place.
    pub symmetry: Symmetry,
    /// The axes of each family.
    pub families: Vec<AxisSet>,
}

impl Families {
    fn new(levels: Vec<Vec<Axis>>) -> Self {
        let symmetry = levels.concat().try_into().expect("the levels are separate digits");
        let mut positions = 0..;
        let family = |axes: &Vec<Axis>| positions.by_ref().take(axes.len()).collect();
        Self { symmetry, families: levels.iter().map(family).collect() }
    }
}

impl Target {
    /// Returns the machine's symmetries, with the largest first. The trivial one is left out.
    pub fn symmetries(&self) -> Vec<Families> {
        let levels = self.levels();
        let holds =
            |axes: &Vec<Axis>| self.is_symmetric(&Families::new(vec![axes.clone()]).symmetry);
        let each = |axes: &dyn Fn(Axis) -> Option<Vec<Axis>>| {
            levels.iter().map(|&level| axes(level).filter(holds)).collect_vec()
        };
        let rotations = each(&|level| Some(vec![level]));
        if levels.len() > MAX_FAMILIES {
            let axes = rotations.into_iter().flatten().concat();
            return Vec::from_iter((!axes.is_empty()).then(|| Families::new(vec![axes])));
        }
        // Rings go through every second node backwards, and so repeat after two nodes.
        let mut in_pairs = rotations.clone();
        if let (Some(last), [.., Axis { size, ranks, .. }]) = (in_pairs.last_mut(), &levels[..]) {
            let axes = vec![Axis::new(size / 2, 2 * ranks)];
            *last = Some(axes).filter(|axes| size % 2 == 0 && *size > 2 && holds(axes));
        }
        let subsets = |kind: Vec<Option<Vec<Axis>>>| kind.into_iter().flatten().powerset();
        let all = [rotations, each(&bits), in_pairs].into_iter().flat_map(subsets);
        let all = all.filter(|levels| !levels.is_empty()).unique().map(Families::new);
        all.sorted_by_key(|it| Reverse(it.symmetry.order())).collect()
    }

    /// Returns a rotation for each digit of a rank's number.
    fn levels(&self) -> Vec<Axis> {
        let boundary = |sets: &Partition| match sets.separates(Rank(0), Rank(1)) {
            true => sets.count(),
            false => sets.beside(Rank(0), self.ranks).count() as u32,
        };
        // In a torus, the first rank has a link along each dimension.
        let wires = self.gaps().into_iter().flat_map(|wiring| wiring.wires(Rank(0)));
        let strides = chain!(
            [&self.nodes, &self.domains].map(boundary),
            wires.map(|wire| wire.to.0),
            [self.ranks]
        );
        let mut below = 1;
        let level = |stride: u32| {
            let fits = stride > below && stride.is_multiple_of(below);
            let level = Axis::new(stride / below, below);
            (fits && self.ranks.is_multiple_of(stride)).then(|| {
                below = stride;
                level
            })
        };
        strides.sorted().filter_map(level).collect()
    }

    fn is_symmetric(&self, symmetry: &Symmetry) -> bool {
        symmetry.preserves(&self.nodes, self.ranks)
            && (self.domains == self.nodes || symmetry.preserves(&self.domains, self.ranks))
            && self.wiring.as_ref().is_none_or(|wiring| wiring.has_symmetry(symmetry))
    }
}

/// Splits a rotation whose size is a power of two into an axis for each bit.
fn bits(Axis { size, ranks, .. }: Axis) -> Option<Vec<Axis>> {
    let bit = |bit| Axis::new(2, ranks << bit);
    size.is_power_of_two().then(|| (0..size.ilog2()).map(bit).collect())
}
