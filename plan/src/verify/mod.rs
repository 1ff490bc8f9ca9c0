//! The verifier, which proves a schedule correct before it may run. It reads only the schedule and
//! the definition of the collective, and shares no logic with the compiler.
//!
//! An *event* is one step of one lane in one tile. The proofs use two relations between events:
//!
//! - Event `a` *finishes before* `b` if a chain of program order and waits leads from `a` to `b`.
//! - Event `a` is *published before* `b` if there is such a chain in which every wait receives a
//!   `Data` signal. For a put, the chain's first signal must also go to the put's receiver.
//!
//! Every counter that carries signals has a single writer, so both relations are the same in every
//! interleaving of the lanes. One symbolic run is therefore enough to decide four claims:
//!
//! - **Bounds** ([`bounds`]): Each place exists, can be reached, and is as long as its move.
//! - **Progress** ([`order`]): Waits, packets and program order form no cycle.
//! - **No race** ([`races`], [`agreement`]): A write is published before any access that reads or
//!   replaces it, and a read finishes before the write that replaces its value. This holds within a
//!   tile, between tiles that share scratch, and whichever ranks call in place. No input is read
//!   after an output has replaced it. No rank's memory is accessed before the rank starts or after
//!   it finishes, which makes consecutive calls safe.
//! - **Result** ([`contents`]): Each output chunk holds the required multiset of input chunks.
//!
//! For a schedule with types or formulas, the multiset may also hold [terms](crate::Terms), and
//! [`precision`] proves a fifth claim about the roundings. For a routed collective, [`presence`]
//! finds the tokens that each place has to hold. When a schedule is first needed for an uneven
//! call, [`counts`] finds the count that each move has.
//!
//! If the schedule has a symmetry, the claims are about the lanes of all ranks, but the proofs
//! visit only the representatives. The first proof shows that every shift maps the domains, the
//! links and the collective's definition onto themselves. A shift maps the schedule onto itself by
//! construction, so it maps any fault to a fault. Every fault therefore has an image in the memory
//! or the lanes of a representative. Chains of waits are still followed through the other ranks,
//! whose events are named as [images](crate::Image).

mod agreement;
mod bounds;
mod contents;
mod counts;
mod events;
mod finding;
mod happens_before;
mod history;
mod order;
mod precision;
mod presence;
mod races;
mod reduction_order;
mod reductions;
mod typed_bounds;

pub use finding::{Finding, Proof, Rejection};
pub use precision::{Precision, Roundings};
pub use reduction_order::{NotInvariant, ReductionOrder};

use std::sync::OnceLock;

use itertools::Itertools;

use crate::digest::digest;
use crate::effort::{pass, with_threads};
use crate::{Area, Place, Presence, Rank, Schedule};
use events::Events;
use finding::Findings;
use order::Rounds;
use reductions::Reductions;

/// A schedule that the verifier has accepted. Kernels can only be made from such a schedule.
#[derive(Clone, Debug)]
pub struct Verified {
    schedule: Schedule,
    /// The peers of each representative. The rounds and the terms are also listed for each.
    peers: Vec<Vec<Rank>>,
    depth: u32,
    rounds: Option<Rounds>,
    terms: Vec<Vec<u32>>,
    /// The most terms in any reduction.
    pub(crate) most_terms: u32,
    precision: Option<Precision>,
    presence: Vec<Vec<Presence>>,
    digest: OnceLock<u64>,
    reduction_order: Result<ReductionOrder, NotInvariant>,
}

impl Verified {
    /// The schedule.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// Returns the other ranks that `rank` communicates with in any way. The relation is symmetric.
    pub fn peers(&self, rank: Rank) -> Vec<Rank> {
        let symmetry = &self.schedule.symmetry;
        let (own, shift) = (&self.peers[symmetry.position(rank)], symmetry.split(rank).shift);
        own.iter().map(|&peer| symmetry.rank(peer, shift)).sorted_unstable().collect()
    }

    /// Returns the order in which the schedule reduces, if it is the same for every chunk of every
    /// rank.
    pub fn reduction_order(&self) -> Result<ReductionOrder, NotInvariant> {
        self.reduction_order.clone()
    }

    /// Returns how the outputs are rounded, if the schedule is [typed](Schedule::is_typed).
    pub fn precision(&self) -> Option<&Precision> {
        self.precision.as_ref()
    }

    /// Returns the presence of each place of each of a rank's moves, in the order of its lanes. The
    /// list is empty unless the collective is routed.
    pub fn presence(&self, rank: Rank) -> &[Presence] {
        self.presence.get(rank.index()).map_or(&[], Vec::as_slice)
    }

    /// Proves that the schedule can run uneven calls. Returns for each move of the representative
    /// of `rank` a chunk of an input that has the move's count.
    pub(crate) fn carried(&self, rank: Rank) -> Result<Vec<Place>, String> {
        let schedule = &self.schedule;
        if schedule.collective.count_numbers(Area::Input, rank).is_none() {
            return Err("only alltoall, allgather and reduce_scatter have them".into());
        }
        if schedule.is_typed() {
            return Err("it has types or formulas".into());
        }
        let events = Events::new(schedule, bounds::extents(schedule)?);
        let order = Findings::collect(|findings| order::find(&events, findings));
        counts::find(&events, &order.expect("the schedule has no deadlock"), rank)
    }

    pub(crate) fn digest(&self) -> u64 {
        *self.digest.get_or_init(|| digest(&self.schedule))
    }

    /// Returns the number of steps in the longest chain of steps that depend on each other.
    pub(crate) fn depth(&self) -> u32 {
        self.depth
    }

    /// Returns, for each source of each reduction of the representative at `position`, the number
    /// of inputs reduced into it.
    pub(crate) fn terms(&self, position: usize) -> &[u32] {
        &self.terms[position]
    }

    /// If the copy engines can run the schedule, returns the number of rounds and the round of each
    /// step of the representative at `position`.
    pub(crate) fn rounds(&self, position: usize) -> Option<(u32, &[u32])> {
        self.rounds.as_ref().map(|rounds| (self.depth, &rounds[position][..]))
    }
}

/// Proves a schedule correct, or says what is wrong with it.
pub fn verify(mut schedule: Schedule) -> Result<Verified, Rejection> {
    let steps = schedule.ranks.iter().flatten().flat_map(|lane| &lane.steps);
    let moves = steps.map(|step| step.moves.len()).sum();
    // Once the signals are sorted, the signal for a wait can be found by binary search.
    for step in schedule.ranks.iter_mut().flatten().flat_map(|lane| &mut lane.steps) {
        step.signals.sort_unstable_by_key(|signal| signal.to);
    }
    with_threads(moves, || prove(schedule))
}

/// Each proof relies on the proofs before it, so only the first failed proof is reported.
fn prove(schedule: Schedule) -> Result<Verified, Rejection> {
    let bounds = || Findings::collect(|findings| bounds::check(&schedule, findings));
    let peers = pass("checking bounds", bounds)?;
    let too_large = |message| Finding { proof: Proof::Bounds, message, origin: None };
    let extents =
        bounds::extents(&schedule).map_err(|why| Rejection { findings: vec![too_large(why)] })?;
    let (events, order) = pass("looking for deadlocks", || {
        let events = Events::new(&schedule, extents);
        Findings::collect(|findings| order::find(&events, findings)).map(|order| (events, order))
    })?;
    let races = || Findings::collect(|findings| races::check(&events, &order, &peers, findings));
    let others = || {
        Findings::collect(|findings| agreement::check(&events, &order, findings))?;
        Findings::collect(|findings| contents::check(&events, &order, findings))?;
        let reductions = Reductions::of(&events, &order);
        let precision = Findings::collect(|findings| {
            schedule.is_typed().then(|| precision::check(&events, &order, findings)).flatten()
        })?;
        let order = precision.as_ref().map(|precision| precision.order.clone());
        let order = order.unwrap_or_else(|| reduction_order::find(&reductions));
        Ok((reductions.terms(), reductions.most_terms, order, precision))
    };
    let (races, others) = pass("checking races and the result", || rayon::join(races, others));
    let (terms, most_terms, reduction_order, precision) = races.and(others)?;
    let presence = match schedule.collective.is_routed() {
        true => Findings::collect(|findings| presence::find(&events, &order, findings))?,
        false => Vec::new(),
    };
    let depth = order.depth.iter().max().map_or(0, |last| last + 1);
    let (rounds, digest) = (order.rounds(&events), OnceLock::new());
    Ok(Verified {
        schedule,
        peers,
        depth,
        rounds,
        terms,
        most_terms,
        precision,
        presence,
        digest,
        reduction_order,
    })
}
