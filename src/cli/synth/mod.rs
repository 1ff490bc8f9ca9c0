//! `hocket synth`.

mod candidates;
mod choice;
mod summary;
mod timing;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use hocket::{Error, Kind, Rank, Target};
use hocket_plan::Collective;
use hocket_synthesis::{Budget, ExactLimits, Problem, Solution, Verdict};
use hocket_topology::Topology;
use hocket_tuner::SimulatedMachine;
use serde_json::json;
use strum::VariantNames;

use super::files::write_whole;
use super::flags::{load, seconds, setting, size, topology};
use super::output::Report;
use super::simulated::hardware;
use candidates::{DEFAULT_BYTES, Method, Request, refused};
use choice::Choice;
use summary::Summary;
use timing::Call;

/// The most chunks that `--frontier` tries, unless `--chunks` is given.
const FRONTIER_CHUNKS: u32 = 8;

#[derive(Args)]
pub struct Synth {
    /// A standard collective, or FILE.coll or FILE.coll:NAME for one of your own
    #[arg(value_name = "COLLECTIVE")]
    collective: String,
    /// The machine: a preset such as dgx-h100:4, a family such as torus:4x4, or a file
    #[arg(long, value_parser = topology)]
    topology: Arc<Topology>,
    /// Write the program to a .coll file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Choose by simulating a call of this size [default: 1GiB]
    #[arg(long, value_parser = size)]
    size: Option<u64>,
    /// Simulate nothing, and aim for the highest rate that the links allow
    #[arg(long, conflicts_with = "size")]
    ideal: bool,
    /// The most chunks into which a rank's share of the data is split. With --steps, or with the
    /// method `search` or `flow`, exactly this many are used
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    chunks: Option<u32>,
    /// Use only this method
    #[arg(long, value_enum, conflicts_with_all = ["steps", "frontier"])]
    method: Option<Method>,
    /// Decide with a SAT solver whether this many steps are enough
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=64))]
    steps: Option<u32>,
    /// The total duration of the steps. One round is the time of one chunk on the slowest link
    /// [default: one round for each step]
    #[arg(long, requires = "steps", conflicts_with = "frontier")]
    rounds: Option<u32>,
    /// List the best algorithm for each number of steps, up to --steps
    #[arg(long)]
    frontier: bool,
    /// The root, for a collective that has one
    #[arg(long, default_value_t = 0)]
    root: u32,
    /// Set a parameter of your own collective
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = setting)]
    settings: Vec<(String, String)>,
    /// The random seed. The same seed gives the same program
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Stop after this many seconds, and take the best algorithm found so far
    #[arg(long, default_value = "60", value_parser = seconds)]
    time_limit: Duration,
}

impl Synth {
    pub fn run(&self) -> Result<Report, Error> {
        let mut target = self.topology.target();
        target.root = Rank(self.root);
        let collective = self.collective(&target)?;
        let name = name(&collective, self.output.as_deref())?;
        let budget = Budget::new(self.seed, self.time_limit);
        let problem = Problem::new(&self.topology, collective.clone(), budget).map_err(refused)?;
        let most = problem.most_chunks();
        if self.chunks.is_some_and(|chunks| chunks > most) && !self.limits_trees(&problem) {
            return Err(Error::Usage(format!("on this topology, --chunks is at most {most}")));
        }
        let mut summary = Summary::new(&collective, problem.bound());

        let solutions = match self.solve(&problem, &collective, &budget, &mut summary)? {
            Ok(solutions) => solutions,
            Err(failure) => return Ok(failure),
        };
        let fastest_links = solutions[choice::best(&solutions, &[])].clone();
        let call = self.bytes().map(|bytes| Call {
            hardware: hardware(&SimulatedMachine::new(self.topology.clone())),
            kind: collective.kind(),
            root: target.root,
            bytes,
        });
        let choice = Choice { problem: &problem, name, target, call, budget };
        let text = choice.make(solutions, self.takes_any_algorithm(), &mut summary)?;
        if let Some(path) = &self.output {
            write_whole(path, text.as_bytes())?;
        }
        let is_limited = self.limits_trees(&problem) && self.chunks.is_some_and(|it| it < most);
        if is_limited && self.size.is_none() && problem.check_size().is_ok() {
            summary.add_cost_of_limit(&fastest_links, problem.trees(most).as_ref());
        }
        Ok(summary.into_report())
    }

    /// The size of the call that is simulated, if any is.
    fn bytes(&self) -> Option<u64> {
        (!self.ideal).then(|| self.size.unwrap_or(DEFAULT_BYTES))
    }

    /// Finds at least one solution, or else the report that says why there is none.
    fn solve(
        &self,
        problem: &Problem,
        collective: &Collective,
        budget: &Budget,
        summary: &mut Summary,
    ) -> Result<Result<Vec<Solution>, Report>, Error> {
        if self.frontier || self.steps.is_some() {
            problem.check_size().map_err(refused)?;
        }
        let most = problem.most_chunks();
        Ok(Ok(match self.steps {
            _ if self.frontier => {
                let chunks = self.chunks.unwrap_or(FRONTIER_CHUNKS.min(most));
                let points = problem.frontier(chunks, self.steps).map_err(refused)?;
                if points.is_empty() {
                    let is_short = self.steps.is_some_and(|steps| steps < problem.fewest_steps());
                    let verdict = if is_short { Verdict::Impossible } else { Verdict::TimedOut };
                    let what = format!("{} in so few steps", collective.name());
                    return Ok(Err(failure(verdict, what)));
                }
                summary.add_frontier(&points, chunks);
                points.into_iter().map(|point| point.solution).collect()
            }
            Some(steps) => {
                let (chunks, rounds) = (self.chunks.unwrap_or(1), self.rounds.unwrap_or(steps));
                match problem.exact(ExactLimits { chunks, steps, rounds }).map_err(refused)? {
                    Verdict::Found(solution) => vec![solution],
                    verdict => {
                        let what = match collective.kind() {
                            Some(Kind::AllReduce) => "reduce_scatter and allgather, each".into(),
                            _ => collective.name(),
                        };
                        let terms = format!("chunks: {chunks}, steps: {steps}, rounds: {rounds}");
                        return Ok(Err(failure(verdict, format!("{what} with {terms}"))));
                    }
                }
            }
            None => {
                // A method that is named without a size is asked for its highest rate.
                let size = if self.method.is_some() { self.size } else { self.bytes() };
                let (method, chunks) = (self.method, self.chunks);
                let request = Request { method, chunks, size, ranks: collective.ranks };
                candidates::find(&request, problem, budget)?
            }
        }))
    }

    /// Whether no flag asks for a particular kind of algorithm.
    fn takes_any_algorithm(&self) -> bool {
        self.method.is_none() && self.chunks.is_none() && self.steps.is_none() && !self.frontier
    }

    fn limits_trees(&self, problem: &Problem) -> bool {
        let packs = self.method.is_none_or(|method| method == Method::Trees);
        packs && problem.is_shared() && self.steps.is_none() && !self.frontier
    }

    fn collective(&self, target: &Target) -> Result<Collective, Error> {
        let usage = |why: String| Err(Error::Usage(why));
        if self.root >= target.ranks {
            return usage(format!("rank {} is not one of the {} ranks", self.root, target.ranks));
        }
        if self.size == Some(0) {
            return usage("a size is at least one byte".into());
        }
        match self.collective.parse::<Kind>() {
            Ok(kind) if !self.settings.is_empty() => usage(format!("{kind} has no parameters")),
            Ok(kind) => Ok(Collective::standard(kind, target.ranks, target.root)),
            Err(_) if !self.collective.contains(['.', '#']) => usage(format!(
                "`{}` is neither a .coll file nor one of {}",
                self.collective,
                Kind::VARIANTS.join(", ")
            )),
            Err(_) => load(&self.collective, &self.settings)?.collective(target),
        }
    }
}

/// The name of the synthesised algorithm. It is the collective's name followed by the output file's
/// name, with characters that a name cannot contain replaced by underscores.
fn name(collective: &Collective, output: Option<&Path>) -> Result<String, Error> {
    if let Some(path) = output.filter(|path| path.extension().is_none_or(|it| it != "coll")) {
        return Err(Error::Usage(format!("{} is not a .coll file", path.display())));
    }
    let (own, stem) = (collective.name(), output.and_then(Path::file_stem).unwrap_or_default());
    let stem = stem.to_string_lossy().replace(|it: char| !it.is_ascii_alphanumeric(), "_");
    Ok(match stem.strip_prefix(&own).unwrap_or(&stem).trim_matches('_') {
        "" => format!("{own}_synthesized"),
        rest => format!("{own}_{rest}"),
    })
}

fn failure(verdict: Verdict<Solution>, what: String) -> Report {
    let (outcome, fault) = match verdict {
        Verdict::Impossible => ("impossible", Error::Algorithm(format!("impossible: no {what}"))),
        _ => ("timed out", Error::System(format!("timed out: there may or may not be {what}"))),
    };
    Report { fault: Some(fault), ..Report::new(String::new(), json!({ "outcome": outcome })) }
}
