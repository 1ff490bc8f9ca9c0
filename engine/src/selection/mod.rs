//! The default selection, which chooses how to run a call when no table or bundle does.
//!
//! The selection lists the candidates (`candidates`), predicts their times with the simulator
//! (`evaluation`) and picks the best (`ranking`). The result depends only on the query and on the
//! library's algorithms, so all ranks make the same choice without communicating.

mod candidates;
mod evaluation;
mod ranking;
mod schedules;
mod selector;
mod simulator;

pub(crate) use candidates::EligibleAlgorithm;
pub use candidates::{Candidate, Verdict, may_pipeline};
pub use ranking::as_selected;
pub(crate) use schedules::Schedules;
pub(crate) use selector::Selector;
pub use simulator::{refused, switching};
