//! Shows a communicator to its process's status server, which runs on another thread.

use std::cell::Cell;
use std::sync::Arc;

use hocket_plan::Rank;
use hocket_plan::abi::{Message, Waits, Way};
use hocket_status::{Activity, Observed, Registration, Wait};
use itertools::Itertools;

use super::diagnosis::place_in;
use crate::device::SharedStatus;
use crate::error::Result;
use crate::plans::{LoadedPrograms, PlanCache};
use crate::resources::{CallLog, Resources};

struct Observer {
    status: SharedStatus,
    log: Arc<CallLog>,
    programs: LoadedPrograms,
    gpu: Option<u32>,
    /// The words of the waits that have been forgotten.
    earlier: Cell<Waits>,
}

/// Makes a rank part of its job's status.
pub fn register(resources: &Resources, plans: &PlanCache) -> Result<Registration> {
    let observer = Observer {
        status: resources.status().clone(),
        log: resources.log().clone(),
        programs: plans.programs().clone(),
        gpu: resources.device().ordinal(),
        earlier: Cell::default(),
    };
    let address = resources.inputs().config.status_address()?;
    Ok(Registration::new(resources.group(), Box::new(observer), address))
}

impl Observer {
    /// Every call waits for its peers now and then. So a wait counts only if its call or its
    /// message was already waiting before the waits were forgotten.
    fn waits(&self) -> Vec<Wait> {
        let (now, earlier, mut waits) = (self.status.copy().waits, self.earlier.get(), Vec::new());
        let call = earlier.in_table.iter().fold(0, |latest, word| latest.max(word >> 32));
        if let Some(loaded) = self.programs.with_table(now.table) {
            for word in now.in_table.into_iter().filter(|&word| word != 0 && word >> 32 == call) {
                let (peer, place) = place_in(&loaded.program, word as u32 as usize, call);
                waits.push(Wait { peer, place });
            }
        }
        for word in now.in_transfers.into_iter().filter(|it| earlier.in_transfers.contains(it)) {
            let (peer, way) = (Rank(word as u32 >> Message::WAY_BITS), word as u32 & Message::WAY);
            let wait = |way| Wait { peer: Some(peer), place: format!("in a {way}") };
            waits.extend(Way::from_repr(way).map(wait));
        }
        // A lane that waits for another lane says nothing about the cause.
        if waits.iter().any(|wait| wait.peer.is_some()) {
            waits.retain(|wait| wait.peer.is_some());
        }
        waits.into_iter().sorted().dedup().collect()
    }
}

impl Observed for Observer {
    fn forget_waits(&self) {
        // A survey may ask several times in a row, before the waits have noted themselves again.
        let (mut earlier, now) = (self.earlier.get(), self.status.copy().waits);
        let words = earlier.in_table.iter_mut().chain(&mut earlier.in_transfers);
        let noted = words.zip(now.in_table.into_iter().chain(now.in_transfers));
        noted.filter(|it| it.1 != 0).for_each(|(word, now)| *word = now);
        self.earlier.set(earlier);
        self.status.forget_waits();
    }

    fn activity(&self) -> Activity {
        let (name, collectives, transfers) = self.log.read();
        Activity { name, gpu: self.gpu, collectives, transfers, waits: self.waits() }
    }
}
