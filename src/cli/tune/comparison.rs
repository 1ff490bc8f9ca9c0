//! Finds the fastest way to run one call, by timing the candidates. All ranks get the same result.
//!
//! Timing proceeds in rounds. A round times each candidate once, so that a period in which the
//! machine is slow affects all candidates alike. Each round starts one candidate later than the
//! previous round. A candidate's time is the median over its rounds.
//!
//! The first round compares only schedules. The fastest schedules are then also timed with other
//! launch parameters. The *current choice*, which is what the communicator would run without this
//! tuning, is timed in every round.

use bytesize::ByteSize;
use hocket::{Call, Communicator, Error, Library, Registered, Tuning};
use hocket_engine::table;
use hocket_engine::trial::TrialBuffers;
use hocket_plan::table::{Pick, Table};
use hocket_runtime::Query;
use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use super::candidates;
use crate::cli::flags::Buffers;
use crate::cli::measure::{Case, Method, microseconds};

/// How many of the fastest schedules are also timed with other launch parameters.
const SCHEDULES_TO_VARY: usize = 3;
/// A candidate is dropped once even its best time exceeds the best median by this factor.
const DROP_RATIO: f64 = 1.3;
/// The current choice is replaced only if its time exceeds the best time by this factor.
const REPLACE_RATIO: f64 = 1.02;

pub struct Options<'a> {
    pub method: Method<'a>,
    pub rounds: u32,
    /// The communicator's limit on thread blocks, if the limit is below what its hardware allows.
    pub max_blocks: Option<u32>,
    /// A library with all the algorithms and no selection table. It lists the candidates.
    pub library: &'a Library,
    /// The selection table that the communicator uses, which determines the current choice.
    pub table: &'a Table,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    /// The chosen candidate, in the form that a row of a selection table stores.
    pub pick: Pick,
    /// The chosen candidate, described for the user.
    pub choice: String,
    /// The time of the current choice.
    pub before_us: f64,
    /// The time of the fastest candidate.
    pub best_us: f64,
    /// The description and the time of each candidate, fastest first.
    pub candidates: Vec<(String, f64)>,
}

#[derive(Default)]
struct TimedCandidate {
    /// `None` for the current choice, which is timed by a call that forces nothing.
    pick: Option<Pick>,
    choice: String,
    times: Vec<f64>,
    is_dropped: bool,
}

impl TimedCandidate {
    fn median(&self) -> f64 {
        let times = self.times.iter().copied().sorted_by(f64::total_cmp).collect_vec();
        (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2.0
    }
}

/// Turns the error of a candidate that cannot run here into `None`. It is safe to go on, because
/// such an error occurs on all ranks and before anything is launched.
fn none_if_unsupported<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(error @ (Error::Usage(_) | Error::Algorithm(_))) => {
            tracing::info!("a candidate is ruled out: {error}");
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

struct Comparison<'a> {
    communicator: &'a mut Communicator,
    method: &'a Method<'a>,
    case: &'a Case,
    bench: &'a TrialBuffers<'a>,
    candidates: Vec<TimedCandidate>,
}

/// Times the candidates for `case` and chooses one. All ranks must call this together.
pub fn find_fastest(
    communicator: &mut Communicator,
    options: &Options,
    case: &Case,
    bench: &TrialBuffers,
) -> Result<Outcome, Error> {
    let (hardware, order) =
        (communicator.hardware().clone(), communicator.reduction_order().cloned());
    let kind = case.trial.collective.kind();
    let mut query = Query::new(&hardware, kind, case.trial.data_type, case.bytes());
    (query.root, query.tuning.max_blocks) = (case.root, options.max_blocks);
    query.max_blocks = query.tuning.budget(&hardware)?;
    query.reduction_order = order.as_ref().filter(|_| kind.is_none_or(|kind| kind.reduces()));
    query.algorithm = case.is_algorithm.then_some(&case.subject);
    if case.buffers == Buffers::Registered {
        query.registered = Registered::all_of(kind);
        query.in_place = query.registered != Registered::BOTH;
    }
    let (predicted, _) =
        communicator.host_group().pausing_timeouts(|| options.library.explain(&query))?;

    let (method, candidates) = (&options.method, vec![TimedCandidate::default()]);
    let mut comparison = Comparison { communicator, method, case, bench, candidates };
    comparison.add(candidates::schedules(&predicted))?;
    comparison.round()?;
    let fastest = comparison.ranking().filter_map(|it| it.pick.as_ref()).take(SCHEDULES_TO_VARY);
    let launches = fastest.flat_map(|pick| candidates::launches(&query, pick)).collect();
    comparison.add(launches)?;
    (0..options.rounds).try_for_each(|_| comparison.round())?;

    let best = comparison.ranking().next().expect("the current choice is never dropped");
    let current = comparison.ranking().find(|it| it.pick.is_none()).expect("it is never dropped");
    let chosen = if current.median() > REPLACE_RATIO * best.median() { best } else { current };
    let current_row = || table::picks(options.table, &query).next().cloned().unwrap_or_default();
    let candidates = comparison.candidates.iter().filter(|it| it.pick.is_some());
    let candidates = candidates.map(|it| (it.choice.clone(), it.median()));
    Ok(Outcome {
        pick: chosen.pick.clone().unwrap_or_else(current_row),
        choice: chosen.choice.clone(),
        before_us: current.median(),
        best_us: best.median(),
        candidates: candidates.sorted_by(|a, b| a.1.total_cmp(&b.1)).collect(),
    })
}

impl Comparison<'_> {
    /// The candidates that have not been dropped, fastest first.
    fn ranking(&self) -> impl Iterator<Item = &TimedCandidate> {
        let remaining = self.candidates.iter().filter(|it| !it.is_dropped);
        remaining.sorted_by(|a, b| a.median().total_cmp(&b.median()))
    }

    /// The algorithm name and the tuning that make a call run as a table row with `pick` would.
    fn name_and_tuning(&self, pick: &Pick) -> (String, Tuning) {
        let name = table::full_name(pick.algorithm.as_deref().unwrap_or_default(), &pick.set);
        (name, Tuning::default().over(pick, self.communicator.hardware()))
    }

    /// Fills in the launch parameters of each pick, and adds the picks that can run and are new.
    fn add(&mut self, picks: Vec<Pick>) -> Result<(), Error> {
        for pick in picks {
            let (name, tuning) = self.name_and_tuning(&pick);
            let call = Call::algorithm(&name).root(self.case.root).tuning(tuning);
            let choice = none_if_unsupported(self.bench.choice(self.communicator, &call))?;
            let pick =
                choice.map(|it| candidates::fully_specified(&it, self.communicator.hardware()));
            if self.candidates.iter().all(|it| it.pick != pick) {
                self.candidates.push(TimedCandidate { pick, ..TimedCandidate::default() });
            }
        }
        Ok(())
    }

    /// Times each remaining candidate once, and then drops those that are clearly too slow.
    fn round(&mut self) -> Result<(), Error> {
        let candidates = std::mem::take(&mut self.candidates).into_iter();
        self.candidates = candidates.filter_map(|it| self.time(it).transpose()).try_collect()?;
        let limit = self.ranking().next().map_or(f64::MAX, |it| DROP_RATIO * it.median());
        for candidate in self.candidates.iter_mut().filter(|it| it.pick.is_some()) {
            candidate.is_dropped |= candidate.times.iter().all(|&time| time > limit);
        }
        self.candidates.rotate_left(1);
        Ok(())
    }

    /// Times a candidate once more, unless it has been dropped. Returns `None` if it cannot run.
    fn time(&mut self, mut candidate: TimedCandidate) -> Result<Option<TimedCandidate>, Error> {
        if candidate.is_dropped {
            return Ok(Some(candidate));
        }
        let Self { method, case, bench, .. } = *self;
        bench.reset()?;
        let sample = match &candidate.pick {
            None => Some(method.sample(self.communicator, None, case, bench, Tuning::default())?),
            Some(pick) => {
                let (subject, tuning) = self.name_and_tuning(pick);
                let case = Case { subject, is_algorithm: true, trial: case.trial.clone(), ..*case };
                none_if_unsupported(method.sample(self.communicator, None, &case, bench, tuning))?
            }
        };
        let Some(sample) = sample else { return Ok(None) };
        let samples = self.communicator.host_group().allgather("give its times", &sample)?;
        if samples.iter().any(|own| own.wrong > 0) {
            return Err(Error::Algorithm(format!("{} gave wrong elements", sample.choice)));
        }
        candidate.times.push(microseconds(&samples.iter().collect_vec()));
        let Pick { direction, slice, .. } = candidate.pick.clone().unwrap_or_default();
        let slice = slice.map(|bytes| format!("slice {}", ByteSize(bytes)));
        candidate.choice =
            chain!([sample.choice], direction.map(|it| it.to_string()), slice).join(" ");
        Ok(Some(candidate))
    }
}
