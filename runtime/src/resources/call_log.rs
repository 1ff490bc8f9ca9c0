//! How many calls a rank has queued. Any thread can read this.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hocket_plan::Kind;
use hocket_plan::abi::Way;
use strum::VariantArray;

const KINDS: usize = Kind::VARIANTS.len();

#[derive(Default)]
pub struct CallLog {
    name: Mutex<String>,
    /// A count for each standard collective, and one for all others.
    collectives: [AtomicU64; KINDS + 1],
    transfers: [AtomicU64; 2],
}

/// A counter has one writer at a time, so this needs no slow atomic addition.
#[inline]
fn add(counter: &AtomicU64, count: usize) {
    counter.store(counter.load(Relaxed) + count as u64, Relaxed);
}

impl CallLog {
    pub fn set_name(&self, name: &str) {
        name.clone_into(&mut self.name.lock().expect("nothing panics under it"));
    }

    #[inline]
    pub fn add_collectives(&self, kind: Option<Kind>, count: usize) {
        add(&self.collectives[kind.map_or(KINDS, |kind| kind as usize)], count);
    }

    #[inline]
    pub fn add_transfer(&self, way: Way) {
        add(&self.transfers[usize::from(way == Way::Receive)], 1);
    }

    /// Returns the communicator's name, the counts of the collectives by their names in NCCL, and
    /// the counts of the sends and of the receives.
    pub fn read(&self) -> (String, BTreeMap<String, u64>, [u64; 2]) {
        let names = Kind::VARIANTS.iter().map(|kind| kind.name_in_nccl()).chain(["Other"]);
        let counts = names.zip(&self.collectives).map(|(name, it)| (name.into(), it.load(Relaxed)));
        let name = self.name.lock().expect("nothing panics under it").clone();
        (name, counts.collect(), self.transfers.each_ref().map(|it| it.load(Relaxed)))
    }
}
