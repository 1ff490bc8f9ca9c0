//! `hocket report`.

use std::path::PathBuf;

use clap::Args;
use hocket::Error;
use hocket_engine::selection;
use hocket_report::{SourceFile, TooLarge};
use hocket_tuner::{Model, Switching};

use super::compile::{Check, summarise};
use super::files::write_whole;
use super::output::Report;
use super::simulated::Simulated;

#[derive(Args)]
pub struct Page {
    #[command(flatten)]
    check: Check,
    /// The page to write
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
}

impl Page {
    pub fn run(&self) -> Result<Report, Error> {
        let refused = |error: TooLarge| Error::Usage(error.to_string());
        let (algorithm, mut target) = self.check.load(self.check.ranks)?;
        target.uses_symmetry = false;
        hocket_report::check_ranks(target.ranks).map_err(refused)?;
        let verified = self.check.compile(&algorithm, &target)?;
        let files = algorithm.sources(&verified);
        let sources: Vec<_> = files.iter().map(|(name, text)| SourceFile { name, text }).collect();
        // A compiled schedule has its own memory domains, which may differ from the flags.
        target.domains = verified.schedule().domains.clone();
        let machine = Simulated::default().machine(&self.check.instance, &target)?;
        let model =
            Model::new(&verified, &machine, Switching::Reduces).map_err(selection::refused)?;
        let html = hocket_report::html(&verified, &model, &sources).map_err(refused)?;
        write_whole(&self.output, html.as_bytes())?;
        Ok(summarise(&algorithm, &verified))
    }
}
