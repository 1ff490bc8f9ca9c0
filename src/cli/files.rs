//! Writes the subcommands' output files, reads other programs' results, and finds Hocket's
//! libraries.

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use hocket::Error;
use hocket_files::Limit;

use super::job::cannot;

const RESULTS: Limit = Limit { of: "a file of results", mebibytes: 64 };

pub fn unreadable(path: &Path, cause: impl Display) -> Error {
    Error::Usage(format!("cannot read {}: {cause}", path.display()))
}

/// Reads a file of results as text. Invalid UTF-8 is replaced instead of refused, because a job's
/// log may contain any bytes besides the results.
pub fn read_results(path: &Path) -> Result<String, Error> {
    let bytes = RESULTS.read(path).map_err(|error| unreadable(path, error))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Replaces the file atomically, so that a failure leaves the old file intact.
pub fn write_whole(path: &Path, contents: &[u8]) -> Result<(), Error> {
    hocket_files::replace(path, contents).map_err(|error| {
        let cause = match error.kind() {
            ErrorKind::NotFound => "its folder does not exist".into(),
            _ => error.to_string(),
        };
        Error::Usage(format!("cannot write {}: {cause}", path.display()))
    })
}

/// Finds one of Hocket's libraries beside this program, where Cargo builds it, or else in
/// `../lib/hocket`, where the packages install it. `advice` ends the error's message.
pub fn installed_library(name: &str, advice: &str) -> Result<PathBuf, Error> {
    let program = std::env::current_exe().map_err(cannot("find this program"))?;
    let beside = program.parent().unwrap_or(&program);
    let private = beside.parent().unwrap_or(beside).join("lib/hocket");
    [beside, &private].map(|it| it.join(name)).into_iter().find(|it| it.exists()).ok_or_else(|| {
        Error::Usage(format!(
            "{name} is in neither {} nor {}. Hocket's tarball and Debian package have it, and \
             `cargo build --release` in a checkout builds it{advice}",
            beside.display(),
            private.display()
        ))
    })
}
