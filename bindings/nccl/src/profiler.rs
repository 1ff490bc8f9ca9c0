//! Reports a communicator's calls to a profiler plugin.
//!
//! The events of the host surround the launch of each batch. Those of a kernel's lanes are reported
//! by a thread of the communicator's, once the kernel has ended.

use std::ffi::c_int;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, LazyLock};
use std::thread::JoinHandle;
use std::time::Duration;

use hocket_engine::{DataType, Kind, Protocol, Rank};
use hocket_plugins::profiler::{self, Context, Event, Handle, Name, Profiler, State, details};
use hocket_plugins::{Error, Library};
use hocket_runtime::interop::{Embedded, LaneTimer, LaneTimes, Planned, warn_once};
use strum::VariantArray;

use crate::bytes::Bytes;
use crate::queued::{Collective, Queued};
use crate::transports::plugins;
use crate::variables::text;

const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// NCCL's names for the types in [`DataType::OF_NCCL`].
const TYPE_NAMES: [&str; 12] = [
    "ncclInt8",
    "ncclUint8",
    "ncclInt32",
    "ncclUint32",
    "ncclInt64",
    "ncclUint64",
    "ncclFloat16",
    "ncclFloat32",
    "ncclFloat64",
    "ncclBfloat16",
    "ncclFloat8e4m3",
    "ncclFloat8e5m2",
];

/// The process's profiler. Without a library of its own, it may be part of a net plugin's.
static PROFILER: LazyLock<Option<Profiler>> = LazyLock::new(|| {
    let name = text("NCCL_PROFILER_PLUGIN").unwrap_or_default();
    if name.eq_ignore_ascii_case("none") {
        return None;
    }
    match Library::open("profiler", &name).and_then(|library| Profiler::load(&library)) {
        Err(Error::Missing(_)) if name.is_empty() => plugins("NCCL_NET_PLUGIN")
            .iter()
            .find_map(|it| Profiler::load(&Library::open("net", it).ok()?).ok()),
        outcome => outcome.inspect_err(complain).ok(),
    }
});

fn complain(error: &Error) {
    warn_once("profiler", &format!("nothing is profiled, as {error}"));
}

/// A launch whose lanes have yet to be reported, with the events of its collectives.
type Running = (LaneTimer, Vec<Handle>);

/// One communicator's connection to the profiler.
pub struct Profile {
    context: Arc<Context>,
    /// How many calls of each collective there have been.
    numbers: [u64; Kind::VARIANTS.len()],
    lanes: Option<(Sender<Running>, JoinHandle<()>)>,
}

impl Profile {
    /// Returns `None` if there is no profiler.
    pub fn new(communicator: &mut Embedded, name: &str) -> Option<Self> {
        let (hardware, id) = (communicator.hardware(), communicator.host_group().id() as u64);
        let (nodes, ranks, rank) = (hardware.nodes.count(), hardware.ranks, communicator.rank().0);
        let described = profiler::Communicator { id, name, nodes, ranks, rank };
        let context = Arc::new(PROFILER.as_ref()?.init(described).inspect_err(complain).ok()?);
        let start_thread = || {
            let ((sender, launches), context) = (mpsc::channel(), context.clone());
            let thread = std::thread::Builder::new().name("hocket-profiler".into());
            Some((sender, thread.spawn(move || report_lanes(&context, &launches)).ok()?))
        };
        let is_timed = profiler::Kind::Lane.is_wanted() && communicator.time_lanes().is_ok();
        let lanes = is_timed.then(start_thread).flatten();
        Some(Self { context, numbers: Default::default(), lanes })
    }

    /// Reports a batch's calls, each with its stream, around `launch`. `planned` has the launches
    /// of the collectives, in order.
    pub fn report<'q, T>(
        &mut self,
        queued: impl Iterator<Item = (usize, &'q Queued)> + Clone,
        planned: Vec<Planned>,
        (ranks, is_captured): (u32, bool),
        launch: impl FnOnce() -> T,
    ) -> T {
        let (context, none) = (self.context.clone(), Handle::default());
        let all =
            context.start(none, Event::GroupCall(details::GroupCall { is_captured, depth: 1 }));
        context.record(all, State::GroupOpened);
        let call = |(stream, queued)| {
            let event = call_event(queued, ranks, stream, is_captured);
            let call = event.map_or(none, |event| context.start(all, event));
            context.stop(call);
            (queued, call)
        };
        let calls: Vec<_> = queued.clone().map(call).collect();
        context.record(all, State::GroupClosing);

        let group = context.start(none, Event::Group);
        let mut collectives = calls.iter().filter_map(|&(queued, call)| match queued {
            Queued::Collective(own) => Some((own, call)),
            _ => None,
        });
        let mut launches = Vec::new();
        for planned in planned {
            let start = |(own, call)| {
                context.start(call, self.collective_event(own, ranks, &planned, group))
            };
            let events: Vec<_> = collectives.by_ref().take(planned.calls).map(start).collect();
            launches.push((planned.timer, events));
        }
        let transfer = |&(queued, call)| Some(context.start(call, transfer_event(queued, group)?));
        let transfers: Vec<_> = calls.iter().filter_map(transfer).collect();

        let stream = queued.clone().next().map_or(0, |it| it.0);
        let (launching, outcome) = (context.start(all, Event::Launch(stream)), launch());
        let queueing = launches.iter().flat_map(|it| &it.1).chain(&transfers).copied();
        [launching].into_iter().chain(queueing).chain([group, all]).for_each(|it| context.stop(it));
        for (timer, events) in launches {
            timer.zip(self.lanes.as_ref()).map(|(timer, lanes)| lanes.0.send((timer, events)));
        }
        outcome
    }

    fn collective_event(
        &mut self,
        own: &Collective,
        ranks: u32,
        planned: &Planned,
        group: Handle,
    ) -> Event {
        let number = &mut self.numbers[own.kind as usize];
        *number += 1;
        Event::Collective(details::Collective {
            number: *number - 1,
            function: Name::new(own.kind.name_in_nccl()),
            buffers: own.buffers.map(|it| it.map_or(0, |bytes| bytes.start)),
            count: own.count(ranks),
            root: own.root.0 as c_int,
            data_type: type_name(own.data_type),
            lanes: planned.timer.as_ref().map_or(0, |timer| timer.lanes() as u8),
            warps: (planned.threads / 32) as u8,
            algorithm: Name::new(&planned.algorithm),
            protocol: Name::new(match planned.protocol {
                Protocol::Packets => "LL",
                Protocol::Lines => "LL128",
                _ => "SIMPLE",
            }),
            group,
            variant: Name::new(""),
            is_symmetric: planned.uses_windows,
            tag: own.user_tag(),
        })
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.lanes.take() {
            drop(sender);
            thread.join().ok();
        }
    }
}

fn type_name(data_type: DataType) -> Name {
    let position = DataType::OF_NCCL.iter().position(|&it| it == data_type);
    Name::new(TYPE_NAMES[position.expect("the program has given the type")])
}

/// The function, the buffer, the type, the count and the peer of a send or a receive.
fn transfer(queued: &Queued) -> Option<(Name, u64, Name, usize, Rank)> {
    let (function, Bytes { start, len }, data_type, peer) = match *queued {
        Queued::Send(bytes, data_type, to) => ("Send", bytes, data_type, to),
        Queued::Receive(bytes, data_type, from) => ("Recv", bytes, data_type, from),
        _ => return None,
    };
    Some((Name::new(function), start, type_name(data_type), len as usize / data_type.bytes(), peer))
}

fn call_event(queued: &Queued, ranks: u32, stream: usize, is_captured: bool) -> Option<Event> {
    let Queued::Collective(own) = queued else {
        let (function, _, data_type, count, _) = transfer(queued)?;
        let call =
            details::TransferCall { function, count, data_type, stream, is_captured, tag: 0 };
        return Some(Event::TransferCall(call));
    };
    Some(Event::CollectiveCall(details::CollectiveCall {
        function: Name::new(own.kind.name_in_nccl()),
        count: own.count(ranks),
        data_type: type_name(own.data_type),
        root: own.root.0 as c_int,
        stream,
        is_captured,
        tag: own.user_tag(),
    }))
}

fn transfer_event(queued: &Queued, group: Handle) -> Option<Event> {
    let (function, buffer, data_type, count, Rank(peer)) = transfer(queued)?;
    let (peer, lanes, tag) = (peer as c_int, 0, 0);
    Some(Event::Transfer(details::Transfer {
        function,
        buffer,
        data_type,
        count,
        peer,
        lanes,
        group,
        tag,
    }))
}

/// Reports each launch once it has ended. When the channel closes, all launches have ended or
/// failed.
fn report_lanes(context: &Context, launches: &Receiver<Running>) {
    let (mut running, mut is_open) = (Vec::<Running>::new(), true);
    while is_open {
        match launches.recv_timeout(if running.is_empty() { Duration::MAX } else { POLL_INTERVAL })
        {
            Ok(launch) => running.extend([launch].into_iter().chain(launches.try_iter())),
            Err(error) => is_open = error == RecvTimeoutError::Timeout,
        }
        let unless_ended = |(timer, collectives): Running| match timer.finish() {
            Ok(times) => {
                collectives.iter().for_each(|&parent| report_times(context, parent, &times));
                None
            }
            Err(timer) => Some((timer, collectives)),
        };
        running = running.into_iter().filter_map(unless_ended).collect();
    }
}

fn report_times(context: &Context, collective: Handle, times: &[LaneTimes]) {
    let end = |event, time| {
        context.record(event, State::Ended(time));
        context.stop(event);
    };
    // A plugin takes a collective to be over once none of its lanes is running.
    let start = |(&LaneTimes { start, .. }, lane)| {
        (context.start(collective, Event::Lane(details::Lane { lane, start })), lane)
    };
    let events: Vec<_> = times.iter().zip(0..).map(start).collect();
    for ((event, lane), times) in events.into_iter().zip(times) {
        let phases =
            [("initial_sync", times.start, times.ready), ("compute", times.ready, times.end)];
        for ((name, start, stop), phase) in phases.into_iter().zip(0..) {
            let details = details::Phase { lane, phase, name: Name::new(name), start };
            end(context.start(event, Event::Phase(details)), stop);
        }
        end(event, times.end);
    }
}
