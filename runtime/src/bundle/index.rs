//! The records through which a bundle's schedules and kernels are found. Of these records, only
//! [`Kernels`] depends on the kernel ABI. In this diagram, an arrow means "holds the span of":
//!
//! ```text
//! manifest ─▶ a section for each shape ─▶ a preamble for each schedule
//!                                      ─▶ a directory for each schedule ─▶ its parts
//!          ─▶ the table
//!          ─▶ an index for each platform ─▶ kernels
//! ```

use std::collections::BTreeMap;
use std::fmt;

use hocket_plan::Capability;
use hocket_plan::abi::KernelSpec;
use hocket_plan::{
    Collective, DataType, Direction, Engine, Kind, Links, NicReach, Operator, Protocol, Rank,
    Registered, Shape, Target,
};
use serde::{Deserialize, Serialize};

use super::Command;
use super::container::{Span, checksum};
use crate::programs::{Query, Recipe};
use hocket_topology::Hardware;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub command: Command,
    pub needs: Needs,
    /// The selection table, stored in the text format of a table file.
    pub table: Option<Span>,
    /// The span of each [`Section`], labelled with the node sizes of the section's shape.
    pub shapes: Vec<(String, Span)>,
    pub kernels: Kernels,
}

/// The properties of the hardware that the bundle's choices assume. Version 1 of the format also
/// said whether lines arrive whole, which is ignored.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Needs {
    pub has_gpus: bool,
    pub blocks: u32,
    pub has_tma: bool,
    pub nic_reach: NicReach,
}

/// The bundle's kernels. Version 1 of the format also listed schedules for its own kernels here.
/// Unknown fields are allowed so that this list is ignored.
#[derive(Debug, Serialize, Deserialize)]
pub struct Kernels {
    /// The [`hocket_plan::abi::DIGEST`] of the release that generated the kernels.
    pub abi: String,
    /// Each platform, with the span of its [`KernelIndex`].
    pub platforms: Vec<(Platform, Span)>,
}

/// The spans of one platform's kernels, by [`kernel_name`].
pub type KernelIndex = BTreeMap<String, Span>;

pub fn kernel_name(spec: &KernelSpec) -> String {
    format!("{:032x}", checksum(format!("{spec:?}").as_bytes()))
}

/// The hardware that a set of stored kernels runs on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Platform {
    /// GPUs of this compute capability or later.
    Gpu(Capability),
    /// CPUs with this description.
    Host(String),
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gpu(it) => write!(f, "compute capability {it}"),
            Self::Host(description) => write!(f, "the CPU {description}"),
        }
    }
}

/// Everything that is stored for one shape of communicator.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section<S = StoredSchedule> {
    pub shape: Shape,
    /// The [`links`] for which the section's schedules were compiled.
    #[serde(default)]
    pub links: Option<Links>,
    /// The algorithms that calls can ask for by name, each with the collective that it computes.
    pub algorithms: Vec<(String, Collective)>,
    pub cases: Vec<Case>,
    pub schedules: Vec<S>,
}

/// Returns the links between the ranks if some pair of ranks has no link, and otherwise `None`.
pub fn links(target: &Target) -> Option<Links> {
    target.gaps().map(|wiring| wiring.allowed(&target.domains))
}

impl<S> Section<S> {
    pub fn with_schedules<T>(&self, schedules: Vec<T>) -> Section<T> {
        Section {
            shape: self.shape.clone(),
            links: self.links.clone(),
            algorithms: self.algorithms.clone(),
            cases: self.cases.clone(),
            schedules,
        }
    }
}

/// The choices for calls that differ only in size.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub key: CaseKey,
    /// The root for which the choices were made. The case also serves every root into which a
    /// renumbering of the ranks can turn this one.
    pub root: Option<Rank>,
    /// Each choice with the smallest size to which it applies, in ascending order of size.
    pub launches: Vec<(u64, Launch)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CaseKey {
    pub kind: Option<Kind>,
    pub algorithm: Option<String>,
    pub data_type: DataType,
    pub operator: Operator,
    pub registered: Registered,
    pub in_place: bool,
    /// Whether the calls must use the same order of reduction at every size.
    pub invariant: bool,
}

impl CaseKey {
    pub fn of(query: &Query) -> Self {
        let Query { kind, data_type, operator, registered, in_place, .. } = *query;
        let algorithm = query.algorithm.map(String::from);
        let invariant = query.reduction_order.is_some();
        Self { kind, algorithm, data_type, operator, registered, in_place, invariant }
    }

    /// Whether the calls only copy data, in which case the choices suit elements of any type.
    pub fn only_copies(&self) -> bool {
        self.kind.is_some_and(|kind| !kind.reduces())
    }
}

/// An index into [`Section::schedules`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScheduleId(pub usize);

/// The stored form of a [`crate::Choice`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Launch {
    pub schedule: ScheduleId,
    pub engine: Engine,
    pub blocks: u32,
    pub threads: u32,
    pub slice_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoredSchedule {
    pub variant: Variant,
    /// The schedule's root, if its collective has one.
    pub root: Option<Rank>,
    /// The limit on each rank's lanes with which the schedule was compiled.
    pub lanes: u32,
    /// The most lanes that any rank actually has.
    pub widest: u32,
    /// Whether the ranks cannot be renumbered. See [`hocket_plan::Schedule::is_tied_to_ranks`].
    pub is_tied: bool,
    /// Whether the schedule either reduces in the order of the invariant mode, or does not reduce.
    pub is_invariant: bool,
    pub preamble: Span,
    /// The span of a blob that lists the span of each part, encoded by [`Span::to_bytes`].
    pub directory: Span,
}

/// The choices in a [`Recipe`], except for the root and the number of lanes. The rest of a recipe
/// follows from the hardware.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Variant {
    pub algorithm: String,
    pub is_built_in: bool,
    pub protocol: Protocol,
    pub direction: Option<Direction>,
    #[serde(default)]
    pub is_pipelined: bool,
    pub registered: Registered,
    pub in_place: bool,
    pub nic_reach: NicReach,
}

impl Variant {
    pub fn of(Recipe { algorithm, is_built_in, target }: &Recipe) -> Self {
        Self {
            algorithm: algorithm.clone(),
            is_built_in: *is_built_in,
            protocol: target.protocol,
            direction: target.direction,
            is_pipelined: target.is_pipelined,
            registered: target.registered,
            in_place: target.in_place,
            nic_reach: target.nic_reach,
        }
    }

    pub fn recipe(&self, hardware: &Hardware, root: Rank, lanes: u32) -> Recipe {
        let mut target = hardware.target();
        (target.root, target.lanes, target.nic_reach) = (root, lanes, self.nic_reach);
        (target.protocol, target.direction) = (self.protocol, self.direction);
        (target.registered, target.in_place) = (self.registered, self.in_place);
        target.is_pipelined = self.is_pipelined;
        Recipe { algorithm: self.algorithm.clone(), is_built_in: self.is_built_in, target }
    }
}
