//! Finds the mistakes in a document, by compiling and verifying each of its algorithms for a few
//! small machines.

use std::sync::Arc;

use hocket::{Error, Target};
use hocket_engine::authoring::{Definition, Diagnostics, Message, check_within, library};
use itertools::{Itertools, iproduct};
use ls_types::{Diagnostic, DiagnosticRelatedInformation, DiagnosticSeverity};

use super::convert;
use super::document::Document;

/// The most chunks that an algorithm may access. A larger one would not be verified in the time
/// between two keystrokes.
const MAX_CHUNKS: u64 = 1 << 20;

pub struct Machine {
    target: Target,
    /// The machine in words, such as `8 ranks in 2 nodes`.
    name: String,
}

impl Machine {
    /// Lists the ways to divide any of `ranks` evenly among any of `nodes`.
    pub fn all(ranks: &[u32], nodes: &[u32]) -> Result<Vec<Self>, Error> {
        let even = iproduct!(nodes, ranks).filter(|&(&nodes, ranks)| ranks.is_multiple_of(nodes));
        let machine = |(&nodes, &ranks)| {
            let within = if nodes > 1 { format!(" in {nodes} nodes") } else { String::new() };
            let target = Target::new(ranks).on_nodes(nodes).map_err(Error::Usage)?;
            Ok(Self { target, name: format!("{ranks} ranks{within}") })
        };
        match even.map(machine).collect::<Result<Vec<_>, _>>() {
            Ok(all) if all.is_empty() => {
                Err(Error::Usage("none of the numbers of nodes divides a number of ranks".into()))
            }
            outcome => outcome,
        }
    }
}

pub fn findings(document: &Document, machines: &[Machine]) -> Vec<Diagnostic> {
    match library().with_text(&document.path, &document.text) {
        Err(errors) => {
            let error = |it| convert(document, it, DiagnosticSeverity::ERROR);
            errors.messages().map(error).collect()
        }
        Ok(program) => {
            let definitions = Arc::new(program).own_algorithms().collect_vec();
            let all = definitions.iter().flat_map(|it| verify(document, it, machines));
            all.unique_by(|it| (it.range, it.message.clone())).collect()
        }
    }
}

/// Reports the errors on the first machine that has any. If the algorithm cannot be verified for
/// any machine, this says why.
fn verify(document: &Document, definition: &Definition, machines: &[Machine]) -> Vec<Diagnostic> {
    let report = |errors: Diagnostics, prefix: String, severity| {
        let reword = |Message { text, mut locations }| {
            locations.push(definition.location());
            convert(document, Message { text: format!("{prefix}{text}"), locations }, severity)
        };
        errors.messages().map(reword).collect_vec()
    };
    let (mut is_verified, mut refusal) = (false, None);
    for Machine { target, name } in machines {
        match check_within(definition, target, MAX_CHUNKS) {
            Ok(is_small) => is_verified |= is_small,
            Err(errors) if errors.is_algorithms_fault() => {
                return report(errors, format!("on {name}, "), DiagnosticSeverity::ERROR);
            }
            Err(errors) => _ = refusal.get_or_insert(errors),
        }
    }
    let severity = DiagnosticSeverity::INFORMATION;
    match refusal {
        _ if is_verified => Vec::new(),
        Some(errors) => report(errors, "not verified: ".into(), severity),
        None => {
            let text = "not verified, because it is too large: run `hocket check`".into();
            vec![convert(
                document,
                Message { text, locations: vec![definition.location()] },
                severity,
            )]
        }
    }
}

/// Puts an error at the first of its places that is in the document. If the error itself is in
/// another file, that place becomes related information.
fn convert(document: &Document, message: Message, severity: DiagnosticSeverity) -> Diagnostic {
    let own = message.locations.iter().find(|it| it.path == document.path);
    let elsewhere = message.locations.first().filter(|it| it.path != document.path);
    let related = elsewhere.and_then(|it| convert::location(document, it)).map(|location| {
        vec![DiagnosticRelatedInformation { location, message: "the error is here".into() }]
    });
    Diagnostic {
        range: own.map(convert::range).unwrap_or_default(),
        severity: Some(severity),
        source: Some("hocket".into()),
        message: message.text,
        related_information: related,
        ..Diagnostic::default()
    }
}
