//! What the verifier reports.

use std::fmt;

use crate::Origin;

/// The verifier stops after this many findings, because further ones mostly repeat the same fault
/// for other ranks.
const MAX_FINDINGS: usize = 8;

/// The claims that the verifier proves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, serde::Serialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Proof {
    /// Every access is in range and over a link that exists.
    Bounds,
    /// Every wait is satisfied.
    Progress,
    /// Conflicting accesses are ordered.
    Race,
    /// Every output holds what the collective requires.
    Result,
    /// Types match, rows are whole, and roundings are as the definition and the header allow.
    Precision,
}

/// One fault in a schedule.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Finding {
    /// The claim that fails.
    pub proof: Proof,
    /// A sentence that names the rank, the chunk and the source line.
    pub message: String,
    /// The source line that most likely caused the fault, if there is one.
    pub origin: Option<Origin>,
}

/// The verifier's refusal of a schedule, with the first few faults that it found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    /// At least one fault.
    pub findings: Vec<Finding>,
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let messages: Vec<&str> = self.findings.iter().map(|finding| &*finding.message).collect();
        f.write_str(&messages.join("\n"))
    }
}

impl std::error::Error for Rejection {}

#[derive(Default)]
pub(super) struct Findings(Vec<Finding>);

impl Findings {
    /// Runs a proof, and keeps its result only if it found nothing.
    pub fn collect<T>(prove: impl FnOnce(&mut Self) -> T) -> Result<T, Rejection> {
        let mut findings = Self::default();
        let result = prove(&mut findings);
        if findings.is_empty() { Ok(result) } else { Err(Rejection { findings: findings.0 }) }
    }

    pub fn add(&mut self, proof: Proof, origin: Option<&Origin>, message: String) {
        if !self.is_full() && self.0.iter().all(|finding| finding.message != message) {
            self.0.push(Finding { proof, message, origin: origin.cloned() });
        }
    }

    pub fn append(&mut self, other: Self) {
        for Finding { proof, message, origin } in other.0 {
            self.add(proof, origin.as_ref(), message);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= MAX_FINDINGS
    }
}
