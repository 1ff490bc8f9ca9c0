//! Making communicators: from a group of ranks, or from another communicator.

use std::sync::Arc;

use hocket_bootstrap::Group;
use hocket_plan::abi::VECTOR_BYTES;
use hocket_plan::{DataType, Partition, Rank};
use hocket_topology::Site;

use super::Communicator;
use crate::config::{Backend, Config};
use crate::device::{RankDevice, gpu_count, start_driver};
use crate::error::{Error, Result, cannot};
use crate::health::register;
use crate::machine::{Placement, configured_site};
use crate::programs::Programs;
use crate::resources::{Inputs, Resources, check_ranks_on_host};
use crate::team::agree;

impl Communicator {
    /// Makes all ranks of a group in this process.
    pub fn local(ranks: u32, config: &Config, programs: Arc<dyn Programs>) -> Result<Vec<Self>> {
        Partition::even(ranks, config.nodes.unwrap_or(1)).map_err(Error::Usage)?;
        let has_gpus = config.backend.resolved() == Backend::Cuda;
        check_ranks_on_host(
            ranks as usize,
            has_gpus.then(gpu_count).transpose()?.map(|gpus| gpus as usize),
        )?;
        let site = configured_site(config, ranks)?;
        let join = |group| Self::join_on(group, config, programs.clone(), Ok(site.clone()));
        std::thread::scope(|scope| {
            let start = |group| std::thread::Builder::new().spawn_scoped(scope, || join(group));
            let threads: std::io::Result<Vec<_>> =
                Group::local(ranks, &config.options()).into_iter().map(start).collect();
            let threads = threads.map_err(cannot("start a thread for each rank"))?;
            let outcomes: Vec<_> =
                threads.into_iter().map(|thread| thread.join().expect("no rank panics")).collect();
            outcomes.into_iter().collect()
        })
    }

    /// Makes one rank, together with the others of its group.
    pub fn join(group: Group, config: &Config, programs: Arc<dyn Programs>) -> Result<Self> {
        let site = group.pausing_timeouts(|| configured_site(config, group.ranks()));
        Self::join_on(group, config, programs, site)
    }

    fn join_on(
        group: Group,
        config: &Config,
        programs: Arc<dyn Programs>,
        site: Result<Option<Site>>,
    ) -> Result<Self> {
        let (rank, ranks) = (group.rank(), group.ranks());
        let process = group.member(rank).process;
        let is_only_rank =
            (0..ranks).filter(|&other| group.member(Rank(other)).process == process).count() == 1;
        if config.backend != Backend::Cpu {
            // If this fails, opening the GPU fails below with the same error.
            group.pausing_timeouts(|| start_driver(is_only_rank)).ok();
        }
        let device = group.pausing_timeouts(|| match config.backend.resolved() {
            Backend::Cuda => {
                RankDevice::open(Some(config.gpu.unwrap_or(place_on_host(&group) % gpu_count()?)))
            }
            _ => RankDevice::open(None),
        });
        // If only this rank cannot read the topology, the error reaches the other ranks in the same
        // way as an error about its device.
        let (site, device) = match site {
            Ok(site) => (site, device),
            Err(error) => (None, Err(error)),
        };
        let placement = Placement::of(rank, ranks, config, site.as_ref())?;
        Self::open(group, device, Inputs { config: config.clone(), programs, site, placement })
    }

    /// Makes a communicator of the ranks that pass the same `colour`, in the order of their `key`s.
    /// All ranks call this together. The new communicator uses the same stream as this one, and
    /// accepts the same plain buffers.
    pub fn split(&self, colour: Option<u32>, key: i64) -> Result<Option<Self>> {
        self.health()?;
        Self::split_by(self.host_group(), colour, key, |group| self.child(group))
    }

    /// Makes a communicator without some ranks, which may have died. Only the remaining ranks call
    /// this, and they can do so even after a failure. The new communicator uses the same stream as
    /// this one, and accepts the same plain buffers.
    pub fn shrink(&self, without: &[Rank]) -> Result<Self> {
        self.child(self.host_group().shrink(without)?)
    }

    pub(super) fn split_by(
        all: &Group,
        colour: Option<u32>,
        key: i64,
        open: impl FnOnce(Group) -> Result<Self>,
    ) -> Result<Option<Self>> {
        let child = all.split(colour, key)?.map(open).transpose();
        // Setting up can stall a GPU, so no rank goes on before all ranks have finished.
        all.allgather("finish a split", &())?;
        child
    }

    /// Opens a communicator that shares this one's device, and so its order of calls.
    fn child(&self, group: Group) -> Result<Self> {
        let (device, inputs) = (self.resources.device().clone(), self.resources.inputs().clone());
        let mut child = Self::open(group, Ok(device), inputs)?;
        child.defaults = self.defaults.clone();
        Ok(child)
    }

    /// Opens a communicator on the same GPU, whose calls are not ordered with this one's.
    pub(super) fn independent_child(&self, group: Group, config: &Config) -> Result<Self> {
        let device = RankDevice::open(self.resources.device().ordinal());
        Self::open(
            group,
            device,
            Inputs { config: config.clone(), ..self.resources.inputs().clone() },
        )
    }

    fn open(group: Group, device: Result<Arc<RankDevice>>, inputs: Inputs) -> Result<Self> {
        let _span = tracing::info_span!("set_up", rank = group.rank().0).entered();
        let mut communicator = Self {
            registration: None,
            resources: Resources::new(group, device, inputs)?,
            defaults: Default::default(),
            plans: Default::default(),
            launcher: Default::default(),
            transfers: Default::default(),
            signals: Default::default(),
            health: Default::default(),
            windows: Default::default(),
            suspension: Default::default(),
            spare_group: None,
            count_tables: Default::default(),
            lane_timers: None,
            barrier_buffer: None,
        };
        let words = VECTOR_BYTES as usize / DataType::U32.bytes();
        communicator.barrier_buffer = Some(communicator.allocate(DataType::U32, words)?);
        let resources = &communicator.resources;
        communicator.registration = Some(register(resources, &communicator.plans)?);
        if resources.hardware().gpus > 0 {
            agree(resources.group(), "load its kernels", resources.load_first_kernels())?;
        }
        Ok(communicator)
    }
}

/// This rank's position among the ranks of its host.
fn place_on_host(group: &Group) -> u32 {
    let host = group.member(group.rank()).host;
    (0..group.rank().0).filter(|&rank| group.member(Rank(rank)).host == host).count() as u32
}
