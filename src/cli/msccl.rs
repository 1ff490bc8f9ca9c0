//! The flags and messages that subcommands need for MSCCL's XML files.

use clap::Args;
use hocket::{Algorithm, Direction, Error, Protocol, Target, Verified};
use hocket_engine::msccl::{Options, Runtime};

use super::flags::named;
use super::output::Report;

#[derive(Args)]
#[command(next_help_heading = "With --emit msccl")]
pub struct Export {
    /// The library that will run the file. Its limits and its names for collectives apply
    #[arg(long, default_value = "msccl", value_parser = named::<Runtime>())]
    runtime: Runtime,
    /// Export for in-place calls. MSCCL then uses the file only for those, and RCCL uses it for
    /// out-of-place calls too
    #[arg(long)]
    in_place: bool,
}

impl Export {
    /// The target to compile an export for. It ignores memory domains, because MSCCL and RCCL bring
    /// their own transports. It pushes data, because pushing needs the fewest copies.
    pub fn target(&self, asked: Target) -> Target {
        let mut target = Target::new(asked.ranks);
        (target.nodes, target.root, target.wiring) = (asked.nodes, asked.root, asked.wiring);
        (target.in_place, target.direction) = (self.in_place, Some(Direction::Push));
        target.uses_symmetry = false;
        target
    }

    pub fn write(
        &self,
        verified: &Verified,
        protocol: Option<Protocol>,
        report: &mut Report,
    ) -> Result<Vec<u8>, Error> {
        let options = Options {
            runtime: self.runtime,
            protocol: protocol.unwrap_or_default(),
            in_place: self.in_place,
        };
        let export = hocket_engine::msccl::export(verified, options)?;
        add_warnings(report, &export.warnings);
        Ok(export.xml.into_bytes())
    }
}

fn add_warnings(report: &mut Report, warnings: &[String]) {
    report.text.extend(warnings.iter().map(|warning| format!("\nwarning: {warning}")));
    report.json["warnings"] = warnings.into();
}

pub fn with_import_warnings(mut report: Report, algorithm: &Algorithm) -> Report {
    if let Some(import) = algorithm.imported() {
        add_warnings(&mut report, &import.warnings);
    }
    report
}

pub fn is_result_judged(algorithm: &Algorithm) -> bool {
    algorithm.imported().is_none_or(|import| import.is_result_verified)
}

/// A line to append to a report that says that the elements are right. It is needed for an imported
/// algorithm that names no standard collective, since nothing then defines the right result.
pub fn note_on_result(algorithm: &Algorithm) -> Option<String> {
    (!is_result_judged(algorithm)).then(|| {
        let name = algorithm.name();
        format!("\n{name} names no standard collective, so it was held to its own steps' result")
    })
}
