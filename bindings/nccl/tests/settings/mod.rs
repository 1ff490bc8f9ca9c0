//! NCCL's variables and `nccl.conf`, as a program on the CPU meets them.

use std::path::Path;
use std::process::Command;

use hocket_testing::ignore;

use super::{Processor, outcome, scenario, with_variables};

type Variables<'a> = &'a [(&'a str, &'a str)];

const TWO_NODES: (&str, &str) =
    ("HOCKET_TOPOLOGY", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/settings/two-nodes.ron"));

/// Runs a scenario and checks its log. Each of the `words` must be in the log, except that a word
/// that starts with `!` must be absent.
fn expect(name: &str, variables: Variables, succeeds: bool, words: &[&str]) {
    let variables = [&[("NCCL_DEBUG", "TRACE")], variables].concat();
    let (has_succeeded, log) = with_variables(name, &variables);
    assert_eq!(has_succeeded, succeeds, "with {variables:?}:\n{log}");
    for word in words {
        let is_right = word.strip_prefix('!').map_or(log.contains(word), |it| !log.contains(it));
        assert!(is_right, "`{word}` with {variables:?}:\n{log}");
    }
}

#[test]
fn numbers_mean_what_they_do_to_nccl() {
    for (text, class) in [
        ("106", 106),
        ("0x6A", 106),
        ("0X6a", 106),
        ("0152", 106),
        (" +106 ", 106),
        ("106 # for RoCE", 106),
        ("1.9", 1),
        ("09", 0),
        ("0x", 0),
        ("high", 0),
        ("-1", 0),
        ("256", 0),
        ("99999999999999999999", 0),
    ] {
        let setting = format!("traffic_class: {class},");
        expect("selections", &[("NCCL_IB_TC", text)], true, &[&setting]);
    }
    let words = ["NCCL_IB_DISABLE is `true`, which counts as 0", "avoided: [],"];
    expect("selections", &[("NCCL_IB_DISABLE", "true")], true, &words);
}

#[test]
fn no_value_of_a_number_or_a_choice_stops_a_job() {
    let names = "MAX_CTAS MIN_CTAS CGA_CLUSTER_SIZE CTA_POLICY GRAPH_MIXING_SUPPORT NVLS_ENABLE \
        MNNVL_ENABLE WIN_ENABLE P2P_DISABLE P2P_LEVEL SHM_DISABLE NET_GDR_LEVEL SOCKET_FAMILY \
        IB_DISABLE IB_GID_INDEX IB_TC IB_SL IB_PKEY IB_PKEY_VALUE IB_TIMEOUT IB_RETRY_CNT \
        IB_ROCE_VERSION_NUM IB_ADDR_FAMILY IB_ADDR_RANGE IB_QPS_PER_CONNECTION \
        IB_PCI_RELAXED_ORDERING TOPO_FILE";
    let names: Vec<_> = names.split(' ').map(|name| format!("NCCL_{name}")).collect();
    for value in ["-1", "0", "3", "yes", "", "é", "5000000000", "-99999999999999999999"] {
        let variables: Vec<_> = names.iter().map(|name| (&**name, value)).collect();
        expect("each_function", &variables, true, &[]);
    }
    expect("each_function", &[("NCCL_COMM_BLOCKING", "2")], true, &["BLOCKING is passed over"]);
}

#[test]
fn a_sites_variables_reach_the_runtime() {
    let variables = [
        ("NCCL_P2P_DISABLE", "1"),
        ("NCCL_MNNVL_ENABLE", "0"),
        ("NCCL_NET_GDR_LEVEL", "LOC"),
        ("NCCL_IB_DISABLE", "1"),
        ("NCCL_IB_HCA", "mlx5"),
        ("NCCL_IB_PKEY", "2"),
        ("NCCL_IB_TIMEOUT", "22"),
        ("NCCL_IB_RETRY_CNT", "5"),
        ("NCCL_IB_ADDR_RANGE", "192.0.2.0/24"),
        ("NCCL_IB_ROCE_VERSION_NUM", "1"),
    ];
    let words = [
        "peer_memory: false",
        "peer_memory_between_hosts: false",
        "is_staged: true",
        "nics: \"mlx5\", through_libfabric: false, pkey: Index(2), ack_timeout: 22, retries: 5",
        "addresses: Some(192.0.2.0/24), prefers_roce_v1: true",
    ];
    expect("selections", &variables, true, &words);
    let others = [
        ("NCCL_P2P_LEVEL", "0"),
        ("NCCL_IB_PKEY", "2"),
        ("NCCL_IB_PKEY_VALUE", "0x8001"),
        ("NCCL_IB_ADDR_FAMILY", "AF_INET6"),
        ("NCCL_IB_ADDR_RANGE", "192.0.2.0/24"),
    ];
    let words = ["peer_memory: false", "Value(32769)", "Some(::/0)", "RANGE is passed over"];
    expect("selections", &others, true, &words);
    let distances = [
        ("NCCL_P2P_LEVEL", "NVL"),
        ("NCCL_NET_GDR_LEVEL", "2"),
        ("NCCL_TOPO_FILE", "absent.xml"),
        ("NCCL_IB_PCI_RELAXED_ORDERING", "0"),
        ("NCCL_IB_QPS_PER_CONNECTION", "4"),
        ("HOCKET_IB_ORDERED", "1"),
    ];
    let words = [
        "peer_memory: true, peer_distance: Nvlink",
        "is_staged: false, direct_distance: Switches",
        "the PCIe tree in absent.xml is passed over",
        "relaxed_ordering: false, keeps_order: true, queue_pairs: 4",
    ];
    expect("selections", &distances, true, &words);
}

#[test]
fn the_environment_comes_before_a_file_and_a_files_first_line_before_its_last() {
    let home = tempfile::tempdir().unwrap();
    let [own, named] = [".nccl.conf", "named"].map(|name| home.path().join(name));
    let lines = "#NCCL_IB_TC=9\nNCCL_IB_TC=1\r\nnonsense\n=1\nNCCL_IB_TC=2\nNCCL_IB_SL=3\n\
        export NCCL_IB_PKEY=4\nHOCKET_SELECT=allreduce_swing";
    std::fs::write(&own, lines).unwrap();
    std::fs::write(&named, b"NCCL_IB_TC=5\nNCCL_\xff=\0\n").unwrap();
    let (home, named) = (("HOME", home.path().to_str().unwrap()), named.to_str().unwrap());
    let cases: [(Variables, &[&str]); 5] = [
        (&[home], &["class: 1, service_level: 3", "runs allreduce_swing", "export NCCL_IB_PKEY"]),
        (&[home, ("NCCL_IB_TC", "7")], &["class: 7, service_level: 3"]),
        (&[home, ("NCCL_IB_TC", "")], &["class: 0, service_level: 3"]),
        (&[home, ("NCCL_CONF_FILE", named)], &["class: 5, service_level: 0"]),
        (&[home, ("NCCL_CONF_FILE", "absent")], &["class: 0,", "cannot read absent"]),
    ];
    for (variables, words) in cases {
        expect("selections", variables, true, words);
    }
    expect("late_variables", &[("LATE_FILE", named)], true, &["class: 5,"]);
}

/// Runs a scenario in a mount namespace of its own, where `mock` is mounted over `folder`.
fn with_mock(folder: &str, mock: &Path, name: &str, variables: Variables) -> (bool, String) {
    let (inner, mut outer) = (scenario(name, Processor::Cpu), Command::new("unshare"));
    if !Command::new("unshare").args(["-rm", "true"]).status().is_ok_and(|it| it.success()) {
        ignore("there are no user namespaces");
    }
    outer.args(["-rm", "sh", "-c", r#"mount --bind "$1" "$2" && exec "$3" "$4""#, "sh"]);
    outer.arg(mock).arg(folder).arg(inner.get_program()).arg(name);
    outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outcome(outer.envs(variables.iter().copied()))
}

#[test]
fn the_sites_file_fills_what_the_users_leaves() {
    let mock = tempfile::tempdir().unwrap();
    let own = mock.path().join("own");
    std::fs::write(&own, "NCCL_IB_TC=1").unwrap();
    std::fs::write(mock.path().join("nccl.conf"), "NCCL_DEBUG=TRACE\nNCCL_IB_TC=2\nNCCL_IB_SL=3")
        .unwrap();
    let variables = [("NCCL_CONF_FILE", own.to_str().unwrap())];
    let (has_succeeded, log) = with_mock("/etc", mock.path(), "selections", &variables);
    assert!(has_succeeded && log.contains("class: 1, service_level: 3"), "{log}");
}

#[test]
fn the_log_names_what_is_ignored() {
    let variables = [("NCCL_DEBUG", "INFO"), ("NCCL_PROTO", "LL"), ("NCCL_BUFFSIZE", "1")];
    let words = ["Hocket ignores them: ", "NCCL_BUFFSIZE", "NCCL_PROTO", "!NCCL_SOCKET_IFNAME"];
    expect("selections", &variables, true, &words);
}

#[test]
fn nccl_algo_narrows_the_choice_for_each_function() {
    let rings = ["runs allreduce_ring", "runs reduce_scatter_ring", "runs broadcast_chain"];
    let cases: [(_, &[&str]); 7] = [
        ("Ring", &[rings[0], rings[1], rings[2], "runs allgather_ring", "nvls: false"]),
        ("ring,CollnetDirect;allgather:PAT", &[rings[0], rings[2], "runs allgather_pat"]),
        ("ring;Broadcast:^ring", &[rings[0], "!runs broadcast_chain"]),
        ("reducescatter:ring", &[rings[1], "!runs allreduce_ring", "nvls: true"]),
        ("^NVLS", &["nvls: false", "prefers_invariant: false"]),
        // There is no switch and no CollNet, so other algorithms stand in.
        ("NVLS;broadcast:CollnetChain", &["!_nvls", "nvls: true"]),
        ("Tree,Ring", &["prefers_invariant: false"]),
    ];
    for (list, words) in cases {
        expect("each_function", &[("NCCL_ALGO", list)], true, words);
    }
    for (list, cause) in [
        ("Rnig", "`Rnig` is none of Ring, Tree"),
        ("alreduce:tree", "`alreduce` is none of AllReduce"),
        ("allreduce:tree;ring", "`ring` needs a prefix"),
    ] {
        expect("each_function", &[("NCCL_ALGO", list)], false, &[cause]);
    }
}

#[test]
fn an_allreduce_that_is_left_only_the_tree_is_invariant() {
    let ring = ("HOCKET_TOPOLOGY", "ring:4");
    expect("invariant_bits", &[ring], false, &["not data[i] == first"]);
    for list in ["allreduce:tree", "Tree", "ring;allreduce:^ring,nvls"] {
        expect("invariant_bits", &[ring, ("NCCL_ALGO", list)], true, &["bf16 is not invariant"]);
    }
    expect("invariant_bits", &[TWO_NODES, ("NCCL_ALGO", "allreduce:tree")], true, &[]);
    expect("each_function", &[("NCCL_ALGO", "ring;allreduce:tree")], true, &[]);
}

#[test]
fn a_calls_selection_is_a_filter_or_a_name() {
    for (selection, ran) in [
        (" ", "runs allreduce_"),
        ("^symk", "runs allreduce_"),
        ("SYMK_AGxLL_R", "runs allreduce_"),
        ("tree", "_tree (bulk"),
        ("Ring_Simple, collnet", "runs allreduce_ring"),
        ("ring + ^ring_ll", "runs allreduce_ring"),
        ("^ring+^tree", "!runs allreduce_ring"),
        ("nvlstree", "runs allreduce_nvls_tree"),
        ("allreduce_swing", "runs allreduce_swing"),
    ] {
        expect("selections", &[("SELECTION", selection)], true, &[ran]);
    }
    for (selection, cause) in
        [("pat", "kind of algorithm that this call forces"), ("ring+tree", "no algorithm named")]
    {
        expect("selections", &[("SELECTION", selection)], false, &[cause]);
        expect("selections", &[("SELECTION", selection), ("LENIENT", "1")], true, &[]);
    }
    for (list, selection) in [("^tree", "tree,ring"), ("ring", "tree"), ("ring", "^symk")] {
        let variables = [("NCCL_ALGO", list), ("SELECTION", selection)];
        expect("selections", &variables, true, &["runs allreduce_ring"]);
    }
}

#[test]
fn a_table_does_not_overrule_a_filter() {
    let table = ("HOCKET_TABLE", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/settings/table.ron"));
    expect("selections", &[table, ("NCCL_ALGO", "^NVLS")], true, &["runs allreduce_swing"]);
    expect("selections", &[table, ("NCCL_ALGO", "Ring")], true, &["runs allreduce_ring"]);
}

#[test]
fn without_symmetric_kernels_buffers_in_windows_are_plain() {
    for variable in [("SELECTION", "^symk"), ("SELECTION", "ring"), ("NCCL_WIN_ENABLE", "0")] {
        expect("windows_at_unequal_offsets", &[variable], true, &[]);
    }
}

#[test]
fn ranks_that_may_share_no_memory_use_the_network() {
    let no_shm = ("NCCL_SHM_DISABLE", "1");
    expect("one_allreduce", &[no_shm], true, &["with tcp\n", "!falling back"]);
    expect("one_allreduce", &[no_shm, TWO_NODES], true, &["with tcp\n"]);
    expect("one_allreduce", &[("NCCL_P2P_DISABLE", "1")], true, &["with shared memory\n"]);
}

#[test]
fn a_network_that_is_named_is_used_or_set_up_fails() {
    let no_nic = ("NCCL_IB_HCA", "=none");
    expect("one_allreduce", &[TWO_NODES, ("NCCL_NET", "socket")], true, &["shared memory and tcp"]);
    for name in ["IB", "IBext_v8", "FasTrak"] {
        let (variable, cause) =
            (("NCCL_NET", name), format!("tcp is ruled out by NCCL_NET={name}"));
        expect("one_allreduce", &[TWO_NODES, no_nic, variable], false, &[&cause]);
        expect("one_allreduce", &[variable], true, &[]);
    }
    let variables = [TWO_NODES, ("NCCL_NET", "IB"), ("NCCL_IB_DISABLE", "1")];
    expect("one_allreduce", &variables, false, &["verbs is ruled out by", "NCCL_IB_DISABLE"]);
}

#[test]
fn the_sockets_family_is_obeyed() {
    let family = |name| [("NCCL_SOCKET_FAMILY", name)];
    expect("listens_on_ipv6", &family("AF_INET"), false, &["not has_ipv6"]);
    match std::net::TcpListener::bind("[::1]:0") {
        Ok(_) => expect("listens_on_ipv6", &family("AF_INET6"), true, &[]),
        Err(_) => expect("listens_on_ipv6", &family("AF_INET6"), false, &["no IPv6 network"]),
    }
}

#[test]
fn a_nic_that_cannot_be_used_is_reported_once_without_any_log() {
    let mock = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(mock.path().join("infiniband/mlx5_0")).unwrap();
    let run = |more: Variables| {
        with_mock("/sys/class", mock.path(), "two_communicators", &[&[TWO_NODES], more].concat())
    };
    let (has_succeeded, log) = run(&[]);
    let start = "Hocket: falling back to tcp, as verbs does not work: ";
    assert!(has_succeeded && log.starts_with(start) && log.lines().count() == 1, "{log}");
    assert_eq!(run(&[("NCCL_IB_DISABLE", "1")]), (true, String::new()));
    let (has_succeeded, log) = run(&[("NCCL_NET", "IB")]);
    assert!(!has_succeeded && log.contains("RDMA"), "{log}");
}
