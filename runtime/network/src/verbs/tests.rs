//! Tests of the verbs network: the choices that need no device, and the behaviour on a device that
//! the conformance tests do not cover.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hocket_plan::Rank;
use sideway::ibverbs::address::GidType::{self, InfiniBand, RoceV1, RoceV2};
use sideway::ibverbs::device_context::Mtu;

use super::connect_info::{ConnectInfo, NUMBER_LIMIT, PortInfo};
use super::endpoint::Verbs;
use super::gid::{self, Candidate};
use super::port::{self, Port};
use super::retransmission::Retransmission;
use crate::*;

fn chosen(table: &[(GidType, &str)], address: &str, gid_index: Option<u8>) -> Option<u8> {
    chosen_by(table, &Settings { gid_index, ..Settings::new(address.parse::<IpAddr>().unwrap()) })
}

fn chosen_by(table: &[(GidType, &str)], settings: &Settings) -> Option<u8> {
    let table = table.iter().zip(0..);
    let table =
        table.map(|(&(kind, gid), index)| Candidate { index, kind, gid: gid.parse().unwrap() });
    gid::choose("nic:1", table, settings).ok().map(|entry| entry.index)
}

fn port_info(kind: GidType, gid: &str) -> PortInfo {
    PortInfo {
        kind,
        gid: gid.parse().unwrap(),
        lid: 3,
        needs_global_header: false,
        mtu: Mtu::Mtu4096,
        message_bytes: 1 << 30,
        reads_served: 16,
    }
}

#[test]
fn the_best_gid_is_chosen() {
    let table = [
        (RoceV1, "fe80::1"),
        (RoceV1, "::ffff:192.0.2.1"),
        (RoceV2, "fe80::1"),
        (RoceV2, "::ffff:169.254.0.1"),
        (RoceV2, "2001:db8::1"),
        (RoceV2, "::ffff:192.0.2.1"),
        (RoceV2, "::ffff:192.0.2.2"),
        (RoceV2, "::"),
    ];
    let best = (0..=8).map(|length| chosen(&table[..length], "127.0.0.1", None));
    assert!(best.eq([None].into_iter().chain([0, 1, 2, 3, 4, 5, 5, 5].map(Some))));
    assert_eq!(chosen(&table, "192.0.2.2", None), Some(6));
    assert_eq!(chosen(&table, "2001:db8::1", None), Some(4));
    assert_eq!(chosen(&table, "192.0.2.2", Some(0)), Some(0));
    assert_eq!(chosen(&table, "192.0.2.2", Some(7)), None);
    assert_eq!(chosen(&[(InfiniBand, "fe80::1"), (InfiniBand, "fec0::1")], "::1", None), Some(0));
}

#[test]
fn an_index_means_nothing_on_infiniband() {
    assert_eq!(chosen(&[(InfiniBand, "fe80::1"), (InfiniBand, "::")], "::1", Some(3)), Some(0));
}

#[test]
fn a_range_and_a_version_choose_among_gids() {
    let addresses = ["fe80::1", "::ffff:192.0.2.1", "::ffff:198.51.100.1", "2001:db8::1"];
    let table: Vec<_> = addresses.iter().flat_map(|&it| [(RoceV1, it), (RoceV2, it)]).collect();
    for (range, prefers_roce_v1, expected) in [
        (None, false, 3),
        (None, true, 2),
        (Some("198.51.100.0/24"), false, 5),
        (Some("198.51.100.9/24"), true, 4),
        (Some("::/0"), false, 7),
        (Some("2001:db8:1::/48"), false, 7),
        (Some("fe80::/10"), false, 1),
    ] {
        let mut settings = Settings::new("192.0.2.1".parse().unwrap());
        settings.verbs.addresses = range.map(|range| range.parse().unwrap());
        settings.verbs.prefers_roce_v1 = prefers_roce_v1;
        assert_eq!(chosen_by(&table, &settings), Some(expected), "{range:?}");
    }
}

#[test]
fn a_partition_is_found_by_position_or_by_key() {
    let index = |pkey: Pkey| pkey.index_in([0x7fff, 0, 0x8123].into_iter()).ok();
    assert_eq!([0, 1, 2, 3].map(Pkey::Index).map(index), [Some(0), None, Some(2), None]);
    let found = [0xffff, 0x123, 0x8123, 0x8000, 0x124].map(Pkey::Value).map(index);
    assert_eq!(found, [Some(0), Some(2), Some(2), None, None]);
}

#[test]
fn retransmission_fits_a_queue_pair_and_bounds_an_outage() {
    let of = |ack_timeout, retries| {
        let own =
            Retransmission::of(&VerbsConfig { ack_timeout, retries, ..VerbsConfig::default() });
        (own.timeout, own.retries, own.total_timeout().as_secs())
    };
    assert_eq!(of(20, 7), (20, 7, 30));
    assert_eq!(of(22, 13), (22, 7, 120));
    assert_eq!(of(31, 1), (31, 1, 8796));
    assert_eq!([of(0, 7), of(32, 7)], [(0, 7, u64::MAX); 2]);
}

#[test]
fn a_path_suits_both_ends() {
    let here = port_info(InfiniBand, "fe80::1");
    let lesser =
        PortInfo { mtu: Mtu::Mtu1024, message_bytes: 64, ..port_info(InfiniBand, "fe80::2") };
    for path in [here.path_to(&lesser).unwrap(), lesser.path_to(&here).unwrap()] {
        assert_eq!((path.mtu, path.message_bytes, path.is_global), (Mtu::Mtu1024, 64, false));
    }
    let roce = port_info(RoceV2, "::ffff:192.0.2.1");
    let demanding = PortInfo { needs_global_header: true, ..here };
    let far = port_info(InfiniBand, "fe80:0:0:1::2");
    for (from, to) in [(here, far), (here, demanding), (demanding, here), (roce, roce)] {
        assert!(from.path_to(&to).unwrap().is_global);
    }
    for other in [here, port_info(RoceV1, "::ffff:192.0.2.2"), port_info(RoceV2, "2001:db8::1")] {
        assert!(roce.path_to(&other).unwrap_err().contains("cannot reach"));
    }
}

#[test]
fn only_complete_and_valid_connect_info_is_accepted() {
    let connect_info = ConnectInfo {
        port_info: port_info(RoceV2, "fe80::1"),
        queue_pair: 17,
        first_packet: 99_999,
        for_gpu: Some((7, 8)),
    };
    let bytes = connect_info.encode();
    assert_eq!(ConnectInfo::decode(&bytes), Some(connect_info));
    assert!((0..bytes.len()).all(|length| ConnectInfo::decode(&bytes[..length]).is_none()));
    for bad in [
        [&bytes[..], &[0]].concat(),
        [b"verbs3", &bytes[6..]].concat(),
        ConnectInfo { queue_pair: NUMBER_LIMIT, ..connect_info }.encode(),
        ConnectInfo {
            port_info: PortInfo { message_bytes: 0, ..connect_info.port_info },
            ..connect_info
        }
        .encode(),
    ] {
        assert_eq!(ConnectInfo::decode(&bad), None);
    }
}

const WORDS: usize = 1024;
const REGION: RegionId = RegionId(0);

/// Two connected endpoints. Rank 0's memory holds 1, 2, 3 and so on, and rank 1's holds zeros.
struct Pair {
    ends: [Verbs; 2],
    key: Key,
    memory: [Vec<AtomicU64>; 2],
}

impl Pair {
    fn new(adjust: impl Fn(&mut Port)) -> Self {
        let settings = Settings::new(Ipv4Addr::LOCALHOST.into());
        let devices = port::devices(&settings).unwrap_or_else(|why| hocket_testing::ignore(why));
        let memory = [1, 0].map(|step| (1..=WORDS as u64).map(|at| (at * step).into()).collect());
        let mut key = Key::default();
        let mut ends = memory.each_ref().map(|words: &Vec<AtomicU64>| {
            let mut port = Port::open(&devices[0], &settings).unwrap();
            adjust(&mut port);
            let mut end = Verbs::new(port).unwrap();
            let (address, bytes) = (words.as_ptr() as u64, 8 * WORDS as u64);
            let region = Region { id: REGION, address, bytes, placement: Placement::Host };
            // SAFETY: the endpoints are dropped before the memory.
            key = unsafe { end.register(region) }.unwrap();
            end
        });
        let connect_infos = [ends[0].invite(Rank(1)).unwrap(), ends[1].invite(Rank(0)).unwrap()];
        ends[0].connect(Rank(1), &connect_infos[1], None).unwrap();
        ends[1].connect(Rank(0), &connect_infos[0], None).unwrap();
        Self { ends, key, memory }
    }

    fn post(&mut self, word: usize, action: Action) -> Result<bool> {
        let (offset, ticket) = (8 * word as u64, Ticket(word as u64));
        self.ends[0].post(Operation { peer: Rank(1), key: self.key, offset, action, ticket })
    }

    fn complete(&mut self, rank: usize, count: usize) -> Result<Vec<Ticket>> {
        let (start, mut completed) = (Instant::now(), Vec::new());
        while completed.len() < count {
            assert!(start.elapsed() < Duration::from_secs(60), "nothing happened");
            self.ends[rank].progress(&mut completed)?;
        }
        Ok(completed)
    }
}

fn counts_from_one(words: &[AtomicU64]) -> bool {
    words.iter().zip(1..).all(|(word, count)| word.load(Ordering::Acquire) == count)
}

#[test]
fn a_long_put_is_split_and_completes_once() {
    let mut pair = Pair::new(|port| (port.port_info.message_bytes, port.send_depth) = (100, 64));
    let address = pair.memory[0].as_ptr() as u64;
    let put = |bytes| Action::Put { region: REGION, address, bytes };
    pair.post(0, put(6401)).unwrap_err();
    assert!(pair.post(0, put(6392)).unwrap());
    assert!(!pair.post(0, put(8)).unwrap());
    assert_eq!(pair.complete(0, 1).unwrap(), [Ticket(0)]);
    assert!(counts_from_one(&pair.memory[1][..799]));
    assert_eq!(pair.memory[1][799].load(Ordering::Acquire), 0);
}

#[test]
fn stores_need_no_inline_and_stop_at_a_full_completion_queue() {
    let adjust = |port: &mut Port| (port.inline_bytes, port.completion_depth) = (0, 128);
    let mut pair = Pair::new(adjust);
    for first in (0..WORDS).step_by(128) {
        for at in first..first + 128 {
            assert!(pair.post(at, Action::Store(at as u64 + 1)).unwrap());
        }
        assert!(!pair.post(0, Action::Store(0)).unwrap());
        pair.complete(0, 128).unwrap();
    }
    assert!(counts_from_one(&pair.memory[1]));
}

#[test]
fn dropping_delivers_what_was_posted() {
    let mut pair = Pair::new(|_| ());
    assert!(pair.post(0, Action::Store(1)).unwrap());
    drop(pair.ends);
    assert!(counts_from_one(&pair.memory[1][..1]));
}

#[test]
fn a_refused_access_is_explained() {
    let mut pair = Pair::new(|_| ());
    assert!(pair.post(WORDS, Action::Store(1)).unwrap());
    let error = pair.complete(0, 1).unwrap_err();
    assert!(
        matches!(&error, Error::Peer(Rank(1), why) if why.contains("remote access")),
        "{error}"
    );
}
