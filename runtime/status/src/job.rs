//! The status of a whole job. Where NCCL's JSON has a field for something, that name is used.

use std::collections::{BTreeMap, HashMap, HashSet};

use hocket_bootstrap::Absence;
use hocket_plan::Rank;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::facts;
use crate::process::{Neighbour, Process, ProcessReport, RankReport, Wait};

/// NCCL's `ncclRemoteError`.
const REMOTE_ERROR: u32 = 6;

/// Where each rank of a job is.
#[derive(Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub(crate) hocket_version: String,
    pub(crate) hosts_count: usize,
    /// The processes that have answered.
    pub(crate) processes_count: usize,
    pub(crate) communicators_count: usize,
    pub(crate) communicators: Vec<Communicator>,
    pub(crate) differences: Vec<Difference>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Communicator {
    pub hash: String,
    pub name: String,
    pub size: u32,
    pub ranks_count: usize,
    pub missing_ranks_count: usize,
    pub ranks: Vec<PresentRank>,
    pub missing_ranks: Vec<MissingRank>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub host: Option<String>,
    pub pid: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PresentRank {
    pub rank: Rank,
    #[serde(flatten)]
    pub place: Place,
    pub cuda_dev: Option<u32>,
    pub status: Health,
    pub collective_counts: BTreeMap<String, u64>,
    pub sends: u64,
    pub receives: u64,
    pub waits: Vec<Wait>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Health {
    pub async_error: u32,
    pub failure: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MissingRank {
    pub rank: Rank,
    #[serde(flatten)]
    pub place: Place,
    pub status: Missing,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Missing {
    pub unresponsive: bool,
    pub considered_dead: bool,
    pub cause: Cause,
}

/// Why there is no report about a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Died,
    Silent,
    /// Its process answers, but has not finished setting the rank up, or is destroying it.
    NotSetUp,
    Left,
    /// Its process shares no communicator with the one that has made the survey.
    NotAsked,
}

/// A version or a setting that is not the same in all processes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Difference {
    pub name: String,
    pub values: Vec<Value>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Value {
    pub value: Option<String>,
    pub processes: Vec<Place>,
}

impl ProcessReport {
    fn place(&self) -> Place {
        Place { host: Some(self.host.clone()), pid: Some(self.member.pid) }
    }
}

/// What a survey has found.
struct Findings<'a> {
    own: &'a Process,
    reports: &'a BTreeMap<u64, ProcessReport>,
    asked: &'a HashSet<u64>,
    hosts: HashMap<u64, &'a String>,
}

impl JobStatus {
    /// Processes are given by their identities.
    pub(crate) fn merge(
        own: &Process,
        reports: &BTreeMap<u64, ProcessReport>,
        asked: &HashSet<u64>,
    ) -> Self {
        let hosts = reports.values().map(|it| (it.member.host, &it.host)).collect();
        let findings = Findings { own, reports, asked, hosts };
        let ranks = reports.values().flat_map(|it| it.ranks.iter().map(move |rank| (it, rank)));
        let by_communicator = ranks.into_group_map_by(|it| (!it.1.size, it.1.communicator));
        let sorted = by_communicator.into_iter().sorted_by_key(|it| it.0);
        let communicators = sorted.map(|(_, ranks)| findings.communicator(ranks)).collect_vec();
        Self {
            hocket_version: env!("CARGO_PKG_VERSION").into(),
            hosts_count: findings.hosts.len(),
            processes_count: reports.len(),
            communicators_count: communicators.len(),
            communicators,
            differences: findings.differences(),
        }
    }

    /// Whether no rank has failed, died or stayed silent.
    pub fn is_healthy(&self) -> bool {
        self.communicators.iter().all(|it| !it.has_failed() && !it.is_incomplete())
    }
}

impl Communicator {
    pub fn has_failed(&self) -> bool {
        self.ranks.iter().any(|rank| rank.status.failure.is_some())
    }

    pub fn is_incomplete(&self) -> bool {
        self.missing_ranks.iter().any(|rank| rank.status.unresponsive)
    }
}

impl Findings<'_> {
    fn communicator(&self, mut ranks: Vec<(&ProcessReport, &RankReport)>) -> Communicator {
        ranks.sort_by_key(|it| it.1.rank);
        let RankReport { communicator: id, size, activity, .. } = ranks[0].1;
        let own = self.own.inquirers().into_iter().find(|it| it.id() == *id);
        let neighbours =
            ranks.iter().flat_map(|it| &it.1.neighbours).into_group_map_by(|it| it.rank);
        let missing = |rank| {
            let told = neighbours.get(&rank).into_iter().flatten().map(|&&it| it);
            let known = told.chain(own.iter().map(|own| Neighbour::of(own, rank)));
            self.missing(rank, known.max_by_key(|it| it.absence.map(|it| it == Absence::Died)))
        };
        let is_missing = |rank: &Rank| ranks.binary_search_by_key(rank, |it| it.1.rank).is_err();
        let missing_ranks = (0..*size).map(Rank).filter(is_missing).map(missing).collect_vec();
        Communicator {
            hash: hash(*id),
            name: activity.name.clone(),
            size: *size,
            ranks_count: ranks.len(),
            missing_ranks_count: missing_ranks.len(),
            ranks: ranks.iter().map(|(process, rank)| present(process, rank)).collect(),
            missing_ranks,
        }
    }

    fn missing(&self, rank: Rank, known: Option<Neighbour>) -> MissingRank {
        let cause = match known.map(|it| (it.absence, it.member.process)) {
            Some((Some(Absence::Died), _)) => Cause::Died,
            Some((Some(Absence::Left), _)) => Cause::Left,
            Some((_, process)) if self.reports.contains_key(&process) => Cause::NotSetUp,
            Some((_, process)) if self.asked.contains(&process) => Cause::Silent,
            _ => Cause::NotAsked,
        };
        let host = known.and_then(|it| self.hosts.get(&it.member.host)).map(|&it| it.clone());
        let (unresponsive, considered_dead) = (cause <= Cause::Silent, cause == Cause::Died);
        MissingRank {
            rank,
            place: Place { host, pid: known.map(|it| it.member.pid) },
            status: Missing { unresponsive, considered_dead, cause },
        }
    }

    fn differences(&self) -> Vec<Difference> {
        let names = self.reports.values().flat_map(|it| it.facts.keys()).unique().sorted();
        let difference = |name: &String| {
            let value = |report: &ProcessReport| match report.facts.get(name) {
                Some(own) => own.clone(),
                None => facts::value(&self.own.facts, name).cloned(),
            };
            let places = self.reports.values().map(|it| (value(it), it.place())).into_group_map();
            let values = places.into_iter().map(|(value, processes)| Value { value, processes });
            let commonest_first =
                values.sorted_by_key(|it| (!it.processes.len(), it.value.clone()));
            Difference { name: name.clone(), values: commonest_first.collect() }
        };
        names.map(difference).collect()
    }
}

/// The text by which reports and events name a communicator.
pub fn hash(id: u128) -> String {
    format!("{:#018x}", id as u64)
}

fn present(process: &ProcessReport, report: &RankReport) -> PresentRank {
    let RankReport { rank, activity, failure, .. } = report;
    let async_error = if failure.is_some() { REMOTE_ERROR } else { 0 };
    PresentRank {
        rank: *rank,
        place: process.place(),
        cuda_dev: activity.gpu,
        status: Health { async_error, failure: failure.clone() },
        collective_counts: activity.collectives.clone(),
        sends: activity.transfers[0],
        receives: activity.transfers[1],
        waits: activity.waits.clone(),
    }
}
