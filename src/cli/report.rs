//! `hocket report`.

use std::cell::OnceCell;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use hocket::{Algorithm, Error, Target};
use hocket_engine::authoring::{compile_as_written, written_out};
use hocket_report::{Call, Fault, SourceFile, TooLarge};
use serde_json::json;

use super::check::summarise;
use super::files::write_whole;
use super::flags::size;
use super::output::Report;
use super::sim::{Outcome, Row, Simulation};

#[derive(Args)]
pub struct Page {
    /// A built-in name, FILE.coll, FILE.coll:NAME, a compiled FILE.ron, an MSCCL FILE.xml, or a
    /// collective, which stands for the algorithm that Hocket chooses for it
    #[arg(value_name = "ALGO|COLLECTIVE")]
    name: String,
    /// The size of the larger of a rank's two buffers, in the call that is simulated
    #[arg(long, default_value = "1MiB", value_parser = size)]
    size: u64,
    #[command(flatten)]
    simulation: Simulation,
    /// The page to write
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
}

fn refused(error: TooLarge) -> Error {
    Error::Usage(error.to_string())
}

impl Page {
    pub fn run(&self) -> Result<Report, Error> {
        let (form, mistake) = (&self.simulation.form, OnceCell::new());
        let subject = form.instance.subject(&self.name)?;
        let compile = |algorithm: &Algorithm, target: &Target| {
            hocket_report::check_ranks(target.ranks).map_err(refused)?;
            form.compile(algorithm, target).or_else(|error| {
                let (schedule, wrong) =
                    compile_as_written(algorithm, target).ok_or(error.clone())?;
                mistake.get_or_init(|| (error, wrong));
                Ok(schedule)
            })
        };
        let outcome = self.simulation.run(&subject, &[self.size], &compile, |it| it)?.remove(0);
        let fault = mistake.get().map(|(_, wrong)| Fault {
            rank: wrong.rank,
            chunk: wrong.chunk,
            message: wrong.diagnostics.to_string(),
        });
        write_whole(&self.output, html(&outcome, fault)?.as_bytes())?;
        Ok(match mistake.into_inner() {
            None => summarise(&outcome.schedule.algorithm, &outcome.schedule.verified),
            Some((error, _)) => {
                let text = format!("{} shows the wrong chunk", self.output.display());
                Report { fault: Some(error), ..Report::new(text, json!({})) }
            }
        })
    }
}

fn html(outcome: &Outcome, fault: Option<Fault>) -> Result<String, Error> {
    let (schedule, row) = (&outcome.schedule, Row::new(outcome));
    let verified = match schedule.verified.schedule().symmetry.is_trivial() {
        true => schedule.verified.clone(),
        false => written_out(&schedule.verified)?,
    };
    let files = schedule.algorithm.sources(&verified);
    let sources: Vec<_> = files.iter().map(|(name, text)| SourceFile { name, text }).collect();
    let call = Call {
        size: ByteSize(row.bytes).to_string(),
        machine: row.machine,
        time_us: row.time_us,
        tiles: row.tiles,
        blocks: row.blocks,
        bottleneck: (row.bottleneck, row.bottleneck_busy),
        busiest_link: row.busiest_link.zip(row.busiest_link_busy),
    };
    let simulation = (&schedule.model, &outcome.estimate);
    hocket_report::html(&verified, simulation, &call, fault.as_ref(), &sources).map_err(refused)
}
