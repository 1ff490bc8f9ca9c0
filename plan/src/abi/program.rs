//! One rank's part of a verified schedule, encoded as a kernel's shape and table.

use rustc_hash::FxHashSet;

use super::encoder::{EntrySource, LaneEncoder, TooWide};
use super::entry::{Entry, LocalRanks, flags};
use super::lines::LineSets;
use super::shape::{KernelShape, Typing, Unrolled, Walk};
use super::typing::Demands;
use crate::{
    Collective, LaneId, Lengths, Move, NicReach, Part, Partition, Preamble, Rank, Registered,
    Scratch, Verified,
};

/// A lane with more stages than this, or with more entries than the next constant, is not unrolled.
const MAX_UNROLLED_STAGES: usize = 5;
const MAX_UNROLLED_ENTRIES: usize = super::MIN_THREADS as usize;

/// Everything that one rank needs to run a schedule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RankProgram {
    /// The algorithm's name.
    pub name: String,
    /// A hash of the whole schedule, by which ranks check that they are running the same one.
    pub digest: u64,
    /// The collective that the schedule computes.
    pub collective: Collective,
    /// The number of chunks in a part.
    pub pieces: u32,
    /// The buffers that must be windows.
    pub registered: Registered,
    /// The domains that the schedule was compiled for.
    pub domains: Partition,
    /// The memory that the schedule's puts and gets may use.
    pub nic_reach: NicReach,
    /// Whether the schedule may be called in place.
    pub in_place: bool,
    /// The scratch that the schedule needs on each rank.
    pub scratch: Scratch,
    /// What the schedule demands of a call, if it is typed.
    pub demands: Option<Demands>,
    /// The calls that the table is for.
    pub lengths: Lengths,
    /// Whether any of this rank's moves has no place in the caller's buffers.
    pub relays: bool,
    /// The number of lanes of this rank.
    pub lanes: u32,
    /// The most lanes that any rank has. Every rank divides its blocks by this number, so that all
    /// lanes of all ranks have equally many blocks.
    pub widest: u32,
    /// The most steps that any lane of any rank has. Each tile advances the
    /// [clock](super::BlockState::clock) by this number.
    pub steps: u32,
    /// The most reductions along rows that any lane of any rank makes.
    pub row_reductions: u32,
    /// Whether several blocks may [share a row](super::Slicing::sharers).
    pub can_share_rows: bool,
    /// Whether no reduction has [too many terms](crate::MAX_AVERAGED_TERMS) for an average.
    pub can_average: bool,
    /// The other ranks that this rank communicates with in any way.
    pub peers: Vec<Rank>,
    /// The shape of the specialised kernel that runs this program.
    pub shape: KernelShape,
    /// The table that the kernel reads.
    pub table: Vec<Entry>,
    /// The index in the last lane's body of the first stage that needs anything from another lane.
    pub first_receiving: u32,
    /// The program in the form for the GPU's copy engines, if they can run the schedule.
    pub copies: Option<super::Copies>,
    /// The whole schedule's [`Verified::reduction_order`].
    pub reduction_order: Result<crate::ReductionOrder, crate::NotInvariant>,
    pub(super) rank: Rank,
    lines: LineSets,
    /// For each entry of the table, the rank that the entry waits for and its source lines.
    blame: Vec<EntrySource>,
}

impl RankProgram {
    /// Encodes the lanes of `rank`.
    pub fn new(verified: &Verified, rank: Rank) -> Result<Self, TooWide> {
        Self::encode(&Preamble::new(verified), &Part::new(verified, rank))
    }

    /// Encodes a [complete](Part::is_complete) part, which may have been stored.
    pub fn encode(preamble: &Preamble, part: &Part) -> Result<Self, TooWide> {
        let (schedule, Part { lanes, peers, rank, .. }) = (&preamble.schedule, part);
        let mut rows = vec![(Entry::default(), (None, None)); lanes.len()];
        let local_ranks = LocalRanks::new(*rank, schedule.collective.ranks, &schedule.domains);
        let (senders, mut stages) = (part.senders.iter().copied().collect(), Vec::new());
        let (mut terms, mut lines) = (&part.terms[..], LineSets::new(schedule.origins.clone()));
        let (mut typing, mut presence) = (Typing::of(schedule), &part.presence[..]);
        let mut carried = part.carried.as_deref().unwrap_or_default();
        let mut first_receiving = 0;
        for (index, lane) in lanes.iter().enumerate() {
            let id = LaneId::at(index);
            let mut encoder = LaneEncoder::new(
                schedule,
                &senders,
                &local_ranks,
                id,
                terms,
                &mut lines,
                typing.as_mut(),
            );
            let moves = lane.steps.iter().map(|step| step.moves.len()).sum();
            encoder.carried = carried.split_off(..moves).unwrap_or_default();
            encoder.presence = presence;
            encoder.lane(lane)?;
            first_receiving = encoder.first_receiving.unwrap_or(encoder.body.len()) as u32;
            presence = &presence[presence.len() - encoder.presence.len()..];
            terms = &terms[terms.len() - encoder.terms.len()..];
            rows[index].0 = Entry::lane(rows.len(), peers.len(), encoder.body.len());
            let agree_first: FxHashSet<Rank> = lane.agree_first.iter().copied().collect();
            rows.extend(peers.iter().map(|&peer| {
                let tag = if agree_first.contains(&peer) { flags::AGREE_FIRST } else { 0 };
                (Entry::peer(&local_ranks, peer, tag), (Some(peer), None))
            }));
            rows.append(&mut encoder.body);
            stages.append(&mut encoder.stages);
        }

        let is_short = stages.len() <= MAX_UNROLLED_STAGES && rows.len() <= MAX_UNROLLED_ENTRIES;
        let walk = match &lanes[..] {
            [_] if is_short => Walk::Unrolled(Unrolled { peers: peers.len() as u32, stages }),
            _ => Walk::Looped(stages.iter().filter_map(|stage| stage.shape).collect()),
        };
        let (table, blame) = rows.into_iter().unzip();
        let uses_network = peers.iter().any(|&peer| local_ranks.of(peer).is_none());
        let mut moves = lanes.iter().flat_map(|lane| &lane.steps).flat_map(|step| &step.moves);
        let relays = |one: &Move| !one.from.iter().chain(&one.to).any(|it| it.area.is_callers());
        Ok(Self {
            lengths: if part.carried.is_some() { Lengths::Uneven } else { Lengths::Even },
            relays: moves.any(relays),
            name: schedule.name.clone(),
            digest: preamble.digest,
            collective: schedule.collective.clone(),
            pieces: schedule.pieces,
            registered: schedule.registered,
            domains: schedule.domains.clone(),
            nic_reach: schedule.nic_reach,
            in_place: schedule.in_place,
            scratch: schedule.scratch,
            demands: Demands::of(schedule),
            lanes: lanes.len() as u32,
            widest: preamble.widest,
            steps: preamble.steps,
            row_reductions: preamble.row_reductions,
            can_average: !preamble.has_too_many_terms,
            can_share_rows: typing
                .as_ref()
                .is_some_and(|it| it.has_rows && it.registered == Registered::NEITHER)
                && !preamble.keeps_rows_whole,
            peers: peers.to_vec(),
            shape: KernelShape {
                walk,
                agrees_first: lanes.iter().any(|lane| !lane.agree_first.is_empty()),
                uses_network,
                typing,
                has_many_peers: uses_network && peers.len() > super::Ring::PEERS_IN_BATCH as usize,
            },
            table,
            first_receiving,
            copies: super::Copies::new(part),
            reduction_order: preamble.reduction_order.clone(),
            rank: *rank,
            lines,
            blame,
        })
    }

    /// Returns the rank that an entry of the table waits for and the entry's source lines, where
    /// those are known. An error message uses them to say where a kernel was stuck.
    pub fn blame(&self, entry: usize) -> (Option<Rank>, Option<String>) {
        let (peer, origin) = self.blame.get(entry).copied().unwrap_or_default();
        (peer, origin.map(|lines| self.lines.describe(lines)))
    }
}
