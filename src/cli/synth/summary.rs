//! The report that `hocket synth` prints.

use bytesize::ByteSize;
use hocket_plan::Collective;
use hocket_synthesis::{Method, Point, Solution};
use hocket_topology::Bound;
use serde_json::{Value, json};

use super::timing::Timed;
use crate::cli::output::{Report, table};

pub struct Summary {
    subject: String,
    bound: Option<Bound>,
    /// The paragraphs of the text. The one on the solution is added last, but is put first.
    paragraphs: Vec<String>,
    json: Value,
}

/// The solution's rate in GB/s. A collective that moves nothing between ranks has no rate.
fn rate(solution: &Solution) -> Option<f64> {
    (solution.us_per_byte > 0.0).then(|| 1e-3 / solution.us_per_byte)
}

fn rate_text(solution: &Solution) -> String {
    rate(solution).map_or("-".into(), |rate| format!("{rate:.2}"))
}

/// The method's name in flags and JSON, and the phrase that describes it in a sentence.
fn names(method: Method) -> (&'static str, &'static str) {
    match method {
        Method::Trees => ("trees", "packing spanning trees"),
        Method::Search { .. } => ("search", "searching the time-expanded graph"),
        Method::Flow => ("flow", "balancing flows"),
        Method::Shifts => ("shifts", "shifting the shortest paths of one rank"),
        Method::Exact => ("exact", "a SAT solver"),
    }
}

fn figures(solution: &Solution) -> Value {
    json!({
        "method": names(solution.method).0,
        "chunks": solution.chunks(),
        "steps": solution.steps(),
        "lanes": solution.lanes,
        "slots": solution.slots(),
        "algbw_gbps": rate(solution),
    })
}

impl Summary {
    pub fn new(collective: &Collective, bound: Option<Bound>) -> Self {
        let subject = format!("{} on {} ranks", collective.name(), collective.ranks);
        Self { subject, bound, paragraphs: Vec::new(), json: json!({ "outcome": "found" }) }
    }

    /// The solution's rate as a fraction of the bound.
    fn of_bound(&self, solution: &Solution) -> Option<f64> {
        Some(rate(solution)? / self.bound.as_ref()?.gigabytes_per_second())
    }

    fn rate_sentence(&self, solution: &Solution) -> String {
        let of_bound =
            self.of_bound(solution).map(|it| format!(", {:.1}% of the bound", 100.0 * it));
        match rate(solution) {
            Some(rate) => format!("its links allow {rate:.2} GB/s{}", of_bound.unwrap_or_default()),
            None => "it uses no link".into(),
        }
    }

    /// The comment to write above the generated program.
    pub fn description(&self, solution: &Solution) -> String {
        let (how, rate) = (names(solution.method).1, self.rate_sentence(solution));
        format!("Found by {how}: {rate}.")
    }

    pub fn add_solution(&mut self, name: &str, solution: &Solution, is_cut_short: bool) {
        let how = names(solution.method).1;
        let (chunks, steps) = (solution.chunks(), solution.steps());
        let mut sizes = format!("chunks: {chunks}, steps: {steps}, lanes: {}", solution.lanes);
        if let Method::Search { slots } = solution.method {
            sizes += &format!(", slots: {slots}");
        }
        let first = format!("{name} is a verified {}, found by {how}", self.subject);
        for (key, value) in figures(solution).as_object().into_iter().flatten() {
            self.json[key] = value.clone();
        }
        self.json["of_bound"] = json!(self.of_bound(solution));
        self.add_program(name, vec![first, sizes, self.rate_sentence(solution)], is_cut_short);
    }

    /// Says that the program only calls the built-in algorithm `called`.
    pub fn add_built_in(&mut self, name: &str, called: &str, is_cut_short: bool) {
        let first = format!("{name} is a verified {}, which calls {called}", self.subject);
        let why = "synthesis found nothing faster than that built-in algorithm".into();
        self.json["method"] = json!("built-in");
        self.add_program(name, vec![first, why], is_cut_short);
    }

    fn add_program(&mut self, name: &str, mut lines: Vec<String>, is_cut_short: bool) {
        lines.extend(self.bound.iter().map(|bound| {
            format!("the bound is {:.2} GB/s: {}", bound.gigabytes_per_second(), bound.limit)
        }));
        lines.extend(is_cut_short.then(|| "the time limit ended the search early".into()));
        self.paragraphs.insert(0, lines.join("\n"));
        self.json["algorithm"] = json!(name);
        self.json["bound_gbps"] = json!(self.bound.as_ref().map(Bound::gigabytes_per_second));
        self.json["cut_short"] = json!(is_cut_short);
    }

    /// Adds the simulated times of the program and of the best built-in algorithm.
    pub fn add_comparison(&mut self, bytes: u64, own: Option<&Timed>, built_in: Option<&Timed>) {
        let (size, text) = (ByteSize(bytes), &mut self.paragraphs[0]);
        *text += &match own {
            Some(own) => format!("\na call of {size} takes {:.2} us in simulation", own.time_us),
            None => format!("\nno launch can run a call of {size}; `hocket explain` says why"),
        };
        if let Some(Timed { algorithm, time_us, .. }) = built_in {
            *text += &format!("\nthe best built-in algorithm, {algorithm}, takes {time_us:.2} us");
            self.json["built_in"] = json!({ "algorithm": algorithm, "time_us": time_us });
        }
        self.json["time_us"] = json!(own.map(|it| it.time_us));
    }

    pub fn add_cost_of_limit(&mut self, limited: &Solution, free: Option<&Solution>) {
        let Some(free) = free else { return };
        let cost = (1.0 - free.us_per_byte / limited.us_per_byte).max(0.0);
        let (chunks, rate) = (free.chunks(), rate_text(free));
        self.paragraphs[0] += &match cost > 1e-9 {
            true => {
                format!("\n--chunks costs {:.1}%: {chunks} would allow {rate} GB/s", 100.0 * cost)
            }
            false => "\n--chunks costs nothing".into(),
        };
        self.json["cost_of_chunks"] = json!(cost);
    }

    pub fn add_times(&mut self, solutions: &[Solution], times: &[Option<Timed>]) {
        let header =
            ["method", "chunks", "steps", "lanes", "links (GB/s)", "protocol", "simulated (us)"];
        let (mut table, mut rows) = (table(header), Vec::new());
        for (solution, timed) in solutions.iter().zip(times) {
            let Some(Timed { protocol, time_us: time, .. }) = timed else { continue };
            let [chunks, steps, lanes] =
                [solution.chunks(), solution.steps(), solution.lanes].map(|it| it.to_string());
            let method = names(solution.method).0.into();
            let (rate, protocol) = (rate_text(solution), protocol.to_string());
            let mut row = figures(solution);
            (row["protocol"], row["time_us"]) = (json!(protocol), json!(time));
            table.add_row([method, chunks, steps, lanes, rate, protocol, format!("{time:.2}")]);
            rows.push(row);
        }
        self.paragraphs.push(table.trim_fmt());
        self.json["candidates"] = rows.into();
    }

    pub fn add_frontier(&mut self, points: &[Point], most_chunks: u32) {
        let mut table = table(["chunks", "steps", "rounds", "rounds a chunk", "best"]);
        let mut rows = Vec::new();
        for Point { limits, is_proved, .. } in points {
            let [chunks, steps, rounds] = [limits.chunks, limits.steps, limits.rounds];
            let cost = format!("{:.3}", f64::from(rounds) / f64::from(chunks));
            let best = match is_proved {
                true => format!("proved, for up to {most_chunks} chunks"),
                false => "so far".into(),
            };
            table.add_row([chunks.to_string(), steps.to_string(), rounds.to_string(), cost, best]);
            rows.push(
                json!({ "chunks": chunks, "steps": steps, "rounds": rounds, "proved": is_proved }),
            );
        }
        self.paragraphs.push(table.trim_fmt());
        self.json["frontier"] = rows.into();
    }

    pub fn into_report(self) -> Report {
        Report::new(self.paragraphs.join("\n\n"), self.json)
    }
}
