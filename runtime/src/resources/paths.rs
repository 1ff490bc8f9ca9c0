//! Tries every kind of path between the ranks of a domain, in a new workspace.
//!
//! A stream's stores and copies take other paths through a GPU than a kernel's accesses do, so both
//! are tried. The kernel is the *probe*, which `plan/src/abi/probe.rs` describes.

use std::time::{Duration, Instant};

use hocket_plan::abi::{MIN_THREADS, ProbeLaunch, ProbeSlot, Work, Workspace};
use hocket_plan::{Area, Rank};
use serde::{Deserialize, Serialize};

use crate::device::{Command, Kernel, Launch, LaunchAttributes, Memory, RankDevice};
use crate::error::Result;
use crate::team::{Team, agree};

const WORD: u64 = 0x686f_636b_6574;
/// How long the probe waits for its peers' lines. A peer whose GPU is busy may miss this deadline,
/// which only means that fewer lines are checked.
const DEADLINE: Duration = Duration::from_millis(200);

/// Something that a rank has found not to work.
#[derive(Clone, Copy, Serialize, Deserialize, thiserror::Error, Debug)]
pub enum Fault {
    #[error("on rank {rank}, what rank {peer} wrote did not arrive")]
    Write { rank: Rank, peer: Rank },
    #[error("on rank {rank}, what rank {peer} copied did not arrive")]
    Copy { rank: Rank, peer: Rank },
    #[error("rank {rank} read something else than the memory of rank {peer} holds")]
    Read { rank: Rank, peer: Rank },
    #[error("on rank {rank}, what the switch multicast or added up was wrong")]
    Switch { rank: Rank },
    #[error("on rank {rank}, a 128-byte store of rank {peer} arrived in pieces")]
    SplitLine { rank: Rank, peer: Rank },
}

impl Fault {
    /// The two ranks that cannot share this kind of memory, if the fault lies between two ranks.
    pub fn broken_pair(&self) -> Option<(Rank, Rank)> {
        match *self {
            Self::Write { rank, peer } | Self::Copy { rank, peer } | Self::Read { rank, peer } => {
                (rank != peer).then_some((rank, peer))
            }
            Self::Switch { .. } | Self::SplitLine { .. } => None,
        }
    }

    /// Whether the memory can be used all the same, although not for lines.
    pub fn is_tolerable(&self) -> bool {
        matches!(self, Self::SplitLine { .. })
    }
}

struct Trial<'a> {
    team: &'a Team,
    device: &'a RankDevice,
    workspace: &'a Memory,
    layout: &'a Workspace,
}

/// Returns the faults that any rank has found. All ranks call this together.
pub fn try_paths(
    team: &Team,
    device: &RankDevice,
    workspace: &Memory,
    layout: &Workspace,
    probe: Option<&Kernel>,
) -> Result<Vec<Fault>> {
    let (trial, group, start) =
        (Trial { team, device, workspace, layout }, team.group(), Instant::now());
    let written =
        probe.map_or(Ok(()), |_| trial.offer_words()).and_then(|()| trial.write_by_stream());
    agree(group, "write a peer's memory", written)?;
    if let Some(probe) = probe {
        agree(group, "run the probe", group.pausing_timeouts(|| trial.run(probe)))?;
    }
    let faults = trial.check_stream().and_then(|mut faults| {
        faults.extend(probe.map(|_| trial.check_probe()).transpose()?.into_iter().flatten());
        Ok(faults)
    });
    let faults = agree(group, "check a peer's write", faults)?.concat();
    tracing::debug!(took = ?start.elapsed(), faults = faults.len(), "tried the paths to its peers");
    Ok(faults)
}

/// The words that a rank offers to its peers.
fn offered(Rank(rank): Rank) -> [u32; 4] {
    [1, rank + 1, !rank, rank.wrapping_mul(WORD as u32)]
}

impl Trial<'_> {
    fn row(&self, row: u64) -> u64 {
        self.workspace.address + self.layout.flags(row)
    }

    fn slots(&self) -> u64 {
        self.workspace.address + self.layout.area_offset(Area::Scratch)
    }

    /// The rank that is `steps` places after this one, around the domain.
    fn neighbour(&self, steps: usize) -> Rank {
        let domain = self.team.domain();
        domain[(self.team.local_rank() as usize + steps) % domain.len()]
    }

    /// Has the stream write a word to every rank of the domain, and copy a word to the next one.
    fn write_by_stream(&self) -> Result<()> {
        let Self { team, device, workspace, .. } = self;
        let on =
            |peer, word| team.on_peer(peer, word, workspace.stride).expect("it is in the domain");
        let own = self.row(1) + 8 * u64::from(team.rank().0);
        let store = |&peer| Command::Store { address: on(peer, own), word: WORD };
        let copy = Command::Copy { from: own, to: on(self.neighbour(1), self.row(0)), bytes: 8 };
        let commands: Vec<_> = team.domain().iter().map(store).chain([copy]).collect();
        // SAFETY: the words are flags of a new workspace, which `check_stream` clears again.
        unsafe { device.queue(&commands) }.and_then(|()| device.synchronize())
    }

    fn check_stream(&self) -> Result<Vec<Fault>> {
        let (rank, domain) = (self.team.rank(), self.team.domain());
        let mut found = vec![0_u64; (self.row(2) - self.row(0)) as usize / 8];
        // SAFETY: all ranks have finished writing these two rows.
        unsafe {
            self.device.read(self.row(0), bytemuck::cast_slice_mut(&mut found))?;
            self.device.write(self.row(0), &vec![0; 8 * found.len()])?;
        }
        let (copied, stored) = found.split_at(found.len() / 2);
        let lost = domain.iter().filter(|peer| stored[peer.index()] != WORD);
        let copy = (copied[0] != WORD)
            .then(|| Fault::Copy { rank, peer: self.neighbour(domain.len() - 1) });
        Ok(lost.map(|&peer| Fault::Write { rank, peer }).chain(copy).collect())
    }

    fn offer_words(&self) -> Result<()> {
        let slot = ProbeSlot { offered: offered(self.team.rank()), ..ProbeSlot::default() };
        let slots = vec![slot; self.team.domain().len()];
        // SAFETY: the slots are in the scratch, which no call has used yet.
        unsafe { self.device.write(self.slots(), bytemuck::cast_slice(&slots)) }
    }

    fn run(&self, probe: &Kernel) -> Result<()> {
        let Self { team, device, workspace, .. } = *self;
        let (ranks, offset) = (team.domain().len() as u32, self.slots() - workspace.address);
        let work = Work {
            workspace: self.slots(),
            workspace_stride: workspace.stride,
            multicast: [
                if workspace.multicast == 0 { 0 } else { workspace.multicast + offset },
                0,
                0,
            ],
            timeout_ns: DEADLINE.as_nanos() as u64,
            blocks: ranks.div_ceil(ProbeLaunch::PEERS_IN_BLOCK),
            ranks,
            ..Work::default()
        };
        let mut parameters = [ProbeLaunch { work, local_rank: team.local_rank() }];
        let launch = Launch {
            kernel: probe,
            parameters: bytemuck::cast_slice_mut(&mut parameters),
            attributes: LaunchAttributes { threads: MIN_THREADS, cluster: 1, ..Default::default() },
            peers: &[],
            team,
            workspace,
            network: None,
        };
        // SAFETY: every rank of the domain has its slots, and keeps them until all have ended.
        unsafe { device.launch(launch) }.and_then(|()| device.synchronize())
    }

    fn check_probe(&self) -> Result<Vec<Fault>> {
        let (rank, domain) = (self.team.rank(), self.team.domain());
        let mut slots = vec![ProbeSlot::default(); domain.len()];
        // SAFETY: the probes of all ranks have ended.
        unsafe { self.device.read(self.slots(), bytemuck::cast_slice_mut(&mut slots)) }?;
        let word_sum =
            |at: usize| domain.iter().map(|&peer| offered(peer)[at]).fold(0, u32::wrapping_add);
        let has_switch = self.workspace.multicast != 0;
        let fault = |(slot, &peer): (&ProbeSlot, &Rank)| match () {
            _ if slot.line[0] == 0 => Some(Fault::Write { rank, peer }),
            _ if slot.read != offered(peer) => Some(Fault::Read { rank, peer }),
            _ if has_switch && slot.multicast != offered(peer) => Some(Fault::Switch { rank }),
            _ if has_switch && peer == rank && slot.sum != std::array::from_fn(word_sum) => {
                Some(Fault::Switch { rank })
            }
            _ => (slot.splits != [0; 8]).then_some(Fault::SplitLine { rank, peer }),
        };
        Ok(slots.iter().zip(domain).filter_map(fault).collect())
    }
}
