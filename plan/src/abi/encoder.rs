//! Encodes a lane's steps as [`Stage`]s and as the entries of a table.
//!
//! A step only starts its puts and gets. The lane *flushes* them, which means that it waits for
//! them to finish, before it does anything that relies on the step being over. A signal over the
//! network needs no flush, because the proxy holds it back until the earlier requests have
//! finished.

use itertools::Itertools;
use rustc_hash::FxHashMap;
use thiserror::Error;

use super::entry::{Entry, LocalRanks, PAGE_ENTRIES, flags};
use super::lines::{LineSetId, LineSets};
use super::posts::{Post, posts};
use super::ring::Ring;
use super::routing::RoutedEntry;
use super::shape::{Fan, MoveShape, Stage, Typing};
use super::typing::{own_source, plain_routine};
use super::uneven::UnevenEntry;
use crate::{
    Area, Element, Function, Lane, LaneId, MAX_AVERAGED_TERMS, Move, Origin, OriginId, Place,
    Presence, Rank, Schedule, Signal, SignalKind, Step, StepId, StepPresence, Wait,
};

/// The most waits in one stage, and likewise the most signals and the most posts. A step with more
/// takes several stages.
const MAX_COUNTERS: usize = 256;
/// The most places in one stage, and so in one move.
pub const MAX_PLACES: usize = PAGE_ENTRIES - 2 * MAX_COUNTERS - 1;

/// The error for a move that has more sources and destinations than a kernel can take.
#[derive(Clone, Debug, Error)]
#[error("the move at {origin} has {places} places, and a kernel takes at most {MAX_PLACES}")]
pub struct TooWide {
    origin: Origin,
    places: usize,
}

/// The rank that an entry waits for and the entry's source lines, for error messages.
pub type EntrySource = (Option<Rank>, Option<LineSetId>);
type Row = (Entry, EntrySource);
type StageRows = (Stage, Vec<Row>);

/// A move, with what the verifier has found out about it.
#[derive(Clone, Copy)]
struct Annotated<'a> {
    one: &'a Move,
    /// The number of inputs that have been reduced into each source. A copy has none.
    terms: &'a [u32],
    /// In an uneven program, the [detail](UnevenEntry) of each of the move's places.
    uneven_detail: Option<u32>,
}

pub struct LaneEncoder<'a> {
    schedule: &'a Schedule,
    local_ranks: &'a LocalRanks,
    lane: LaneId,
    /// The rank that writes each of this rank's places of packets or lines.
    senders: &'a FxHashMap<Place, Rank>,
    /// The part's [`terms`](crate::Part::terms) for the moves that have not been encoded yet.
    pub terms: &'a [u32],
    /// Likewise, the rest of the part's presence. It is empty until the caller sets it.
    pub presence: &'a [Presence],
    /// Likewise, the chunk that each of the lane's moves carries, if the program is uneven.
    pub carried: &'a [Place],
    step_presence: StepPresence,
    lines: &'a mut LineSets,
    typing: Option<&'a mut Typing>,
    pub body: Vec<Row>,
    pub stages: Vec<Stage>,
    last_header: usize,
    /// Whether some threads of the block may still be in a wait or in a move of an earlier step.
    needs_barrier: bool,
    /// Whether puts or gets may be unfinished.
    is_in_flight: bool,
    /// The number of descriptors that have been posted since the last flush.
    posted: u32,
    /// The number of reductions along rows in the moves so far.
    row_reductions: u32,
    /// Whether the lane has needed anything from another lane in this tile.
    has_received: bool,
    /// The index in the body of the first stage for which that is so.
    pub first_receiving: Option<usize>,
}

/// Returns the last stage if there is one and `can_share` is true. Otherwise it adds a new stage.
fn open(stages: &mut Vec<StageRows>, can_share: bool) -> &mut StageRows {
    if !can_share || stages.is_empty() {
        stages.push(StageRows::default());
    }
    stages.last_mut().expect("there is one now")
}

impl<'a> LaneEncoder<'a> {
    pub fn new(
        schedule: &'a Schedule,
        senders: &'a FxHashMap<Place, Rank>,
        local_ranks: &'a LocalRanks,
        lane: LaneId,
        terms: &'a [u32],
        lines: &'a mut LineSets,
        typing: Option<&'a mut Typing>,
    ) -> Self {
        let (body, stages) = (Vec::new(), Vec::new());
        Self {
            schedule,
            local_ranks,
            lane,
            senders,
            terms,
            presence: &[],
            carried: &[],
            step_presence: StepPresence::default(),
            lines,
            typing,
            body,
            stages,
            last_header: 0,
            needs_barrier: false,
            is_in_flight: false,
            posted: 0,
            row_reductions: 0,
            has_received: false,
            first_receiving: None,
        }
    }

    pub fn lane(&mut self, lane: &Lane) -> Result<(), TooWide> {
        for (index, step) in lane.steps.iter().enumerate() {
            self.step(StepId::at(index), step)?;
        }
        self.has_received = true;
        let last = lane.steps.iter().flat_map(|step| &step.moves).last();
        let origin = last.and_then(|one| self.lines.add(one.origins()));
        let closing = lane.closing.iter().map(|wait| self.wait(wait, flags::LAST_TILE, origin));
        let agreements = lane
            .agree_last
            .iter()
            .map(|&peer| (Entry::agree_last(self.local_ranks, peer), (Some(peer), origin)));
        for waits in closing.chain(agreements).collect_vec().chunks(MAX_COUNTERS) {
            self.emit(Stage { waits: waits.len() as u32, ..Stage::default() }, waits.to_vec());
        }
        Ok(())
    }

    fn wait(&self, wait: &Wait, when: u32, origin: Option<LineSetId>) -> Row {
        let when = if wait.credit { flags::AWAITS_CREDIT } else { when };
        let entry = Entry::counter(
            self.local_ranks,
            self.local_ranks.me,
            (wait.rank, wait.lane, wait.step),
            when,
        );
        (entry, (Some(wait.rank), origin))
    }

    fn step(&mut self, id: StepId, step: &Step) -> Result<(), TooWide> {
        let origin = self.lines.add(step.moves.iter().flat_map(Move::origins));
        self.step_presence = StepPresence::take(step, &mut self.presence);
        let mut sources = step.moves.iter().flat_map(|one| &one.from);
        self.has_received |=
            step.waits.iter().any(|wait| !wait.credit) || sources.any(|it| it.area.is_flagged());
        let mut stages: Vec<StageRows> = Vec::new();
        for waits in step.waits.chunks(MAX_COUNTERS) {
            let rows = waits.iter().map(|wait| self.wait(wait, 0, origin)).collect();
            // A step that only waits may be the lane's last, and guard the moves of the next tile.
            let has_barrier = step.moves.is_empty() && step.signals.is_empty();
            stages
                .push((Stage { waits: waits.len() as u32, has_barrier, ..Stage::default() }, rows));
            self.needs_barrier = true;
        }

        let (schedule, me) = (self.schedule, self.local_ranks.me);
        let annotated = step.moves.iter().map(|one| Annotated {
            one,
            terms: self.terms.split_off(..one.reduced_sources()).expect("the part is complete"),
            uneven_detail: (self.carried.split_off_first())
                .map(|&carried| UnevenEntry::detail(schedule, carried, one.piece)),
        });
        let (far, near): (Vec<_>, Vec<_>) =
            annotated.partition(|it| schedule.crosses_network(me, it.one));
        let batches = self.posts(&far).into_iter().chain(self.batches(near)?);
        for (index, (moves, mut rows)) in batches.enumerate() {
            let (stage, own) = open(&mut stages, index == 0);
            let is_first = index == 0;
            let (has_barrier, flushes) = (
                moves.has_barrier || is_first && self.needs_barrier,
                is_first && self.is_in_flight,
            );
            *stage = Stage { waits: stage.waits, has_barrier, flushes, ..moves };
            own.append(&mut rows);
        }
        if !step.moves.is_empty() {
            (self.needs_barrier, self.is_in_flight) = (true, !far.is_empty());
        }

        let (far, near): (Vec<Signal>, Vec<_>) =
            step.signals.iter().partition(|signal| self.local_ranks.of(signal.to).is_none());
        let batches = far.chunks(MAX_COUNTERS).chain(near.chunks(MAX_COUNTERS));
        for (index, signals) in batches.enumerate() {
            let is_remote = self.local_ranks.of(signals[0].to).is_none();
            let flushes = !is_remote && std::mem::take(&mut self.is_in_flight);
            let (stage, rows) = open(&mut stages, index == 0 && !flushes);
            let strongest = signals.iter().map(|signal| signal.kind).max();
            stage.signals = signals.len() as u32;
            stage.posts_signals = is_remote;
            stage.flushes |= flushes;
            stage.fences = strongest == Some(SignalKind::Data);
            stage.only_credits = strongest == Some(SignalKind::Credit);
            self.needs_barrier &= stage.only_credits;
            rows.extend(signals.iter().map(|signal| {
                let when = if signal.kind == SignalKind::Credit { flags::GIVES_CREDIT } else { 0 };
                (
                    Entry::counter(self.local_ranks, signal.to, (me, self.lane, id), when),
                    (None, origin),
                )
            }));
        }
        stages.into_iter().for_each(|(stage, rows)| self.emit(stage, rows));
        Ok(())
    }

    /// Encodes puts and gets as stages. Each post has one source and one destination.
    fn posts(&mut self, moves: &[Annotated]) -> Vec<StageRows> {
        // The slots of an uneven program are not full, so each of them is a post.
        let (schedule, runs) = (self.schedule, moves.chunk_by(|it, _| it.uneven_detail.is_none()));
        let all = runs.flat_map(|run| {
            posts(schedule, run.iter().map(|it| it.one)).map(|post| (post, run[0].uneven_detail))
        });
        let pairs = all.map(|(Post { from, to, slots, piece, element, origin }, detail)| {
            let piece = detail.unwrap_or(piece);
            let [mut from, to] = [from, to].map(|place| self.place(place, piece, element, origin));
            from.0.tag |= (slots - 1) << flags::MORE_SLOTS_SHIFT;
            from.0.tag |= if self.schedule.collective.is_routed() { flags::IS_POSTED } else { 0 };
            [from, to]
        });
        let stage_rows = |pairs: &[[Row; 2]]| {
            let (moves, sources, destinations) = (pairs.len() as u32, 1, 1);
            (
                Stage { posts_moves: true, moves, sources, destinations, ..Stage::default() },
                pairs.concat(),
            )
        };
        pairs.collect_vec().chunks(MAX_COUNTERS).map(stage_rows).collect()
    }

    /// Encodes a step's other moves, with a stage for each shape. Moves of packets and lines come
    /// first, because a peer is already polling for their data.
    fn batches(&mut self, moves: Vec<Annotated>) -> Result<Vec<StageRows>, TooWide> {
        let mut shape_of = |one| match &mut self.typing {
            Some(typing) => typing.shape_of(self.schedule, one),
            None => MoveShape::of(one),
        };
        let keyed =
            |it @ Annotated { one, .. }| ((shape_of(one), one.from.len(), one.to.len()), it);
        let mut moves: Vec<(_, Annotated)> = moves.into_iter().map(keyed).collect();
        let mut batches: Vec<StageRows> = Vec::new();
        moves.sort_by_key(|it| it.0);
        for alike in moves.chunk_by(|a, b| a.0 == b.0) {
            let ((shape, sources, destinations), Annotated { one: first, .. }) = alike[0];
            let places = sources + destinations;
            if places > MAX_PLACES {
                let origin = self.schedule.origins[first.origin.index()].clone();
                return Err(TooWide { origin, places });
            }
            batches.extend(alike.chunks(MAX_PLACES / places).map(|batch| {
                let stage = Stage {
                    shape: Some(shape),
                    // Other warps may still be reading the totals of an earlier stage's rows.
                    has_barrier: self.schedule.row_reductions(first) > 0,
                    moves: batch.len() as u32,
                    sources: sources as u32,
                    destinations: destinations as u32,
                    ..Stage::default()
                };
                (stage, batch.iter().flat_map(|&(_, one)| self.places(shape, one)).collect())
            }));
        }
        batches.sort_by_key(|(stage, _)| std::cmp::Reverse(stage.shape.map(|shape| shape.format)));
        Ok(batches)
    }

    /// The place's length is that of a chunk of `element`.
    fn place(&mut self, place: Place, piece: u32, element: Element, origin: OriginId) -> Row {
        let mut entry = Entry::place(self.local_ranks, place, piece, self.schedule.pieces);
        entry.detail |= (element as u32) << flags::TYPED_SHIFT;
        if let Some(located) = self.schedule.operand_at(place) {
            entry.index = located.part | (located.index as u32) << flags::TYPED_SHIFT;
        }
        if let Some(presence) = self.step_presence.of(place) {
            RoutedEntry::add(&mut entry, presence);
        }
        (entry, (self.senders.get(&place).copied(), self.lines.add([origin])))
    }

    fn places(&mut self, shape: MoveShape, annotated: Annotated) -> Vec<Row> {
        let Annotated { one, terms, uneven_detail } = annotated;
        let piece = uneven_detail.unwrap_or(one.piece);
        // The places of a move with a formula keep their nominal length.
        let plain = plain_routine(self.schedule, one);
        let element = plain.unwrap_or_default();
        let in_table_order = |places: &[Place], fan| {
            let is_late = |&at: &usize| fan != Fan::Many && !places[at].area.is_flagged();
            (0..places.len()).sorted_by_key(is_late).collect_vec()
        };
        let (sources, destinations) =
            (in_table_order(&one.from, shape.sources), in_table_order(&one.to, shape.destinations));
        let mut rows = Vec::with_capacity(sources.len() + destinations.len());
        for &at in &sources {
            let (place, terms) = (one.from[at], terms.get(at).copied().unwrap_or(1));
            let mut row = self.place(place, piece, element, one.origin_of_source(at));
            let is_first_operand = self.schedule.operand_at(place).is_none_or(|it| it.index == 0);
            let takes_factor = place.area == Area::Input && is_first_operand;
            row.0.tag |= self.divisor(terms) | if takes_factor { flags::TAKES_FACTOR } else { 0 };
            rows.push(row);
        }
        for at in destinations {
            rows.push(self.place(one.to[at], piece, element, one.origin_of_destination(at)));
        }
        // The first source stands for the whole move, since a fused reduction has no place.
        rows[0].1.1 = self.lines.add(one.origins());
        if let (Fan::Few { .. }, Some(&last)) = (shape.sources, sources.last()) {
            rows[0].0.tag |= ((sources.len() - 1 - last) as u32) << flags::LAST_TURN_SHIFT;
        }
        rows[0].0.tag |= if one.applies == Function::Finish { flags::COMPLETES } else { 0 };
        rows[0].0.tag |= if shape.multicast.from { flags::MULTICAST_FROM } else { 0 };
        rows[one.from.len()].0.tag |= if shape.multicast.to { flags::MULTICAST_TO } else { 0 };
        rows[one.from.len()].0.tag |= match plain {
            Some(_) => self.divisor(terms.iter().copied().fold(0, u32::saturating_add)),
            None => self.formula_tag(one),
        };
        rows
    }

    /// Returns the field with the number by which an average of floats divides a sum of so many
    /// terms while it is stored.
    ///
    /// The divisor is at least the number of terms, so that the stored quotient is finite. In a
    /// standard collective it is at most the number of ranks, so that small terms lose no more
    /// precision than if each had been divided beforehand. Within those limits it is a power of
    /// two, which causes no rounding. In any other program, a partial sum may also be a result or
    /// the operand of a formula, so each is stored as its own mean.
    fn divisor(&self, terms: u32) -> u32 {
        let (collective, terms) = (&self.schedule.collective, terms.clamp(1, MAX_AVERAGED_TERMS));
        let divisor = match collective.kind().is_some() && !self.schedule.is_typed() {
            true => terms.next_power_of_two().min(collective.ranks),
            false => terms,
        };
        (divisor - 1) << flags::DIVISOR_SHIFT
    }

    /// Returns the fields of the first destination of the lane's next move with a formula.
    fn formula_tag(&mut self, one: &Move) -> u32 {
        let own = own_source(&self.schedule.whole_formula(one), one).map_or(0, |it| it.0 as u32);
        let earlier = self.row_reductions;
        self.row_reductions += self.schedule.row_reductions(one);
        own << flags::OWN_SOURCE_SHIFT | earlier << flags::ROW_REDUCTIONS_SHIFT
    }

    fn emit(&mut self, mut stage: Stage, rows: Vec<Row>) {
        let posts = stage.moves * u32::from(stage.posts_moves)
            + stage.signals * u32::from(stage.posts_signals);
        stage.flushes |= self.posted + posts > Ring::BURST;
        stage.has_barrier |= stage.flushes;
        stage.receives = self.has_received && self.schedule.collective.is_routed();
        self.posted = if stage.flushes { posts } else { self.posted + posts };

        let room = PAGE_ENTRIES - self.body.len() % PAGE_ENTRIES;
        if stage.entries() as usize > room {
            self.body[self.last_header].0.tag |= flags::ENDS_PAGE;
            self.body.resize(self.body.len() + room, Row::default());
        }
        self.last_header = self.body.len();
        self.first_receiving =
            self.first_receiving.or(self.has_received.then_some(self.last_header));
        let lines = self.lines.union(rows.iter().filter_map(|row| row.1.1).dedup());
        self.body.push((Entry::header(&stage), (None, lines)));
        self.body.extend(rows);
        self.stages.push(stage);
    }
}
