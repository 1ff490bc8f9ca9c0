//! Tries transports from the fastest to the slowest, and warns the user about a fallback.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Mutex;

use hocket_plan::Rank;
use itertools::Itertools;

use crate::error::{Error, Result, usage};

/// Calls `attempt` on each of `ways` in turn, and returns the first success. An error that does not
/// [allow a fallback](Error::allows_fallback) is returned at once.
///
/// `attempt` must fail either on all ranks or on none, and its error must name the rank at fault.
/// It is then enough for rank 0 to report a fallback.
pub fn first_that_works<W, T>(
    rank: Rank,
    ways: impl IntoIterator<Item = W>,
    name: impl Fn(&W) -> String,
    mut attempt: impl FnMut(&W) -> Result<T>,
) -> Result<T> {
    let mut failures = Vec::new();
    for way in ways {
        match attempt(&way) {
            Err(error) if error.allows_fallback() => failures.push((name(&way), error)),
            Ok(made) if rank == Rank(0) && !failures.is_empty() => {
                let (used, cause) = (name(&way), describe_failures(&failures));
                let topic = format!("{}, {used}", failures[0].0);
                warn_once(&topic, &format!("falling back to {used}, as {cause}"));
                return Ok(made);
            }
            outcome => return outcome,
        }
    }
    match &failures[..] {
        [] => usage("there is no transport to try"),
        [(_, error @ Error::Usage(_))] => Err(error.clone()),
        [.., (_, last)] => Err(last.clone().reworded(|_| describe_failures(&failures))),
    }
}

/// Describes the failures in one message. If consecutive transports failed for the same reason,
/// only the last of them is named, since it is the more basic one.
fn describe_failures(failures: &[(String, Error)]) -> String {
    let causes = failures.iter().map(|(name, error)| (name, error.to_string()));
    let distinct = causes.coalesce(|a, b| if a.1 == b.1 { Ok(b) } else { Err((a, b)) });
    distinct.map(|(name, cause)| format!("{name} does not work: {cause}")).join("; and ")
}

/// Warns about a topic once in each process, and logs any repetition at debug level. A job creates
/// many communicators and windows, and they all fall back in the same way.
pub fn warn_once(topic: &str, text: &str) {
    static REPORTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if !REPORTED.lock().expect("nothing panics under it").insert(topic.into()) {
        tracing::debug!("{text}");
    } else if tracing::event_enabled!(tracing::Level::WARN) {
        tracing::warn!("{text}");
    } else {
        // Print the warning even though logging is off. The job goes on, so the user would have no
        // reason to turn logging on.
        std::io::stderr().write_all(format!("Hocket: {text}\n").as_bytes()).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `first_that_works` on mock transports. Each has a name, and the reason for its failure
    /// or `None` if it works.
    fn tried(ways: &[(&'static str, Option<&str>)]) -> std::result::Result<&'static str, String> {
        let attempt = |&(name, cause): &(_, Option<&str>)| {
            cause.map_or(Ok(name), |cause| Err(Error::System(cause.into())))
        };
        first_that_works(Rank(1), ways.iter().copied(), |way| way.0.into(), attempt)
            .map_err(|it| it.to_string())
    }

    #[test]
    fn the_first_that_works_is_taken() {
        assert_eq!(tried(&[("a", Some("no")), ("b", None), ("c", None)]), Ok("b"));
    }

    #[test]
    fn if_none_works_each_cause_is_named_once() {
        let ways = [("direct", Some("no GID")), ("verbs", Some("no GID")), ("tcp", Some("cut"))];
        assert_eq!(
            tried(&ways).unwrap_err(),
            "verbs does not work: no GID; and tcp does not work: cut"
        );
    }
}
