//! Picks the fastest of the solutions, or a built-in algorithm that is faster still.

use hocket::{Algorithm, Error, Target};
use hocket_synthesis::{Budget, Problem, Solution};
use itertools::Itertools;

use super::summary::Summary;
use super::timing::{Call, Timed};

/// A built-in algorithm replaces the synthesized one if it is faster by this fraction.
const BUILT_IN_GAIN: f64 = 0.01;

pub struct Choice<'a> {
    pub problem: &'a Problem<'a>,
    /// The name of the program.
    pub name: String,
    pub target: Target,
    /// The call to simulate. Without one, the rates of the links decide.
    pub call: Option<Call>,
    pub budget: Budget,
}

impl Choice<'_> {
    /// Returns the text of the verified program, and adds the reasons for it to `summary`.
    pub fn make(
        &self,
        mut solutions: Vec<Solution>,
        allows_built_in: bool,
        summary: &mut Summary,
    ) -> Result<String, Error> {
        let (mut times, mut built_in) = (Vec::new(), None);
        if let Some(call) = &self.call {
            solutions = for_simulation(solutions, call.bytes);
            for solution in &solutions {
                times.push(call.fastest(Some(&self.program(solution, summary)?.0))?);
                if self.budget.is_spent() {
                    break;
                }
            }
            solutions.truncate(times.len());
            built_in = call.kind.map(|_| call.fastest(None)).transpose()?.flatten();
        }
        let (index, is_cut_short) = (best(&solutions, &times), self.budget.is_spent());
        let own = times.get(index).cloned().flatten();
        let own_us = own.as_ref().map_or(f64::INFINITY, |it| it.time_us);
        let wins = |it: &&Timed| allows_built_in && it.time_us * (1.0 + BUILT_IN_GAIN) < own_us;
        let (text, written) = match (built_in.as_ref().filter(wins), &self.call) {
            (Some(Timed { algorithm: called, .. }), Some(call)) => {
                // A program of the same name would call itself.
                let suffix = if self.name == *called { "_synthesized" } else { "" };
                let name = format!("{}{suffix}", self.name);
                let text = call.program_calling(&name, called);
                let algorithm = Algorithm::parse(format!("{name}.coll"), &text)?;
                summary.add_built_in(&name, called, is_cut_short);
                (text, call.fastest(Some(&algorithm))?)
            }
            _ => {
                let (algorithm, text) = self.program(&solutions[index], summary)?;
                // A program that has a time has been verified.
                own.is_none().then(|| algorithm.compile(&self.target)).transpose()?;
                summary.add_solution(&self.name, &solutions[index], is_cut_short);
                (text, own)
            }
        };
        if let Some(call) = &self.call {
            summary.add_comparison(call.bytes, written.as_ref(), built_in.as_ref());
            summary.add_times(&solutions, &times);
        }
        Ok(text)
    }

    fn program(
        &self,
        solution: &Solution,
        summary: &Summary,
    ) -> Result<(Algorithm, String), Error> {
        let text = self.problem.program(solution, &self.name, &summary.description(solution));
        Ok((Algorithm::parse(format!("{}.coll", self.name), &text)?, text))
    }
}

/// The solutions to simulate, which are the given ones and a single-lane version of each. Those
/// that are likely to be fastest come first, in case the time runs out.
fn for_simulation(solutions: Vec<Solution>, bytes: u64) -> Vec<Solution> {
    let in_one_lane_too = |solution: Solution| {
        let mut serial = solution.clone();
        serial.lanes = 1;
        (solution.lanes > 1).then_some(serial).into_iter().chain([solution])
    };
    // This rough estimate assumes that a single lane leaves the links idle for about a third of the
    // time, and that a step takes a few microseconds.
    let guess = |solution: &Solution| {
        let (stretch, step_us) = if solution.lanes == 1 { (1.5, 2.0) } else { (1.0, 3.0) };
        stretch * solution.us_per_byte * bytes as f64 + step_us * f64::from(solution.steps())
    };
    let all = solutions.into_iter().flat_map(in_one_lane_too);
    all.sorted_by_cached_key(|solution| guess(solution).to_bits()).collect()
}

/// The index of the solution with the shortest time. If none has a time, it is the one with the
/// highest rate. A tie goes to the earlier solution.
pub fn best(solutions: &[Solution], times: &[Option<Timed>]) -> usize {
    let has_times = times.iter().any(Option::is_some);
    let cost = |index: usize| match has_times {
        true => times[index].as_ref().map_or(f64::INFINITY, |it| it.time_us),
        false => solutions[index].us_per_byte,
    };
    let is_better = |best: usize, next: usize| cost(next) < cost(best) * (1.0 - 1e-9);
    (0..solutions.len()).fold(0, |best, next| if is_better(best, next) { next } else { best })
}
