//! Shows a verified schedule as one HTML page, which needs no other file and no network.
//!
//! This crate works out which steps depend on which (`steps`), when each step runs (`timing`) and
//! where each value comes from (`dataflow`). The scripts in `page/` draw the results.

mod column;
mod data;
mod dataflow;
mod facts;
mod limits;
mod page;
mod source;
mod steps;
mod timing;

use hocket_plan::Verified;
use hocket_tuner::{Estimate, Model};

pub use facts::{Call, Fault};
pub use limits::{TooLarge, check_ranks};
pub use source::SourceFile;

/// Builds the page for a schedule, with the times of a model's estimate. A statement from a file
/// that is not in `sources` is shown without its text. The schedule must have no symmetry.
pub fn html(
    verified: &Verified,
    (model, estimate): (&Model, &Estimate),
    call: &Call,
    fault: Option<&Fault>,
    sources: &[SourceFile],
) -> Result<String, TooLarge> {
    assert!(verified.schedule().symmetry.is_trivial(), "a page shows every rank");
    limits::check(verified.schedule(), sources)?;
    let steps = steps::Steps::new(verified);
    let timing = timing::simulate(&steps, model, estimate);
    Ok(page::assemble(&data::Data::new(&steps, &timing, (call, fault), sources)))
}
