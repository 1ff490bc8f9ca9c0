//! The resources that a rank's calls use. They do not change once set-up has ended.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hocket_bootstrap::{Group, PauseObserver};
use hocket_plan::abi::{KernelSpec, Work, Workspace};
use hocket_plan::{NicReach, Rank, ReductionOrder};
use hocket_topology::{Hardware, NetworkKind};

use super::call_log::CallLog;
use super::channels::Channels;
use super::inputs::Inputs;
use super::survey::Survey;
use super::workspace::{SharedWorkspace, share_workspace};
use crate::device::{
    COMPILER_STACK_BYTES, Kernel, Memory, RankDevice, SharedStatus, Sharing, status_word,
};
use crate::error::{Error, Result, cannot};
use crate::gin::{self, Gin};
use crate::machine::Sysfs;
use crate::programs::{Unsuitable, check_same_files};
use crate::team::{Team, agree};

/// Fields are dropped in order, and the memory has to go before the network and the device do.
pub struct Resources {
    inputs: Inputs,
    hardware: Hardware,
    reduction_order: Option<ReductionOrder>,
    sharing: Sharing,
    layout: Workspace,
    workspace: Memory,
    channels: Channels,
    transfer_kernel: OnceLock<Kernel>,
    counts_kernel: OnceLock<Kernel>,
    routing_kernel: OnceLock<Kernel>,
    signal_kernel: OnceLock<Kernel>,
    status: SharedStatus,
    log: Arc<CallLog>,
    _pause_observer: Arc<PauseObserver>,
    gin: Option<Gin>,
    team: Team,
    device: Arc<RankDevice>,
}

impl Resources {
    /// Sets a rank up, together with all other ranks of the group. If this rank has no device, the
    /// other ranks get its error too.
    pub fn new(group: Group, device: Result<Arc<RankDevice>>, inputs: Inputs) -> Result<Self> {
        let (rank, config) = (group.rank(), &inputs.config);
        let own_device = device.as_deref().map(|it| &**it).map_err(Clone::clone);
        let sysfs = Sysfs::system().corrected_by(config.pcie_tree.as_deref());
        let mut survey = Survey::take(&group, own_device, &inputs, &sysfs)?;
        let device = device?;
        device.share_with(survey.ranks_on_device(rank)?);

        // A bundle that lacks the probe has a deeper fault, which `admit` names better.
        let load = || device.load(&inputs.programs, &KernelSpec::probe(), config.kernels);
        let probe = survey.has_gpus().then(|| group.pausing_timeouts(load)).transpose();
        let loaded =
            agree(&group, "load the probe", probe.as_ref().map(drop).map_err(Clone::clone));
        let probe = probe.ok().flatten().filter(|_| loaded.is_ok());
        let SharedWorkspace { team, mut hardware, sharing, layout, memory: workspace } =
            share_workspace(&group, &device, &survey, config, probe.as_ref())?;
        let channels =
            Channels::allocate(&device, &team, &hardware, &layout, sharing, config.channels)?;

        let (neighbours, bytes) = (survey.neighbours(rank), channels.network_bytes());
        // Sends and receives can run beside a collective, so they need a second set of rings.
        let rings = layout.blocks.max(2 * hardware.blocks);
        let host = gin::Host { sysfs: &sysfs, neighbours };
        let open_network = || gin::choose(&team, &device, &inputs, &hardware, host, (bytes, rings));
        let gin = (!hardware.domains.is_whole()).then(open_network).transpose()?;
        if let Some(gin) = &gin {
            hardware.nic_reach = match hardware.gpus {
                0 if !gin.is_rdma() => NicReach::OwnBuffers,
                1.. if !gin.is_direct() || sharing == Sharing::Host => NicReach::Scratch,
                _ => NicReach::Windows,
            };
            hardware.transports.push(gin.name().into());
            hardware.network = gin.kind();
            if let Some(cards) = survey.cards.as_mut().filter(|_| gin.kind() == NetworkKind::Rdma) {
                cards.nics =
                    group.allgather("describe its NICs", &sysfs.nics(gin.nics().to_vec()))?;
                hardware.site = survey.site(&hardware.domains, sharing);
            }
        }

        let files = inputs.programs.admit(&hardware).map(|()| inputs.programs.files());
        check_same_files(&agree(&group, "name its bundle and table", files)?)?;
        loaded?;
        if let Some(site) = hardware.site.as_ref().filter(|it| it.is_detected() && rank == Rank(0))
        {
            tracing::debug!("detected this topology:\n{}", site.topology().to_ron());
        }

        let status = SharedStatus::new(&**device, hardware.ranks)?;
        let pause_observer = forward_events(&group, &status, gin.as_ref());
        let order = || ReductionOrder::by_nodes(hardware.ranks, &hardware.nodes);
        Ok(Self {
            reduction_order: config.is_invariant()?.then(order),
            inputs,
            hardware,
            sharing,
            layout,
            workspace,
            channels,
            transfer_kernel: OnceLock::new(),
            counts_kernel: OnceLock::new(),
            routing_kernel: OnceLock::new(),
            signal_kernel: OnceLock::new(),
            status,
            log: Arc::default(),
            _pause_observer: pause_observer,
            gin,
            team,
            device,
        })
    }

    pub fn inputs(&self) -> &Inputs {
        &self.inputs
    }

    pub fn rank(&self) -> Rank {
        self.team.rank()
    }

    pub fn team(&self) -> &Team {
        &self.team
    }

    pub fn group(&self) -> &Group {
        self.team.group()
    }

    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    /// The order of all reductions, if the communicator is invariant.
    pub fn reduction_order(&self) -> Option<&ReductionOrder> {
        self.reduction_order.as_ref()
    }

    pub fn device(&self) -> &Arc<RankDevice> {
        &self.device
    }

    pub fn sharing(&self) -> Sharing {
        self.sharing
    }

    /// Whether the ranks run on GPUs that reach each other only through host memory.
    pub fn is_staged_through_host(&self) -> bool {
        self.hardware.gpus > 0 && self.sharing == Sharing::Host
    }

    pub fn layout(&self) -> &Workspace {
        &self.layout
    }

    pub fn workspace(&self) -> &Memory {
        &self.workspace
    }

    pub fn channels(&self) -> &Channels {
        &self.channels
    }

    pub fn status(&self) -> &SharedStatus {
        &self.status
    }

    pub fn log(&self) -> &Arc<CallLog> {
        &self.log
    }

    /// The network, which exists if the ranks are in more than one domain.
    pub fn gin(&self) -> Option<&Gin> {
        self.gin.as_ref()
    }

    /// Starts connecting to those of `peers` that are in other domains.
    pub fn connect(&self, peers: impl Iterator<Item = Rank>) {
        if let Some(gin) = &self.gin {
            gin.connect(peers.filter(|&peer| self.team.local_rank_of(peer).is_none()));
        }
    }

    /// Delivers what has been sent over the network, and closes the connections.
    pub fn close_network(&mut self) {
        self.gin.iter_mut().for_each(Gin::close);
    }

    /// Keeps the network and the device from being shut down when the resources are dropped. A
    /// forked child does this, because both belong to its parent.
    pub fn leak(&mut self) {
        std::mem::forget((self.gin.take(), self.device.clone()));
    }

    /// A timeout as kernels take it. `None` stands for the communicator's timeout, and the largest
    /// result means that a kernel waits for ever.
    pub fn timeout_ns(&self, timeout: Option<Duration>) -> u64 {
        let nanoseconds = |timeout: Duration| timeout.as_nanos().try_into().ok();
        timeout.or_else(|| self.group().timeout()).and_then(nanoseconds).unwrap_or(u64::MAX)
    }

    /// The kernel parameters that all launches of this communicator have in common.
    pub fn common_work(&self) -> Work {
        Work {
            workspace: self.workspace.address,
            workspace_stride: self.workspace.stride,
            status: self.status.address(),
            timeout_ns: self.timeout_ns(None),
            ..Work::default()
        }
    }

    /// Compiles a kernel, or finds it in a cache or a bundle, and gets it ready to launch.
    pub fn load_kernel(&self, spec: &KernelSpec) -> Result<Kernel> {
        let Inputs { config, programs, .. } = &self.inputs;
        let load = || self.device.load(programs, &self.for_network(spec.clone()), config.kernels);
        self.group().pausing_timeouts(load).inspect_err(|error| self.report_damage(error))
    }

    fn for_network(&self, spec: KernelSpec) -> KernelSpec {
        KernelSpec { posting: self.gin().map(Gin::posting).unwrap_or_default(), ..spec }
    }

    /// Fails the whole group if `error` is about a damaged bundle. Only one rank reads the damaged
    /// part, and the other ranks would otherwise wait for that rank until their timeout.
    pub fn report_damage(&self, error: &Error) {
        if let Error::Damaged(text) = error {
            self.group().fail(format!("on rank {}, {text}", self.rank()));
        }
    }

    /// The kernel that runs sends and receives.
    pub fn transfer_kernel(&self) -> Result<&Kernel> {
        self.load_once(&self.transfer_kernel, KernelSpec::transfers)
    }

    /// The kernel that fills the table of an uneven call.
    pub fn counts_kernel(&self) -> Result<&Kernel> {
        self.load_once(&self.counts_kernel, KernelSpec::counts)
    }

    /// The kernel that makes routings.
    pub fn routing_kernel(&self) -> Result<&Kernel> {
        self.load_once(&self.routing_kernel, KernelSpec::routing)
    }

    /// The kernel for one-sided operations, which only GPUs use.
    pub fn signal_kernel(&self) -> Result<&Kernel> {
        self.load_once(&self.signal_kernel, KernelSpec::signals)
    }

    fn load_once<'k>(
        &self,
        kept: &'k OnceLock<Kernel>,
        spec: fn() -> KernelSpec,
    ) -> Result<&'k Kernel> {
        match kept.get() {
            Some(kernel) => Ok(kernel),
            None => self.load_kernel(&spec()).map(|kernel| kept.get_or_init(|| kernel)),
        }
    }

    /// Loads the general kernel, and the kernels for transfers, counts and signals. With these a
    /// GPU can run any call without types, so no such call has to wait for a load. The first two
    /// take seconds to compile if no cache has them, so they are compiled in parallel.
    pub fn load_first_kernels(&self) -> Result<()> {
        let (Inputs { config, programs, .. }, device) = (&self.inputs, &self.device);
        let spec = self.for_network(KernelSpec::general());
        let general = || device.load(programs, &spec, config.kernels).map(drop);
        self.group().pausing_timeouts(|| {
            std::thread::scope(|scope| {
                let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
                let thread =
                    thread.spawn_scoped(scope, general).map_err(cannot("start a thread"))?;
                let others = [Self::transfer_kernel, Self::counts_kernel, Self::signal_kernel];
                let others = others.iter().try_for_each(|load| load(self).map(drop));
                others.and(thread.join().expect("the compiler does not panic"))
            })
        })
    }

    /// Lowers `most` to the number of blocks that can be resident in clusters of the given size.
    /// The inner result is an error if that leaves fewer than `least` blocks.
    pub fn fit_clusters(
        &self,
        cluster: u32,
        least: u32,
        most: u32,
    ) -> Result<std::result::Result<u32, Unsuitable>> {
        // All ranks must get the same answer, so they ask about the kernel that all of them have.
        // Like the largest of the other kernels, it fills a multiprocessor.
        let most = self.device.blocks_in_clusters(self.transfer_kernel()?, cluster)?.min(most);
        Ok(if least > most { Err(Unsuitable::Clusters { cluster, least, most }) } else { Ok(most) })
    }
}

/// Has the group tell running kernels when a rank fails, leaves or pauses its timeouts. The group
/// reports pauses for as long as the result is kept.
fn forward_events(group: &Group, status: &SharedStatus, gin: Option<&Gin>) -> Arc<PauseObserver> {
    let aborts = status.clone();
    group.on_failure(move |_| aborts.abort());
    let pauses = status.clone();
    let pause_observer: Arc<PauseObserver> = Arc::new(move |is_lasting| {
        let word = &status_word!(pauses, timeout_pauses);
        let next = (word.load(Ordering::Relaxed) | 1) + 1;
        word.store(next | u64::from(is_lasting), Ordering::Relaxed);
    });
    group.on_timeout_pause(&pause_observer);
    // What a rank sent over the network may arrive after the news that the rank has left.
    let (departures, drain) = (status.clone(), gin.map(Gin::drainer));
    group.on_departure(move |rank| {
        let status = departures.clone();
        match &drain {
            Some(drain) => drain(rank, Box::new(move || status.note_departure(rank))),
            None => status.note_departure(rank),
        }
    });
    pause_observer
}
