//! Giving up, and saying why.

use std::sync::atomic::Ordering;

use hocket_plan::Rank;
use hocket_plan::abi::{Failure, Status, Workspace};

use crate::error::{Error, Result};
use crate::{Communicator, device};

impl Communicator {
    /// Makes this rank's calls give up at their next long wait, and with them its peers'.
    pub fn abort(&self) {
        self.device.status()[std::mem::offset_of!(Status, abort) / 8].store(1, Ordering::Relaxed);
        self.meeting.cancel(format!("rank {} aborted", self.rank));
        for peer in (0..self.ranks()).map(Rank).filter(|&peer| peer != self.rank) {
            let distance = u64::from(peer.0).wrapping_sub(self.rank.0.into());
            let workspace =
                self.workspace.address.wrapping_add(distance.wrapping_mul(self.workspace.stride));
            for workspace in self.channels.ends_on(peer).into_iter().chain([workspace]) {
                // SAFETY: this word of a peer's workspace exists to be written by other ranks.
                unsafe {
                    self.device.post(workspace + Workspace::POISON, u64::from(self.rank.0) + 1)
                };
            }
        }
    }

    pub(crate) fn check_health(&self) -> Result<()> {
        let failure = device::failure(self.device.status());
        failure.map_or(Ok(()), |status| Err(Error::Poisoned(self.explain(&status))))
    }

    fn explain(&self, status: &Status) -> String {
        let (rank, call) = (self.rank, status.call);
        let (awaited, culprit, place) = match self.channels.owner_of(status.workspace) {
            Some((peer, what)) => {
                (Some(peer), peer.0.into(), format!("in its {what} number {call}"))
            }
            None => {
                let loaded =
                    self.loaded.values().find(|loaded| loaded.table.address == status.table);
                let program = &loaded.expect("tables live as long as the communicator").program;
                let (awaited, origin) = program.blame(status.entry as usize);
                let place =
                    origin.map_or_else(|| format!("in {}", program.name), |at| format!("at {at}"));
                (awaited, status.peer, format!("{place}, in call {call}"))
            }
        };
        match Failure::from_repr(status.failure) {
            Some(Failure::TimedOut) => {
                let awaited =
                    awaited.map_or("another of its lanes".into(), |peer| format!("rank {peer}"));
                let waited = self.meeting.timeout.unwrap_or_default();
                format!("rank {rank} waited {waited:?} for {awaited} {place}")
            }
            Some(Failure::Mismatch) => format!(
                "ranks {rank} and {culprit} disagree on call {call}: \
                 its collective, count, type, operator, root, window or tuning differs"
            ),
            Some(Failure::PeerFailed) => {
                format!("rank {rank} gave up {place}, because rank {culprit} had")
            }
            _ => format!("rank {rank} was aborted {place}"),
        }
    }
}
