//! A thread that watches a rank's calls on the copy engines.
//!
//! A stream's waits cannot time out. When a call cannot end, the watchdog reports the reason, and
//! then keeps setting the call's flags until the stream has drained.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use hocket_bootstrap::Group;
use hocket_plan::Rank;
use hocket_plan::abi::{Failure, Workspace};

use super::barrier::Barrier;
use crate::device::{Command, Memory, RankDevice, SharedStatus, status_word};
use crate::error::{Result, cannot};
use crate::resources::Resources;

const PERIOD: Duration = Duration::from_millis(10);
/// How long the peers get to hear of a failure before this rank's stream is released.
const NOTICE: Duration = Duration::from_millis(100);
/// The watchdog sets this bit in the status word for the stream's barrier. The stream clears the
/// bit at its next barrier, so progress shows even if the two barriers are alike.
const SEEN: u64 = 1 << 63;

/// Dropping the sender tells the thread to end.
pub struct Watchdog(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

struct Watch {
    rank: Rank,
    device: Arc<RankDevice>,
    status: SharedStatus,
    group: Group,
    layout: Workspace,
    workspace: Memory,
    /// The address of the poison word in each peer's workspace.
    poisons: Vec<u64>,
}

impl Watchdog {
    pub fn start(resources: &Resources) -> Result<Self> {
        let (team, workspace) = (resources.team(), resources.workspace());
        let poison =
            |peer| team.on_peer(peer, workspace.address + Workspace::POISON, workspace.stride);
        let watch = Watch {
            rank: team.rank(),
            device: resources.device().clone(),
            status: resources.status().clone(),
            group: team.group().clone(),
            layout: *resources.layout(),
            workspace: workspace.clone(),
            poisons: team.others().filter_map(poison).collect(),
        };
        let (sender, dropped) = mpsc::channel();
        let run = move || {
            let mut since = Instant::now();
            while dropped.recv_timeout(PERIOD) == Err(mpsc::RecvTimeoutError::Timeout) {
                watch.look(&mut since);
            }
        };
        let thread = std::thread::Builder::new().name("hocket-watchdog".into()).spawn(run);
        let thread = thread.map_err(cannot("start a thread"))?;
        Ok(Self(Some((sender, thread))))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            thread.join().ok();
        }
    }
}

impl Watch {
    fn look(&self, since: &mut Instant) {
        let status = &self.status;
        let word = status_word!(status, barrier).fetch_or(SEEN, Relaxed);
        if word <= SEEN {
            return *since = Instant::now();
        }
        if status.failure().is_none() {
            let Some((failure, peer)) = self.diagnose(Barrier::decode(word), since) else {
                return;
            };
            status_word!(status, peer).store(peer, Relaxed);
            status_word!(status, table).store(SharedStatus::NO_TABLE, Relaxed);
            status_word!(status, failure).store(failure as u64, Release);
            // A released stream makes its copies after all, so the peers must hear of it first.
            if matches!(failure, Failure::TimedOut | Failure::Mismatch | Failure::PeerLeft) {
                let why = format!(
                    "rank {} gave up on rank {peer} in a call on the copy engines",
                    self.rank
                );
                self.group.fail(why);
            }
            std::thread::sleep(NOTICE);
        }
        let flags = (self.layout.flags(0)..self.layout.flags(Workspace::FLAG_ROWS)).step_by(8);
        let flags = flags.map(|offset| (self.workspace.address + offset, Command::RELEASE));
        let claim = [(self.workspace.address + Workspace::CLAIM, 1)];
        let poisons = self.poisons.iter().map(|&address| (address, u64::from(self.rank.0) + 1));
        // SAFETY: these words exist to be written from elsewhere.
        poisons
            .chain(claim)
            .chain(flags)
            .for_each(|(address, word)| unsafe { self.device.post(address, word) });
    }

    /// If the stream has to give up at this barrier, the reason and the rank to blame.
    fn diagnose(&self, barrier: Barrier, since: &mut Instant) -> Option<(Failure, u64)> {
        let (mut poison, mut row) = ([0], vec![0; self.layout.ranks as usize]);
        // Departures are read before the flags, because a peer may set its flag and then leave.
        let gone = (0..self.layout.ranks).map(Rank).filter(|&peer| self.status.has_left(peer));
        let gone: Vec<Rank> = gone.collect();
        // SAFETY: these words of the workspace are only ever accessed atomically.
        unsafe {
            self.device.peek(self.workspace.address + Workspace::POISON, &mut poison).ok()?;
            self.device
                .peek(self.workspace.address + self.layout.flags(barrier.row), &mut row)
                .ok()?;
        }
        let status = &self.status;
        // The stream may have gone on while the flags were read.
        (status_word!(status, barrier).load(Relaxed) == barrier.encode() | SEEN).then_some(())?;
        let (_, expected) = barrier.words().next()?;
        let others = || (0..).zip(&row).filter(|&(peer, _)| peer != u64::from(self.rank.0));
        if let Some((peer, _)) = others().find(|&(_, &word)| word != 0 && word != expected) {
            Some((Failure::Mismatch, peer))
        } else if status.is_aborted() {
            Some((Failure::Aborted, 0))
        } else if poison[0] != 0 {
            Some((Failure::PeerFailed, poison[0] - 1))
        } else if let Some(peer) = gone.into_iter().find(|peer| row[peer.index()] == 0) {
            Some((Failure::PeerLeft, peer.0.into()))
        } else {
            let (absent, _) = others().find(|&(_, &word)| word == 0)?;
            let has_expired = match status_word!(status, timeout_ns).load(Relaxed) {
                0 => self.group.has_expired(since),
                own => self.group.has_outlasted(Duration::from_nanos(own), since),
            };
            has_expired.then_some((Failure::TimedOut, absent))
        }
    }
}
