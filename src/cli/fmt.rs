//! `hocket fmt`.

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use hocket::Error;
use hocket_engine::authoring::{LIMIT, format};
use itertools::Itertools;
use serde_json::json;

use super::files::{unreadable, write_whole};
use super::output::Report;

#[derive(Args)]
pub struct Fmt {
    /// The programs to format in place. `-` reads standard input and writes standard output
    #[arg(value_name = "FILE.coll", required = true)]
    files: Vec<PathBuf>,
    /// Change nothing, and exit with status 1 if a file is not formatted
    #[arg(long)]
    check: bool,
}

impl Fmt {
    pub fn run(&self) -> Result<Report, Error> {
        let is_input = |path: &Path| path == "-";
        let read = |path: &PathBuf| {
            let source = if is_input(path) { Path::new("/dev/stdin") } else { path };
            let old = LIMIT.read_text(source).map_err(|error| unreadable(path, error))?;
            format(path, &old).map(|new| (new != old, new))
        };
        // All files are read first, so that an error in one of them leaves them all unchanged.
        let texts: Vec<_> = self.files.iter().map(read).try_collect()?;
        let mut changed = Vec::new();
        for (path, (differs, text)) in self.files.iter().zip(texts) {
            if is_input(path) && !self.check {
                let printed = std::io::stdout().write_all(text.as_bytes());
                printed.map_err(|error| Error::System(format!("cannot print: {error}")))?;
            } else if differs {
                (!self.check).then(|| write_whole(path, text.as_bytes())).transpose()?;
                changed.push(path.display().to_string());
            }
        }
        let fails = self.check && !changed.is_empty();
        let fault = fails.then(|| Error::Algorithm("the listed files are not formatted".into()));
        Ok(Report { fault, ..Report::new(changed.join("\n"), json!({ "changed": changed })) })
    }
}
