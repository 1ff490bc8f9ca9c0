//! Tries a network before any of a user's data takes it.
//!
//! Through each of its contexts, every rank puts a pattern and then a signal to a rank of the next
//! domain. It chooses a rank on its own rails if there is one. The pairs that cross rails go in a
//! second round, so that a network whose rails are not joined can be told from a broken NIC.

use std::time::{Duration, Instant};

use hocket_plan::abi::Descriptor;
use hocket_plan::{Partition, Rank};
use itertools::{Itertools, iproduct};

use super::{Gin, Put};
use crate::device::{NetworkProgress, RankDevice};
use crate::error::{Error, Result};
use crate::team::{Team, agree};

const PATTERN_BYTES: u64 = 64 << 10;
/// A slot has room for the pattern, and for a signal after it.
const SLOT_BYTES: u64 = PATTERN_BYTES + 128;
const DEADLINE: Duration = Duration::from_secs(10);

/// What went wrong in a trial.
pub struct Failure {
    pub error: Error,
    /// Whether all transfers along rails worked, and one between two rails did not.
    pub crosses_rails: bool,
    /// The ranks that could not send or receive.
    pub ranks: Vec<Rank>,
}

/// A way to post to the network.
pub trait Sender {
    /// Posts a put, and then a signal of 1 to the word after the put's last byte.
    fn send(&self, gin: &Gin, context: usize, put: Put) -> Result<()>;
}

struct ThroughProxy;

impl Sender for ThroughProxy {
    fn send(&self, gin: &Gin, context: usize, put: Put) -> Result<()> {
        let ring = gin.host_ring(context);
        ring.put(&put);
        ring.signal(put.peer, (put.to.0, put.to.1 + put.bytes), 1);
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Pair {
    from: Rank,
    to: Rank,
    crosses_rails: bool,
    /// How many earlier pairs have the same receiver.
    turn: u64,
}

pub struct Trial<'a> {
    team: &'a Team,
    pairs: Vec<Pair>,
    contexts: usize,
}

impl<'a> Trial<'a> {
    /// Plans a trial. `rails` has the rail of each context of each rank.
    pub fn new(team: &'a Team, domains: &Partition, rails: &[Vec<usize>]) -> Self {
        let mut members = vec![Vec::new(); domains.count() as usize];
        for rank in (0..rails.len()).map(Rank::at) {
            members[domains.set_of(rank) as usize].push(rank);
        }
        let crosses = |(from, to): (Rank, Rank)| rails[from.index()] != rails[to.index()];
        let mut ends = Vec::new();
        for (own, next) in members.iter().circular_tuple_windows() {
            for (position, &from) in own.iter().enumerate() {
                let receivers = next.iter().cycle().skip(position).take(next.len());
                ends.extend(receivers.map(|&to| (from, to)).min_by_key(|&pair| crosses(pair)));
            }
        }
        let mut between_first = iproduct!(members[0].iter().copied(), members[1].iter().copied());
        let across = between_first.find(|&pair| crosses(pair) && !ends.contains(&pair));
        ends.extend(across);

        let mut turns = vec![0; rails.len()];
        let pair = |(from, to): (Rank, Rank)| {
            turns[to.index()] += 1;
            Pair { from, to, crosses_rails: crosses((from, to)), turn: turns[to.index()] - 1 }
        };
        Self { team, pairs: ends.into_iter().map(pair).collect(), contexts: rails[0].len() }
    }

    /// The offset at which a pair's pattern arrives. The pattern that a rank sends is at offset 0.
    fn slot(&self, pair: &Pair, context: usize) -> u64 {
        (1 + pair.turn * self.contexts as u64 + context as u64) * SLOT_BYTES
    }

    /// The memory that the trial needs on each rank.
    pub fn bytes(&self) -> u64 {
        self.pairs.iter().map(|pair| self.slot(pair, self.contexts)).fold(0, u64::max)
    }

    /// The ranks to which this rank sends.
    pub fn receivers(&self) -> Vec<Rank> {
        let own = self.pairs.iter().filter(|pair| pair.from == self.team.rank());
        own.map(|pair| pair.to).collect()
    }

    /// Tries the proxies. All ranks call this together, and get the same result.
    pub fn run(&self, gin: &Gin, device: &RankDevice) -> Result<Option<Failure>> {
        self.run_with(&ThroughProxy, gin, device)
    }

    /// Does the same with another sender.
    pub fn run_with(
        &self,
        sender: &dyn Sender,
        gin: &Gin,
        device: &RankDevice,
    ) -> Result<Option<Failure>> {
        let (group, mut contents) = (self.team.group(), pattern());
        contents.resize(self.bytes() as usize, 0);
        // SAFETY: the memory has that many bytes, and no transfer is in flight.
        agree(group, "prepare to try the network", unsafe {
            device.write(gin.memory.address, &contents)
        })?;
        for (crosses_rails, pairs) in [false, true]
            .map(|it| (it, self.pairs.iter().filter(move |pair| pair.crosses_rails == it)))
        {
            let own = group.pausing_timeouts(|| self.transfer(sender, gin, device, pairs));
            let outcomes = group.allgather("try the network", &own)?;
            let ranks = outcomes.iter().positions(Result::is_err).map(Rank::at).collect_vec();
            // A sender knows more about the cause than a rank that has only waited.
            let errors = (0..).zip(outcomes).filter_map(|(rank, it)| Some((rank, it.err()?)));
            if let Some((rank, error)) = errors.min_by_key(|(_, it)| it.to_string() == late()) {
                let place = if crosses_rails { " between two rails" } else { "" };
                let error = error.reworded(|why| format!("on rank {rank}{place}, {why}"));
                return Ok(Some(Failure { error, crosses_rails, ranks }));
            }
        }
        Ok(None)
    }

    fn transfer<'p>(
        &self,
        sender: &dyn Sender,
        gin: &Gin,
        device: &RankDevice,
        pairs: impl Iterator<Item = &'p Pair> + Clone,
    ) -> Result<()> {
        let (me, address, start) = (self.team.rank(), gin.memory.address, Instant::now());
        for (pair, context) in
            iproduct!(pairs.clone().filter(|pair| pair.from == me), 0..self.contexts)
        {
            let to = (Descriptor::WORKSPACE, self.slot(pair, context));
            gin.connect([pair.to].into_iter());
            sender.send(
                gin,
                context,
                Put { peer: pair.to, from: address, to, bytes: PATTERN_BYTES },
            )?;
        }
        let incoming = iproduct!(pairs.filter(|pair| pair.to == me), 0..self.contexts);
        let incoming =
            incoming.map(|(pair, context)| address + self.slot(pair, context)).collect_vec();
        let has_signal = |slot: &u64| {
            let mut word = [0];
            // SAFETY: the word lies inside the memory, and only the network writes it.
            unsafe { device.peek(slot + PATTERN_BYTES, &mut word) }.is_ok() && word == [1]
        };
        let is_flushed = |context| gin.host_ring(context).is_flushed();
        while !((0..self.contexts).all(is_flushed) && incoming.iter().all(has_signal)) {
            gin.proxies
                .failure()
                .cloned()
                .or((start.elapsed() > DEADLINE).then(late))
                .map_or(Ok(()), |why| Err(Error::System(why)))?;
            if !gin.drive() {
                std::thread::sleep((start.elapsed() / 16).max(Duration::from_micros(20)));
            }
        }
        let (took, mut found) = (start.elapsed(), pattern());
        for (&slot, context) in incoming.iter().zip((0..self.contexts).cycle()) {
            let description = gin.proxies.lock(context).endpoint.properties().description;
            tracing::info!(rank = me.0, ?took, "{description} carried {PATTERN_BYTES} bytes");
            // SAFETY: the slot lies inside the memory.
            unsafe { device.read(slot, &mut found) }?;
            if found != pattern() {
                return Err(Error::System("a signal came before its data".into()));
            }
        }
        Ok(())
    }
}

fn late() -> String {
    format!("nothing arrived in {DEADLINE:?}")
}

fn pattern() -> Vec<u8> {
    (0..PATTERN_BYTES).map(|at| (at % 251) as u8).collect()
}
