//! Checks that every network meets the requirements of `Endpoint`.

#![allow(unsafe_code, reason = "registering memory")]

#[macro_use]
extern crate hocket_testing;

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hocket_network::*;
use hocket_plan::Rank;
use hocket_testing::{ignore, main, plugin, required_variable};

const WORDS: usize = 1 << 19;
const BYTES: u32 = 8 * WORDS as u32;
const REGION: RegionId = RegionId(7);

struct Side {
    endpoint: Box<dyn Endpoint>,
    key: Key,
    completed: Vec<Ticket>,
    /// The region, followed by as many words again that no peer may touch.
    memory: Vec<AtomicU64>,
}

struct Pair([Side; 2]);

impl Pair {
    fn new(network: Network) -> Self {
        Self::with(network, Vec::new(), Placement::Host)
    }

    fn over_plugin(defines: &[&str], placement: Placement) -> Self {
        Self::with(PLUGIN, vec![plugin("net", defines)], placement)
    }

    fn over_rma_plugin(defines: &[&str], placement: Placement) -> Self {
        Self::with(RMA, vec![plugin("rma", defines)], placement)
    }

    fn over_sites_plugin() -> Self {
        let path = required_variable("HOCKET_NET_PLUGIN").display().to_string();
        Self::with(PLUGIN, vec![path], Placement::Host)
    }

    fn with(network: Network, plugins: Vec<String>, placement: Placement) -> Self {
        let mut settings = Settings::new(Ipv4Addr::LOCALHOST.into());
        (settings.provider, settings.plugins) = (Some("tcp".into()), plugins);
        let devices = match (network.devices)(&settings) {
            Err(Error::Absent(why)) => ignore(why),
            devices => devices.unwrap(),
        };
        let mut endpoints = [0, 1].map(|_| (network.open)(&devices[0], &settings).unwrap());
        let introductions = &endpoints.each_mut().map(|endpoint| endpoint.introduce(2).unwrap());
        let prepare = |rank: usize, mut endpoint: Box<dyn Endpoint>| {
            endpoint.join(Rank::at(rank), introductions).unwrap();
            let memory: Vec<_> =
                (0..2 * WORDS).map(|index| AtomicU64::new(word(rank, index))).collect();
            let address = memory.as_ptr() as u64;
            let region = Region { id: REGION, address, bytes: BYTES.into(), placement };
            // SAFETY: the endpoint is dropped before the memory.
            let key = unsafe { endpoint.register(region) }.unwrap();
            Side { endpoint, key, completed: Vec::new(), memory }
        };
        let [first, second] = endpoints;
        let mut sides = std::thread::scope(|scope| {
            let second = scope.spawn(|| prepare(1, second));
            [prepare(0, first), second.join().unwrap()]
        });
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let dialled = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let connect_infos =
            [0, 1].map(|rank| sides[rank].endpoint.invite(Rank::at(1 - rank)).unwrap());
        for (rank, stream) in [dialled, listener.accept().unwrap().0].into_iter().enumerate() {
            let endpoint = &mut sides[rank].endpoint;
            let stream = endpoint.properties().needs_stream.then_some(stream);
            endpoint.connect(Rank::at(1 - rank), &connect_infos[1 - rank], stream).unwrap();
        }
        Self(sides)
    }

    fn drive(&mut self, mut is_over: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !is_over(self)? {
            assert!(start.elapsed() < Duration::from_secs(60), "nothing happened");
            for side in &mut self.0 {
                side.endpoint.progress(&mut side.completed)?;
            }
        }
        Ok(())
    }

    fn post(&mut self, rank: usize, offset: u64, action: Action, ticket: u64) -> Result<()> {
        let (peer, key) = (Rank::at(1 - rank), self.0[1 - rank].key);
        let operation = Operation { peer, key, offset, action, ticket: Ticket(ticket) };
        self.drive(|pair| pair.0[rank].endpoint.post(operation))
    }

    fn complete(&mut self, rank: usize, count: usize) -> Result<()> {
        self.drive(|pair| Ok(pair.0[rank].completed.len() >= count))
    }

    fn address(&self, rank: usize, index: usize) -> u64 {
        self.0[rank].memory[index].as_ptr() as u64
    }

    fn load(&self, rank: usize, index: usize) -> u64 {
        self.0[rank].memory[index].load(Ordering::Acquire)
    }
}

/// The two sides close at the same time, as two ranks do.
impl Drop for Pair {
    fn drop(&mut self) {
        std::thread::scope(|scope| {
            for side in &mut self.0 {
                scope.spawn(|| side.endpoint.deliver());
            }
        });
    }
}

fn word(rank: usize, index: usize) -> u64 {
    ((rank as u64 + 1) << 40 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn a_store_follows_its_data_in_both_directions_at_once(mut pair: Pair) {
    let half = WORDS / 2;
    for rank in [0, 1] {
        let put = Action::Put { region: REGION, address: pair.address(rank, 0), bytes: BYTES / 2 };
        pair.post(rank, u64::from(BYTES / 2) - 8, put, 1).unwrap();
    }
    for rank in [0, 1] {
        if !pair.0[rank].endpoint.properties().is_ordered {
            pair.complete(rank, 1).unwrap();
        }
        pair.post(rank, u64::from(BYTES) - 8, Action::Store(42), 2).unwrap();
    }
    for rank in [0, 1] {
        pair.drive(|pair| Ok(pair.load(rank, WORDS - 1) == 42)).unwrap();
        // The last word sent is the first that the other side's put overwrites.
        assert!((0..half - 1).all(|at| pair.load(rank, half - 1 + at) == word(1 - rank, at)));
    }
}

fn a_get_has_landed_when_it_completes(mut pair: Pair) {
    let get = Action::Get { region: REGION, address: pair.address(0, 1), bytes: BYTES - 21 };
    pair.post(0, 16, get, 5).unwrap();
    pair.complete(0, 1).unwrap();
    assert_eq!(pair.0[0].completed, [Ticket(5)]);
    assert!((1..WORDS - 2).all(|at| pair.load(0, at) == word(1, at + 1)));
    assert_eq!([pair.load(0, 0), pair.load(0, WORDS - 1)], [word(0, 0), word(0, WORDS - 1)]);
}

fn more_operations_than_a_queue_holds_each_complete_once(mut pair: Pair) {
    const COUNT: usize = 6000;
    for at in 0..COUNT {
        let address = pair.address(0, at);
        let action = match at % 3 {
            0 => Action::Put { region: REGION, address, bytes: 8 },
            1 => Action::Store(word(0, at)),
            _ => Action::Get { region: REGION, address, bytes: 8 },
        };
        pair.post(0, 8 * at as u64, action, u64::MAX - at as u64).unwrap();
    }
    pair.complete(0, COUNT).unwrap();
    pair.0[0].completed.sort();
    assert!(pair.0[0].completed.iter().map(|ticket| !ticket.0).eq((0..COUNT as u64).rev()));
    pair.drive(|pair| Ok((0..COUNT).all(|at| pair.load(0, at) == pair.load(1, at)))).unwrap();
    assert!((0..COUNT).all(|at| pair.load(0, at) == word(usize::from(at % 3 == 2), at)));
}

fn a_short_put_may_have_read_its_source_once_it_is_posted(mut pair: Pair) {
    let bytes = pair.0[0].endpoint.properties().copied_bytes;
    let put = Action::Put { region: REGION, address: pair.address(0, 0), bytes: bytes.max(8) };
    pair.post(0, 0, put, 1).unwrap();
    if bytes == 0 {
        pair.complete(0, 1).unwrap();
    }
    pair.0[0].memory[0].store(7, Ordering::Release);
    pair.drive(|pair| Ok(pair.load(1, 0) != word(1, 0))).unwrap();
    assert_eq!(pair.load(1, 0), word(0, 0));
}

fn an_access_past_a_region_is_refused(mut pair: Pair) {
    let put = Action::Put { region: REGION, address: pair.address(0, 0), bytes: 16 };
    let posted = pair.post(0, u64::from(BYTES) - 8, put, 1);
    posted.and_then(|()| pair.drive(|_| Ok(false))).unwrap_err();
    assert_eq!(pair.load(1, WORDS), word(1, WORDS));
}

fn a_deregistered_region_is_out_of_reach(mut pair: Pair) {
    pair.0[1].endpoint.deregister(REGION);
    pair.post(0, 0, Action::Store(1), 1).and_then(|()| pair.drive(|_| Ok(false))).unwrap_err();
    assert_eq!(pair.load(1, 0), word(1, 0));
}

#[test]
fn every_version_of_a_net_plugin_carries_data() {
    for version in 6..=12 {
        let pair = || Pair::over_plugin(&[&format!("VERSION={version}")], Placement::Host);
        a_store_follows_its_data_in_both_directions_at_once(pair());
        more_operations_than_a_queue_holds_each_complete_once(pair());
    }
}

#[test]
fn an_old_net_plugin_is_initialised_once_and_refuses_large_regions_at_once() {
    let mut settings = Settings::new(Ipv4Addr::LOCALHOST.into());
    settings.plugins = vec![plugin("net", &["VERSION=7"])];
    for traffic_class in [1, 2] {
        let mut endpoint = (PLUGIN.open)("unix0", &Settings { traffic_class, ..settings.clone() });
        let region = Region { id: REGION, address: 8, bytes: 1 << 31, placement: Placement::Host };
        // SAFETY: the endpoint has no connection through which to access the region.
        let refusal = unsafe { endpoint.as_mut().unwrap().register(region) }.unwrap_err();
        assert!(refusal.to_string().contains("cannot register 2147483648 bytes"), "{refusal}");
    }
}

#[test]
fn a_gpu_gets_no_queues_over_verbs_on_soft_roce() {
    let settings = Settings { has_gpu_queues: true, ..Settings::new(Ipv4Addr::LOCALHOST.into()) };
    let mut devices = (VERBS.devices)(&settings).into_iter().flatten();
    let device = devices.find(|it| it.starts_with("rxe"));
    let device = device.unwrap_or_else(|| ignore("there is no Soft-RoCE"));
    let refusal = (VERBS.open)(&device, &settings).map(drop).unwrap_err().to_string();
    assert!(refusal.contains("mlx5"), "{refusal}");
}

macro_rules! on_each_network {
    ($($module:ident: $pair:expr),*; $tests:tt) => {
        $(on_each_network!(@one $module, $pair, $tests);)*
    };
    (@one $module:ident, $pair:expr, [$($test:ident),* $(,)?]) => {
        mod $module {
            use super::*;
            $(
                #[test]
                fn $test() {
                    super::$test($pair);
                }
            )*
        }
    };
}

const AS_IF_ON_GPU: Placement = Placement::Gpu { device: 0, dma_buf: None };

on_each_network!(
    tcp: Pair::new(TCP),
    shuffled: Pair::new(SHUFFLED),
    verbs: Pair::new(VERBS),
    libfabric: Pair::new(LIBFABRIC),
    test_plugin: Pair::over_plugin(&["VERSION=12"], Placement::Host),
    test_plugin_with_device_memory: Pair::over_plugin(&["VERSION=9", "ON_GPU"], AS_IF_ON_GPU),
    rma_plugin: Pair::over_rma_plugin(&["VERSION=15"], Placement::Host),
    rma_plugin_with_device_memory: Pair::over_rma_plugin(&["VERSION=14", "ON_GPU"], AS_IF_ON_GPU),
    sites_plugin: Pair::over_sites_plugin(); [
    a_store_follows_its_data_in_both_directions_at_once,
    a_get_has_landed_when_it_completes,
    more_operations_than_a_queue_holds_each_complete_once,
    a_short_put_may_have_read_its_source_once_it_is_posted,
    an_access_past_a_region_is_refused,
    a_deregistered_region_is_out_of_reach,
]);
