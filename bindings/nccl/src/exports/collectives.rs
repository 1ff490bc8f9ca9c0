//! The collectives, and the operators that a program makes for them.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use hocket_engine::{Kind, Operator};
use hocket_runtime::Factor;

use super::{Stream, buffer};
use crate::abi::{self, CallConfig, OPERATORS, Out, place};
use crate::comm::{Comm, Handle};
use crate::failure::{Code, Outcome, invalid, lock, without_panics};
use crate::group;
use crate::queued::{Collective, Queued};
use crate::settings::Blocks;
use crate::task::Task;

struct Arguments {
    send: *const c_void,
    receive: *mut c_void,
    count: usize,
    data_type: c_int,
    operator: c_int,
    root: c_int,
    comm: Handle,
    stream: Stream,
    config: *const CallConfig,
}

/// Defines each collective, and its variant that takes an `ncclCollConfig_t`. The parentheses list
/// the arguments that only some collectives have.
macro_rules! collectives {
    ($($name:ident: $kind:ident($($extra:ident),*);)*) => {pastey::paste! {$(
        collectives!(@one $name: $kind($($extra),*));
        collectives!(@one [<$name Config>]: $kind($($extra),*) config);
    )*}};
    (@one $name:ident: $kind:ident($($extra:ident),*) $($config:ident)?) => {
        export!(
            fn $name(
                send: *const c_void, receive: *mut c_void, count: usize, data_type: c_int,
                $($extra: c_int,)* comm: Handle, stream: Stream, $($config: *const CallConfig)?
            ) {
                let common = Arguments::new(send, receive, count, data_type, comm, stream);
                // SAFETY: the caller's promise.
                unsafe { Arguments { $($extra,)* $($config,)? ..common }.call(Kind::$kind) }
            }
        );
    };
}

collectives! {
    ncclAllReduce: AllReduce(operator);
    ncclAllGather: AllGather();
    ncclReduceScatter: ReduceScatter(operator);
    ncclAlltoAll: AllToAll();
    ncclBroadcast: Broadcast(root);
    ncclReduce: Reduce(operator, root);
    ncclGather: Gather(root);
    ncclScatter: Scatter(root);
}

impl Arguments {
    fn new(
        send: *const c_void,
        receive: *mut c_void,
        count: usize,
        data_type: c_int,
        comm: Handle,
        stream: Stream,
    ) -> Self {
        let (operator, root, config) = (0, 0, std::ptr::null());
        Self { send, receive, count, data_type, operator, root, comm, stream, config }
    }

    /// # Safety
    /// The communicator and the config are null or valid, and the buffers meet NCCL's requirements.
    unsafe fn call(self, kind: Kind) -> Outcome<Code> {
        // SAFETY: the caller's promise.
        match without_panics(|| unsafe { self.check(kind) }) {
            Ok((comm, collective)) if comm.runs_calls_at_once() && !group::is_open() => {
                collective.run(&comm, self.stream).map(|()| Code::Success)
            }
            checked => group::member(|| {
                let (comm, collective) = checked?;
                group::add(comm, Task::Queue(self.stream, Queued::Collective(collective)));
                Ok(())
            }),
        }
    }

    /// # Safety
    /// As for [`Self::call`].
    unsafe fn check(&self, kind: Kind) -> Outcome<(Arc<Comm>, Collective)> {
        // SAFETY: the caller's promise.
        let (comm, config) = unsafe { (Comm::ready(self.comm)?, CallConfig::read(self.config)?) };
        let (data_type, root) = (abi::data_type(self.data_type)?, comm.rank(self.root, "root")?);
        let (operator, factor) = match OPERATORS.get(self.operator as usize) {
            Some(&operator) => (operator, None),
            None => match comm.factor(self.operator as usize - OPERATORS.len(), data_type)? {
                None => return invalid(format!("there is no operator {}", self.operator)),
                factor => (Operator::PreMulSum, factor),
            },
        };
        let (rank, hardware) = comm.place().map(|place| (place.rank, &place.hardware))?;
        let shape = hocket_plan::Collective::standard(kind, hardware.ranks, root);
        let side = |is_used: bool, start, parts, name| {
            is_used.then(|| buffer(start, self.count, parts, data_type, name)).transpose()
        };
        let buffers = [
            side(shape.uses_input(rank), self.send, shape.input_parts(), "sendbuff")?,
            side(shape.uses_output(rank), self.receive, shape.output_parts(), "recvbuff")?,
        ];
        let blocks =
            |it: CallConfig| Blocks::new([it.min_blocks, it.max_blocks, it.cluster, it.policy]);
        let blocks = config.map(blocks).transpose()?.unwrap_or_default();
        // SAFETY: the caller's promise.
        let given = config.and_then(|config| unsafe { abi::string(config.algorithm) });
        let is_forced = config.is_none_or(|config| config.forces_algorithm != 0);
        let selection = comm.settings.algorithms.select(kind, given, is_forced);
        let mut tuning = comm.settings.tuning(blocks, hardware);
        tuning.filter = selection.filter;
        let collective = Collective {
            kind,
            buffers,
            data_type,
            operator,
            factor,
            root,
            tuning,
            uses_windows: comm.settings.uses_windows && !selection.ignores_windows,
            algorithm: selection.name,
            is_forced,
            tag: config.filter(|it| it.tag != 0).map(|it| it.tag.to_string()).unwrap_or_default(),
            launched: config.map(|config| config.launched).filter(|&event| event != 0),
        };
        Ok((comm, collective))
    }
}

export!(
    fn ncclBcast(
        both: *mut c_void,
        count: usize,
        data_type: c_int,
        root: c_int,
        comm: Handle,
        stream: Stream,
    ) {
        let common = Arguments::new(both, both, count, data_type, comm, stream);
        // SAFETY: the caller's promise.
        unsafe { Arguments { root, ..common }.call(Kind::Broadcast) }
    }

    fn ncclRedOpCreatePreMulSum(
        operator: Out<c_int>,
        scalar: *const c_void,
        data_type: c_int,
        residence: c_int,
        comm: Handle,
    ) {
        // SAFETY: the caller's promise.
        let (comm, operator) = (unsafe { Comm::of(comm) }?, place(operator, "op")?);
        let data_type = abi::data_type(data_type)?;
        let element = buffer(scalar, 1, 1, data_type, "scalar")?;
        let factor = match residence {
            // SAFETY: the caller's promise.
            abi::SCALAR_ON_DEVICE => unsafe { Factor::at(element.start, data_type) },
            abi::SCALAR_ON_HOST => {
                // SAFETY: the caller's promise.
                Factor::of(unsafe { std::slice::from_raw_parts(scalar.cast(), data_type.bytes()) })
            }
            _ => return invalid(format!("there is no residence {residence}")),
        };
        let mut factors = lock(&comm.factors);
        let index = factors.iter().position(Option::is_none).unwrap_or_else(|| {
            factors.push(None);
            factors.len() - 1
        });
        factors[index] = Some((data_type, factor));
        operator.write((OPERATORS.len() + index) as c_int);
        Ok(())
    }

    fn ncclRedOpDestroy(operator: c_int, comm: Handle) {
        // SAFETY: the caller's promise.
        let comm = unsafe { Comm::of(comm) }?;
        let index = (operator as usize).checked_sub(OPERATORS.len());
        match index.and_then(|index| lock(&comm.factors).get_mut(index)?.take()) {
            Some(_) => Ok(()),
            None => invalid(format!("operator {operator} was not made for this communicator")),
        }
    }
);
