//! Decides which consecutive calls of a group run as one launch.
//!
//! All ranks have to decide alike, so only what they agree on counts. In particular, it makes no
//! difference whether calls share memory. The kernel then
//! [orders](hocket_plan::abi::Work::is_ordered) them.

use hocket_plan::{Engine, Kind, NicReach, Operator, Registered};

use super::key::CallKey;
use super::operands::Operands;
use crate::calls::View;
use crate::resources::Resources;

/// A longer call gains little by sharing a launch, and may gain more from its windows.
const MAX_FUSED_BYTES: u64 = 1 << 20;

/// What consecutive calls must have in common to be fused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FusionKey(CallKey);

/// What fusing needs to know about one call.
#[derive(Clone, Copy)]
pub struct Fusible {
    /// The addresses of the input and the output.
    pub(super) addresses: [u64; 2],
    pub(super) part_bytes: u32,
    /// The size of the larger buffer.
    pub(super) bytes: u64,
}

impl Fusible {
    /// Returns `None` for a call that is never fused.
    #[inline]
    pub(super) fn new(
        resources: &Resources,
        key: CallKey,
        operands: &Operands,
    ) -> Option<(FusionKey, Self)> {
        let (hardware, tuning) = (resources.hardware(), key.tuning);
        let address = |view: &Option<View>| view.as_ref().map_or(0, View::address);
        let is_excluded = key.bytes > MAX_FUSED_BYTES
            || key.kind == Some(Kind::Barrier)
            // Each call has a factor of its own.
            || key.operator == Operator::PreMulSum
            || tuning.engine.is_some_and(|engine| engine != Engine::Threads)
            || tuning.zero_sm == Some(true)
            || tuning.cluster > Some(1)
            // Such a network borrows the buffers of one call at a time.
            || hardware.nic_reach == NicReach::OwnBuffers && !hardware.domains.is_whole()
            // The operands of a signature are not among the views.
            || operands.input.is_none() && operands.output.is_none();
        // Segments count as plain buffers, even if they are in windows.
        let plain = CallKey {
            bytes: 0,
            registered: Registered::NEITHER,
            in_place: true,
            is_multicast: hardware.has_multicast && tuning.allows_switch(),
            is_fused: true,
            ..key
        };
        let own = Self {
            addresses: [address(&operands.input), address(&operands.output)],
            part_bytes: operands.part_bytes as u32,
            bytes: key.bytes,
        };
        (!is_excluded).then_some((FusionKey(plain), own))
    }
}

/// Returns the key of the plan for some calls, and the most blocks that their launch may have.
///
/// Each block takes at least one call at a time. So the plan is that for a call as long as the
/// calls that run at the same time.
pub(super) fn plan_key(
    resources: &Resources,
    FusionKey(key): FusionKey,
    calls: &[Fusible],
) -> Option<(CallKey, u32)> {
    let hardware = resources.hardware();
    // A rank on the CPU has one thread, however many blocks it is given.
    let blocks = if hardware.gpus == 0 { 1 } else { key.tuning.budget(hardware).ok()? };
    let (total, tiles) =
        (calls.iter().map(|it| it.bytes).sum::<u64>(), calls.len().div_ceil(blocks as usize));
    Some((CallKey { bytes: (total / tiles as u64).next_power_of_two(), ..key }, blocks))
}
