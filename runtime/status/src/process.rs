//! The ranks of this process, and what the process reports about them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hocket_bootstrap::{Absence, Inquirer, Member};
use hocket_plan::Rank;
use serde::{Deserialize, Serialize};

use crate::facts::{self, Facts};

/// One rank of a communicator, as any thread can see it. No method may wait.
pub trait Observed: Send {
    /// Forgets the waits so far, so that later reports have only those that are still going on.
    fn forget_waits(&self);
    /// What the rank is doing.
    fn activity(&self) -> Activity;
}

/// What a rank is doing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    /// The name that the program has given to the communicator, which may be empty.
    pub name: String,
    /// The index of its GPU among those that its process can see.
    pub gpu: Option<u32>,
    /// How many calls of each collective the host has queued, under NCCL's names.
    pub collectives: BTreeMap<String, u64>,
    /// How many sends and how many receives the host has queued.
    pub transfers: [u64; 2],
    /// What its running calls are waiting for.
    pub waits: Vec<Wait>,
}

/// A wait of a running call.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Wait {
    /// The rank that is waited for, unless that is the network or the rank itself.
    pub peer: Option<Rank>,
    /// Where the call is, as in "at ring.coll:7, in call 42".
    pub place: String,
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Begins a survey.
    Forget,
    /// Asks for a [`ProcessReport`]. These are the facts of the process that asks.
    Report(Facts),
}

#[derive(Serialize, Deserialize)]
pub struct ProcessReport {
    pub member: Member,
    pub host: String,
    /// Those that differ from the question's.
    pub facts: Facts,
    pub ranks: Vec<RankReport>,
}

#[derive(Serialize, Deserialize)]
pub struct RankReport {
    pub communicator: u128,
    pub size: u32,
    pub rank: Rank,
    pub activity: Activity,
    pub failure: Option<String>,
    /// What is known about the rank's neighbours in the tree, which may not report themselves.
    pub neighbours: Vec<Neighbour>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Neighbour {
    pub rank: Rank,
    pub member: Member,
    pub absence: Option<Absence>,
}

impl Neighbour {
    pub fn of(inquirer: &Inquirer, rank: Rank) -> Self {
        Self { rank, member: inquirer.member(rank), absence: inquirer.absence(rank) }
    }
}

pub struct Entry {
    pub inquirer: Arc<Inquirer>,
    pub observed: Box<dyn Observed>,
}

pub struct Process {
    pub member: Member,
    pub facts: Facts,
    /// By the number of their registration. An entry is used only under this lock, so it is always
    /// its own rank that drops it.
    ranks: Mutex<BTreeMap<u64, Entry>>,
}

impl Process {
    pub fn new(member: Member) -> Self {
        Self { member, facts: facts::of_this_process(), ranks: Mutex::default() }
    }

    pub fn ranks(&self) -> MutexGuard<'_, BTreeMap<u64, Entry>> {
        self.ranks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn inquirers(&self) -> Vec<Arc<Inquirer>> {
        self.ranks().values().map(|entry| entry.inquirer.clone()).collect()
    }

    /// Answers an encoded [`Question`].
    pub fn answer(&self, question: &[u8]) -> Vec<u8> {
        match postcard::from_bytes(question) {
            Ok(Question::Forget) => self.ranks().values().for_each(|it| it.observed.forget_waits()),
            Ok(Question::Report(theirs)) => return encode(&self.report(&theirs)),
            Err(_) => {}
        }
        Vec::new()
    }

    fn report(&self, theirs: &Facts) -> ProcessReport {
        let report = |Entry { inquirer, observed }: &Entry| RankReport {
            communicator: inquirer.id(),
            size: inquirer.ranks(),
            rank: inquirer.rank(),
            activity: observed.activity(),
            failure: inquirer.failure(),
            neighbours: inquirer.neighbours().map(|it| Neighbour::of(inquirer, it)).collect(),
        };
        ProcessReport {
            member: self.member,
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            facts: facts::differing(&self.facts, theirs),
            ranks: self.ranks().values().map(report).collect(),
        }
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("it is plain data")
}
