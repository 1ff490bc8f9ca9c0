//! Starts one collective.

use hocket_plan::abi::{
    CollectiveLaunch, FusedLaunch, ListLaunch, Segment, Tensor, VECTOR_BYTES, Work,
};
use hocket_plan::{Lengths, NicReach};

use super::copy_engine::CopyEngines;
use super::kernel::launch_kernel;
use crate::device::LaunchAttributes;
use crate::error::Result;
use crate::health::Monitor;
use crate::plans::{Loaded, Plan};
use crate::resources::Resources;

/// Starts a communicator's collectives.
#[derive(Default)]
pub struct Launcher {
    copy_engines: CopyEngines,
}

impl Launcher {
    /// Does the same as [`Self::start`] for a fused call.
    ///
    /// # Safety
    /// The plan made `work` for these segments, whose buffers have not been dropped since.
    pub unsafe fn start_fused(
        &mut self,
        resources: &Resources,
        monitor: Monitor,
        plan: &Plan,
        work: Work,
        segments: &[Segment],
    ) -> Result<()> {
        let Loaded { program, code, .. } = plan.loaded();
        resources.log().add_collectives(program.collective.kind(), segments.len());
        let code = code.as_ref().expect("a fused call has a kernel");
        let table = code.table_address(resources.device(), program)?;
        let mut launch = FusedLaunch::new(Work { table, ..work }, segments);
        let attributes = attributes(plan, segments.iter().all(Segment::is_aligned));
        // SAFETY: as in `start`.
        unsafe { launch_kernel(resources, &code.kernel, &mut launch, attributes, &program.peers) }?;
        monitor.check_calls()
    }

    /// Queues a call on a GPU, or runs it to its end on the CPU.
    ///
    /// # Safety
    /// The plan filled in `parameters`, and the buffers of that call have not been dropped since.
    #[inline]
    pub unsafe fn start(
        &mut self,
        resources: &Resources,
        monitor: Monitor,
        plan: &Plan,
        parameters: &mut CollectiveLaunch,
        tensors: &[Tensor],
    ) -> Result<()> {
        let work = &mut parameters.work;
        let Loaded { program, code, .. } = plan.loaded();
        resources.log().add_collectives(program.collective.kind(), 1);
        let Some(code) = code else {
            // SAFETY: the caller's promise.
            unsafe { self.copy_engines.start(resources, program, work) }?;
            return monitor.check_calls();
        };
        work.table = code.table_address(resources.device(), program)?;
        let is_aligned = match program.demands.is_some() || program.lengths == Lengths::Uneven {
            true => parameters.typed.is_aligned != 0,
            false => (work.input | work.output | work.part_bytes).is_multiple_of(VECTOR_BYTES),
        };
        let attributes = attributes(plan, is_aligned);
        let bytes = |parts| u64::from(parts) * work.part_bytes;
        let buffers = [
            (work.input, bytes(program.collective.input_parts())),
            (work.output, bytes(program.collective.output_parts())),
        ];
        // SAFETY: the program is verified, its buffers have the lengths that its collective needs,
        // the slicing fits the workspace, and device memory is freed only after the calls queued
        // before. Only the CPU's network borrows buffers, and there a launch ends before it
        // returns.
        unsafe {
            let mut launch = || {
                let (kernel, peers) = (&code.kernel, &program.peers);
                if program.shape.typing().is_some_and(|typing| typing.has_lists) {
                    let mut all =
                        ListLaunch { launch: *parameters, ..bytemuck::Zeroable::zeroed() };
                    all.tensors[..tensors.len()].copy_from_slice(tensors);
                    launch_kernel(resources, kernel, &mut all, attributes, peers)?;
                } else {
                    launch_kernel(resources, kernel, parameters, attributes, peers)?;
                }
                // A failure is reported while the network still has the buffers. Otherwise the
                // network's complaint about them could be taken for the cause.
                monitor.check_calls()
            };
            match resources.gin().filter(|_| program.nic_reach == NicReach::OwnBuffers) {
                Some(gin) => gin.borrowing(buffers, launch),
                None => launch(),
            }
        }
    }
}

fn attributes(plan: &Plan, is_aligned: bool) -> LaunchAttributes {
    let (threads, cluster) = (plan.choice().threads, plan.cluster());
    LaunchAttributes { threads, cluster, is_aligned, is_on_side: false }
}
