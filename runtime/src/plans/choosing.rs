//! Chooses the program for a new kind of call.
//!
//! The source of programs makes the choice. It is told what the call forces, but it is not trusted
//! to obey, so the answer is checked here. Nothing here depends on the rank, so all ranks choose
//! alike.

use hocket_plan::abi::RankProgram;
use hocket_plan::{Direction, Engine, Kind, Lengths, NicReach, Operator, Protocol, ReductionOrder};

use super::algorithms::NamedAlgorithm;
use super::error::PlanError;
use super::key::CallKey;
use super::loader::Loader;
use crate::programs::{Choice, Objection, Query, Recipe, Unsuitable};
use crate::resources::Resources;
use crate::tuning::Tuning;

type Chosen = Result<(Choice, RankProgram), PlanError>;

/// `named` is the key's algorithm, if the key has one.
pub fn choose(
    resources: &Resources,
    loader: &Loader,
    key: &CallKey,
    named: Option<&NamedAlgorithm>,
) -> Chosen {
    let algorithm = named.map(|named| &*named.name);
    let CallKey { kind, data_type, operator, root, bytes, registered, in_place, .. } = *key;
    let hardware = resources.hardware();
    let mut query = Query {
        hardware,
        kind,
        algorithm,
        data_type,
        operator,
        root,
        bytes,
        registered,
        in_place,
        has_multicast: key.is_multicast,
        max_blocks: key.tuning.budget(hardware)?,
        reduction_order: required_order(resources, kind),
        tuning: key.tuning,
    };
    check_factor_is_invariant(resources, &query)?;
    if query.tuning.direction == Some(Direction::Pull) {
        query.tuning.protocol = Some(Protocol::Bulk);
    }

    let on_copy_engines = Tuning { engine: Some(Engine::Copy), ..query.tuning };
    if query.tuning.zero_sm == Some(true)
        && query.tuning.engine.is_none()
        && on_copy_engines.contradiction(hardware).is_none()
        && hardware.domains.is_whole()
        && !kind.is_some_and(Kind::reduces)
    {
        match select(
            resources,
            loader,
            named,
            &Query { tuning: on_copy_engines, ..query },
            key.lengths,
        ) {
            Err(PlanError::Unsuitable(why)) => tracing::info!("a kernel is needed: {why}"),
            outcome => return outcome,
        }
    }
    select(resources, loader, named, &query, key.lengths)
}

/// The order in which a call has to reduce, if there is one.
fn required_order(resources: &Resources, kind: Option<Kind>) -> Option<&ReductionOrder> {
    let has_result = |kind: Kind| kind.reduces() && kind != Kind::Barrier;
    resources.reduction_order().filter(|_| kind.is_none_or(has_result))
}

fn check_factor_is_invariant(resources: &Resources, query: &Query) -> Result<(), PlanError> {
    let is_narrow = query.data_type.is_float() && query.data_type.bytes() < 4;
    if query.reduction_order.is_some() && query.operator == Operator::PreMulSum && is_narrow {
        let why = Unsuitable::RoundedProduct(query.data_type);
        if resources.inputs().config.requires_invariant()? {
            return Err(why.into());
        }
        tracing::warn!("{why}");
    }
    Ok(())
}

/// Asks the source for a choice, checks it, and fits its blocks to its lanes and to the call.
fn select(
    resources: &Resources,
    loader: &Loader,
    named: Option<&NamedAlgorithm>,
    query: &Query,
    lengths: Lengths,
) -> Chosen {
    let (programs, group, tuning) = (&resources.inputs().programs, resources.group(), query.tuning);
    let mut choice =
        group.pausing_timeouts(|| programs.select(query)).map_err(PlanError::from_source)?;
    check_forced(&choice, query)?;
    // A network can borrow only a buffer whose parts follow each other.
    let borrows = |reach| lengths == Lengths::Uneven && reach == NicReach::OwnBuffers;
    if borrows(choice.recipe.target.nic_reach) {
        choice.recipe.target.nic_reach = NicReach::Scratch;
    }

    let (cluster, mut most) = (tuning.cluster.unwrap_or(1), query.max_blocks);
    if cluster > 1 {
        most = resources.fit_clusters(cluster, cluster.max(tuning.least_blocks()), most)??;
    }
    loop {
        let fetch =
            || programs.program(&choice.recipe, resources.rank(), query.reduction_order, lengths);
        let program = match loader.program(&choice.recipe, lengths) {
            Some(program) => program.clone(),
            None => group.pausing_timeouts(fetch).map_err(PlanError::from_source)?,
        };
        if named
            .is_some_and(|named| !named.is_run_by(&choice.recipe.algorithm, &program.collective))
        {
            return Err(Unsuitable::Forced { choice: "algorithm" }.into());
        }
        query.check(&program, &choice)?;
        if query.operator == Operator::Avg && !program.can_average {
            let (name, objection) = (program.name, Objection::TooManyTerms);
            return Err(Unsuitable::Schedule { name, objection }.into());
        }
        if borrows(program.nic_reach) {
            let (name, objection) = (program.name, Objection::NeedsNicReach);
            return Err(Unsuitable::Schedule { name, objection }.into());
        }
        if lengths == Lengths::Uneven {
            choice.engine = Engine::Threads;
        }
        if choice.engine == Engine::Copy {
            return Ok((choice, program));
        }
        // Every lane gets the same number of whole clusters.
        let unit = program.widest * cluster;
        let least = tuning.least_blocks().max(1).next_multiple_of(unit);
        if least <= most {
            choice.blocks = choice.blocks.clamp(least, most) / unit * unit;
            return Ok((choice, program));
        }
        if program.widest == 1 {
            return Err(Unsuitable::Clusters { cluster, least, most }.into());
        }
        choice.recipe.target.lanes = program.widest - 1;
    }
}

fn check_forced(choice: &Choice, query: &Query) -> Result<(), Unsuitable> {
    let (Recipe { algorithm, target, .. }, tuning) = (&choice.recipe, &query.tuning);
    let filter = tuning.filter.filter(|filter| filter.is_forced && query.algorithm.is_none());
    let differences = [
        ("kind of algorithm", filter.is_some_and(|filter| !filter.allows(algorithm))),
        ("protocol", tuning.protocol.is_some_and(|own| own != target.protocol)),
        ("direction", tuning.direction.is_some_and(|own| Some(own) != target.direction)),
        ("pipelining", tuning.pipeline.is_some_and(|own| own != target.is_pipelined)),
        ("engine", tuning.engine.is_some_and(|own| own != choice.engine)),
        ("threads", tuning.threads.is_some_and(|own| own != choice.threads)),
        ("slice", tuning.slice_bytes.is_some_and(|most| most < choice.slice_bytes)),
    ];
    match differences.into_iter().find(|(_, differs)| *differs) {
        Some((choice, _)) => Err(Unsuitable::Forced { choice }),
        None => Ok(()),
    }
}
