//! Restricts the selection to certain families of algorithms. The families correspond to NCCL's
//! algorithms, such as Ring and Tree.

use strum::VariantArray;

/// A family of algorithms. The suffix of an algorithm's name determines its family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Family {
    /// Rings. Chains belong here too, since a chain is the form that a ring takes in a collective
    /// with a root.
    Ring,
    /// Trees.
    Tree,
    /// Algorithms that use a multicast switch (NVLS) within a domain.
    Nvls,
    /// Algorithms that use a multicast switch within a domain, and a tree between domains.
    NvlsTree,
    /// Parallel aggregated trees.
    Pat,
    /// All algorithms for which NCCL has no name.
    Other,
}

impl Family {
    fn of(algorithm: &str) -> Self {
        let name = algorithm.split('(').next().unwrap_or_default();
        let endings = [
            ("_nvls_tree", Self::NvlsTree),
            ("_nvls", Self::Nvls),
            ("_nvls_ring", Self::Nvls),
            ("_nvls_one_shot", Self::Nvls),
            ("_tree", Self::Tree),
            ("_ring", Self::Ring),
            ("_rings", Self::Ring),
            ("_chain", Self::Ring),
            ("_pat", Self::Pat),
        ];
        endings.iter().find(|(ending, _)| name.ends_with(ending)).map_or(Self::Other, |it| it.1)
    }
}

/// The families from which a call's algorithm may be selected.
///
/// If the filter has neither `Nvls` nor `NvlsTree`, the call does not use the multicast switch, no
/// matter which algorithm runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filter {
    /// A bit mask with one bit for each allowed family.
    families: u8,
    /// Whether the call fails if no algorithm of the allowed families can run it. Otherwise an
    /// algorithm of another family runs the call.
    pub is_forced: bool,
}

impl Filter {
    /// Creates a filter that allows `families` and is not forced.
    pub fn new(families: impl IntoIterator<Item = Family>) -> Self {
        let families = families.into_iter().fold(0, |bits, family| bits | 1 << family as u8);
        Self { families, is_forced: false }
    }

    /// Returns the allowed families.
    pub fn families(self) -> impl Iterator<Item = Family> {
        Family::VARIANTS.iter().copied().filter(move |&family| self.has(family))
    }

    /// Whether `family` is allowed.
    pub fn has(self, family: Family) -> bool {
        self.families & 1 << family as u8 != 0
    }

    /// Whether the algorithm with this name belongs to an allowed family.
    pub fn allows(self, algorithm: &str) -> bool {
        self.has(Family::of(algorithm))
    }

    /// Whether any allowed family uses a multicast switch.
    pub fn allows_switch(self) -> bool {
        self.has(Family::Nvls) || self.has(Family::NvlsTree)
    }

    /// Whether the filter is forced and allows only families that use a multicast switch. Such an
    /// algorithm then runs even on a machine that has no switch.
    pub fn forces_switch(self) -> bool {
        self.is_forced && self.families().all(|it| matches!(it, Family::Nvls | Family::NvlsTree))
    }
}
