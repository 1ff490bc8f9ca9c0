//! Proves that a correct schedule is also right for [uneven](crate::Lengths) calls, whatever their
//! counts are.
//!
//! In such a call, a move is as long as the count of the part that it carries. The other proofs
//! hold for each element on its own, so they still hold if the elements beyond each count are left
//! out everywhere. It remains to show that all places of a move have the same count. A schedule
//! could break that by keeping one part in the output of another for a while.

use super::events::Events;
use super::order::Order;
use crate::{Area, Image, Place, Rank};

/// Returns for each move of the representative of `rank`, in the order of its lanes, a chunk of an
/// input that the move carries.
pub(super) fn find(events: &Events, order: &Order, rank: Rank) -> Result<Vec<Place>, String> {
    let (schedule, action) = (events.schedule, &events.action);
    let count_of = |Place { area, rank, chunk }: Place| {
        let numbers = schedule.collective.count_numbers(area, rank);
        numbers.map(|numbers| numbers.of(chunk / schedule.pieces))
    };
    let (mut cells, mut own) = (vec![None; events.cells()], Vec::new());
    for (event, _, moves) in events.walk(&order.events, |_| true) {
        for one in moves {
            let read = |&place: &Place| match (place.area, events.locate(place)) {
                (Area::Input, _) => place,
                (_, Image { of, shift }) => action.place(cells[of].expect("it is written"), shift),
            };
            let carried = read(&one.from[0]);
            let outputs = one.to.iter().copied().filter(|place| place.area.is_callers());
            if one.from.iter().map(read).chain(outputs).any(|it| count_of(it) != count_of(carried))
            {
                let step = events.describe(event, Some(one));
                return Err(format!("{step} mixes parts whose counts may differ"));
            }
            for Image { of, shift } in one.to.iter().map(|&place| events.locate(place)) {
                cells[of] = Some(action.place(carried, action.inverse(shift)));
            }
            if events.lanes_of(rank).contains(&events.lane_index(event)) {
                own.push((event, carried));
            }
        }
    }
    own.sort_by_key(|it| it.0);
    Ok(own.into_iter().map(|it| it.1).collect())
}
