//! A communicator that is given no topology finds out what it runs on.

use std::sync::Arc;
use std::time::Duration;

use hocket::{
    Algorithm, Backend, Communicator, Config, DataType, Distance, Hardware, Kind, Library,
    NicReach, Rank,
};
use hocket_runtime::Query;
use hocket_topology::LinkKind;
use hocket_tuner::{Launch, Model, SimulatedMachine, Switching};
use hocket_virtual::Fault;
use hocket_virtual_protocol::Connection;
use itertools::iproduct;

use super::{TWO_NODES, rerun_on};
use crate::support::config;

/// Passes `check` a rank on each GPU of a virtual machine, none of which has been told the
/// topology.
fn untold(
    topology: &str,
    faults: &[Fault],
    set: impl FnOnce(&mut Config),
    check: impl FnOnce(Vec<Communicator>),
) {
    if !Connection::has_machine() {
        return rerun_on(topology, faults, &[]);
    }
    let topology = hocket::load_topology(topology).unwrap();
    let mut config = config(Backend::Cuda, Duration::from_secs(120));
    // The ranks are threads, which cannot tell the machine's hosts apart.
    config.nodes = Some(topology.domains().count());
    set(&mut config);
    check(Library::new().communicators(topology.ranks(), &config).unwrap());
}

/// The time on `machine` of the choice that ranks make if they believe in `hardware`.
fn time_us(
    library: &Library,
    hardware: &Hardware,
    machine: &SimulatedMachine,
    call: (Kind, u64),
) -> f64 {
    let query = Query::new(hardware, Some(call.0), DataType::F32, call.1);
    let choice = library.explain(&query).unwrap().0.swap_remove(0).choice;
    let schedule =
        Algorithm::load(&choice.recipe.algorithm).unwrap().compile(&choice.recipe.target);
    let model = Model::new(&schedule.unwrap(), machine, Switching::Reduces).unwrap();
    let launch = Launch { blocks: choice.blocks, slice_bytes: choice.slice_bytes };
    model.simulate(call.1, launch).unwrap().time_us
}

fn chooses_as_well_as_if_told(topology: &str) {
    let compare = |ranks: Vec<Communicator>| {
        let machine = SimulatedMachine::new(Arc::new(hocket::load_topology(topology).unwrap()));
        let (library, both) = (Library::new(), [ranks[0].hardware(), machine.hardware()]);
        assert!(both[0].site.as_ref().unwrap().is_detected());
        let features = both.map(|it| (it.has_multicast, it.keeps_lines_whole, it.has_slow_reads));
        assert_eq!(features[0], features[1]);
        let kinds = [Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter, Kind::AllToAll];
        for call in iproduct!(kinds, [1 << 10, 1 << 20, 256 << 20]) {
            let [detected, told] = both.map(|it| time_us(&library, it, &machine, call));
            assert!(detected <= 1.05 * told, "{call:?} takes {detected} us, and not {told}");
        }
    };
    untold(topology, &[], |_| (), compare);
}

macro_rules! machines {
    ($($name:ident: $topology:literal,)*) => {$(
        #[test]
        fn $name() {
            chooses_as_well_as_if_told($topology);
        }
    )*};
}

machines!(
    dgx_h100: "dgx-h100",
    dgx_a100: "dgx-a100",
    nvl72_slice: "gb200-nvl72:2",
    two_nodes: "dgx-h100:2",
    pcie_box: "pcie-box",
);

#[test]
fn a_subset_of_the_gpus_has_only_its_own_links() {
    let check = |ranks| {
        let colours = [0, 0, 1, 2, 1, 2, 3, 3];
        let crosses_cpus = |communicator: &mut Communicator| {
            let pair = communicator.split(Some(colours[communicator.rank().index()]), 0)?.unwrap();
            let topology = pair.hardware().site.as_ref().unwrap().topology();
            let route = topology.route(Rank(0), Rank(1)).unwrap();
            Ok(route.iter().any(|hop| topology[hop.link].kind == LinkKind::Smp))
        };
        let found = hocket::on_each_rank(ranks, crosses_cpus).unwrap();
        assert_eq!(found, [false, false, true, true, true, true, false, false]);
    };
    untold("pcie-box", &[], |_| (), check);
}

#[test]
fn peer_memory_ends_at_the_distance_that_is_set() {
    let check = |ranks: Vec<Communicator>| {
        assert_eq!(ranks[0].hardware().domains, hocket::Partition::even(8, 2).unwrap());
    };
    untold("pcie-box", &[], |config| config.peer_distance = Distance::Cpu, check);
}

#[test]
fn a_nic_beyond_the_distance_that_is_set_gets_staged_data() {
    let set = |config: &mut Config| {
        config.network.direct_distance = Distance::Switch;
        config.network.nics = Some("virtual0".into());
    };
    untold(TWO_NODES, &[], set, |ranks| {
        assert_eq!(ranks[0].hardware().nic_reach, NicReach::Scratch)
    });
}

#[test]
fn a_bad_pair_divides_its_domain_in_two() {
    let fault = "dropped-writes:2-1".parse().unwrap();
    let check = |ranks: Vec<Communicator>| {
        let Hardware { domains, has_multicast, .. } = ranks[0].hardware();
        assert!(domains.separates(Rank(1), Rank(2)) && *has_multicast);
        assert_eq!((domains.count(), domains.largest(8)), (2, 4));
    };
    untold("dgx-h100", &[fault], |_| (), check);
}
