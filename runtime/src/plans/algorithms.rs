//! The algorithms that a communicator's calls have asked for by name.

use hocket_plan::{Collective, Rank};

use super::error::PlanError;
use crate::calls::{Call, Defaults, Subject};
use crate::programs::Unsuitable;
use crate::resources::Resources;

/// A position in [`NamedAlgorithms`]. A call's key holds this in place of a name, so that a warm
/// call allocates nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AlgorithmId(usize);

pub struct NamedAlgorithm {
    pub name: String,
    root: Rank,
    pub collective: Collective,
}

impl NamedAlgorithm {
    /// Whether a call of this name may be run by a program. A collective with a signature may be
    /// run by any algorithm for it.
    pub fn is_run_by(&self, algorithm: &str, computed: &Collective) -> bool {
        match self.collective.signature() {
            Some(_) if *computed != self.collective => false,
            Some(_) if self.collective.name() == self.name => true,
            _ => algorithm == self.name,
        }
    }
}

#[derive(Default)]
pub struct NamedAlgorithms(Vec<NamedAlgorithm>);

impl NamedAlgorithms {
    /// The algorithm that the call names, or else the one that the defaults name, if either does.
    #[inline]
    pub fn of_call(
        &mut self,
        resources: &Resources,
        defaults: &Defaults,
        call: &Call,
    ) -> Result<Option<AlgorithmId>, PlanError> {
        let (kind, name) = match call.subject {
            Subject::Standard(kind) => (Some(kind), defaults.algorithm(kind)),
            Subject::StandardBy { kind, name } => (Some(kind), Some(name)),
            Subject::Algorithm(name) => (None, Some(name)),
        };
        let Some(name) = name else { return Ok(None) };
        let id = match self.0.iter().position(|it| it.name == name && it.root == call.root) {
            Some(index) => AlgorithmId(index),
            None => self.add(resources, name, call.root)?,
        };
        let collective = &self[id].collective;
        match kind.filter(|&kind| collective.kind() != Some(kind)) {
            Some(wanted) => {
                let (name, computed) = (name.into(), collective.name());
                Err(Unsuitable::OtherCollective { name, computed, wanted }.into())
            }
            None => Ok(Some(id)),
        }
    }

    #[cold]
    fn add(
        &mut self,
        resources: &Resources,
        name: &str,
        root: Rank,
    ) -> Result<AlgorithmId, PlanError> {
        let ask = || resources.inputs().programs.collective(name, resources.hardware(), root);
        let collective = resources.group().pausing_timeouts(ask).map_err(PlanError::from_source)?;
        self.0.push(NamedAlgorithm { name: name.into(), root, collective });
        Ok(AlgorithmId(self.0.len() - 1))
    }
}

impl std::ops::Index<AlgorithmId> for NamedAlgorithms {
    type Output = NamedAlgorithm;

    fn index(&self, id: AlgorithmId) -> &NamedAlgorithm {
        &self.0[id.0]
    }
}
