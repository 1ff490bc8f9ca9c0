//! Asks all ranks of a group a question, without the help of their programs.
//!
//! A question spreads along the group's tree from the rank that asks, and each answer returns the
//! way that the question came. So an inquiry normally opens no connection, and the ranks on the way
//! keep no state. If a rank stays silent, the asker *bypasses* it, by asking the ranks behind it
//! directly.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use hocket_plan::Rank;
use serde::{Deserialize, Serialize};

use crate::group::{Group, pack, unpack};
use crate::host::Member;
use crate::mailbox::Mailbox;
use crate::message::{Body, Message, Payload, Topic};
use crate::rank_map::RankMap;
use crate::state::DisconnectReason;
use crate::tree::{neighbours, towards};

/// Silent ranks are bypassed once no answer has arrived for this long.
const PATIENCE: Duration = Duration::from_millis(200);
/// The most connections that one inquiry may open.
const MAX_BYPASSES: usize = 128;

/// Why a rank is known not to be in a group any more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Absence {
    /// It has left normally.
    Left,
    /// Its process has ended without leaving.
    Died,
}

/// `path` has the ranks that pass an answer on, starting with the one that asks.
#[derive(Serialize, Deserialize)]
enum Letter {
    Question { number: u64, path: Vec<Rank>, text: Arc<[u8]> },
    Answer { number: u64, path: Vec<Rank>, from: Rank, text: Vec<u8> },
}

type Answers = Vec<(Rank, Vec<u8>)>;

/// One rank's means of asking. Unlike a [`Group`], it does not keep the rank from leaving.
pub struct Inquirer {
    mailbox: Weak<Mailbox>,
    rank_map: RankMap,
    members: Arc<[Member]>,
    /// What has arrived for each inquiry that is still open.
    answers: Mutex<HashMap<u64, Answers>>,
}

impl Group {
    /// Has `answer` reply to the question of every inquiry from now on.
    ///
    /// It may run on the event loop or on another rank's thread, so it must not wait. It is kept
    /// until this rank leaves, so it must not hold a clone of the group.
    pub fn on_inquiry(
        &self,
        answer: impl Fn(&[u8]) -> Vec<u8> + Send + Sync + 'static,
    ) -> Arc<Inquirer> {
        let inquirer = Arc::new(Inquirer {
            mailbox: Arc::downgrade(&self.0.context.mailbox),
            rank_map: self.0.rank_map.clone(),
            members: self.0.context.members.wait().clone(),
            answers: Mutex::default(),
        });
        let own = inquirer.clone();
        let listener = move |from, payload: Payload| {
            if let Ok(letter) = payload.bytes().and_then(|bytes| unpack(&bytes, from)) {
                own.handle(letter, &answer);
            }
        };
        let mut state = self.mailbox().lock();
        state.record(self.0.rank_map.id).listeners.insert(Topic::Inquiry, Arc::new(listener));
        inquirer
    }
}

impl Inquirer {
    /// The group's [id](Group::id).
    pub fn id(&self) -> u128 {
        self.rank_map.id.0
    }

    /// This rank's number in the group.
    pub fn rank(&self) -> Rank {
        self.rank_map.me
    }

    /// The number of ranks in the group.
    pub fn ranks(&self) -> u32 {
        self.rank_map.ranks()
    }

    /// Where a rank runs. Panics if there is no such rank.
    pub fn member(&self, rank: Rank) -> Member {
        self.members[self.rank_map.world_rank(rank).0 as usize]
    }

    /// This rank's neighbours in the tree.
    pub fn neighbours(&self) -> impl Iterator<Item = Rank> {
        neighbours(self.rank(), self.ranks())
    }

    /// Why the group has failed, or `None` if it has not.
    pub fn failure(&self) -> Option<String> {
        self.mailbox.upgrade()?.lock().groups.get(&self.rank_map.id)?.failure.clone()
    }

    /// Says whether this rank knows that another has gone. It is sure to learn that only of its
    /// neighbours.
    pub fn absence(&self, rank: Rank) -> Option<Absence> {
        let mailbox = self.mailbox.upgrade()?;
        let state = mailbox.lock();
        let has_left = state.groups.get(&self.rank_map.id)?.departures.contains(rank);
        match state.disconnect_reason(self.rank_map.world_rank(rank)) {
            Some(DisconnectReason::Died) if !has_left => Some(Absence::Died),
            _ => has_left.then_some(Absence::Left),
        }
    }

    /// Sends a question to all other ranks. The ranks in `silent` are not waited for.
    pub fn ask(self: &Arc<Self>, question: &[u8], silent: &[Rank]) -> Inquiry {
        let number = self.mailbox.upgrade().map_or(0, |mailbox| mailbox.lock().next_request_id());
        self.answers().insert(number, Answers::new());
        let mut inquiry = Inquiry {
            inquirer: self.clone(),
            number,
            question: question.into(),
            silent: self.rank_map.others().map(|rank| (rank, State::Awaited)).collect(),
            bypasses: 0,
            latest_news: Instant::now(),
        };
        self.pass_on(number, &[self.rank()], self.rank(), &inquiry.question);
        let silent: HashSet<_> = silent.iter().collect();
        let is_lost = |rank: &Rank| silent.contains(rank) || self.absence(*rank).is_some();
        let lost: HashSet<_> = self.rank_map.others().filter(is_lost).collect();
        inquiry.silent.extend(lost.iter().map(|&rank| (rank, State::Lost)));
        for &rank in &lost {
            inquiry.bypass(rank, State::Lost);
        }
        inquiry
    }

    fn answers(&self) -> MutexGuard<'_, HashMap<u64, Answers>> {
        self.answers.lock().expect("nothing panics under it")
    }

    fn post(&self, to: Rank, letter: &Letter) {
        if let (Some(mailbox), Ok(bytes)) = (self.mailbox.upgrade(), pack(letter)) {
            let body = Body::Data(Topic::Inquiry, bytes);
            mailbox.post(self.rank_map.world_rank(to), Message { group: self.rank_map.id, body });
        }
    }

    /// The neighbours of `rank` that are farther from `asker` than it is.
    fn behind(&self, rank: Rank, asker: Rank) -> impl Iterator<Item = Rank> + use<> {
        neighbours(rank, self.ranks()).filter(move |&it| Some(it) != towards(rank, asker))
    }

    fn pass_on(&self, number: u64, path: &[Rank], rank: Rank, text: &Arc<[u8]>) {
        for next in self.behind(rank, path[0]) {
            self.post(next, &Letter::Question { number, path: path.into(), text: text.clone() });
        }
    }

    fn handle(&self, letter: Letter, answer: &dyn Fn(&[u8]) -> Vec<u8>) {
        match letter {
            Letter::Question { number, path, text } => {
                let from = self.rank();
                self.pass_on(number, &[&path[..], &[from]].concat(), from, &text);
                self.handle(Letter::Answer { number, path, from, text: answer(&text) }, answer);
            }
            Letter::Answer { number, mut path, from, text } => match path.pop() {
                Some(next) => self.post(next, &Letter::Answer { number, path, from, text }),
                None => drop(self.answers().get_mut(&number).map(|all| all.push((from, text)))),
            },
        }
    }
}

/// How a rank that has not answered is treated.
#[derive(Clone, Copy, PartialEq)]
enum State {
    Awaited,
    /// It is still awaited, but the ranks behind it have been asked directly.
    Bypassed,
    /// It is bypassed, and not awaited.
    Lost,
}

/// A question whose answers are being collected.
pub struct Inquiry {
    inquirer: Arc<Inquirer>,
    number: u64,
    question: Arc<[u8]>,
    silent: BTreeMap<Rank, State>,
    bypasses: usize,
    latest_news: Instant,
}

impl Inquiry {
    /// Returns the answers that have arrived since the last call. Call this often.
    pub fn poll(&mut self) -> Answers {
        let mut answers = std::mem::take(self.inquirer.answers().entry(self.number).or_default());
        answers.retain(|(rank, _)| self.silent.remove(rank).is_some());
        let is_quiet = answers.is_empty() && self.latest_news.elapsed() > PATIENCE;
        if is_quiet {
            let has_question = |rank| {
                let before = towards(rank, self.inquirer.rank());
                before.is_some_and(|it| self.silent.get(&it) != Some(&State::Awaited))
            };
            let late = self.silent.iter().filter(|it| *it.1 == State::Awaited).map(|it| *it.0);
            for rank in late.filter(|&rank| has_question(rank)).collect::<Vec<_>>() {
                self.bypass(rank, State::Bypassed);
            }
        }
        if is_quiet || !answers.is_empty() {
            self.latest_news = Instant::now();
        }
        answers
    }

    fn bypass(&mut self, rank: Rank, state: State) {
        self.silent.insert(rank, state);
        let asker = self.inquirer.rank();
        for next in self.inquirer.behind(rank, asker) {
            if self.silent.get(&next) == Some(&State::Awaited) && self.bypasses < MAX_BYPASSES {
                self.bypasses += 1;
                let (number, text) = (self.number, self.question.clone());
                self.inquirer.post(next, &Letter::Question { number, path: vec![asker], text });
            }
        }
    }

    /// Whether all ranks that may still answer have done so.
    pub fn is_complete(&self) -> bool {
        self.silent.values().all(|&state| state == State::Lost)
    }

    /// The ranks that have not answered.
    pub fn silent(&self) -> Vec<Rank> {
        self.silent.keys().copied().collect()
    }
}

impl Drop for Inquiry {
    fn drop(&mut self) {
        self.inquirer.answers().remove(&self.number);
    }
}
