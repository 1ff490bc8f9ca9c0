//! Tests of reading other tools' formats, using small files that were written for the tests.

use super::*;

pub const XML: &str = r#"<system version="1">
  <cpu numaid="4">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="16 GT/s" link_width="16">
      <pci busid="0000:1A:00.0" class="0x030200" link_speed="16 GT/s" link_width="8">
        <gpu dev="1" sm="70" rank="1"><nvlink target="0000:12:00.0" count="2"/></gpu>
      </pci>
      <pci busid="0000:12:00.0" class="0x030200" link_speed="16 GT/s" link_width="16">
        <gpu dev="0" sm="70" rank="0"><nvlink target="0000:1a:00.0" count="2"/></gpu>
      </pci>
      <pci busid="0000:13:00.0" class="0x020700" link_speed="16 GT/s" link_width="16">
        <nic><net name="a" speed="100000"/><net name="b" speed="100000"/></nic>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="5">
    <pci busid="0000:20:00.0" class="0x030200" link_speed="" link_width="0">
      <gpu dev="2" sm="70" rank="2"/>
    </pci>
    <nic><net name="eth0" speed="1000"/></nic>
  </cpu>
</system>
"#;

pub const MATRIX: &str = "\tGPU0\tGPU1\tGPU2\tmlx5_0\tCPU Affinity\tNUMA Affinity
GPU0\t X \tNV4\tSYS\tPIX\t0-7\t0
GPU1\tNV4\t X \tSYS\tNODE\t0-7\t0
GPU2\tSYS\tSYS\t X \tSYS\t8-15\t1
mlx5_0\tPIX\tNODE\tSYS\t X

Legend:

  X    = Self
";

pub const TREE: &str = "# Two racks
SwitchName=top Switches=rack[1-2]
switchname=rack1 nodes=n[08-10] LinkSpeed=9
SwitchName=rack2 \\
    Nodes=n11,big
";

#[test]
fn xml_gives_ranks_links_and_the_pcie_tree() {
    let topology = parse(XML);
    assert_eq!(route(&topology, 0, 1), ["node0/gpu0 node0/gpu1 1"]);
    assert_eq!(route(&topology, 1, 2)[2], "node0/cpu0 node0/cpu1 1");
    let first = topology.route(Rank(1), Rank(2)).unwrap()[0].link;
    assert_eq!(topology[first].bandwidth.to_string(), "15.8 GB/s");
    assert_eq!(nics(&topology), "0 1 2");
    assert!(topology.notes()[0].contains("No rate is given for 2 of the PCIe links"));
    assert_eq!(load_with("file:3", XML).unwrap().domains().count(), 3);
    assert_survives_copying(XML);
}

#[test]
fn c2c_is_a_gpu_s_way_to_its_cpu() {
    let c2c = r#"<c2c bw="40000" count="5"/></gpu>"#;
    let topology = parse(
        &XML.replace(r#"rank="2"/>"#, &format!(r#"rank="2">{c2c}"#)).replacen("</gpu>", c2c, 1),
    );
    let rates = |rank| {
        let links = topology.leaving(Rank(rank).into()).iter().map(|&link| &topology[link]);
        links.map(|link| format!("{} {}", link.kind, link.bandwidth)).join(", ")
    };
    assert_eq!(rates(2), "smp 200 GB/s");
    // A GPU under a PCIe switch keeps its PCIe link, because that link leads to its NIC.
    assert_eq!(rates(1), "nvlink 50 GB/s, smp 200 GB/s, pcie 15.8 GB/s");
    assert_eq!(nics(&topology), "0 1 2");
    assert_refused(&XML.replacen("</gpu>", "<c2c/></gpu>", 1), "`bw` cannot be ``");
}

#[test]
fn xml_keeps_sockets_apart_and_says_what_it_leaves_out() {
    let unnumbered = XML.replace(r#"numaid="4""#, r#"numaid="-1""#).replace(r#"numaid="5""#, "");
    assert_eq!(cpus(&parse(&unnumbered)), 2);
    assert_eq!(nics(&parse(&XML.replace(r#"name="b""#, r#"name="b" net="0" gin="1""#))), "0 0 1");
    let second_rank = XML.replace(r#"rank="2"/>"#, r#"rank="2"/><gpu dev="2" rank="3"/>"#);
    assert_noted(&parse(&second_rank), "1 GPUs are listed with several ranks");
    assert_noted(&parse(&XML.replacen("</pci>", "</pci><pcilink/>", 1)), "1 `pcilink`");
    assert_refused(&XML.repeat(2), "line 22: a second machine starts here");
}

#[test]
fn a_skeleton_names_its_preset() {
    let card = |class| format!(r#"<pci class="{class}" link_speed="32 GT/s" link_width="16"/>"#);
    let cards = (card("0x030200") + &card("0x020700")).repeat(8);
    let topology = parse(&format!("<system><cpu>{cards}</cpu></system>"));
    assert_eq!(nics(&topology), "0 1 2 3 4 5 6 7");
    assert!(topology.notes()[0].contains("`dgx-h100` would complete it"));
}

#[test]
fn a_matrix_gives_nvlinks_and_the_pcie_tree() {
    let topology = parse(MATRIX);
    assert_eq!(all_gpu_links(&topology), [4, 4, 0]);
    assert_eq!((route(&topology, 0, 2).len(), route(&topology, 1, 2).len()), (4, 3));
    assert_survives_copying(MATRIX);
    assert_eq!(parse("GPU0 CPU Affinity\nGPU0 X 0-7").ranks(), 1);
}

#[test]
fn slurm_gives_a_tree_of_nodes() {
    let plain = parse(TREE);
    assert_eq!(
        route(&plain, 2, 4)[1..5],
        ["n10/nic0 rack1 1", "rack1 top 1", "top rack2 1", "rack2 big/nic0 1"]
    );
    let full = load_with("file:dgx-h100", TREE).unwrap();
    let uplink = full.route(Rank(0), Rank(39)).unwrap()[2].link;
    assert_eq!((full.ranks(), full[uplink].bandwidth.to_string()), (40, "1200 GB/s".into()));
    assert_survives_copying(TREE);
}

#[test]
fn slurm_blocks_are_racks() {
    let blocks = "BlockName=a Nodes=t[1-3]\nBlockName=b Nodes=t[4-5]\nBlockSizes=2";
    let topology = load_with("file:gb200-nvl72", blocks).unwrap();
    assert_eq!((topology.ranks(), topology.domains().count()), (20, 2));
    assert!(topology.domains().separates(Rank(11), Rank(12)));
    assert!(topology.is_linked(Rank(11), Rank(12)));
}

#[test]
fn an_edge_list_has_directions_and_rates() {
    let text = "# a star\n0 -- hub 400 Gb/s 2us\n1 hub\n0->1 12.5 0.25\n";
    let topology = parse(text);
    let figures = topology
        .links()
        .iter()
        .map(|link| (link.bandwidth.bytes_per_us(), link.latency.as_nanos()));
    let expected = [(50_000, 2000), (50_000, 2000), (50_000, 500), (50_000, 500), (12_500, 250)];
    assert_eq!(figures.collect::<Vec<_>>(), expected);
    assert_survives_copying(text);
    for separated in ["0,1,2.5", "0, 1, 2.5", "0;1;2.5"] {
        assert_same(&parse(separated), &parse("0 1 2.5"));
    }
}

#[test]
fn an_edge_list_gives_its_links_kinds() {
    let text = "0 1\n1 2 25 GB/s 2 us PCIe\n2,3,network,12.5\n";
    let topology = parse(text);
    let kinds = topology.links().iter().step_by(2).map(|link| link.kind.to_string());
    assert_eq!(kinds.collect::<Vec<_>>(), ["nvlink", "pcie", "network"]);
    assert_eq!(topology.links()[2].latency.as_nanos(), 2000);
    assert_eq!(topology.links()[4].bandwidth.bytes_per_us(), 12_500);
    assert_eq!(topology.domains().count(), 2);
    assert_survives_copying(text);
}

#[test]
fn damaged_files_are_refused_with_the_line() {
    let cases = [
        ("", "empty"),
        ("<algo/>", "a topology's is `system`"),
        (&XML[..XML.len() - 10], "ends before `</system>`"),
        (&XML.replace("rank=\"2\"", "rank=\"two\""), "line 17, column 7: `rank` cannot be `two`"),
        (&XML.replace("20:00", "12:00"), "give the file of one node"),
        ("<system><cpu><pci busid='1'/></cpu></system>", "1 PCI devices with no class"),
        (&MATRIX.replacen("NV4", "NV2", 1), "line 3: the rows of `GPU1` and `GPU0` disagree"),
        (&MATRIX.replacen("\tPIX", "", 1), "line 2: `0-7` is none of"),
        ("GPU0 GPU1\nGPU0 X NV1", "ends before the row of `GPU1`"),
        (&TREE.replace("rack[1-2]", "rack[1-3]"), "line 2: no switch is named `rack3`"),
        (&TREE.replace("rack[1-2]", "top"), "`top` is below itself"),
        (&TREE.replace("rack[1-2]", "rack1"), "ranks 3-4 (n11/gpu0 and others) cannot be reached"),
        (&TREE.replace("08-10", "1-9999999999"), "line 3"),
        ("0 1\n1 0", "line 2: line 1 already links"),
        ("from to\n0 1", "line 1: `from` is not a GPU's number"),
        ("0,1,,2", "line 1: column 3 is empty"),
        ("1 2", "numbered from 0"),
        ("0 1 12,5", "`12,5` is not a bandwidth"),
        ("0 1\n2 3", "ranks 2-3 (node0/gpu2 and others) cannot be reached from rank 0"),
        ("[package]", "line 1: `[package]` is not a link"),
    ];
    for (text, cause) in cases {
        assert_refused(text, cause);
    }
}

#[test]
fn no_damage_causes_a_panic() {
    let mut refused = 0;
    for text in [XML, MATRIX, TREE, matrices::ROCM, include_str!("../stored/topology-1.ron")] {
        for at in 0..text.len() {
            let (before, after) = text.split_at(at);
            for damaged in [before.to_owned(), format!("{before}{}", &after[1..])] {
                refused += usize::from(Topology::parse(damaged.as_bytes()).is_err());
            }
        }
    }
    assert!(refused > 3000, "{refused}");
}
