//! A verified schedule, split up so that each rank can load only what it needs. A [`Part`] holds
//! one rank's lanes, and the [`Preamble`] holds what all ranks share. These parts have nothing to
//! do with the parts of a buffer.
//!
//! Neither type depends on the kernel ABI, so stored values stay usable when the ABI changes. A
//! stored part is trusted when it is loaded, because only a whole schedule can be verified.

use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use crate::abi::UnevenEntry;
use crate::defaults::is_default;
use crate::digest::digest;
use crate::{
    Action, Area, Collective, Definition, Lane, Layout, Lengths, Links, MAX_AVERAGED_TERMS, Move,
    NotInvariant, Partition, Place, Presence, Rank, ReductionOrder, Renumbering, Schedule, Step,
    Symmetry, Verified,
};

/// The facts about a verified schedule that every rank needs in order to run its [`Part`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preamble {
    /// The schedule, with an empty list of ranks.
    pub(crate) schedule: Schedule,
    pub(crate) digest: u64,
    /// The most lanes that any rank has.
    pub(crate) widest: u32,
    /// The most steps that any lane has.
    pub(crate) steps: u32,
    /// The most reductions along rows that any lane makes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) row_reductions: u32,
    /// Whether a move reads a `per_row` output. Only the block with a row's first element writes
    /// such an output, so blocks then cannot share a row.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) keeps_rows_whole: bool,
    /// Whether a reduction has more terms than an average can have.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) has_too_many_terms: bool,
    pub(crate) reduction_order: Result<ReductionOrder, NotInvariant>,
}

/// One rank's lanes in a verified schedule, with the facts about its peers that it needs to run
/// them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Part {
    pub(crate) rank: Rank,
    pub(crate) lanes: Vec<Lane>,
    pub(crate) peers: Vec<Rank>,
    /// Each of this rank's places of packets or lines, with the rank that writes the place.
    pub(crate) senders: Vec<(Place, Rank)>,
    /// If the copy engines can run the schedule, the number of its rounds and the round of each
    /// step of this rank. A step's round is later than the rounds of all steps that it depends on.
    pub(crate) rounds: Option<(u32, Vec<u32>)>,
    /// For each source of each of this rank's reductions, in the order of the lanes, the number of
    /// inputs that have been reduced into that source.
    #[serde(default)]
    pub(crate) terms: Vec<u32>,
    /// The rank's [`Verified::presence`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) presence: Vec<Presence>,
    /// If the part is for uneven calls, a chunk of an input that each move carries. Such a part is
    /// never stored.
    #[serde(skip)]
    pub(crate) carried: Option<Vec<Place>>,
}

impl Preamble {
    /// Extracts the preamble of a verified schedule.
    pub fn new(verified: &Verified) -> Self {
        let schedule = verified.schedule();
        let row_reductions = |lane: &Lane| {
            let moves = lane.steps.iter().flat_map(|step| &step.moves);
            moves.map(|one| schedule.row_reductions(one)).sum()
        };
        let is_per_row_output = |&place: &Place| {
            let operand = schedule.operand_at(place).filter(|_| place.area == Area::Output);
            operand.is_some_and(|it| it.operand.layout == Layout::PerRow)
        };
        let moves = schedule.lanes().flat_map(|it| &it.2.steps).flat_map(|step| &step.moves);
        Self {
            has_too_many_terms: verified.most_terms > MAX_AVERAGED_TERMS,
            keeps_rows_whole: moves.flat_map(|one| &one.from).any(is_per_row_output),
            row_reductions: schedule.lanes().map(|it| row_reductions(it.2)).fold(0, u32::max),
            schedule: schedule.without_lanes(),
            digest: verified.digest(),
            widest: schedule.ranks.iter().map(Vec::len).max().unwrap_or(1) as u32,
            steps: schedule.lanes().map(|(.., lane)| lane.steps.len()).fold(1, usize::max) as u32,
            reduction_order: verified.reduction_order(),
        }
    }

    /// Reassembles the schedule from the parts of all representatives, which must be in order of
    /// rank. The result has not been verified.
    pub fn join(self, parts: Vec<Part>) -> Schedule {
        Schedule { ranks: parts.into_iter().map(|part| part.lanes).collect(), ..self.schedule }
    }

    /// The schedule's symmetry. Only the parts of its representatives need to be stored.
    pub fn symmetry(&self) -> &Symmetry {
        &self.schedule.symmetry
    }

    /// Turns the part of the representative of `rank` into the part of `rank`.
    pub fn instantiate(&self, part: Part, rank: Rank) -> Part {
        part.shifted(&self.schedule.action(), rank)
    }

    /// Renumbers the ranks in this preamble and in `part`. The result computes the same collective,
    /// with the root under its new number. Returns `None` if the numbers would change and the
    /// schedule is [tied to its ranks](Schedule::is_tied_to_ranks).
    pub fn renumbered(mut self, mut part: Part, renumbering: &Renumbering) -> Option<(Self, Part)> {
        if renumbering.is_identity() {
            return Some((self, part));
        }
        let schedule = &mut self.schedule;
        let (false, &Definition::Standard { kind, root }) =
            (schedule.is_tied_to_ranks(), &schedule.collective.definition)
        else {
            return None;
        };
        let ranks = schedule.collective.ranks;
        let domain_of = |new| schedule.domains.set_of(renumbering.old_rank(Rank(new)));
        schedule.domains = Partition::by((0..ranks).map(domain_of));
        schedule.collective = Collective::standard(kind, ranks, renumbering.new_rank(root));
        schedule.symmetry = Symmetry::default();
        part.renumber(renumbering, &schedule.collective, schedule.pieces);
        self.reduction_order = self.reduction_order.map(|order| order.renumbered(renumbering));
        self.digest = digest((self.digest, renumbering));
        Some((self, part))
    }
}

impl Part {
    /// Extracts the part that `rank` runs.
    pub fn new(verified: &Verified, rank: Rank) -> Self {
        Self::of_representative(verified, rank).shifted(&verified.schedule().action(), rank)
    }

    /// Extracts the part that `rank` runs in calls with the given lengths. Fails if the schedule
    /// cannot run such calls.
    pub fn for_lengths(verified: &Verified, rank: Rank, lengths: Lengths) -> Result<Self, String> {
        let (schedule, mut part) = (verified.schedule(), Self::of_representative(verified, rank));
        if lengths == Lengths::Uneven {
            let refusal = |why| format!("{} cannot take uneven parts: {why}", schedule.name);
            UnevenEntry::check_limits(schedule).map_err(refusal)?;
            part.carried = Some(verified.carried(rank).map_err(refusal)?);
        }
        Ok(part.shifted(&schedule.action(), rank))
    }

    /// Extracts the part that the representative of `rank` runs.
    pub fn of_representative(verified: &Verified, rank: Rank) -> Self {
        let schedule = verified.schedule();
        let (action, position) = (schedule.action(), schedule.symmetry.position(rank));
        let rank = action.representative(position);
        let peers = verified.peers(rank);
        let sent_by = |position: usize| {
            let steps = schedule.ranks[position].iter().flat_map(|lane| &lane.steps);
            let written = steps.flat_map(|step| &step.moves).flat_map(|one| &one.to);
            let (action, sender) = (&action, action.representative(position));
            let flagged = written.filter(|place| place.area.is_flagged());
            let sent = flagged.map(|&it| action.split_place(it)).filter(|it| it.of.rank == rank);
            sent.map(move |it| (it.of, action.rank(sender, action.inverse(it.shift))))
        };
        // Packets and lines never cross a network, so only peers in the same domain can send them.
        let near = peers.iter().filter(|&&peer| !schedule.domains.separates(rank, peer));
        let senders = near.map(|&peer| action.position(peer)).unique().flat_map(sent_by).collect();
        Self {
            rank,
            lanes: schedule.ranks[position].clone(),
            senders,
            peers,
            rounds: verified.rounds(position).map(|(count, of_step)| (count, of_step.to_vec())),
            terms: verified.terms(position).to_vec(),
            presence: verified.presence(rank).to_vec(),
            carried: None,
        }
    }

    /// Turns a representative's part into that of `rank`, which must be one of its images.
    fn shifted(mut self, action: &Action, rank: Rank) -> Self {
        let (shift, mut terms) = (action.split(rank).shift, &mut self.terms[..]);
        for lane in &mut self.lanes {
            for one in lane.steps.iter().flat_map(|step| &step.moves) {
                let own = terms.split_off_mut(..one.reduced_sources()).unwrap_or_default();
                action.restore_order(own, one.keeps_order, shift);
            }
            action.shift_lane(lane, shift);
        }
        for (place, sender) in &mut self.senders {
            (*place, *sender) = (action.place(*place, shift), action.rank(*sender, shift));
        }
        self.carried.iter_mut().flatten().for_each(|place| *place = action.place(*place, shift));
        self.peers.iter_mut().for_each(|peer| *peer = action.rank(*peer, shift));
        self.peers.sort_unstable();
        Self { rank, ..self }
    }

    /// Whether the part has everything that is needed to encode it. A part from a bundle of version
    /// 1 lacks the counts that an average needs, and has to be extracted again from its whole
    /// schedule.
    pub fn is_complete(&self) -> bool {
        let moves = self.lanes.iter().flat_map(|lane| &lane.steps).flat_map(|step| &step.moves);
        moves.map(Move::reduced_sources).sum::<usize>() == self.terms.len()
    }

    fn renumber(&mut self, renumbering: &Renumbering, collective: &Collective, pieces: u32) {
        let rename = |rank: &mut Rank| *rank = renumbering.new_rank(*rank);
        let relocate = |place: &mut Place| {
            rename(&mut place.rank);
            if collective.has_part_for_each_rank(place.area) {
                let owner = renumbering.new_rank(Rank(place.chunk / pieces));
                place.chunk = owner.0 * pieces + place.chunk % pieces;
            }
        };
        for Lane { agree_first, steps, closing, agree_last } in &mut self.lanes {
            chain(agree_first, agree_last).for_each(rename);
            closing.iter_mut().for_each(|wait| rename(&mut wait.rank));
            for Step { waits, moves, signals } in steps {
                waits.iter_mut().for_each(|wait| rename(&mut wait.rank));
                signals.iter_mut().for_each(|signal| rename(&mut signal.to));
                let places = moves.iter_mut().flat_map(|one| chain(&mut one.from, &mut one.to));
                places.for_each(relocate);
            }
        }
        for (place, sender) in &mut self.senders {
            relocate(place);
            rename(sender);
        }
        self.carried.iter_mut().flatten().for_each(relocate);
        chain([&mut self.rank], &mut self.peers).for_each(rename);
        self.peers.sort_unstable();
    }
}

impl Schedule {
    /// Whether the schedule's ranks cannot be renumbered. That is so if the schedule is restricted
    /// to particular links, or if it computes a user's own collective, for which it is unknown how
    /// the parts of a buffer relate to ranks.
    pub fn is_tied_to_ranks(&self) -> bool {
        self.links != Links::All || self.collective.kind().is_none()
    }
}
