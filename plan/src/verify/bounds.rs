//! Proves that everything that a schedule names exists and can be reached. The later proofs use
//! these names as indices without checking them again.

use rayon::prelude::*;
use rustc_hash::FxHashSet;
use strum::VariantArray;

use super::events::Extents;
use super::finding::{Findings, Proof};
use super::typed_bounds;
use crate::{
    Area, Definition, Lane, Links, MAX_CELLS, MAX_LANES, Move, Place, Rank, Schedule, Sum, Wait,
};

/// The limit on the total number of steps, waits, sources and destinations. The later proofs number
/// each of these in 32 bits. They number moves in 29 bits, which is enough because a move has at
/// least two places.
const MAX_ITEMS: usize = 1 << 30;

/// Checks the bounds, and returns the ranks that each representative communicates with.
pub(super) fn check(schedule: &Schedule, findings: &mut Findings) -> Vec<Vec<Rank>> {
    if let Err(message) = check_header(schedule) {
        findings.add(Proof::Bounds, None, message);
        return Vec::new();
    }
    let (symmetry, ranks) = (&schedule.symmetry, schedule.ranks.len());
    let checked: Vec<_> = (0..ranks).into_par_iter().map(|it| check_rank(schedule, it)).collect();
    if checked.iter().map(|checker| checker.items).sum::<usize>() > MAX_ITEMS {
        let message = format!("the schedule has more than {MAX_ITEMS} steps, waits and places");
        findings.add(Proof::Bounds, None, message);
    }
    let mut peers = vec![Vec::new(); ranks];
    let mut network_scratch_users = Vec::new();
    for checker in checked {
        for &peer in &checker.named {
            let back = symmetry.inverse(symmetry.split(peer).shift);
            peers[symmetry.position(checker.rank)].push(peer);
            peers[symmetry.position(peer)].push(symmetry.rank(checker.rank, back));
        }
        network_scratch_users.extend(checker.uses_network_scratch.then_some(checker.rank));
        findings.append(checker.findings);
    }
    for own in &mut peers {
        own.sort_unstable();
        own.dedup();
    }

    if let Links::Only(links) | Links::InDomains(links) = &schedule.links {
        let has_network = matches!(schedule.links, Links::InDomains(_));
        let links: FxHashSet<_> = links.iter().map(|&(a, b)| (a.min(b), a.max(b))).collect();
        let has_wire = |a: Rank, b: Rank| links.contains(&(a.min(b), a.max(b)));
        let mut existing = links.iter().filter(|(_, b)| b.0 < schedule.collective.ranks);
        let is_symmetric = existing.all(|&(a, b)| {
            symmetry.generators().all(|by| has_wire(symmetry.rank(a, by), symmetry.rank(b, by)))
        });
        if !is_symmetric {
            findings.add(Proof::Bounds, None, "the symmetry does not map links to links".into());
        }
        for (own, a) in peers.iter().zip(symmetry.representatives(schedule.collective.ranks)) {
            let is_linked = |b| has_wire(a, b) || has_network && schedule.domains.separates(a, b);
            for &b in own.iter().filter(|&&b| !is_linked(b)) {
                let (a, b) = (a.min(b), a.max(b));
                let message = format!("ranks {a} and {b} talk to each other, but have no link");
                findings.add(Proof::Bounds, None, message);
            }
        }
    }
    // A kernel is only given the address of the network's scratch if it uses the network.
    for rank in network_scratch_users {
        let own = &peers[symmetry.position(rank)];
        if !own.iter().any(|&peer| schedule.domains.separates(rank, peer)) {
            let message = format!("rank {rank} uses the network's scratch, but no network");
            findings.add(Proof::Bounds, None, message);
        }
    }
    peers
}

fn check_rank(schedule: &Schedule, position: usize) -> RankChecker<'_> {
    let rank = schedule.symmetry.representative(position);
    let (named, items, findings) = Default::default();
    let mut checker =
        RankChecker { schedule, rank, named, items, uses_network_scratch: false, findings };
    for (id, lane) in schedule.ranks[position].iter().enumerate() {
        if let Err(fault) = checker.lane(lane) {
            checker.findings.add(Proof::Bounds, None, format!("lane {id} of rank {rank} {fault}"));
        }
        for one in lane.steps.iter().flat_map(|step| &step.moves) {
            if let Err(fault) = checker.one_move(one) {
                let origin = schedule.origins.get(one.origin.index());
                let at = origin.map(|origin| format!(" at {origin}")).unwrap_or_default();
                checker.findings.add(Proof::Bounds, origin, format!("rank {rank} {fault}{at}"));
            }
        }
    }
    checker
}

fn require(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}

fn check_header(schedule: &Schedule) -> Result<(), String> {
    let mut origins = schedule.origins.iter().enumerate();
    require(origins.all(|(own, it)| it.caller.is_none_or(|caller| caller.index() < own)), || {
        "the caller of an origin must be listed before that origin".into()
    })?;
    let ranks = schedule.collective.ranks;
    schedule.domains.check(ranks)?;
    check_symmetry(schedule)?;
    typed_bounds::check_header(schedule)?;
    require(
        schedule.ranks.iter().all(|lanes| (1..=MAX_LANES as usize).contains(&lanes.len())),
        || format!("every rank needs 1 to {MAX_LANES} lanes"),
    )?;
    require(matches!(schedule.scratch.depth, 1 | 2 | 4), || {
        format!("scratch is 1, 2 or 4 tiles deep, not {}", schedule.scratch.depth)
    })?;
    require(schedule.chunks(Area::Input) > 0 && schedule.chunks(Area::Output) > 0, || {
        "the input and the output need at least one chunk".into()
    })?;
    let parts = schedule.collective.parts_of_representatives(&schedule.symmetry);
    let slots: u64 = schedule.scratch.slots.into_iter().map(u64::from).sum();
    check_cells(parts.saturating_mul(schedule.pieces.into()).saturating_add(slots))?;
    match &schedule.collective.definition {
        Definition::Standard { root, .. } => {
            require(root.0 < ranks, || format!("the root, {root}, is not one of the {ranks} ranks"))
        }
        Definition::Custom(custom) => {
            // The operands of an application may refer to the applications before it.
            let exist = |sums: &[Sum], applications: usize| {
                let end = custom.input_parts as usize + applications;
                let mut terms = sums.iter().flat_map(|sum| sum.terms());
                terms.all(|term| (term.chunk as usize) < end && term.ranks.end <= ranks)
            };
            let fits = custom.outputs.len() == ranks as usize * custom.output_parts as usize
                && exist(&custom.outputs, custom.applications.len())
                && custom.applications.iter().enumerate().all(|(own, it)| exist(&it.1, own));
            require(fits, || format!("the definition of {} does not fit its buffers", custom.name))
        }
    }
}

fn check_cells(cells: u64) -> Result<(), String> {
    require(cells <= 2 * MAX_CELLS, || {
        format!("the schedule has more than {} chunks", 2 * MAX_CELLS)
    })
}

/// Returns how many chunks of each area the proofs have to keep track of on each representative.
/// The schedule must be within bounds.
pub(super) fn extents(schedule: &Schedule) -> Result<Vec<Extents>, String> {
    let (action, slots) = (schedule.action(), schedule.scratch.slots.map(u64::from));
    // The root of a gather has a slot for each rank, and the other ranks have none.
    let is_sparse = slots.iter().sum::<u64>() * schedule.ranks.len() as u64 > 4 * schedule.size();
    let chunks = |rank, area: Area| match schedule.supplies(rank, area) {
        true if area.is_callers() || !is_sparse => schedule.chunks(area) as u32,
        _ => 0,
    };
    let of_rank = |rank| std::array::from_fn(|area| chunks(rank, Area::VARIANTS[area]));
    let mut extents: Vec<Extents> =
        action.representatives(schedule.collective.ranks).map(of_rank).collect();
    let steps = schedule.lanes().filter(|_| is_sparse).flat_map(|(.., lane)| &lane.steps);
    for &place in steps.flat_map(|step| &step.moves).flat_map(|it| it.from.iter().chain(&it.to)) {
        let Place { area, rank, chunk } = action.split_place(place).of;
        let extent = &mut extents[action.position(rank)][area as usize];
        *extent = (chunk + 1).max(*extent);
    }
    check_cells(extents.iter().flatten().copied().map(u64::from).sum()).map(|()| extents)
}

fn check_symmetry(schedule: &Schedule) -> Result<(), String> {
    let Schedule { symmetry, collective, domains, .. } = schedule;
    let (ranks, listed) = (collective.ranks, schedule.ranks.len());
    symmetry.check(ranks, schedule.pieces, schedule.scratch.slots_of(Area::Scratch))?;
    require(symmetry.is_trivial() || collective.is_symmetric(), || {
        format!("a schedule for {} cannot have a symmetry", collective.name())
    })?;
    require(symmetry.preserves(domains, ranks), || {
        "the symmetry does not map domains to domains".into()
    })?;
    require(listed == symmetry.representatives(ranks).len(), || match symmetry.order() {
        1 => format!("the collective has {ranks} ranks, but {listed} have lanes"),
        order => format!("the symmetry has {} representatives, not {listed}", ranks / order),
    })
}

struct RankChecker<'a> {
    schedule: &'a Schedule,
    rank: Rank,
    /// The other ranks that this rank's lanes name.
    named: FxHashSet<Rank>,
    /// The number of this rank's items that count towards [`MAX_ITEMS`].
    items: usize,
    uses_network_scratch: bool,
    findings: Findings,
}

impl RankChecker<'_> {
    fn peer(&mut self, peer: Rank) -> Result<(), String> {
        require(peer.0 < self.schedule.collective.ranks, || {
            format!("names rank {peer}, which does not exist")
        })?;
        if peer != self.rank {
            self.named.insert(peer);
        }
        Ok(())
    }

    fn lane(&mut self, lane: &Lane) -> Result<(), String> {
        for &peer in lane.agree_first.iter().chain(&lane.agree_last) {
            require(peer != self.rank, || "agrees with its own rank".into())?;
            self.peer(peer)?;
        }
        self.items += lane.steps.len();
        for step in &lane.steps {
            step.waits.iter().try_for_each(|wait| self.wait(wait))?;
            step.signals.iter().try_for_each(|signal| self.peer(signal.to))?;
            require(step.signals.is_sorted_by(|a, b| a.to < b.to), || {
                "signals one rank twice in a step".into()
            })?;
        }
        require(lane.closing.iter().all(|wait| !wait.credit), || "closes with a credit".into())?;
        lane.closing.iter().try_for_each(|wait| self.wait(wait))
    }

    fn wait(&mut self, &Wait { rank, lane, step, .. }: &Wait) -> Result<(), String> {
        self.items += 1;
        self.peer(rank)?;
        let lanes = &self.schedule.ranks[self.schedule.symmetry.position(rank)];
        let steps = lanes.get(lane.index()).map(|lane| lane.steps.len());
        require(step.index() < steps.unwrap_or(0), || {
            format!("waits for step {step} of lane {lane} of rank {rank}, which does not exist")
        })
    }

    fn one_move(&mut self, one: &Move) -> Result<(), String> {
        let origins = &self.schedule.origins;
        if let Some(origin) = one.origins().find(|origin| origin.index() >= origins.len()) {
            return Err(format!("has a move with origin {origin}, which is not listed"));
        }
        require(!one.from.is_empty() && !one.to.is_empty(), || {
            "has a move without a source or without a destination".into()
        })?;
        require(one.piece < self.schedule.pieces, || {
            format!("moves piece {} of only {}", one.piece, self.schedule.pieces)
        })?;
        let digits = self.schedule.symmetry.highest_digits(one.keeps_order, one.from.len() as u32);
        require(digits.is_some(), || "keeps an order along axes that its sources lack".into())?;
        let places = || one.from.iter().chain(&one.to);
        let uses = |area| places().any(|place| place.area == area);
        require(!(uses(Area::Packets) && uses(Area::Lines)), || {
            "mixes packets and lines in one move".into()
        })?;
        self.uses_network_scratch |= uses(Area::Network);
        places().try_for_each(|&place| self.place(place))?;
        typed_bounds::check_move(self.schedule, self.rank, one)?;
        match self.schedule.crosses_network(self.rank, one) {
            true => self.put_or_get(one)?,
            false => places().try_for_each(|&place| self.addressed(place))?,
        }
        let sides = [(one.multicast.from, &one.from), (one.multicast.to, &one.to)];
        sides.into_iter().filter(|side| side.0).try_for_each(|(_, side)| self.multicast(side))?;
        for place in &one.from {
            require(!place.area.is_flagged() || place.rank == self.rank, || {
                format!("polls {place}, which is another rank's")
            })?;
        }
        for place in &one.to {
            require(place.area != Area::Input, || format!("writes {place}"))?;
        }
        Ok(())
    }

    fn addressed(&self, place: Place) -> Result<(), String> {
        require(place.rank == self.rank || self.schedule.registered.exposes(place.area), || {
            format!("uses {place}, which is not registered,")
        })
    }

    fn put_or_get(&self, one: &Move) -> Result<(), String> {
        let Schedule { domains, registered, nic_reach, .. } = self.schedule;
        let is_own = |place: &Place| place.rank == self.rank;
        let is_remote = |place: &Place| domains.separates(self.rank, place.rank);
        let fits = match (&one.from[..], &one.to[..]) {
            ([from], [to]) if is_remote(from) => is_own(to),
            ([from], to) => is_own(from) && to.iter().all(is_remote),
            _ => false,
        };
        require(fits, || "crosses the network with a move that is neither a put nor a get".into())?;
        one.from.iter().chain(&one.to).try_for_each(|place| {
            require(nic_reach.includes(place.area, *registered, is_own(place)), || {
                format!("needs the network to reach {place}")
            })
        })
    }

    fn multicast(&self, side: &[Place]) -> Result<(), String> {
        let Schedule { domains, collective, registered, .. } = self.schedule;
        let Place { area, chunk, .. } = side[0];
        let is_group = side.iter().all(|place| (place.area, place.chunk) == (area, chunk))
            && domains.is_set(self.rank, collective.ranks, side.iter().map(|place| place.rank));
        require(is_group && registered.exposes(area) && !area.is_flagged(), || {
            "multicasts something other than one bare chunk of every rank in its domain".into()
        })
    }

    fn place(&mut self, place: Place) -> Result<(), String> {
        self.items += 1;
        self.peer(place.rank)?;
        let (schedule, area) = (self.schedule, place.area);
        require(u64::from(place.chunk) < schedule.chunks(area), || {
            format!("uses {place}, though {area} has {} chunks,", schedule.chunks(area))
        })?;
        require(schedule.supplies(place.rank, area), || {
            format!(
                "uses {place}, though only the root of a {} has one,",
                schedule.collective.name()
            )
        })
    }
}
