//! What the checker remembers about an instruction or an operation that accessed memory.

use std::cell::OnceCell;
use std::rc::Rc;

use hocket_virtual_protocol::{GpuId, ProcessId};

use super::stamp::{OperationId, Stamp, Time, TimelineId, Unit};
use super::view::View;
use crate::ptx::{Kernel, Scope, WARP_SIZE};

/// A kernel launch, a copy or a NIC's transfer.
pub struct Operation {
    pub id: OperationId,
    pub timeline: TimelineId,
    pub process: ProcessId,
    pub gpu: GpuId,
    pub origin: Origin,
}

pub enum Origin {
    Kernel {
        kernel: Rc<Kernel>,
        cluster: u32,
        source: OnceCell<Option<Rc<SourceMap>>>,
    },
    /// A transfer of a NIC.
    Nic,
    /// Anything else, in words such as "a copy".
    Other(&'static str),
}

/// Which rank runs a table, and which line of the algorithm each entry of the table comes from.
pub struct SourceMap {
    pub rank: u32,
    pub lines: Vec<Option<String>>,
}

impl Operation {
    pub fn stamp(&self, block: u32, unit: Unit, time: Time) -> Stamp {
        Stamp { timeline: self.timeline, operation: self.id, block, unit, time }
    }
}

/// Where in a kernel a thread is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Site {
    pub pc: u32,
    /// The entry of the table, if the thread has passed a source mark.
    pub entry: Option<u32>,
}

/// Tells apart the virtual addresses at which one process can reach the same memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Alias(pub u16);

impl Alias {
    pub const MULTICAST: Self = Self(u16::MAX);
    /// The cache of `ld.global.nc` behaves like an alias of its own.
    pub const NON_COHERENT: Self = Self(u16::MAX - 1);
}

/// What a strong write tells a thread that reads it.
#[derive(Clone, Default)]
pub struct Message {
    /// For each [`Scope`], what the writer has released to the readers within that scope.
    pub released: [Option<Rc<View>>; 4],
    /// What the writer's block knew at its last barrier.
    pub at_barrier: Option<Rc<View>>,
}

/// One execution of a memory instruction by a warp, or one access by another kind of operation.
pub struct Event {
    pub operation: Rc<Operation>,
    pub stamp: Stamp,
    pub site: Site,
    pub is_write: bool,
    /// The scope of a strong access.
    pub scope: Option<Scope>,
    /// For a thread's access, the bytes of one element and of the whole vector. Otherwise zeros.
    pub element_bytes: u32,
    pub bytes: u32,
    pub message: Option<Box<Message>>,
}

impl Event {
    /// A weak access by an operation that is not a kernel.
    pub fn of_operation(operation: &Rc<Operation>, time: Time, is_write: bool) -> Self {
        Self {
            stamp: operation.stamp(0, Unit::Block, time),
            operation: operation.clone(),
            site: Site::default(),
            is_write,
            scope: None,
            element_bytes: 0,
            bytes: 0,
            message: None,
        }
    }

    /// The narrowest scope that includes the threads of both events.
    pub fn relation(&self, other: &Self) -> Scope {
        let (own, theirs) = (&self.operation, &other.operation);
        let blocks = [self.stamp.block, other.stamp.block];
        match (&own.origin, &theirs.origin) {
            (Origin::Kernel { cluster, .. }, _) if own.id == theirs.id => match blocks {
                [a, b] if a == b => Scope::Block,
                [a, b] if a / cluster == b / cluster => Scope::Cluster,
                _ => Scope::Gpu,
            },
            (Origin::Kernel { .. }, Origin::Kernel { .. }) if own.gpu == theirs.gpu => Scope::Gpu,
            _ => Scope::System,
        }
    }

    /// Whether both are strong, have the same size, and have scopes that include each other.
    pub fn is_strong_with(&self, other: &Self) -> bool {
        let sizes = [self.element_bytes, other.element_bytes];
        self.scope.min(other.scope).is_some_and(|scope| scope >= self.relation(other))
            && (sizes[0] == sizes[1] || sizes.contains(&0))
    }

    /// Says in words who made the access. `lanes` are the threads of the warp that took part.
    pub fn describe(&self, lanes: u32) -> String {
        let gpu = self.operation.gpu;
        let (kernel, source) = match &self.operation.origin {
            Origin::Nic => return format!("a transfer of the NIC of GPU {gpu}"),
            Origin::Other(what) => return format!("{what} of GPU {gpu}"),
            Origin::Kernel { kernel, source, .. } => {
                (kernel, source.get().and_then(Option::as_ref))
            }
        };
        let rank = source.map_or(String::new(), |source| format!("rank {} on ", source.rank));
        let line =
            source.zip(self.site.entry).and_then(|(it, at)| it.lines.get(at as usize)?.as_ref());
        let line = line.map_or(String::new(), |line| format!(", at {line}"));
        let thread = u32::from(self.stamp.unit.warp()) * WARP_SIZE as u32 + lanes.trailing_zeros();
        let (text, number) = kernel.quote(self.site.pc);
        format!(
            "{rank}GPU {gpu}{line}: `{text}` (block {}, thread {thread}, line {number} of the PTX)",
            self.stamp.block
        )
    }
}
