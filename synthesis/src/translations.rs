//! The symmetry of a machine that looks the same from every rank.

use hocket_plan::{Rank, Symmetry};
use itertools::Itertools;

use crate::fabric::{Fabric, Route};

/// A symmetry of the routes with which exactly one shift takes rank 0 to each rank.
#[derive(Clone, Debug)]
pub struct Translations(pub Symmetry);

impl Translations {
    /// Finds the translations of a machine in which not all ranks are linked.
    pub fn of(fabric: &Fabric) -> Option<Self> {
        let target = Some(fabric.topology.target()).filter(|it| it.gaps().is_some())?;
        let all = target.symmetries().into_iter().map(|families| Self(families.symmetry));
        // Each offset that occurs must have a route from every rank.
        all.filter(|it| it.0.order() == target.ranks).find(|it| {
            let counts = fabric.routes.iter().counts_by(|route| it.offset(route));
            counts.into_values().all(|count| count == fabric.ranks())
        })
    }

    /// Shifts `rank` by the shift that takes `origin` to rank 0.
    pub fn seen_from(&self, origin: Rank, rank: Rank) -> Rank {
        self.0.rank(rank, self.0.inverse(self.0.split(origin).shift))
    }

    /// The rank at which a route would end if it started at rank 0.
    pub fn offset(&self, route: &Route) -> usize {
        self.seen_from(route.from, route.to).index()
    }
}
