//! Puts a failed call's report into words.

use hocket_plan::Rank;
use hocket_plan::abi::{Failure, RankProgram, Status, Way, Workspace};
use itertools::Itertools;

use crate::device::SharedStatus;
use crate::plans::PlanCache;
use crate::resources::Resources;

/// What one rank knows about a failure.
pub struct Diagnosis {
    pub text: String,
    /// Whether the text names the original cause. A rank that was only told to give up does not
    /// know that cause.
    pub names_cause: bool,
}

/// `waited` says in words how long the call waited, in case it timed out.
pub fn diagnose(
    resources: &Resources,
    plans: &PlanCache,
    status: &Status,
    waited: &str,
) -> Diagnosis {
    let (rank, call) = (resources.rank(), status.call);
    let loaded = plans.programs().with_table(status.table);
    let program = loaded.as_ref().map(|it| &it.program);
    let peer = Rank(if status.failure == 0 { status.poison - 1 } else { status.peer } as u32);
    let differs = "its collective, count, type, operator, root, window, group or tuning differs";
    let (awaited, place, which) = match (program, Way::from_repr(status.entry as u32)) {
        (Some(program), _) => {
            let (awaited, place) = place_in(program, status.entry as usize, call);
            (awaited, place, format!("call {call} or an earlier one: {differs}"))
        }
        _ if status.table == SharedStatus::NO_TABLE || status.failure == 0 => {
            let which = "a call on the copy engines";
            (Some(peer), format!("in {which}"), format!("{which}: {differs}"))
        }
        (None, way) => {
            let place = way.map_or("a transfer".into(), |way| format!("its {way} number {call}"));
            let which = format!("their transfer {call}: its length, type or tuning differs");
            (way.map(|_| peer), format!("in {place}"), which)
        }
    };
    let laggards = program.and_then(|it| laggards(resources, &it.peers, call));
    let (is_known, laggards) = (laggards.is_some(), laggards.unwrap_or_default());
    let (text, names_cause) = match Failure::from_repr(status.failure) {
        Some(Failure::TimedOut) => {
            let other = if status.entry == 0 { "the network" } else { "another of its lanes" };
            let awaited = awaited.map_or(other.into(), |peer| format!("rank {peer}"));
            let backlog = resources.gin().and_then(|gin| gin.backlog());
            let backlog = backlog.map(|it| format!("; {it}")).unwrap_or_default();
            (
                format!("rank {rank} waited {waited} for {awaited} {place}{laggards}{backlog}"),
                is_known || program.is_none(),
            )
        }
        Some(Failure::Mismatch) => (format!("ranks {rank} and {peer} disagree on {which}"), true),
        Some(Failure::PeerLeft) => {
            (format!("rank {rank} gave up {place}, because rank {peer} has left"), true)
        }
        Some(Failure::PeerFailed) | None => {
            (format!("rank {rank} gave up {place}, because rank {peer} had{laggards}"), false)
        }
        Some(Failure::NoSuchExpert) => {
            let (chosen, last) = (call as i64, status.entry - 1);
            let known = format!("the experts are 0 to {last}, and -1 stands for none");
            (format!("a token of rank {peer} has chosen expert {chosen}, but {known}"), true)
        }
        Some(Failure::TooManyRows) => {
            let (rows, room) = (status.peer, status.entry);
            let text = format!(
                "the routing gives {rows} rows to rank {rank} or one of its experts, but its call \
                 has room for only {room}"
            );
            (text, true)
        }
        Some(Failure::CountTooLarge) => {
            let (count, capacity) = (call as i64, status.entry);
            (
                format!("rank {peer} has given a count of {count}, but the capacity is {capacity}"),
                true,
            )
        }
        Some(Failure::CountsDiffer) => {
            let text = format!(
                "ranks {rank} and {peer} disagree on a part's count, which rank {peer} gives as {}",
                call as i64
            );
            (text, true)
        }
        Some(Failure::BufferTooShort) => {
            let (side, room) = (if status.peer == 0 { "input" } else { "output" }, status.entry);
            (
                format!(
                    "the counts give {call} rows to the {side} of rank {rank}, which has room for only {room}"
                ),
                true,
            )
        }
        Some(Failure::Aborted) => (format!("rank {rank} gave up {place}"), false),
    };
    Diagnosis { text, names_cause }
}

/// Returns the rank that an entry of a table waits for, and says in words where that entry is.
pub fn place_in(program: &RankProgram, entry: usize, call: u64) -> (Option<Rank>, String) {
    let (awaited, origin) = program.blame(entry);
    let place = origin.map_or_else(|| format!("in {}", program.name), |at| format!("at {at}"));
    (awaited, format!("{place}, in call {call}"))
}

/// Names the peers that never started this call, as in "; rank 3 is at call 41, the others at 42".
fn laggards(resources: &Resources, peers: &[Rank], call: u64) -> Option<String> {
    let row = |workspace: u64| {
        let mut row = vec![0; resources.hardware().ranks as usize];
        // SAFETY: both workspaces have this row, which is only accessed atomically.
        unsafe { resources.device().peek(workspace + Workspace::PROGRESS, &mut row) }
            .ok()
            .map(|()| row)
    };
    let local = row(resources.workspace().address)?;
    let remote = resources.gin().and_then(|gin| row(gin.memory().address)).unwrap_or_default();
    let started = |peer: Rank| {
        local[peer.index()].max(remote.get(peer.index()).copied().unwrap_or(0))
            >> Workspace::HISTORY_BITS
    };
    let behind = peers.iter().filter(|&&peer| started(peer) < call);
    let first = behind
        .clone()
        .take(3)
        .map(|&peer| format!("rank {peer} is at call {}", started(peer)))
        .join(", ");
    match behind.count() {
        0 => None,
        1..=3 => Some(format!("; {first}, the others at {call}")),
        count => Some(format!("; {first}, and {} more are behind", count - 3)),
    }
}
