//! Answers the questions about an entry point that are decided at compile time. Nothing here emits
//! code.

use std::collections::BTreeSet;

use hocket_plan::abi::{Format, KernelKind, KernelShape, KernelSpec, MoveShape};
use hocket_plan::{DataType, Operator, Registered};

/// The specification of a kernel, and which of its entry points is being emitted.
#[derive(Clone, Copy)]
pub struct Variant<'k> {
    spec: &'k KernelSpec,
    is_aligned: bool,
}

impl<'k> Variant<'k> {
    pub fn new(spec: &'k KernelSpec, is_aligned: bool) -> Self {
        Self { spec, is_aligned }
    }

    /// Whether the addresses and lengths of all places are multiples of the vector size.
    pub fn is_aligned(self) -> bool {
        self.is_aligned
    }

    /// The variant that emits code for aligned places.
    pub fn aligned(self) -> Self {
        Self { is_aligned: true, ..self }
    }

    pub fn spec(self) -> &'k KernelSpec {
        self.spec
    }

    pub fn is_long(self) -> bool {
        self.spec.is_long
    }

    pub fn kind(self) -> KernelKind {
        self.spec.kind
    }

    pub fn is_general(self) -> bool {
        self.spec.kind == KernelKind::General
    }

    /// Whether the kernel runs a schedule from a table. The transfer kernel does not.
    pub fn has_table(self) -> bool {
        self.spec.kind != KernelKind::Transfers
    }

    pub fn shape(self) -> &'k KernelShape {
        &self.spec.shape
    }

    /// Whether the program is typed, and its calls give the length of a row.
    pub fn has_rows(self) -> bool {
        self.spec.shape.typing().is_some_and(|typing| typing.has_rows)
    }

    pub fn is_routed(self) -> bool {
        self.spec.shape.is_routed()
    }

    /// The routed operands that peers address.
    pub fn registered_routed(self) -> Registered {
        self.spec.shape.typing().map_or(Registered::NEITHER, |typing| typing.registered)
    }

    pub fn move_shapes(self) -> BTreeSet<MoveShape> {
        self.spec.shape.moves()
    }

    /// Whether the stages are compiled in. Otherwise a loop reads them from the table.
    pub fn is_unrolled(self) -> bool {
        self.spec.shape.is_unrolled()
    }

    pub fn uses_multicast(self) -> bool {
        self.spec.uses_multicast
    }

    pub fn is_timed(self) -> bool {
        self.spec.is_timed
    }

    pub fn operator(self) -> Operator {
        self.spec.operator
    }

    pub fn reduction(self) -> (DataType, Operator) {
        (self.spec.data_type, self.spec.operator)
    }

    pub fn element_bytes(self) -> u32 {
        self.spec.data_type.bytes() as u32
    }

    /// Whether moves of this shape do arithmetic on their data.
    pub fn computes(self, shape: MoveShape) -> bool {
        shape.reduces() || self.spec.operator == Operator::PreMulSum
    }

    /// Whether moves of this shape only copy bytes between bare places.
    pub fn is_copy(self, shape: MoveShape) -> bool {
        shape.format == Format::Bare && !self.computes(shape)
    }
}
