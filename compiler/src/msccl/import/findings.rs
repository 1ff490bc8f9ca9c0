//! Rewords the verifier's findings in the file's own terms: gpus, tbs, and chunks of `i`, `o` and
//! `s`.

use std::sync::LazyLock;

use hocket_plan::{LaneId, Origin, Rank, Rejection, StepId};
use itertools::Itertools;
use regex_lite::{Captures, Regex};

use super::layout::Layout;
use crate::msccl::program::{Position, Program};

/// Matches the verifier's names for a step, for an origin made by [`origin_of`], and for a place.
static NAMES: LazyLock<Regex> = LazyLock::new(|| {
    let step = r"rank (\d+) \(lane (\d+), step (\d+)[^)]*\)";
    let origin = r"@(\d+)/(\d+):(\d+)";
    let place = r"(?:scratch|output)\[(\d+)\]\[(\d+)\]";
    Regex::new(&[step, origin, place].join("|")).expect("the tests use this pattern")
});

/// Encodes a step's position as an origin, which [`reword`] decodes again. A line number would not
/// do, because one line can hold many steps.
pub fn origin_of(at: Position) -> Origin {
    Origin::new(format!("@{}/{}", at.rank, at.block), at.step.0)
}

pub fn reword(rejection: &Rejection, layout: &Layout) -> Vec<String> {
    let program = layout.program;
    let rename = |name: &Captures| {
        let numbers = name.iter().skip(1).flatten().filter_map(|it| it.as_str().parse().ok());
        match numbers.collect_vec()[..] {
            [rank, block, step] => describe(
                program,
                Position { rank: Rank(rank), block: LaneId(block), step: StepId(step) },
            ),
            [rank, slot] if name[0].starts_with("scratch") => layout.name(Rank(rank), slot),
            [rank, chunk] => format!("o[{chunk}] of gpu {rank}"),
            _ => name[0].into(),
        }
    };
    // A file that serves both kinds of call is verified out of place first. So if it fails here,
    // say that only the in-place call is affected.
    let call =
        if layout.in_place && program.serves_out_of_place { "in an in-place call, " } else { "" };
    let messages =
        rejection.findings.iter().map(|finding| NAMES.replace_all(&finding.message, rename));
    messages.map(|message| format!("{call}{message}")).collect()
}

fn describe(program: &Program, at: Position) -> String {
    let gpu = &program.gpus[at.rank.index()];
    match at.block.index() < gpu.blocks.len() {
        true => program.describe(at),
        false => format!("the call's start on gpu {} ({}:{})", at.rank, program.file, gpu.line),
    }
}
