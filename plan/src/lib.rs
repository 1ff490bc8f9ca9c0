//! The definitions that all stages of Hocket share: the collectives, the [`Trace`] that a program
//! expands to, the [`Schedule`] with its verifier, and the [interface](abi) between the runtime and
//! its kernels. `docs/glossary.md` defines the terms that this crate uses.
//!
//! This crate depends on no other part of Hocket and does no I/O.

pub mod abi;
mod capability;
mod collective;
mod constant;
mod costs;
mod defaults;
mod difference;
mod digest;
pub mod effort;
mod element;
mod experts;
mod formula;
mod ids;
mod limits;
mod memory;
mod name_filter;
mod numerics;
mod origin;
mod part;
mod partition;
mod presence;
mod protocol;
mod rings;
mod schedule;
mod shape;
mod signature;
mod sizes;
mod stored;
mod sum;
mod symmetry;
pub mod table;
mod target;
mod terms;
mod trace;
mod uneven;
mod verify;
mod wiring;

pub use capability::Capability;
pub use collective::{Collective, Custom, Definition, Kind};
pub use constant::Constant;
pub use costs::Costs;
pub use element::Element;
pub use experts::{Experts, MAX_CHOICES, MAX_DIRECTLY_ROUTED_RANKS, RowFor};
pub use formula::{Application, Formula, MAX_NODES, MAX_ROW_REDUCTIONS, Node, Primitive};
pub use ids::{BufferId, FormulaId, LaneId, NodeId, OriginId, Rank, StepId, WriteId};
pub use limits::{MAX_AVERAGED_TERMS, MAX_LANES, MAX_RANKS};
pub use memory::{Area, NicReach, Place, Registered, Scratch};
pub use name_filter::NameFilter;
pub use numerics::{DataType, Encoding, Float, Operator};
pub use origin::{Fused, Origin};
pub use part::{Part, Preamble};
pub use partition::Partition;
pub use presence::{Presence, RankRange, StepPresence};
pub use protocol::{Direction, Engine, Protocol};
pub use schedule::{Function, Lane, Move, Schedule, Sides, Signal, SignalKind, Step, Wait};
pub use shape::{Renumbering, Shape};
pub use signature::{Argument, Layout, Located, MAX_ARGUMENTS, MAX_OPERANDS, Operand, Signature};
pub use sizes::Sizes;
pub use stored::FormatError;
pub use sum::{CountOverflow, Sum, Term};
pub use symmetry::{Action, Axis, AxisSet, Digit, Digits, Families, Image, Shift, Symmetry};
pub use target::Target;
pub use terms::Terms;
pub use trace::{Cell, Hints, MAX_CELLS, Operation, Read, TooLarge, Trace};
pub use uneven::{CountNumbers, Lengths};
pub use verify::{
    Finding, NotInvariant, Precision, Proof, ReductionOrder, Rejection, Roundings, Verified, verify,
};
pub use wiring::{Links, Wire, Wiring};
