//! Finds the [`Presence`] of every place of a routed schedule, and proves that leaving the other
//! tokens out changes no output, whatever the routing is.
//!
//! A kernel reads a token that a place does not hold as zero. So a place has to hold a token only
//! if both of these are true:
//!
//! - The token's value there *can be other than zero*. A routed input of rank `r` is zero for every
//!   token that is not routed to `r`, and a copy or a sum of zeros is zero.
//! - The value *is needed*. A routed output of rank `r` needs only the tokens that are routed to
//!   `r`, and a move needs of its sources what is needed of its destinations.
//!
//! A walk forwards bounds the first set of tokens, and a walk backwards bounds the second. Either
//! bound may serve as the presence.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::events::{Event, Events};
use super::finding::{Findings, Proof};
use super::order::Order;
use crate::{Area, Move, Place, Presence, Primitive, Rank, RankRange, Schedule};

/// The tokens that are routed to any of some ranks, or all tokens.
type Tokens = Option<RankRange>;

fn union(a: Tokens, b: Tokens) -> Tokens {
    a.zip(b).map(|(a, b)| a.with(b))
}

/// What one read of an input finds, or what one write leaves.
#[derive(Clone, Copy)]
struct Value {
    home: Rank,
    other_than_zero: Tokens,
    /// This is `None` for as long as nothing is known to need the value.
    needed: Option<Tokens>,
    held: Held,
}

#[derive(Clone, Copy)]
enum Held {
    /// The place is an operand, which holds these tokens.
    ByOperand(Tokens),
    /// The network has copied the place from the value at this position, as it was.
    LikeSource(usize),
    ByBound,
}

struct Memory<'a> {
    schedule: &'a Schedule,
    values: Vec<Value>,
    /// The position in `values` of what each place holds now.
    latest: FxHashMap<Place, usize>,
}

/// Returns for each rank the presence of each place of each of its moves, in the order of its
/// lanes.
pub(super) fn find(events: &Events, order: &Order, findings: &mut Findings) -> Vec<Vec<Presence>> {
    let schedule = events.schedule;
    let mut memory = Memory { schedule, values: Vec::new(), latest: FxHashMap::default() };
    let mut all: Vec<(Event, &Move, Vec<usize>)> = Vec::new();
    for (event, _, moves) in events.walk(&order.events, |_| true) {
        for one in moves {
            match memory.run(events.lane(event).rank, one) {
                Ok(values) => all.push((event, one, values)),
                Err(fault) => {
                    let message = format!("{} {fault}", events.describe(event, Some(one)));
                    findings.add(Proof::Bounds, Some(events.origin(one)), message);
                    return Vec::new();
                }
            }
        }
    }
    for (_, one, values) in all.iter().rev() {
        let (sources, destinations) = values.split_at(one.from.len());
        let needed = destinations.iter().filter_map(|&at| memory.values[at].needed).reduce(union);
        for &at in sources {
            let own = &mut memory.values[at].needed;
            *own = own.iter().copied().chain(needed).reduce(union);
        }
    }
    all.sort_by_key(|it| it.0);
    let mut ranks = vec![Vec::new(); schedule.ranks.len()];
    for (event, _, values) in all {
        let own = values.into_iter().map(|at| memory.presence(at));
        ranks[events.lane(event).rank.index()].extend(own);
    }
    ranks
}

impl Memory<'_> {
    /// The presence of a place, if it belongs to an operand.
    fn of_operand(&self, place: Place) -> Option<Presence> {
        self.schedule.operand_at(place).map(|it| match it.operand.layout.is_routed() {
            true => Presence { home: Rank(it.part), routed_to: Some(RankRange::of(place.rank)) },
            false => Presence { home: place.rank, routed_to: None },
        })
    }

    fn add(&mut self, value: Value) -> usize {
        self.values.push(value);
        self.values.len() - 1
    }

    fn read(&mut self, place: Place) -> Result<usize, String> {
        match (place.area, self.of_operand(place)) {
            (Area::Input, Some(Presence { home, routed_to })) => {
                let held = Held::ByOperand(routed_to);
                Ok(self.add(Value { home, other_than_zero: routed_to, needed: None, held }))
            }
            (_, Some(Presence { routed_to: Some(_), .. })) => {
                Err(format!("reads {}, which lacks some tokens", self.schedule.name_of(place)))
            }
            _ => Ok(self.latest[&place]),
        }
    }

    /// Returns the positions of the values in the move's sources and then in its destinations.
    fn run(&mut self, rank: Rank, one: &Move) -> Result<Vec<usize>, String> {
        // A place keeps its tokens without gaps, so a token need not stay in the same row.
        if let Some(place) = one.to.iter().find(|place| one.from.contains(place)) {
            return Err(format!("both reads and writes {}", self.schedule.name_of(*place)));
        }
        let mut all: Vec<usize> = one.from.iter().map(|&place| self.read(place)).try_collect()?;
        let home = self.values[all[0]].home;
        if let Some(other) = all.iter().map(|&at| self.values[at].home).find(|&it| it != home) {
            return Err(format!("combines the tokens of rank {home} with those of rank {other}"));
        }
        let formula = self.schedule.whole_formula(one);
        let sources = all.iter().map(|&at| self.values[at].other_than_zero);
        let Ok(nodes) = formula.evaluate(sources, |primitive, operands| {
            Ok::<_, std::convert::Infallible>(match primitive {
                Primitive::Source(_) | Primitive::Round(_) => operands[0],
                Primitive::Reduce | Primitive::Add => union(operands[0], operands[1]),
                _ => None,
            })
        });
        for (position, &place) in one.to.iter().enumerate() {
            let (needed, held) = match self.of_operand(place) {
                Some(due) if due.home != home => {
                    let (name, due) = (self.schedule.name_of(place), due.home);
                    return Err(format!(
                        "writes the tokens of rank {home} to {name}, which is for those of rank \
                         {due}"
                    ));
                }
                Some(Presence { routed_to, .. }) => (Some(routed_to), Held::ByOperand(routed_to)),
                None if self.schedule.crosses_network(rank, one) => {
                    (None, Held::LikeSource(all[0]))
                }
                None => (None, Held::ByBound),
            };
            let other_than_zero = nodes[formula.result(position).index()];
            all.push(self.add(Value { home, other_than_zero, needed, held }));
            self.latest.insert(place, all[all.len() - 1]);
        }
        Ok(all)
    }

    fn presence(&self, mut position: usize) -> Presence {
        loop {
            let Value { home, other_than_zero, needed, held } = self.values[position];
            let routed_to = match held {
                Held::ByOperand(tokens) => tokens,
                Held::ByBound => other_than_zero.or(needed.flatten()),
                Held::LikeSource(source) => {
                    position = source;
                    continue;
                }
            };
            return Presence { home, routed_to };
        }
    }
}
