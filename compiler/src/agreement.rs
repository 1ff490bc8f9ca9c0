//! Decides when each lane checks that its peers are making the same call.
//!
//! It checks first those whose buffers it touches or whose data it takes. But where every rank
//! hears from every other, the check of the data can wait until the end, when the answer is already
//! there.

use std::collections::BTreeSet;

use hocket_plan::{Lane, Rank, SignalKind, Wait};

use crate::steps::Steps;
use crate::tasks::Tasks;

#[derive(Default)]
struct Contacts {
    touched: BTreeSet<Rank>,
    heard: BTreeSet<Rank>,
}

pub fn add(ranks: &mut [Vec<Lane>], tasks: &Tasks, steps: &Steps) {
    let mut contacts: Vec<Vec<Contacts>> = ranks.iter().map(|_| Vec::new()).collect();
    for info in &steps.lanes {
        let mut own = Contacts::default();
        for &task in info.steps.clone().flat_map(|step| steps.tasks(step)) {
            let task = &tasks[task];
            let places = task.from.iter().chain(&task.to).map(|&spot| tasks[spot].place);
            own.touched.extend(places.filter(|at| at.area.is_callers()).map(|at| at.rank));
            let packets = task.from.iter().filter(|&&spot| tasks[spot].place.area.is_flagged());
            own.heard.extend(packets.map(|&spot| tasks.writer(spot).rank));
        }
        let lane = &ranks[info.rank.index()][info.id.index()];
        let waits = lane.steps.iter().flat_map(|step| &step.waits).chain(&lane.closing);
        own.heard
            .extend(waits.filter(|wait| brings_data(ranks, info.rank, wait)).map(|wait| wait.rank));
        own.touched.remove(&info.rank);
        own.heard.remove(&info.rank);
        contacts[info.rank.index()].push(own);
    }

    let knows_everyone = |lanes: &Vec<Contacts>| {
        let peers = lanes.iter().flat_map(|lane| lane.touched.iter().chain(&lane.heard));
        peers.collect::<BTreeSet<_>>().len() == ranks.len() - 1
    };
    let can_check_late = contacts.iter().all(knows_everyone);
    for (lane, Contacts { touched, heard }) in
        ranks.iter_mut().flatten().zip(contacts.iter().flatten())
    {
        if can_check_late {
            lane.agree_first = touched.iter().copied().collect();
            lane.agree_last = heard.difference(touched).copied().collect();
        } else {
            lane.agree_first = touched.union(heard).copied().collect();
        }
    }
}

fn brings_data(ranks: &[Vec<Lane>], waiter: Rank, wait: &Wait) -> bool {
    let signals = &ranks[wait.rank.index()][wait.lane.index()].steps[wait.step.index()].signals;
    let answer = signals.binary_search_by_key(&waiter, |signal| signal.to);
    answer.is_ok_and(|at| signals[at].kind == SignalKind::Data)
}
