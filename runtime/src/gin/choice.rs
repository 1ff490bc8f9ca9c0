//! Chooses a network by testing the available networks in order of preference.
//!
//! The test is a [`Trial`] on temporary connections, and the chosen network is then opened again
//! for the communicator. If only some NICs or only the paths between rails fail, the same network
//! is tried without them before the next network is.

use std::cell::RefCell;
use std::collections::VecDeque;

use hocket_network::{Endpoint, Network, RailLocal, Settings, expects_plugin};
use hocket_plan::Rank;
use hocket_plan::abi::Descriptor;
use hocket_topology::{Distance, Gpu, Hardware, NetworkKind};
use itertools::{Itertools, chain};

use super::gpu_trial::GpuTrial;
use super::trial::{Failure, Trial};
use super::{Gin, SINK_BYTES};
use crate::config::{NetworkConfig, Transport};
use crate::device::RankDevice;
use crate::error::{Result, usage};
use crate::machine::{Neighbours, Sysfs};
use crate::resources::Inputs;
use crate::team::{Team, agree, first_that_works};

const MAX_CONTEXTS: u32 = 16;
const DEFAULT_MAX_NICS: usize = 4;

/// What a rank knows about its host.
pub struct Host<'a> {
    pub sysfs: &'a Sysfs,
    pub neighbours: Neighbours,
}

/// The NICs of a network. A NIC's *rail* is its position among the NICs of its host.
#[derive(Clone)]
struct Nics {
    /// The NICs of this rank's host, by rail.
    on_host: Vec<String>,
    /// For each rank, the rail of each context.
    rails: Vec<Vec<usize>>,
}

impl Nics {
    /// The NIC of each context of a rank on this host.
    fn of(&self, rank: Rank) -> impl Iterator<Item = &String> {
        self.rails[rank.index()].iter().map(|&rail| &self.on_host[rail])
    }
}

/// One way to use a network.
#[derive(Clone)]
struct NetworkOption {
    transport: Transport,
    network: Network,
    /// The NICs, or the reason why this option is known not to work.
    nics: Result<Nics>,
    /// Whether the network accesses the device's own memory. Otherwise data is staged in host
    /// memory.
    is_direct: bool,
    /// Whether some NICs have failed a trial, and are left out.
    avoids_nics: bool,
    /// Whether a rank sends through its host's NIC on the receiver's rail, instead of its own NIC.
    is_rail_local: bool,
    /// Whether kernels post to the NICs by themselves.
    is_gdaki: bool,
}

struct Chooser<'a> {
    team: &'a Team,
    device: &'a RankDevice,
    config: &'a NetworkConfig,
    settings: Settings,
    hardware: &'a Hardware,
    host: Host<'a>,
    /// Whether the ranks are on GPUs, and all have asked for GDAKI.
    tries_gdaki: bool,
}

/// Opens the best network that works, with `bytes` bytes of new memory and with rings for so many
/// `blocks`. All ranks must call this together.
pub fn choose(
    team: &Team,
    device: &RankDevice,
    inputs: &Inputs,
    hardware: &Hardware,
    host: Host,
    (bytes, blocks): (u64, u32),
) -> Result<Gin> {
    let config = &inputs.config;
    if config.network.contexts.is_some_and(|count| !(1..=MAX_CONTEXTS).contains(&count)) {
        return usage(format!("a rank has 1 to {MAX_CONTEXTS} contexts"));
    }
    let (group, forced) = (team.group(), config.transport.and_then(|it| Some((it, it.network()?))));
    let settings = config.network.settings(group.address());
    let config = &config.network;
    let tries_gdaki =
        hardware.gpus > 0 && !group.allgather("ask for GDAKI", &config.gdaki)?.contains(&false);
    let mut chooser = Chooser { team, device, config, settings, hardware, host, tries_gdaki };
    let options = match forced {
        Some((transport, network)) => chooser.forced_options(transport, network)?,
        None => chooser.usual_options()?,
    };
    let options = RefCell::new(VecDeque::from(options));
    let name = |option: &NetworkOption| {
        let mut name = option.transport.to_string();
        name.extend((option.is_direct && hardware.gpus > 0).then_some(" into GPU memory"));
        name.extend(option.is_gdaki.then_some(" with GDAKI"));
        name.extend(option.avoids_nics.then_some(" without the NICs that failed"));
        name.extend(option.is_rail_local.then_some(" on each receiver's rail"));
        name
    };
    let attempt = |option: &NetworkOption| {
        let nics = option.nics.as_ref().map_err(Clone::clone)?;
        let trial = Trial::new(team, &hardware.domains, &nics.rails);
        let mut tried = chooser.open(option, nics, trial.bytes(), option.is_gdaki.into())?;
        let mut failure = trial.run(&tried, device)?;
        if option.is_gdaki && failure.is_none() {
            let own = GpuTrial::new(team, device, inputs, &mut tried, &trial.receivers());
            agree(group, "map its NICs' queues", own.as_ref().map(drop).map_err(Clone::clone))?;
            failure = trial.run_with(&own?, &tried, device)?;
        }
        drop(tried);
        let Some(failure) = failure else {
            let mut gin = chooser.open(option, nics, bytes, blocks)?;
            if option.is_gdaki {
                let peers = (0..hardware.ranks).map(Rank);
                let peers = peers.filter(|&peer| team.local_rank_of(peer).is_none()).collect_vec();
                agree(group, "map its NICs' queues", gin.bypass_proxies(device, group, &peers))?;
                gin.name.push_str(" with GDAKI");
            }
            return Ok(gin);
        };
        for remedy in chooser.remedies(option, nics, &failure)?.into_iter().rev() {
            options.borrow_mut().push_front(remedy);
        }
        Err(failure.error)
    };
    let ways = std::iter::from_fn(|| options.borrow_mut().pop_front());
    let gin = first_that_works(team.rank(), ways, name, attempt)?;
    gin.proxies.report_to(Some(group.clone()));
    Ok(gin)
}

impl Chooser<'_> {
    fn forced_options(
        &mut self,
        transport: Transport,
        network: Network,
    ) -> Result<Vec<NetworkOption>> {
        // A user who forces libfabric on a machine without a suitable NIC presumably wants to try
        // libfabric out, so fall back to its `tcp` provider.
        if transport == Transport::Libfabric
            && self.settings.provider.is_none()
            && let Some(why) = self.absence(network)?
        {
            tracing::info!("using the tcp provider, as {why}");
            self.settings.provider = Some("tcp".into());
        }
        self.options(transport, network, Ok(self.nics(transport, network, &[])?))
    }

    /// If some rank has no NIC for `network`, returns the reason that the first such rank gives.
    fn absence(&self, network: Network) -> Result<Option<String>> {
        let group = self.team.group();
        let own = match group.pausing_timeouts(|| (network.devices)(&self.settings)) {
            Err(hocket_network::Error::Absent(why)) => Some(why),
            _ => None,
        };
        Ok(group.allgather("look for its NICs", &own)?.into_iter().flatten().next())
    }

    /// Lists the options to try when no network is forced.
    ///
    /// If any rank has a NIC for a network, that network is listed even if it cannot be used, so
    /// that the cause is reported. A network for which no rank has a NIC is skipped without a
    /// warning.
    fn usual_options(&self) -> Result<Vec<NetworkOption>> {
        let networks = Transport::usual().filter_map(|it| Some((it, it.network()?))).collect_vec();
        let own = networks.iter().map(|(transport, _)| {
            let avoided_by = || self.config.avoided_by.join(" and ");
            let ruled_out_by = self.config.avoided.contains(transport).then(avoided_by);
            let has_nic = match transport {
                Transport::Plugin => {
                    ruled_out_by.is_none() && expects_plugin("net", &self.settings.plugins)
                }
                Transport::Rma => {
                    ruled_out_by.is_none() && expects_plugin("rma", &self.settings.rma_plugins)
                }
                _ => self.host.sysfs.has_nic_for(*transport),
            };
            (ruled_out_by, has_nic)
        });
        let all = self.team.group().allgather("name its networks", &own.collect_vec())?;
        let (mut options, mut absent) = (Vec::new(), Vec::new());
        for (at, (transport, network)) in networks.into_iter().enumerate() {
            // Listing the NICs would initialise the RMA part of a net plugin for nothing.
            if transport == Transport::Rma && !all.iter().any(|own| own[at].1) {
                continue;
            }
            if let Some(settings) = all.iter().find_map(|own| own[at].0.as_ref()) {
                let by = if settings.is_empty() { "" } else { " by " };
                absent.push(format!("{transport} is ruled out{by}{settings}"));
                continue;
            }
            match self.nics(transport, network, &[]) {
                Err(why) if why.allows_fallback() && !all.iter().any(|own| own[at].1) => {
                    tracing::debug!("no {transport}: {why}");
                    absent.push(format!("{transport} is absent ({why})"));
                }
                nics => options.extend(self.options(transport, network, nics)?),
            }
        }
        if options.is_empty() {
            return usage(format!("the settings leave no network: {}", absent.join("; ")));
        }
        Ok(options)
    }

    /// Lists the options for one network. Direct access to GPU memory (GPUDirect RDMA) comes first,
    /// if the network can be expected to support it. The option that uses host memory comes last.
    fn options(
        &self,
        transport: Transport,
        network: Network,
        nics: Result<Nics>,
    ) -> Result<Vec<NetworkOption>> {
        let (avoids_nics, is_rail_local) = (false, false);
        let option = |is_direct, nics| NetworkOption {
            transport,
            network,
            nics,
            is_direct,
            avoids_nics,
            is_rail_local,
            is_gdaki: false,
        };
        let has_gpus = self.hardware.gpus > 0;
        let into_gpu = nics.clone().and_then(|nics| match self.hardware.capability {
            Some(own) if own.orders_nic_writes() => Ok(nics),
            _ => usage("GPUs before Hopper need a flush after a NIC's writes, which Hocket lacks"),
        });
        let is_direct = has_gpus && network.is_rdma && self.may_be_direct(nics.as_ref().ok())?;
        let first = is_direct.then(|| option(true, into_gpu));
        let gdaki = self.tries_gdaki.then(|| {
            let refusal = || option(false, usage("it needs a NIC that reaches GPU memory"));
            NetworkOption { is_gdaki: true, ..first.clone().unwrap_or_else(refusal) }
        });
        Ok(chain!(gdaki, first, [option(!has_gpus, nics)]).collect())
    }

    /// Whether the settings of all ranks let their NICs access their GPUs' memory.
    fn may_be_direct(&self, nics: Option<&Nics>) -> Result<bool> {
        let Host { sysfs, neighbours } = &self.host;
        let distance = nics.zip(neighbours.gpus[neighbours.place]).and_then(|(nics, address)| {
            let gpu = sysfs.gpu(&address.to_string(), Gpu::nvidia(0.into()));
            let own = sysfs.nics(nics.of(self.team.rank()).cloned().collect());
            own.iter().map(|(_, nic)| gpu.distance_to(nic)).max()
        });
        let is_near = distance.unwrap_or(Distance::Nvlink) <= self.config.direct_distance;
        let own = is_near && !self.config.is_staged;
        Ok(!self.team.group().allgather("say whether it stages", &own)?.contains(&false))
    }

    /// Assigns NICs to all ranks, other than those on the `avoided` rails of this host. All ranks
    /// get the same number of contexts.
    fn nics(&self, transport: Transport, network: Network, avoided: &[usize]) -> Result<Nics> {
        let (group, Host { sysfs, neighbours }) = (self.team.group(), &self.host);
        let own = group.pausing_timeouts(|| {
            let on_host = sysfs.nics((network.devices)(&self.settings)?);
            let on_host = on_host.into_iter().map(|(name, _)| name).collect_vec();
            let usable = on_host.iter().enumerate().filter(|(rail, _)| !avoided.contains(rail));
            let usable = usable.map(|(_, name)| name.clone()).collect_vec();
            if usable.is_empty() {
                return usage("no NIC is left");
            }
            let own = neighbours.share(usable, sysfs)?;
            tracing::info!(rank = group.rank().0, nics = ?own, "for {transport}");
            Ok((on_host.iter().positions(|name| own.contains(name)).collect_vec(), on_host))
        });
        let rails = own.as_ref().map(|(rails, _)| rails.clone()).map_err(Clone::clone);
        let rails = agree(group, &format!("list its NICs for {transport}"), rails)?;
        let fewest = rails.iter().map(Vec::len).fold(DEFAULT_MAX_NICS, usize::min);
        let usual = match transport {
            // Without RDMA, the proxy threads copy the data. One thread cannot copy as fast as a
            // GPU produces data, so a GPU gets two contexts.
            _ if !network.is_rdma && self.hardware.gpus > 0 => 2,
            Transport::Verbs => fewest * usize::from(self.config.verbs.queue_pairs.max(1)),
            _ => fewest,
        };
        let wanted = self.config.contexts.unwrap_or(MAX_CONTEXTS.min(usual as u32));
        let contexts =
            group.allgather("count its contexts", &wanted)?.into_iter().fold(wanted, u32::min);
        let by_context =
            |own: Vec<usize>| own.into_iter().cycle().take(contexts as usize).collect();
        Ok(Nics { on_host: own?.1, rails: rails.into_iter().map(by_context).collect() })
    }

    /// Returns the variants of an option that may avoid what has failed in its trial, best first.
    fn remedies(
        &self,
        option: &NetworkOption,
        nics: &Nics,
        failure: &Failure,
    ) -> Result<Vec<NetworkOption>> {
        let mut remedies = Vec::new();
        if !option.network.is_rdma || option.is_rail_local || option.is_gdaki {
            return Ok(remedies);
        }
        if failure.crosses_rails && !option.network.is_collective {
            remedies.push(NetworkOption { is_rail_local: true, ..option.clone() });
        }
        if !option.avoids_nics && failure.ranks.len() < nics.rails.len() {
            let host = |rank| self.team.group().member(rank).host;
            let here = failure.ranks.iter().filter(|&&rank| host(rank) == host(self.team.rank()));
            let avoided = here.flat_map(|rank| &nics.rails[rank.index()]).copied().collect_vec();
            match self.nics(option.transport, option.network, &avoided) {
                Err(why) if why.allows_fallback() => {}
                nics => remedies.push(NetworkOption {
                    nics: Ok(nics?),
                    avoids_nics: true,
                    ..option.clone()
                }),
            }
        }
        Ok(remedies)
    }

    fn endpoint(
        &self,
        option: &NetworkOption,
        nics: &Nics,
        context: usize,
    ) -> Result<Box<dyn Endpoint>> {
        let settings = Settings { has_gpu_queues: option.is_gdaki, ..self.settings.clone() };
        let open = |rail: usize| (option.network.open)(&nics.on_host[rail], &settings);
        let rail_of = |rails: &Vec<usize>| rails[context];
        let own = rail_of(&nics.rails[self.team.rank().index()]);
        if !option.is_rail_local {
            return Ok(open(own)?);
        }
        let rails = nics.rails.iter().map(rail_of).collect_vec();
        if let Some(rail) = rails.iter().find(|&&rail| rail >= nics.on_host.len()) {
            return usage(format!("this host has no NIC on rail {rail}"));
        }
        Ok(Box::new(RailLocal::open(own, rails, open)?))
    }

    fn open(&self, option: &NetworkOption, nics: &Nics, bytes: u64, blocks: u32) -> Result<Gin> {
        let Self { team, device, settings, .. } = self;
        let topic = team.new_topic()?;
        let open = || {
            let contexts = 0..nics.rails[0].len();
            let endpoints =
                contexts.map(|context| self.endpoint(option, nics, context)).try_collect()?;
            let memory = if option.is_direct {
                device.allocate_for_nic(bytes + SINK_BYTES)
            } else {
                device.allocate_in_host(bytes)
            }?;
            let mut gin = Gin::new(
                option.network,
                endpoints,
                device,
                memory,
                option.is_direct,
                blocks,
                (team.group(), topic),
            )?;
            gin.start(device.ordinal(), self.host.neighbours.sharer()).map(|()| gin)
        };
        let gin = team.group().pausing_timeouts(open);
        agree(team.group(), "open its NICs", gin.as_ref().map(drop).map_err(Clone::clone))?;
        let mut gin = gin?;
        if option.network.is_collective {
            gin.join(team.group())?;
        }
        gin.nics = nics.of(team.rank()).unique().cloned().collect();
        let provider =
            settings.provider.as_ref().filter(|_| option.transport == Transport::Libfabric);
        gin.name = provider
            .map_or(option.transport.to_string(), |it| format!("libfabric's {it} provider"));
        // The `tcp` provider emulates RDMA over sockets, so it counts as TCP. A provider's name can
        // list several layers, separated by semicolons.
        if provider.is_some_and(|layers| layers.split(';').any(|layer| layer == "tcp")) {
            gin.kind = NetworkKind::Tcp;
        }
        gin.register(team.group(), device, Descriptor::WORKSPACE, &gin.memory.clone(), None)?;
        Ok(gin)
    }
}
