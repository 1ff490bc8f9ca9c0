//! Counts of the work in a schedule. These do not depend on any model of the hardware.

use serde::Serialize;

use crate::abi::{posts, relative_sizes};
use crate::{Move, Rank, Schedule, Verified};

/// The amount of work and memory that one tile of a schedule needs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Costs {
    /// The number of steps in the longest chain of steps that depend on each other.
    pub steps: u32,
    /// The number of moves on all ranks together.
    pub moves: usize,
    /// The number of waits on all ranks together.
    pub waits: usize,
    /// The number of chunks of scratch on each rank.
    pub scratch_chunks: u32,
    /// The most data that one rank sends to other ranks, as a multiple of the size of its larger
    /// buffer. Chunks that have a type of their own are counted as in a call of bf16.
    pub traffic: f64,
    /// The most puts and gets that a rank hands to the network.
    pub messages: usize,
}

impl Verified {
    /// Counts the schedule's steps, moves, waits, scratch and traffic.
    pub fn costs(&self) -> Costs {
        let schedule = self.schedule();
        let (symmetry, mut moves, mut waits) = (&schedule.symmetry, 0, 0);
        let mut sent = vec![0.0; schedule.ranks.len()];
        let mut messages = vec![0; schedule.ranks.len()];
        for (rank, _, lane) in schedule.lanes() {
            waits += lane.closing.len();
            for step in &lane.steps {
                (moves, waits) = (moves + step.moves.len(), waits + step.waits.len());
                step.moves.iter().for_each(|one| count_sends(schedule, rank, one, &mut sent));
                let far = step.moves.iter().filter(|one| schedule.crosses_network(rank, one));
                messages[symmetry.position(rank)] += posts(schedule, far).count();
            }
        }
        let size = u64::from(schedule.collective.parts()) * u64::from(schedule.pieces);
        Costs {
            steps: self.depth(),
            moves: moves * symmetry.order() as usize,
            waits: waits * symmetry.order() as usize,
            scratch_chunks: schedule.scratch.slots.iter().sum(),
            traffic: sent.into_iter().fold(0.0, f64::max) / size as f64,
            messages: messages.into_iter().fold(0, usize::max),
        }
    }
}

/// Adds the chunks that a move sends to each representative's count in `sent`. In a multicast,
/// every source sends one chunk to the switch, even on the rank that makes the move. All
/// destinations together cost that rank only one chunk.
fn count_sends(schedule: &Schedule, mover: Rank, one: &Move, sent: &mut [f64]) {
    let (symmetry, (read, written)) = (&schedule.symmetry, relative_sizes(schedule, one));
    for (source, size) in one.from.iter().zip(read) {
        if source.rank != mover || one.multicast.from {
            sent[symmetry.position(source.rank)] += size;
        }
    }
    let to_peers =
        one.to.iter().zip(written).filter(|(place, _)| place.rank != mover).map(|it| it.1);
    sent[symmetry.position(mover)] += if one.multicast.to { 1.0 } else { to_peers.sum() };
}
