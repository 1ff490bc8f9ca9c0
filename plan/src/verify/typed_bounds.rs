//! Proves that a schedule's signature and formulas are well formed, and that kernels can run them.

use crate::abi::RoutedEntry;
use crate::{
    Area, Definition, Element, Function, MAX_CELLS, MAX_NODES, Move, NicReach, Operand, Primitive,
    Rank, Schedule,
};

pub(super) fn check_header(schedule: &Schedule) -> Result<(), String> {
    let Schedule { collective, formulas, .. } = schedule;
    let arguments = collective.signature().map_or(0, |signature| signature.arguments.len());
    for formula in formulas {
        // A kernel has a loop for a plain reduction, so that may have any number of sources.
        let most_nodes = if formula.plain_element().is_some() { usize::MAX } else { MAX_NODES };
        formula.check(arguments, most_nodes)?;
    }
    if schedule.is_typed() && !schedule.symmetry.is_trivial() {
        return Err("a schedule with types or formulas cannot have a symmetry".into());
    }
    let Definition::Custom(custom) = &collective.definition else { return Ok(()) };
    let is_sound = |primitive: Primitive, operands: usize| match primitive {
        Primitive::Source(_) | Primitive::Round(_) | Primitive::Reduce => false,
        Primitive::Argument(at) if usize::from(at) >= arguments => false,
        _ => operands == primitive.arity(),
    };
    let terms = u64::from(custom.input_parts) + custom.applications.len() as u64;
    if !custom.applications.iter().all(|it| is_sound(it.0, it.1.len()))
        || terms * u64::from(schedule.pieces) > 2 * MAX_CELLS
    {
        return Err(format!("the terms in the definition of {} are malformed", custom.name));
    }
    let Some(signature) = &custom.signature else { return Ok(()) };
    signature.check()?;
    let parts = |area| signature.side(area).map(|(it, _)| u64::from(it.parts)).sum::<u64>();
    if [parts(Area::Input), parts(Area::Output)]
        != [custom.input_parts, custom.output_parts].map(u64::from)
    {
        return Err(format!("the operands of {} do not add up to its parts", custom.name));
    }
    if signature.is_routed() {
        let is_short = |it: &&Operand| it.layout.is_routed() && it.parts != collective.ranks;
        if let Some(Operand { name, .. }) = signature.operands().find(is_short) {
            return Err(format!("`{name}` is routed, and so needs a part for each rank"));
        }
        RoutedEntry::check_limits(schedule)?;
    }
    let registrable = signature.registrable(collective.ranks, &schedule.domains);
    match (schedule.registered.and(registrable), schedule.nic_reach) {
        (allowed, NicReach::Scratch) if allowed == schedule.registered => Ok(()),
        _ => Err("neither peers nor the network can address these operands of a signature".into()),
    }
}

/// The move's places must be in bounds.
pub(super) fn check_move(schedule: &Schedule, rank: Rank, one: &Move) -> Result<(), String> {
    if let Function::Formula(id) = one.applies {
        let formula = schedule.formula_of(one);
        let formula =
            formula.ok_or_else(|| format!("applies formula {id}, which is not listed"))?;
        if formula.sources().count() != one.from.len() || formula.results.len() > one.to.len() {
            return Err(format!("applies formula {id} to the wrong number of places"));
        }
    } else if !schedule.is_typed() {
        return Ok(());
    }
    let element = schedule.plain_element(one);
    if element.is_none() && schedule.crosses_network(rank, one) {
        return Err("needs a plain move to use the network".into());
    }
    let has_flags = one.from.iter().chain(&one.to).any(|place| place.area.is_flagged());
    if (element.is_none() || has_flags) && 2 * one.from.len() > MAX_NODES {
        return Err(format!("computes with more than {} sources", MAX_NODES / 2));
    }
    let suits_switch = element == Some(Element::OfCall) && !schedule.collective.is_routed();
    match (one.multicast.from || one.multicast.to) && !suits_switch {
        true => {
            Err("needs a plain move of whole chunks in the call's type to use the switch".into())
        }
        false => Ok(()),
    }
}
