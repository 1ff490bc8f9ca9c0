//! Expresses a collective as *phases*, each of which only distributes data.
//!
//! A reduction is solved as a distribution over reversed routes, which is then run backwards. For
//! example, a reduce-scatter is a reversed allgather. An allreduce has two phases: a reduce-scatter
//! and an allgather.

use hocket_plan::{Collective, Definition, Kind, Rank};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::Error;
use crate::fabric::Fabric;

/// The most ranks whose demands are listed.
const MAX_RANKS: u32 = 1024;
/// The most demands in a phase.
pub const MAX_DEMANDS: usize = 1 << 16;

/// A part of a rank's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Part {
    pub rank: Rank,
    pub index: u32,
}

/// A requirement to deliver one input part, the source, to some output parts, the sinks.
pub struct Demand {
    pub source: Part,
    pub sinks: Vec<Part>,
}

/// A set of demands, and the fabric over which they must be met.
pub struct Phase<'a> {
    pub fabric: Fabric<'a>,
    pub demands: Vec<Demand>,
}

/// Whether each phase of a collective delivers all of its data to every rank.
pub fn is_shared(collective: &Collective) -> bool {
    use Kind::*;
    matches!(collective.kind(), Some(AllGather | ReduceScatter | AllReduce | Broadcast | Reduce))
}

/// The phases of a collective, in the order in which they run. Their demands are not listed yet.
pub fn phases<'a>(collective: &Collective, fabric: Fabric<'a>) -> Result<Vec<Phase<'a>>, Error> {
    let fabrics = match collective.kind() {
        Some(Kind::ReduceScatter | Kind::Reduce) => vec![fabric.reversed()],
        Some(Kind::AllReduce) => vec![fabric.clone().reversed(), fabric],
        Some(Kind::Barrier) => {
            return Err(Error("a barrier moves no data, so use `allreduce`".into()));
        }
        _ => vec![fabric],
    };
    Ok(fabrics.into_iter().map(|fabric| Phase { fabric, demands: Vec::new() }).collect())
}

/// Lists the demands of a collective's phases.
pub fn list_demands(collective: &Collective, phases: &mut [Phase]) -> Result<(), Error> {
    let ranks = collective.ranks;
    if ranks > MAX_RANKS {
        return Err(Error(format!(
            "synthesis takes at most {MAX_RANKS} ranks, not {ranks}, unless it can use the method \
             `shifts`"
        )));
    }
    let distribution = match collective.definition {
        Definition::Standard { kind, root } if kind.reduces() => {
            let kind = if kind.has_root() { Kind::Broadcast } else { Kind::AllGather };
            &Collective::standard(kind, ranks, root)
        }
        _ => collective,
    };
    phases.iter_mut().try_for_each(|phase| demands(distribution).map(|it| phase.demands = it))
}

fn demands(collective: &Collective) -> Result<Vec<Demand>, Error> {
    let mut sinks = FxHashMap::<Part, Vec<Part>>::default();
    let name = collective.name();
    for rank in (0..collective.ranks).map(Rank) {
        for index in 0..collective.output_parts() {
            let source = match collective.required(rank, index).terms() {
                [] => continue,
                [term] if term.ranks.len() == 1 && term.times == 1 => {
                    Part { rank: Rank(term.ranks.start), index: term.chunk }
                }
                _ => {
                    return Err(Error(format!(
                        "{name} reduces into output[{rank}][{index}], and a collective of your own \
                         is only synthesized if it moves data"
                    )));
                }
            };
            sinks.entry(source).or_default().push(Part { rank, index });
        }
        if sinks.len() > MAX_DEMANDS {
            return Err(Error(format!("this {name} has more than {MAX_DEMANDS} parts to send")));
        }
    }
    let demands = sinks.into_iter().map(|(source, sinks)| Demand { source, sinks });
    Ok(demands.sorted_by_key(|demand| demand.source).collect())
}
