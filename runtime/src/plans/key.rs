//! Checks a call, and works out the key under which its plan is cached.

use hocket_plan::abi::{Tensor, TypedWork};
use hocket_plan::{Area, Collective, DataType, Kind, Lengths, Operator, Rank, Registered};

use super::algorithms::{AlgorithmId, NamedAlgorithms};
use super::error::PlanError;
use super::operands::Operands;
use super::request::Request;
use super::signature;
use crate::calls::{Call, Subject};
use crate::error::{Error, Result, usage};
use crate::resources::Resources;
use crate::tuning::Tuning;

/// Everything about a call that its plan depends on. All ranks work out the same key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallKey {
    pub kind: Option<Kind>,
    pub algorithm: Option<AlgorithmId>,
    pub root: Rank,
    /// The size of the larger buffer, rounded up to a power of two.
    pub bytes: u64,
    pub registered: Registered,
    pub in_place: bool,
    pub is_multicast: bool,
    pub data_type: DataType,
    pub operator: Operator,
    pub tuning: Tuning,
    /// Whether the plan is for several calls in one launch. `bytes` is then the size of a tile.
    pub is_fused: bool,
    /// If the lengths are uneven, `bytes` is the size that the call would have if all parts were
    /// full.
    pub lengths: Lengths,
    /// Whether the call sends and receives in two launches.
    pub is_split: bool,
    /// Whether a device function runs the call.
    pub is_bound: bool,
}

impl CallKey {
    /// If the collective has a signature, this also writes where its operands lie.
    #[inline]
    pub fn of_call<'v>(
        resources: &Resources,
        algorithms: &mut NamedAlgorithms,
        Request { call, buffers: [input, output], arguments, defaults, uneven }: Request<'_, 'v>,
        (typed, tensors): (&mut TypedWork, &mut Vec<Tensor>),
    ) -> std::result::Result<(Self, Operands<'v>), PlanError> {
        let (hardware, root) = (resources.hardware(), call.root);
        if root.0 >= hardware.ranks {
            let why = format!("the root, {root}, is not one of the {} ranks", hardware.ranks);
            return Err(Error::Usage(why).into());
        }
        [input, output].iter().flatten().try_for_each(|it| it.check_device(resources.device()))?;

        let algorithm = algorithms.of_call(resources, defaults, call)?;
        let collective = match (algorithm, call.subject) {
            (Some(id), _) => &algorithms[id].collective,
            (None, Subject::Standard(kind)) => &Collective::standard(kind, hardware.ranks, root),
            (None, _) => unreachable!("the call names an algorithm"),
        };
        let kind = collective.kind();
        let operator = if kind.is_none_or(Kind::reduces) { call.operator } else { Operator::Sum };
        if arguments.row > u32::MAX as usize {
            return Err(
                Error::Usage(format!("a row cannot have {} elements", arguments.row)).into()
            );
        }
        let mut operands = match (collective.signature(), arguments.named) {
            _ if let Some(capacity) = uneven => Operands::of_uneven(collective, capacity),
            (Some(signature), _) => {
                let bound =
                    signature::bind(signature, resources, [input, output], arguments, tensors)?;
                *typed = bound.work;
                let operands = Operands::of_signature(bound.data_type, bound.count);
                match typed.routing.peers {
                    0 => operands,
                    _ => operands.with_windows(signature, resources, [input, output]),
                }
            }
            (None, []) => Operands::check(collective, resources.team(), operator, input, output)?,
            (None, [(name, _), ..]) => {
                return Err(Error::Usage(format!("{} has no `{name}`", collective.name())).into());
            }
        };
        operands.row = arguments.row;
        if operator != Operator::Sum && collective.is_routed() {
            return Err(Error::Usage("a routed collective can only sum".into()).into());
        }
        if call.is_split && !collective.is_routed() {
            let why = "only a routed collective can send and receive in separate calls";
            return Err(Error::Usage(why.into()).into());
        }
        let input_element = collective.element(Area::Input, 0);
        check_operator(operator, kind, call, input_element.data_type(operands.data_type))?;

        let parts = collective.parts();
        let tuning = Tuning { timeout: None, ..call.tuning_over(&defaults.tuning) };
        let tuning = uneven.map_or(tuning, |capacity| capacity.restrict(tuning));
        let key = Self {
            kind,
            algorithm,
            root: if kind.is_some_and(Kind::has_root) { root } else { Rank(0) },
            bytes: (operands.part_bytes * u64::from(parts)).next_power_of_two(),
            registered: operands.registered,
            in_place: operands.may_alias,
            is_multicast: operands.is_multicast && hardware.has_multicast && tuning.allows_switch(),
            data_type: operands.data_type,
            operator,
            tuning,
            is_fused: false,
            lengths: if uneven.is_some() { Lengths::Uneven } else { Lengths::Even },
            is_split: call.is_split,
            is_bound: call.is_bound,
        };
        Ok((key, operands))
    }
}

/// `data_type` is the type of the operand `input`.
fn check_operator(
    operator: Operator,
    kind: Option<Kind>,
    call: &Call,
    data_type: DataType,
) -> Result<()> {
    match operator {
        Operator::Avg if kind.is_none() && !data_type.is_float() => {
            usage(format!("only a standard collective can average {data_type}"))
        }
        Operator::PreMulSum if call.factor.is_none_or(|it| it.bytes != data_type.bytes()) => {
            usage(format!("a pre-multiplied sum needs a factor of type {data_type}"))
        }
        _ => Ok(()),
    }
}
