//! Simulates synthesized and built-in algorithms as the default selection would run them.

use hocket::{Algorithm, DataType, Error, Hardware, Kind, Library, Protocol, Rank};
use hocket_engine::selection::{Candidate, Verdict};
use hocket_runtime::Query;

/// The call that synthesis optimises.
pub struct Call {
    pub hardware: Hardware,
    pub kind: Option<Kind>,
    pub root: Rank,
    pub bytes: u64,
}

/// The fastest way to run an algorithm.
#[derive(Clone)]
pub struct Timed {
    pub algorithm: String,
    pub protocol: Protocol,
    pub time_us: f64,
}

impl Call {
    /// Simulates `algorithm`, or else the built-in algorithms. Returns `None` if none can run.
    pub fn fastest(&self, algorithm: Option<&Algorithm>) -> Result<Option<Timed>, Error> {
        let mut query = Query::new(&self.hardware, self.kind, DataType::F32, self.bytes);
        (query.algorithm, query.root) = (algorithm.map(Algorithm::name), self.root);
        let library = algorithm.cloned().into_iter().fold(Library::new(), Library::with);
        let timed = |Candidate { choice, verdict }| match verdict {
            Verdict::Simulated(estimate, _) => Some(Timed {
                protocol: choice.recipe.target.protocol,
                algorithm: choice.recipe.algorithm,
                time_us: estimate.time_us,
            }),
            _ => None,
        };
        let all = library.compare(&query)?.into_iter().filter_map(timed);
        Ok(all.min_by(|a, b| a.time_us.total_cmp(&b.time_us)))
    }

    /// Writes a program named `name` that only calls a built-in algorithm.
    pub fn program_calling(&self, name: &str, built_in: &str) -> String {
        let kind = self.kind.expect("only standard collectives have built-in algorithms");
        let root = if kind.has_root() { ", root = root" } else { "" };
        format!(
            "## Synthesis found nothing faster than this built-in algorithm.\n\
             algorithm {name}: {kind} {{\n    output[all] = {built_in}(input[all]{root})\n}}\n"
        )
    }
}
