//! The description from which a kernel is compiled.

use std::mem::offset_of;

use super::{
    CollectiveLaunch, CountsLaunch, Fan, Format, FusedLaunch, KernelShape, ListLaunch, MoveShape,
    Posting, ProbeLaunch, RoutingLaunch, SignalLaunch, TransferLaunch, Work,
};
use crate::{DataType, Operator, Sides};

/// What a kernel is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KernelKind {
    /// The kernel runs the programs of one shape, on one data type and with one operator.
    Specialised,
    /// The kernel runs any program without types, and reads the data type and the operator from its
    /// [`Work`]. Its results have the same bits as a specialised kernel's.
    General,
    /// The kernel runs the sends and receives of a group call.
    Transfers,
    /// The kernel tries the paths between ranks at set-up.
    Probe,
    /// The kernel makes the tables of a routing.
    Routing,
    /// The kernel fills the table of counts of an uneven call.
    Counts,
    /// The kernel makes a one-sided put, signal or wait.
    Signals,
}

/// Everything that a kernel is compiled from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelSpec {
    /// What the kernel is for.
    pub kind: KernelKind,
    /// The shape of the programs that the kernel runs.
    pub shape: KernelShape,
    /// The type of the elements. A kernel that is not specialised addresses bytes.
    pub data_type: DataType,
    /// The operator that reduces the elements.
    pub operator: Operator,
    /// Whether the kernel's aligned [entry point](entry_point) copies with [`crate::Engine::Tma`].
    pub uses_tma: bool,
    /// Whether the kernel uses the NVLink switch for the moves that allow it.
    pub uses_multicast: bool,
    /// Whether the kernel is for calls that pass several tiles through the scratch. Such a kernel
    /// keeps the scratch in the cache, and prepares each tile during the one before. That would
    /// only delay a short call.
    pub is_long: bool,
    /// Whether the kernel records a [`super::Timing`] for each stage.
    pub is_timed: bool,
    /// Whether the kernel takes a [`FusedLaunch`]. The general kernel runs other calls too.
    pub has_segments: bool,
    /// Whether the kernel runs [uneven](crate::Lengths) calls. The general kernel runs other calls
    /// too.
    pub is_uneven: bool,
    /// Who hands the kernel's requests to the NIC.
    pub posting: Posting,
}

impl KernelSpec {
    /// Describes a specialised kernel for short calls, without TMA, multicast or timing.
    pub fn new(shape: KernelShape, data_type: DataType, operator: Operator) -> Self {
        Self {
            kind: KernelKind::Specialised,
            shape,
            data_type,
            operator,
            uses_tma: false,
            uses_multicast: false,
            is_long: false,
            is_timed: false,
            has_segments: false,
            is_uneven: false,
            posting: Posting::Proxy,
        }
    }

    /// Describes the [general](KernelKind::General) kernel. There is only one such kernel for
    /// each [`Posting`], so a process that has loaded it for one communicator need not load
    /// anything for the next.
    pub fn general() -> Self {
        let any = |format, from, to| MoveShape {
            format,
            sources: Fan::Many,
            destinations: Fan::Many,
            multicast: Sides { from, to },
            routine: None,
        };
        let shapes = [
            MoveShape { destinations: Fan::Many, ..MoveShape::copy(Format::Bare, false) },
            any(Format::Bare, false, false),
            any(Format::Bare, false, true),
            any(Format::Bare, true, false),
            any(Format::Bare, true, true),
            any(Format::Packets, false, false),
            any(Format::Lines, false, false),
        ];
        let spec = Self::new(KernelShape::looping_over(shapes), DataType::U8, Operator::Sum);
        Self {
            kind: KernelKind::General,
            uses_multicast: true,
            is_timed: true,
            has_segments: true,
            is_uneven: true,
            ..spec
        }
    }

    /// Describes the one kernel that runs all [sends and receives](KernelKind::Transfers).
    pub fn transfers() -> Self {
        let shape = KernelShape::looping_over(TransferLaunch::shapes());
        Self { kind: KernelKind::Transfers, ..Self::new(shape, DataType::U8, Operator::Sum) }
    }

    /// Describes the [probe](KernelKind::Probe).
    pub fn probe() -> Self {
        let spec = Self::new(KernelShape::looping_over([]), DataType::U32, Operator::Sum);
        Self { kind: KernelKind::Probe, ..spec }
    }

    /// Describes the [routing kernel](KernelKind::Routing).
    pub fn routing() -> Self {
        Self { kind: KernelKind::Routing, ..Self::probe() }
    }

    /// Describes the [counts kernel](KernelKind::Counts).
    pub fn counts() -> Self {
        Self { kind: KernelKind::Counts, ..Self::probe() }
    }

    /// Describes the [signal kernel](KernelKind::Signals).
    pub fn signals() -> Self {
        Self { kind: KernelKind::Signals, ..Self::probe() }
    }

    /// Whether a launch has to wait until this kernel is loaded, although a job may already be
    /// running when it is first needed. The general kernel cannot take its place.
    pub fn is_awaited(&self) -> bool {
        self.kind == KernelKind::Routing || self.shape.typing().is_some()
    }

    /// Returns the size of the argument that a launch has to pass to the kernel.
    pub fn parameter_bytes(&self) -> u32 {
        let needs_all = self.shape.uses_network() || self.uses_multicast || self.is_timed;
        (match self.kind {
            KernelKind::Transfers => size_of::<TransferLaunch>(),
            KernelKind::Probe => size_of::<ProbeLaunch>(),
            KernelKind::Routing => size_of::<RoutingLaunch>(),
            KernelKind::Counts => size_of::<CountsLaunch>(),
            KernelKind::Signals => size_of::<SignalLaunch>(),
            _ if self.has_segments => size_of::<FusedLaunch>(),
            _ if self.shape.typing().is_some_and(|it| it.has_lists) => size_of::<ListLaunch>(),
            _ if self.shape.is_routed() => size_of::<CollectiveLaunch>(),
            _ if self.shape.typing().is_some() => offset_of!(CollectiveLaunch, typed.routing),
            _ if needs_all || self.is_uneven => size_of::<Work>(),
            _ => offset_of!(Work, network),
        }) as u32
    }
}

/// Returns the number by which a [`Work`] tells the general kernel the data type and the operator.
pub fn reduction_code(data_type: DataType, operator: Operator) -> u32 {
    (data_type as u32) << 8 | operator as u32
}

/// Returns the name of one of the two entry points in a kernel's GPU module.
///
/// The aligned entry point has less code, but the buffers' addresses and the parts' lengths must be
/// multiples of [`super::VECTOR_BYTES`]. The ranks of one call may use different entry points.
pub fn entry_point(is_aligned: bool) -> &'static str {
    if is_aligned { "hocket_aligned" } else { "hocket" }
}
