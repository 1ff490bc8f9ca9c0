//! Lists the ways in which the ranks could be divided into domains and share memory.

use hocket_plan::{Partition, Rank};
use hocket_topology::{Distance, Hardware};
use itertools::Itertools;

use super::division::divide;
use super::survey::Survey;
use crate::config::Transport;
use crate::device::{GpuProfile, Sharing};
use crate::error::{Error, Result, usage};

/// The fewest ranks in each part of a divided domain, if TCP has to join the parts. The fewer ranks
/// a part has, the more each of them has to send over TCP, which is slower than shared memory.
const LEAST_PART_WITH_TCP: u32 = 4;

/// The pairs of ranks on one host for which `is_kept_apart` holds.
fn pairs_on_hosts(
    survey: &Survey,
    is_kept_apart: impl Fn(Rank, Rank) -> bool,
) -> Vec<(Rank, Rank)> {
    let ranks = (0..survey.members.len()).map(Rank::at);
    let hosts = ranks.into_group_map_by(|rank| survey.members[rank.index()].0);
    let pairs = hosts.into_values().flat_map(|ranks| ranks.into_iter().tuple_combinations());
    pairs.filter(|&(a, b)| is_kept_apart(a, b)).sorted().collect()
}

/// The pairs whose GPUs are farther apart than the settings allow for peer memory.
pub fn distant_pairs(survey: &Survey) -> Vec<(Rank, Rank)> {
    let limit = survey.reports.iter().map(|report| report.peer_distance).min().unwrap_or_default();
    let cards = survey.cards.as_ref().filter(|_| limit < Distance::System);
    cards.map_or(Vec::new(), |cards| pairs_on_hosts(survey, |a, b| cards.distance(a, b) > limit))
}

/// The pairs to which the driver denies peer access.
pub fn unreachable_pairs(survey: &Survey) -> Vec<(Rank, Rank)> {
    let profile = |rank: Rank| &survey.reports[rank.index()].profile;
    let lacks = |a, b| profile(b).gpu.is_some_and(|it| profile(a).unreachable.contains(&it.uuid));
    match survey.has_gpus() {
        true => pairs_on_hosts(survey, |a, b| lacks(a, b) || lacks(b, a)),
        false => Vec::new(),
    }
}

/// Divides the domains so that none holds a pair that must be kept apart. Returns `None` if the
/// ranks are better off in shared memory than with a network between the parts.
fn divided(survey: &Survey, domains: Partition, apart: &[(Rank, Rank)]) -> Option<Partition> {
    let ranks = survey.members.len() as u32;
    let parts = divide(&domains, ranks, apart);
    let has_rdma = survey.reports.iter().all(|report| report.has_rdma);
    let is_worthwhile = match has_rdma {
        true => parts.count() < ranks,
        false => parts.count() * LEAST_PART_WITH_TCP <= ranks,
    };
    let may_divide = is_worthwhile && !survey.reports.iter().any(|report| report.has_files);
    (parts == domains || may_divide).then_some(parts)
}

/// Lists the ways to share memory that are worth trying, with the best first. Each is a
/// division of the ranks into domains, together with the kind of memory that the ranks of a
/// domain share. The pairs in `apart` share no GPU memory.
pub fn list(
    survey: &Survey,
    forced: Option<Transport>,
    apart: &[(Rank, Rank)],
) -> Result<Vec<(Partition, Sharing)>> {
    let hosts = Partition::by(survey.members.iter().map(|member| member.0));
    let is_network = forced.is_some_and(|forced| forced.network().is_some());
    let near = match forced {
        Some(_) if !is_network => hosts,
        Some(_) if survey.nodes.is_whole() => Partition::by(0..survey.members.len()),
        Some(_) => survey.hosts_divided_by(|placement| (placement.node, placement.domain)),
        None => survey.hosts_divided_by(|placement| placement.domain),
    };
    let allows_peer_memory = survey.reports.iter().all(|report| report.allows_peer_memory);
    let mut ways = Vec::new();
    if survey.has_gpus() && allows_peer_memory && forced != Some(Transport::Shm) {
        let may_span = !is_network && survey.reports.iter().all(|report| report.allows_fabric);
        let fabric = |(gpu, rank): (GpuProfile, usize)| {
            let placement = survey.reports[rank].placement.filter(|_| forced.is_none());
            gpu.fabric
                .filter(|_| may_span)
                .map(|it| (it, placement.map(|placement| placement.domain)))
                .ok_or(near.set_of(Rank::at(rank)))
        };
        let widest = Partition::by(survey.gpus().zip(0..).map(fabric));
        let has_multicast = survey.gpus().all(|gpu| gpu.has_multicast) && survey.has_own_gpus();
        let divided = [widest, near.clone()].into_iter().flat_map(|it| divided(survey, it, apart));
        for domains in divided.dedup() {
            let gains = Hardware::gains_from_multicast(survey.members.len() as u32, &domains);
            ways.extend((has_multicast && gains).then(|| (domains.clone(), Sharing::Multicast)));
            ways.push((domains, Sharing::Gpu));
        }
    }
    let alone = Partition::by(0..survey.members.len());
    let last =
        if survey.reports.iter().all(|it| it.allows_shared_memory) { near } else { alone.clone() };
    // If every rank is alone in its domain, nothing needs to be in shared host memory. So first
    // try to keep the memory on the GPU, where a NIC may be able to access it directly.
    if survey.has_gpus() && forced.is_none() && last == alone {
        ways.push((alone, Sharing::Gpu));
        ways.dedup();
    }
    ways.extend((forced != Some(Transport::Nvlink)).then_some((last, Sharing::Host)));
    ways.retain(|(domains, _)| forced.is_none() || is_network || domains.is_whole());
    match forced.filter(|_| ways.is_empty()) {
        Some(Transport::Nvlink) if !survey.has_gpus() => usage("the nvlink transport needs GPUs"),
        Some(forced) => {
            Err(Error::Usage(format!("the {forced} transport does not reach between these hosts")))
        }
        None => Ok(ways),
    }
}

/// Describes one entry of [`list`], for messages to the user.
pub fn name(survey: &Survey, domains: &Partition, sharing: Sharing) -> String {
    let places =
        survey.members.iter().zip(0..).map(|(it, rank)| (it.0, domains.set_of(Rank(rank))));
    match domains.count() as usize {
        count if count > 1 && count == survey.members.len() => match sharing {
            Sharing::Host => "the network from host memory".into(),
            _ => "the network".into(),
        },
        count if count < places.unique().count() => format!("{sharing} between hosts"),
        count if count > survey.nodes.count() as usize => format!("{sharing} in {count} domains"),
        _ => sharing.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use hocket_plan::Capability;

    use super::*;
    use crate::device::{PciAddress, Profile};
    use crate::resources::survey::Report;

    /// Returns the names of the ways to share memory that two hosts in one NVLink domain would try,
    /// after `change` has been applied to the last rank's report.
    fn ways(ranks_on_host: u64, change: impl Fn(&mut Report)) -> Vec<String> {
        let report = |rank: u64| {
            let gpu = GpuProfile {
                uuid: rank.into(),
                address: PciAddress { domain: 0, bus: rank as u32, device: 0 },
                capability: Capability::BLACKWELL,
                share: 64,
                multiprocessors: 148,
                has_multicast: false,
                fabric: Some((1, 1)),
            };
            Report {
                profile: Profile { name: String::new(), gpu: Some(gpu), unreachable: Vec::new() },
                placement: None,
                topology: None,
                allows_peer_memory: true,
                peer_distance: Distance::System,
                has_rdma: false,
                has_files: false,
                function_blocks: 0,
                allows_fabric: true,
                allows_shared_memory: true,
                settings: String::new(),
            }
        };
        let mut reports = (0..2 * ranks_on_host).map(report).collect_vec();
        change(reports.last_mut().unwrap());
        let members = (0..2 * ranks_on_host).map(|rank| (rank / ranks_on_host, rank)).collect();
        let nodes = Partition::even(2 * ranks_on_host as u32, 2).unwrap();
        let survey = Survey { reports, members, nodes, site: None, cards: None };
        let ways = list(&survey, None, &unreachable_pairs(&survey)).unwrap();
        ways.iter().map(|(domains, sharing)| name(&survey, domains, *sharing)).collect()
    }

    #[test]
    fn what_one_rank_rules_out_is_not_tried() {
        let (wide, peer, shared) = ("peer memory between hosts", "peer memory", "shared memory");
        let (network, staged) = ("the network", "the network from host memory");
        assert_eq!(ways(2, |_| ()), [wide, peer, shared]);
        assert_eq!(ways(2, |it| it.allows_fabric = false), [peer, shared]);
        assert_eq!(ways(2, |it| it.allows_peer_memory = false), [shared]);
        assert_eq!(ways(2, |it| it.allows_shared_memory = false), [wide, peer, network, staged]);
        let neither = |it: &mut Report| {
            (it.allows_peer_memory, it.allows_shared_memory) = (false, false);
        };
        assert_eq!(ways(2, neither), [network, staged]);
    }

    #[test]
    fn a_pair_without_peer_access_divides_its_domain_only_into_large_parts() {
        let lacks_a_neighbour = |it: &mut Report| {
            it.profile.unreachable.extend(it.profile.gpu.map(|gpu| gpu.uuid - 1));
            it.allows_fabric = false;
        };
        assert_eq!(ways(8, lacks_a_neighbour), ["peer memory in 3 domains", "shared memory"]);
        assert_eq!(ways(4, lacks_a_neighbour), ["shared memory"]);
    }

    #[test]
    fn a_gpu_that_is_alone_on_its_host_keeps_its_own_memory() {
        let expected = ["the network", "the network from host memory"];
        assert_eq!(ways(1, |it| it.allows_peer_memory = false), expected);
        assert_eq!(ways(1, |it| it.allows_fabric = false), expected);
    }
}
