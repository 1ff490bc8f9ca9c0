//! Tests of Hocket's own file format, the presets and the families.

use std::time::Duration;

use super::*;

const STORED: &str = include_str!("../stored/topology-1.ron");

#[test]
fn version_1_keeps_its_meaning() {
    let topology = parse(STORED);
    assert_eq!(
        (topology.ranks(), topology.nodes().count(), topology.domains().count()),
        (11, 5, 3)
    );
    assert_eq!((topology.devices().len(), topology.links().len()), (41, 98));
    assert!(topology.has_multicast(Rank(7)) && !topology.has_multicast(Rank(8)));
    assert_eq!(nics(&topology), "0 1 0 1 0 1 0 0   ");
    let link = |from: &str, to: &str| {
        let mut links = topology.links().iter();
        let link =
            links.find(|link| topology[link.from].name == from && topology[link.to].name == to);
        link.map(|link| (link.bandwidth.gigabytes_per_second(), link.latency))
    };
    let nanoseconds = Duration::from_nanos;
    assert_eq!(link("tray01/nvswitch", "tray02/gpu1"), Some((750.0, nanoseconds(500))));
    assert_eq!(link("tray03/cpu", "tray03/pcie1"), Some((63.0, nanoseconds(700))));
    assert_eq!(link("leaf0", "spine"), Some((50.0, nanoseconds(2000))));
    assert_eq!(link("spare/a", "gateway"), Some((1.25, nanoseconds(1000))));
    assert_eq!((link("gateway", "spare/a"), link("leaf3", "tray04/nic1")), (None, None));
    assert_survives_copying(STORED);
}

#[test]
fn mistakes_are_named_with_their_position() {
    let cases = [
        ("version: 1", "version: 2, future: [1]", "has version 2, and this Hocket reads version 1"),
        ("cpus: \"cpu\"", "cpu: \"cpu\"", "line 9, column 13: Unexpected field named `cpu`"),
        ("to: \"cpu\"", "to: \"cpuu\"", "line 16, column 42: no device is named `cpuu`"),
        ("(from: \"nic[0-1]\"", "(from: \"nic[0-1],cpu\"", "line 15, column 25: 3 devices cannot"),
        ("\"400 Gb/s\"", "\"400 gbps\"", "`400 gbps` is not a bandwidth"),
        ("\"400 Gb/s\"", "400", "expected text in quotes"),
        ("\"400 Gb/s\"", "\"0 GB/s\"", "from 1 MB/s"),
        ("\"700 ns\"", "\"-1 us\"", "from 0 to"),
        ("tray[01-04]", "tray[1-140000]", "line 7, column 21: a topology has at most 262144 GPUs"),
        ("\"a, b, c\"", "\"a, b, a\"", "two devices are named `spare/a`"),
        ("count: 3", "count: 19", "have 18 working links"),
        ("\"leaf3\"", "\"leaf2\"", "have 0 working links"),
        ("oversubscription: 2", "oversubscription: 0", "from 1 to 1000"),
        ("from: \"spare/a\"", "from: \"leaf0\"", "ranks 8-10 (spare/a and others) cannot reach"),
    ];
    for (right, wrong, cause) in cases {
        assert_refused(&STORED.replacen(right, wrong, 1), cause);
    }
}

#[test]
fn limits_are_refused() {
    assert_refused(&" ".repeat(hocket_topology::MAX_FILE_BYTES + 1), "at most 16 MiB");
    assert_refused(&"<system>".repeat(100_000), "nest at most 32 deep");
    assert_refused(&format!("(notes: {}", "[".repeat(100_000)), "line 1");
    let node =
        |rest| format!(r#"(version: 1, nodes: [(names: "n[0-1]", gpus: "g[0-2047]", {rest})])"#);
    assert_refused(&node(r#"cpus: "c[0-1100000]""#), "at most 2097152 devices");
    let mesh = r#"from: "g[0-2047]", to: "g[0-2047]", all_pairs: true"#;
    let links = format!(r#"links: [({mesh}, kind: nvlink, bandwidth: "1 GB/s")]"#);
    assert_refused(&node(&links), "at most 4194304 links");
}

#[test]
fn presets_have_their_shapes() {
    // Each case gives the GPUs, the domains, the links of each GPU, the NICs of the first GPU, and
    // whether there is multicast.
    let presets = [
        ("dgx-1", (8, 1, 6, 1, false)),
        ("dgx-a100:2", (16, 2, 12, 1, false)),
        ("dgx-h100:512", (4096, 512, 18, 1, true)),
        ("dgx-b200", (8, 1, 18, 1, true)),
        ("gb200-nvl72", (72, 1, 18, 1, true)),
        ("gb200-nvl72:20", (80, 2, 18, 1, true)),
        ("aws-p4d:2", (16, 2, 12, 1, false)),
        ("aws-p5:2", (16, 2, 18, 4, true)),
        ("mi250", (16, 1, 7, 1, false)),
        ("mi300x:3", (24, 3, 7, 1, false)),
    ];
    for (name, expected) in presets {
        let topology = named(name);
        for rank in ranks(&topology) {
            let (links, nics) = (gpu_links(&topology, rank), topology.nics(rank).len());
            let (gpus, domains) = (topology.ranks(), topology.domains().count());
            assert_eq!(
                (gpus, domains, links, nics, topology.has_multicast(rank)),
                expected,
                "{name}"
            );
        }
        assert_same(&parse(&topology.to_ron()), &topology);
    }
}

#[test]
fn families_have_their_shapes() {
    let families = [
        ("switch:5", 5, 5),
        ("ring:1", 1, 0),
        ("ring:2", 2, 1),
        ("ring:8", 8, 8),
        ("mesh:4x3", 12, 17),
        ("torus:4x4x4", 64, 192),
        ("torus:2x1x3", 6, 9),
        ("hypercube:4", 16, 32),
        ("fat-tree:4", 16, 48),
        ("dragonfly:4x4x4", 64, 64 + 4 * 6 + 6),
        ("dragonfly:1x1x1", 1, 1),
    ];
    for (name, gpus, links) in families {
        let topology = named(name);
        assert_eq!((topology.ranks(), topology.links().len()), (gpus, 2 * links), "{name}");
        assert_same(&parse(&topology.to_ron()), &topology);
    }
}

#[test]
fn bad_arguments_get_advice() {
    let cases = [
        ("dgx-h10:2", "did you mean `dgx-h100`?"),
        ("cluster.ron", "the presets are dgx-1,"),
        ("dgx-h100:0", "needs a node"),
        ("dgx-h100:32769", "at most 262144 GPUs"),
        ("dgx-h100:many", "must be a number of nodes"),
        ("torus", "as in `torus:4x4x4`"),
        ("ring:0", "as in `ring:8`"),
        ("hypercube:99999999999", "at most 262144 GPUs"),
        ("dragonfly:4096x1x1", "more than 4194304 links"),
        ("fat-tree:3", "even number"),
        ("file:2", "has no NIC"),
    ];
    for (argument, cause) in cases {
        let message = load_with(argument, "0 1").map(|_| ()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn names_stay_text_in_a_drawing() {
    let drawing = parse(&STORED.replace("gateway", r#"\" <b>&amp;\\N"#)).to_graphviz();
    assert!(drawing.contains(r#"[label="&quot; <b>&amp;amp;\\N", shape=ellipse];"#), "{drawing}");
    assert_eq!(drawing.matches("dir=forward").count(), 2);
}
