//! `hocket check`.

use std::io::Write;
use std::ops::RangeInclusive;

use clap::Args;
use hocket::{Algorithm, Costs, Error, ReductionOrder, Target, Verified};
use hocket_engine::authoring;
use hocket_plan::MAX_RANKS;
use itertools::Itertools;
use serde_json::json;

use super::flags::{Subject, size};
use super::form::Form;
use super::msccl;
use super::output::Report;

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    named: Named,
    /// The number of ranks, a list such as 2,4,8, or a range such as 2..64, which includes both
    /// ends [default: 4]
    #[arg(long, value_delimiter = ',', value_parser = range)]
    ranks: Vec<RangeInclusive<u32>>,
    #[command(flatten)]
    form: Form,
}

/// The algorithm that a command is about.
#[derive(Args)]
pub struct Named {
    /// A built-in name, FILE.coll, FILE.coll:NAME, a compiled FILE.ron, an MSCCL FILE.xml, or a
    /// collective, which stands for the algorithm that Hocket chooses for it
    #[arg(value_name = "ALGO|COLLECTIVE")]
    pub name: String,
    /// The size of the larger of a rank's two buffers, for which a collective's algorithm is chosen
    #[arg(long, default_value = "1MiB", value_parser = size)]
    pub size: u64,
}

fn range(text: &str) -> Result<RangeInclusive<u32>, String> {
    let (first, last) = text.split_once("..=").or(text.split_once("..")).unwrap_or((text, text));
    match [first, last].map(|number| number.trim().parse::<u32>()) {
        [Ok(first), Ok(last)] if first > last => Err("the range is empty".into()),
        [Ok(first), Ok(last)] if first < last && last > MAX_RANKS => {
            Err(format!("there are at most {MAX_RANKS} ranks"))
        }
        [Ok(first), Ok(last)] => Ok(first..=last),
        _ => Err("expected a number, or a range such as 2..64".into()),
    }
}

/// Writes what a program prints to standard error.
pub fn show_prints(algorithm: &Algorithm, target: &Target) {
    for line in authoring::printed(algorithm, target) {
        writeln!(std::io::stderr(), "{line}").ok();
    }
}

impl Check {
    pub fn run(&self) -> Result<Report, Error> {
        let subject = self.form.instance.subject(&self.named.name)?;
        let counts = self.ranks.iter().cloned().flatten().sorted_unstable().dedup().collect_vec();
        match counts[..] {
            [] | [_] => self.check(&subject, counts.first().copied()),
            _ => Ok(tally(counts.into_iter().map(|it| (it, self.check(&subject, Some(it)))))),
        }
    }

    fn check(&self, subject: &Subject, ranks: Option<u32>) -> Result<Report, Error> {
        let (algorithm, target) = self.form.resolve(subject, ranks, self.named.size)?;
        show_prints(&algorithm, &target);
        let verified = self.form.compile(&algorithm, &target)?;
        let mut report = summarise(&algorithm, &verified);
        if let Some(Ok(order)) = self.form.invariant.then(|| verified.reduction_order()) {
            let of_mode = ReductionOrder::by_nodes(target.ranks, &target.nodes);
            report.json["invariant"] = json!(true);
            report.text += &match order {
                _ if order.is_empty() => "\ninvariant: it reduces nothing".into(),
                _ if order == of_mode => format!("\ninvariant: it reduces as {order}"),
                _ => format!(
                    "\ninvariant: it reduces as {order}, but the invariant mode as {of_mode}"
                ),
            };
        }
        // Freeing millions of steps takes seconds, which a process that is about to end can skip.
        if verified.schedule().size() > 1 << 16 {
            std::thread::spawn(move || drop(verified));
        }
        Ok(msccl::with_import_warnings(report, &algorithm))
    }
}

/// Summarises the checks of several numbers of ranks. An algorithm may refuse some of the numbers,
/// but it must be right for all the others.
fn tally(outcomes: impl Iterator<Item = (u32, Result<Report, Error>)>) -> Report {
    let (mut right, mut refused, mut wrong) = (Vec::new(), Vec::new(), Vec::new());
    let (mut checks, mut refusal, mut fault) = (Vec::new(), None, None);
    for (ranks, outcome) in outcomes {
        match outcome {
            Ok(report) => {
                right.push(ranks);
                checks.push(report.json);
            }
            Err(Error::Usage(why)) => {
                refused.push((why.lines().next().unwrap_or_default().to_string(), ranks));
                refusal.get_or_insert(Error::Usage(why));
            }
            Err(error) => {
                wrong.push(ranks);
                fault.get_or_insert(Error::Algorithm(format!("on {ranks} ranks, {error}")));
            }
        }
    }
    let mut lines = Vec::new();
    lines.extend((!right.is_empty()).then(|| format!("correct on {} ranks", in_words(&right))));
    let reasons = refused.iter().cloned().into_group_map().into_iter();
    for (why, counts) in reasons.sorted_by_key(|(_, counts)| counts[0]) {
        lines.push(format!("refused on {} ranks: {why}", in_words(&counts)));
    }
    lines.extend((!wrong.is_empty()).then(|| format!("wrong on {} ranks", in_words(&wrong))));
    let refused = refused.iter().map(|(why, ranks)| json!({ "ranks": ranks, "why": why }));
    let json = json!({ "checks": checks, "refused": refused.collect_vec(), "wrong": wrong });
    let fault = fault.or(refusal.filter(|_| right.is_empty()));
    Report { fault, ..Report::new(lines.join("\n"), json) }
}

/// Lists ascending numbers, as in `2 to 5, 8, 16`.
fn in_words(numbers: &[u32]) -> String {
    let name = |run: &[u32]| match run {
        [first, _, .., last] => format!("{first} to {last}"),
        _ => run.iter().join(", "),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(name).join(", ")
}

pub fn summarise(algorithm: &Algorithm, verified: &Verified) -> Report {
    let schedule = verified.schedule();
    let costs @ Costs { steps, moves, waits, scratch_chunks, traffic, messages, .. } =
        verified.costs();
    let (name, collective, ranks) =
        (&schedule.name, schedule.collective.name(), schedule.collective.ranks);
    let is_judged = msccl::is_result_judged(algorithm);
    let verdict = match is_judged {
        true => format!("is a correct {collective} on {ranks} ranks: right result,"),
        false => {
            format!("names no standard collective, so its result is not judged. On {ranks} ranks:")
        }
    };
    let network = if schedule.domains.is_whole() {
        ""
    } else {
        &format!(", and posts {messages} network messages")
    };
    let mut text = format!(
        "{name} {verdict} no deadlock, no race, in bounds\n\
         steps: {steps}, moves: {moves}, waits: {waits}, scratch chunks a rank: {scratch_chunks}\n\
         a rank sends at most {traffic:.2} times the size{network}"
    );
    let representatives = schedule.ranks.len();
    if !schedule.symmetry.is_trivial() {
        let symmetry = &schedule.symmetry;
        text += &format!("\nsymmetry: {symmetry}; ranks compiled: {representatives}");
    }
    let mut json = json!(costs);
    if let Some(precision) = verified.precision() {
        let outputs = schedule.collective.signature().into_iter().flat_map(|it| &it.outputs);
        let names = outputs.map(|operand| &*operand.name).chain(["output"]);
        for (name, roundings) in names.zip(&precision.roundings) {
            text += &format!("\nroundings of {name}: {roundings}");
            json["roundings"][name] =
                roundings.iter().map(|(to, count)| (to.to_string(), count)).collect();
        }
        text += "\nequal outputs have the same bits on all ranks";
    }
    json["symmetry"] = json!(schedule.symmetry);
    json["representatives"] = json!(representatives);
    json["algorithm"] = json!(name);
    json["collective"] = json!(collective);
    json["ranks"] = json!(ranks);
    json["result_judged"] = json!(is_judged);
    Report::new(text, json)
}
