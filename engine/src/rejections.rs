//! Explains the verifier's rejection of a program in the program's own terms.

use hocket_dsl::{Algorithm, Diagnostics, Request};
use hocket_plan::{Proof, Rejection, Target};

/// The most findings that are shown. Further ones mostly repeat the same fault for other ranks.
const MAX_FINDINGS: usize = 3;

/// Returns the history of the first wrong chunk if there is one, and otherwise the findings with
/// their source lines.
pub fn explain(
    program: &Algorithm,
    request: &Request,
    target: &Target,
    Rejection { findings }: &Rejection,
) -> Diagnostics {
    let is_wrong = findings.iter().all(|finding| finding.proof == Proof::Result);
    match is_wrong.then(|| program.wrong_chunk(target, request)).flatten() {
        Some(wrong) => wrong.diagnostics,
        None => {
            let shown = findings.iter().take(MAX_FINDINGS);
            program.diagnose(shown.map(|finding| (&*finding.message, finding.origin.as_ref())))
        }
    }
}
