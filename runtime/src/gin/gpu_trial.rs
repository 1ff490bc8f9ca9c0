//! Makes a [trial](super::trial)'s transfers with a kernel that posts to the NIC by itself.
//!
//! On some machines a GPU's stores to a NIC are silently lost. The proxies work there, so only a
//! kernel can find that out.

use std::time::Duration;

use hocket_network::GpuQueue;
use hocket_plan::Rank;
use hocket_plan::abi::{Descriptor, KernelSpec, Ring, SignalLaunch, Work, Workspace};

use super::trial::Sender;
use super::{Gin, Put};
use crate::device::{Kernel, Launch, LaunchAttributes, RankDevice, SharedStatus};
use crate::error::{Error, Result};
use crate::resources::Inputs;
use crate::team::Team;

/// The proxies have just made the same transfers, so the network is known to answer.
const DEADLINE: Duration = Duration::from_secs(2);
const REMEDY: &str = "the GPU's doorbells seem not to reach the NIC; load NVIDIA's driver with \
                      NVreg_RegistryDwords=\"PeerMappingOverride=1;\", and check that ACS and the \
                      IOMMU let the GPU write to the NIC";

pub struct GpuTrial<'a> {
    team: &'a Team,
    device: &'a RankDevice,
    kernel: Kernel,
}

impl<'a> GpuTrial<'a> {
    pub fn new(
        team: &'a Team,
        device: &'a RankDevice,
        inputs: &Inputs,
        gin: &mut Gin,
        receivers: &[Rank],
    ) -> Result<Self> {
        let prepare = || {
            gin.bypass_proxies(device, team.group(), receivers)?;
            let spec = KernelSpec { posting: gin.posting(), ..KernelSpec::signals() };
            device.load(&inputs.programs, &spec, inputs.config.kernels)
        };
        // Whatever is wrong here, the proxies may still work.
        let kernel = team.group().pausing_timeouts(prepare);
        Ok(Self { team, device, kernel: kernel.map_err(|why| Error::System(why.to_string()))? })
    }
}

impl Sender for GpuTrial<'_> {
    fn send(&self, gin: &Gin, context: usize, put: Put) -> Result<()> {
        let Self { team, device, kernel } = self;
        // A kernel that gives up marks its workspace and its status, so it gets its own.
        let workspace = device.allocate_in_host(Workspace::PROGRESS + 8)?;
        let status = SharedStatus::new(&***device, 0)?;
        let (timeout_ns, counter) =
            (DEADLINE.as_nanos() as u64, workspace.address + Workspace::PROGRESS);
        let work = Work {
            workspace: workspace.address,
            status: status.address(),
            timeout_ns,
            blocks: 1,
            ..Work::default()
        };
        let work = gin.add_to(work, 0);
        let mut launch = SignalLaunch {
            work: Work { rings: work.rings + context as u64 * Ring::BYTES, ..work },
            put: put.descriptors().next().expect("the pattern is not empty"),
            word: Descriptor::remote(put.peer, put.to.1 + put.bytes),
            counter,
            count: 1,
            is_remote: 1,
            ..SignalLaunch::default()
        };
        let launch = Launch {
            kernel,
            parameters: bytemuck::cast_slice_mut(std::slice::from_mut(&mut launch)),
            attributes: LaunchAttributes { threads: 32, cluster: 1, ..Default::default() },
            peers: &[],
            team,
            workspace: &workspace,
            network: None,
        };
        // SAFETY: all the memory outlives the kernel, which is awaited here.
        unsafe { device.launch(launch) }.and_then(|()| device.synchronize())?;
        if status.failure().is_none() {
            return Ok(());
        }
        let failure = gin.proxies.lock(context).gpu_watch.ask(GpuQueue::failure);
        let backlog = || gin.backlog().unwrap_or("a kernel could not post".into());
        let late = || format!("{} in {DEADLINE:?}: {REMEDY}", backlog());
        Err(Error::System(failure.map_or_else(late, |it| it.to_string())))
    }
}
