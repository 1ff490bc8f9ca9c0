//! The choices that a call or a communicator can force, and the rules for combining them.

mod filter;

use std::time::Duration;

use hocket_plan::abi::{MAX_THREADS, MIN_THREADS, is_block_size};
use hocket_plan::table::Pick;
use hocket_plan::{Direction, Engine, Protocol};

use crate::error::{Result, usage};
pub use filter::{Family, Filter};
use hocket_topology::Hardware;

/// The choices that a call can force.
///
/// All ranks must force the same choices, except that their timeouts may differ. The call fails if
/// a forced choice cannot be honoured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Tuning {
    /// The protocol within a domain. A network always carries the data without flags.
    pub protocol: Option<Protocol>,
    /// The direction of those bulk transfers for which the algorithm gives no hint.
    pub direction: Option<Direction>,
    /// Whether the algorithm's phases get lanes of their own, so that they overlap.
    pub pipeline: Option<bool>,
    /// The engine that performs copies.
    pub engine: Option<Engine>,
    /// Whether to prefer [`Engine::Copy`] where the schedule and the other choices allow it.
    pub zero_sm: Option<bool>,
    /// The minimum number of thread blocks in a kernel. It applies only if a chunk is large enough
    /// to give each block 16 bytes.
    pub min_blocks: Option<u32>,
    /// The most thread blocks that the call may use on a rank.
    pub max_blocks: Option<u32>,
    /// The exact number of thread blocks. It acts as both the minimum and the maximum.
    pub blocks: Option<u32>,
    /// The number of blocks in a thread-block cluster: 1, 2, 4 or 8. More than one block needs
    /// Hopper or a later GPU.
    pub cluster: Option<u32>,
    /// The number of threads in a block on a GPU. It must be a multiple of 32 from 256 to 512.
    pub threads: Option<u32>,
    /// The maximum size of a slice, which is the part of a chunk that one block handles in one
    /// tile. The value is rounded up to a multiple of 16 bytes, or from 1 KiB upwards to a multiple
    /// of 128 bytes.
    pub slice_bytes: Option<u64>,
    /// How long a single wait may last. This overrides [`crate::Config::timeout`], and
    /// [`Duration::MAX`] means that there is no limit.
    pub timeout: Option<Duration>,
    /// The families of algorithms that may be selected for a call that does not name an algorithm.
    pub filter: Option<Filter>,
    /// Whether the call records a timeline of its steps.
    pub(crate) is_timed: bool,
}

impl Tuning {
    /// Fills each unset field from `outer`, which has the lower priority.
    ///
    /// A value from `outer` is dropped or clamped if it would override a related field of `self`.
    /// For example, the engine of `outer` is dropped if `self` sets `zero_sm`, and the block counts
    /// of `outer` are clamped to the bounds that `self` sets.
    #[inline]
    pub(crate) fn or(self, outer: Self) -> Self {
        let (least, most) = (self.least_blocks(), self.most_blocks());
        let of_kernel = |value: Option<u32>| value.filter(|_| self.engine != Some(Engine::Copy));
        Self {
            protocol: self.protocol.or(outer.protocol),
            direction: self.direction.or(outer.direction),
            pipeline: self.pipeline.or(outer.pipeline),
            engine: self.engine.or(outer.engine.filter(|_| self.zero_sm.is_none())),
            zero_sm: self.zero_sm.or(outer.zero_sm),
            min_blocks: self.min_blocks.or(outer.min_blocks.map(|min| min.min(most))),
            max_blocks: self.max_blocks.or(outer.max_blocks.map(|max| max.max(least))),
            blocks: self.blocks.or(of_kernel(outer.blocks).map(|own| own.max(least).min(most))),
            cluster: self.cluster.or(of_kernel(outer.cluster)),
            threads: self.threads.or(of_kernel(outer.threads)),
            slice_bytes: self.slice_bytes.or(outer.slice_bytes),
            timeout: self.timeout.or(outer.timeout),
            filter: self.filter.or(outer.filter),
            is_timed: self.is_timed,
        }
    }

    /// Fills each unset field from a table's row. A value from the row is skipped if it conflicts
    /// with the hardware or with the choices made so far.
    pub fn over(self, pick: &Pick, hardware: &Hardware) -> Self {
        let Pick { protocol, direction, engine, blocks, threads, slice: slice_bytes, .. } = *pick;
        let protocol = protocol.or((direction == Some(Direction::Pull)).then_some(Protocol::Bulk));
        let none = Self::default();
        let one_by_one = [
            Self { protocol, ..none },
            Self { direction, ..none },
            Self { pipeline: pick.pipeline, ..none },
            Self { engine, ..none },
            Self { blocks, ..none },
            Self { threads, ..none },
            Self { slice_bytes, ..none },
        ];
        one_by_one.into_iter().fold(self, |so_far, next| {
            Some(so_far.or(next)).filter(|both| both.budget(hardware).is_ok()).unwrap_or(so_far)
        })
    }

    /// Whether a multicast switch may take part in the call.
    pub fn allows_switch(&self) -> bool {
        self.filter.is_none_or(Filter::allows_switch)
    }

    /// Returns the forced minimum number of blocks, or zero if no minimum is forced.
    pub(crate) fn least_blocks(&self) -> u32 {
        self.blocks.max(self.min_blocks).unwrap_or(0)
    }

    pub(crate) fn most_blocks(&self) -> u32 {
        self.blocks.unwrap_or(u32::MAX).min(self.max_blocks.unwrap_or(u32::MAX))
    }

    /// Checks that the choices are valid on `hardware`, and returns the maximum number of blocks
    /// that a call may use.
    pub fn budget(&self, hardware: &Hardware) -> Result<u32> {
        let (least, most) = (self.least_blocks(), self.most_blocks().min(hardware.blocks));
        if most == 0 {
            return usage("a call needs at least one block");
        }
        if least > most {
            return usage(format!("this call can use at most {most} blocks, not {least}"));
        }
        if !self.threads.is_none_or(is_block_size) {
            return usage(format!(
                "a block has {MIN_THREADS} to {MAX_THREADS} threads, in steps of 32"
            ));
        }
        if !matches!(self.cluster, None | Some(1 | 2 | 4 | 8)) {
            return usage("a cluster has 1, 2, 4 or 8 blocks");
        }
        self.contradiction(hardware).map_or(Ok(most), usage)
    }

    /// If no schedule could satisfy all these choices on `hardware`, returns the reason.
    pub(crate) fn contradiction(&self, hardware: &Hardware) -> Option<&'static str> {
        let has_flags = self.protocol.is_some_and(|protocol| protocol != Protocol::Bulk);
        let shapes_kernel = self.blocks.or(self.threads).is_some() || self.cluster > Some(1);
        match self.engine {
            Some(Engine::Copy) if shapes_kernel => {
                Some("the copy engines have no blocks, threads or clusters")
            }
            Some(Engine::Copy | Engine::Tma) if has_flags => {
                Some("only a kernel's threads can move packets or lines")
            }
            Some(Engine::Tma) if !hardware.has_tma => {
                Some("the tma engine needs GPUs of compute capability 9 to 11")
            }
            _ if has_flags && self.direction == Some(Direction::Pull) => {
                Some("packets and lines are always pushed")
            }
            _ if self.threads.is_some() && hardware.gpus == 0 => {
                Some("a block on the CPU has one thread")
            }
            _ => None,
        }
    }
}
