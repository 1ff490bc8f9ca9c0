//! Puts a job's status into words. Ranks that are alike share a line.

use std::collections::BTreeMap;
use std::fmt;

use hocket_plan::Rank;
use itertools::{Itertools, chain};

use crate::job::{Cause, Communicator, Difference, JobStatus, MissingRank, Place, PresentRank};
use crate::process::Wait;

/// Unless the text is verbose, a list has at most this many items.
const MAX_ITEMS: usize = 8;

impl JobStatus {
    /// The status as text for people. Unless it `is_verbose`, long lists are cut short.
    pub fn text(&self, is_verbose: bool) -> String {
        let words = Words { limit: if is_verbose { usize::MAX } else { MAX_ITEMS } };
        let summary = format!(
            "{} on {} answered, with {}.",
            counted(self.processes_count, "process", "processes"),
            counted(self.hosts_count, "host", "hosts"),
            counted(self.communicators_count, "communicator", "communicators"),
        );
        // A job can have thousands of communicators, and those in trouble matter most.
        let troubled_first = self.communicators.iter().sorted_by_key(|it| troubles(it).is_empty());
        let communicators = troubled_first.map(|it| words.communicator(it)).collect();
        let differences = self.differences.iter().map(|it| words.difference(it)).collect();
        let parts = chain!([summary], words.cut(communicators), words.cut(differences));
        // Names and settings come from users, and must not control a terminal.
        let is_control = |letter: char| letter.is_control() && letter != '\n';
        parts.collect_vec().join("\n\n").replace(is_control, " ")
    }
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// The words by which NCCL's reports flag a communicator.
fn troubles(communicator: &Communicator) -> Vec<&'static str> {
    let all = [
        (communicator.has_failed(), "ERROR"),
        (communicator.is_incomplete(), "INCOMPLETE"),
        (!communicator.ranks.iter().map(|it| &it.collective_counts).all_equal(), "MISMATCH"),
    ];
    all.into_iter().filter_map(|(holds, word)| holds.then_some(word)).collect()
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            Some(pid) => write!(f, "process {pid}"),
            None => write!(f, "an unknown process"),
        }?;
        self.host.iter().try_for_each(|host| write!(f, " on {host}"))
    }
}

struct Words {
    limit: usize,
}

impl Words {
    fn cut(&self, mut items: Vec<String>) -> Vec<String> {
        if items.len() > self.limit {
            let rest = items.split_off(self.limit).len();
            items.push(format!("and {rest} more"));
        }
        items
    }

    /// Names ascending ranks, as in "ranks 0-4, 6".
    fn ranks(&self, ranks: &[Rank]) -> String {
        let runs = ranks.iter().map(|rank| (rank.0, rank.0));
        let runs = runs.coalesce(|a, b| if a.1 + 1 == b.0 { Ok((a.0, b.1)) } else { Err((a, b)) });
        let runs = runs.map(|(first, last)| [first, last].iter().dedup().join("-")).collect();
        format!("{} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, self.cut(runs).join(", "))
    }

    /// Makes one line for each text that `describe` gives for any rank.
    fn grouped<Texts: IntoIterator<Item = String>>(
        &self,
        ranks: &[PresentRank],
        describe: impl Fn(&PresentRank) -> Texts,
    ) -> Vec<String> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for rank in ranks {
            describe(rank).into_iter().for_each(|it| groups.entry(it).or_default().push(rank.rank));
        }
        let sorted = groups.into_iter().sorted_by_key(|it| it.1[0]);
        self.cut(sorted.map(|(text, ranks)| format!("{}: {text}", self.ranks(&ranks))).collect())
    }

    fn communicator(&self, communicator: &Communicator) -> String {
        let Communicator { hash, name, size, ranks, missing_ranks, .. } = communicator;
        let name = if name.is_empty() { hash.clone() } else { format!("{name:?} ({hash})") };
        let troubles = troubles(communicator);
        let verdict = if troubles.is_empty() { "OK".into() } else { troubles.join(", ") };
        let size = counted(*size as usize, "rank", "ranks");
        let failure =
            |it: &PresentRank| it.status.failure.as_ref().map(|it| format!("failed: {it}"));
        let mut lines = chain!(
            [format!("Communicator {name}, of {size}: {verdict}")],
            self.missing(missing_ranks),
            self.grouped(ranks, failure),
            self.grouped(ranks, |it| [calls(it)]),
            self.grouped(ranks, |it| it.waits.iter().map(wait).collect_vec()),
        );
        lines.join("\n  ")
    }

    fn missing(&self, ranks: &[MissingRank]) -> Vec<String> {
        let with = |cause| ranks.iter().filter(move |it| it.status.cause == cause);
        let singly = |cause, what| {
            let line = |it: &MissingRank| format!("rank {}: {} {what}", it.rank, it.place);
            self.cut(with(cause).map(line).collect())
        };
        let together = |cause, what| {
            let ranks = with(cause).map(|it| it.rank).collect_vec();
            (!ranks.is_empty()).then(|| format!("{}: {what}", self.ranks(&ranks)))
        };
        let lines = chain!(
            singly(Cause::Died, "is DEAD"),
            singly(Cause::Silent, "does not answer"),
            together(Cause::NotSetUp, "being set up or destroyed"),
            together(Cause::Left, "left the communicator"),
            together(Cause::NotAsked, "not asked; ask at one of these ranks' hosts"),
        );
        lines.collect()
    }

    fn difference(&self, Difference { name, values }: &Difference) -> String {
        let lines = values.iter().map(|it| {
            let value = it.value.as_ref().map_or("none".into(), |value| format!("{value:?}"));
            let places = it.processes.iter().map(Place::to_string).collect();
            format!("{value}: {}", self.cut(places).join(", "))
        });
        chain([format!("The processes differ in {name}:")], self.cut(lines.collect())).join("\n  ")
    }
}

/// Sends and receives are left out, because their numbers differ between the ranks of a healthy
/// job.
fn calls(rank: &PresentRank) -> String {
    let made = rank.collective_counts.iter().filter(|it| *it.1 > 0);
    match made.map(|(name, count)| format!("{count} {name}")).join(", ") {
        none if none.is_empty() => "no collective called".into(),
        some => format!("{some} called"),
    }
}

fn wait(Wait { peer, place }: &Wait) -> String {
    peer.map_or(format!("waiting {place}"), |peer| format!("waiting for rank {peer} {place}"))
}
