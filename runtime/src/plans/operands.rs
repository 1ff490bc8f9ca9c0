//! Checks a call's two buffers against its collective, and finds what follows from them.

use hocket_plan::{Collective, DataType, Operator, Registered, Signature};

use super::request::Capacity;
use crate::calls::View;
use crate::error::{Result, usage};
use crate::resources::Resources;
use crate::team::Team;

pub struct Operands<'a> {
    pub input: Option<View<'a>>,
    pub output: Option<View<'a>>,
    pub data_type: DataType,
    pub part_bytes: u64,
    pub registered: Registered,
    /// Whether any rank, and not just this one, may be calling in place.
    pub may_alias: bool,
    /// Whether every window can be reached through the switch.
    pub is_multicast: bool,
    /// The number of elements in a row, or zero if the call gives none.
    pub row: usize,
}

impl<'a> Operands<'a> {
    /// Describes the operands of a signature, of which peers address none.
    pub fn of_signature(data_type: DataType, count: usize) -> Self {
        Self {
            input: None,
            output: None,
            data_type,
            part_bytes: (count * data_type.bytes()) as u64,
            registered: Registered::NEITHER,
            may_alias: true,
            is_multicast: true,
            row: 0,
        }
    }

    /// Lets peers address the routed operands that are in windows. The routing must have the table
    /// of the peers' rows.
    pub fn with_windows(
        self,
        signature: &Signature,
        resources: &Resources,
        [input, output]: [Option<View<'a>>; 2],
    ) -> Self {
        let (hardware, team) = (resources.hardware(), resources.team());
        let is_window = |view: Option<View>| view.is_some_and(|it| it.window_in(team).is_some());
        let windows = Registered { input: is_window(input), output: is_window(output) };
        let registered = windows.and(signature.registrable(hardware.ranks, &hardware.domains));
        Self { input, output, registered, ..self }
    }

    /// Describes the parts of an uneven call as if they were full. Neither peers nor the switch
    /// address them.
    pub fn of_uneven(collective: &Collective, capacity: Capacity) -> Self {
        let assumed = (Capacity::ASSUMED_BYTES / u64::from(collective.parts())).next_power_of_two();
        let part_bytes = capacity.part_bytes.unwrap_or(assumed);
        Self { part_bytes, is_multicast: false, ..Self::of_signature(capacity.data_type, 0) }
    }

    pub fn check(
        collective: &Collective,
        team: &Team,
        operator: Operator,
        input: Option<View<'a>>,
        output: Option<View<'a>>,
    ) -> Result<Self> {
        let rank = team.rank();
        let needed = |view: Option<View<'a>>, is_used: bool, which: &str| match view {
            None if is_used => {
                usage(format!("rank {rank} needs an {which} for {}", collective.name()))
            }
            view => Ok(view.filter(|_| is_used)),
        };
        let input = needed(input, collective.uses_input(rank), "input")?;
        let output = needed(output, collective.uses_output(rank), "output")?;
        let parts = [collective.input_parts() as usize, collective.output_parts() as usize];
        let sides = || {
            [input, output].into_iter().zip(parts).filter_map(|(view, parts)| Some((view?, parts)))
        };

        let (first, first_parts) = sides().next().expect("every rank uses a buffer");
        let (data_type, count) = (first.data_type(), first.len() / first_parts);
        if sides().any(|(view, _)| view.data_type() != data_type) {
            return usage("the input and the output hold different types");
        }
        if sides().any(|(view, parts)| view.len() != count * parts) {
            let [input, output] = [input, output].map(|view| view.map_or(0, |view| view.len()));
            let [input_parts, output_parts] = parts;
            return usage(format!(
                "{} takes {input_parts} x count elements and gives {output_parts} x count, \
                 but the buffers have {input} and {output}",
                collective.name(),
            ));
        }
        let part_bytes = (count * data_type.bytes()) as u64;

        let mut overlaps = false;
        if let (Some(input), Some(output)) = (input, output) {
            let shift = output.address().wrapping_sub(input.address()) as i64;
            overlaps = shift < input.bytes() as i64 && -shift < output.bytes() as i64;
            let in_place = collective.in_place_shift(rank) * part_bytes as i64;
            if overlaps && shift != in_place {
                return usage(format!(
                    "the buffers overlap, but not as an in-place {}, \
                     whose output starts {in_place} bytes after its input on rank {rank}",
                    collective.name(),
                ));
            }
        }

        // All ranks must agree on which buffers are registered. So a buffer counts as plain if only
        // the root has it, or if it is the rank's own part of the other buffer, which is at a
        // different offset on each rank. The input of a pre-multiplied sum counts as plain too,
        // because a peer that read it directly would not apply this rank's factor.
        let kind = collective.kind();
        let is_window = |view: Option<View<'a>>| view.and_then(|it| it.window_in(team)).is_some();
        let is_own_part = |side: usize| overlaps && kind.is_some() && parts[side] < parts[1 - side];
        let registered = Registered {
            input: is_window(input)
                && Registered::all_of(kind).input
                && !is_own_part(0)
                && operator != Operator::PreMulSum,
            output: is_window(output) && Registered::all_of(kind).output && !is_own_part(1),
        };
        let may_alias = overlaps || registered != Registered::BOTH;
        let windows = [(input, registered.input), (output, registered.output)]
            .into_iter()
            .filter(|side| side.1);
        let is_multicast =
            windows.filter_map(|(view, _)| view?.window_in(team)).all(|it| it.is_multicast);
        Ok(Self {
            input,
            output,
            data_type,
            part_bytes,
            registered,
            may_alias,
            is_multicast,
            row: 0,
        })
    }
}
