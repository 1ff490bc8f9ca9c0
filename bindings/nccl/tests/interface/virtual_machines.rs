//! The scenarios with a GPU for each rank, on virtual machines.

use hocket_virtual::{Fault, Hardware, Machine};

use super::*;

/// The scenarios that every machine runs. The machines share the others, unless all are asked for.
const ON_EVERY_MACHINE: [&str; 6] = [
    "a_half_precision_average",
    "an_early_receive",
    "opposite_orders",
    "device_windows",
    "device_proxy",
    "one_sided_calls_in_graphs",
];

/// Runs a scenario on a new machine. Returns what it printed, which is an error if the scenario
/// fails or the machine finds anything.
fn run_on(topology: &str, faults: &[Fault], command: &mut Command) -> Result<String, String> {
    let topology = hocket_runtime::load_topology(topology).unwrap();
    let hardware = Hardware::new(&topology, None, faults).unwrap();
    let driver = library().with_file_name("libhocket_virtual_cuda.so");
    command.env("ON_GPU", "1").env("HOSTS", topology.nodes().count().to_string());
    let (output, findings) = Machine::run(hardware, 7, &driver, command).unwrap();
    let is_right = findings.is_empty() && output.status.success();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let findings = findings.iter().join("\n");
    if is_right { Ok(text) } else { Err(format!("{command:?}:\n{text}{findings}\n")) }
}

fn run_scenarios(topology: &str, faults: &[Fault], is_wanted: impl Fn(usize) -> bool) {
    let names = SCENARIOS.iter().enumerate();
    let names = names.filter(|(at, name)| is_wanted(*at) || ON_EVERY_MACHINE.contains(name));
    let run = |name| run_on(topology, faults, &mut scenario(name, Processor::Cpu));
    let failures: String = names.filter_map(|(_, name)| run(name).err()).collect();
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn ranks_that_see_only_their_own_gpu_fall_back_only_if_the_others_are_out_of_reach() {
    for faults in [&[][..], &[Fault::HiddenGpus]] {
        let mut command = scenario("one_allreduce", Processor::Cpu);
        let text = run_on("dgx-h100", faults, command.env("OWN_GPU_ONLY", "1")).unwrap();
        assert_eq!(text.contains("falling back to shared memory"), !faults.is_empty(), "{text}");
    }
}

#[test]
fn registered_memory_is_bound_to_the_switch_until_its_slots_run_out() {
    for topology in ["dgx-h100", "gb200-nvl72:2"] {
        let text = run_on(topology, &[], &mut scenario("many_windows", Processor::Cpu)).unwrap();
        assert_eq!(text.matches("the switch has no multicast slot left").count(), 1, "{text}");
    }
}

#[test]
fn nics_send_straight_from_a_registered_buffer() {
    let mut command = scenario("registered_sends", Processor::Cpu);
    let text = run_on("dgx-h100:2", &[], command.env("NCCL_DEBUG", "INFO")).unwrap();
    assert_eq!(text.matches("the NICs send from a registered buffer").count(), 4, "{text}");
}

fn run_with_gdaki(names: &[&str]) {
    let run = |name: &&str| {
        let mut command = scenario(name, Processor::Cpu);
        run_on("dgx-h100:2", &[], command.env("HOCKET_GDAKI", "1"))
            .and_then(|text| if text.contains("GDAKI does not work") { Err(text) } else { Ok(()) })
    };
    let failures: String = names.iter().map(run).filter_map(Result::err).collect();
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn kernels_that_drive_the_nic_use_windows_and_signals() {
    run_with_gdaki(&["one_sided_calls_in_graphs"]);
}

#[test]
#[ignore = "it takes several minutes"]
fn all_scenarios_with_gdaki() {
    run_with_gdaki(SCENARIOS);
}

macro_rules! machines {
    ($($number:literal $name:ident: $topology:literal $(with $fault:ident)?,)*) => {
        const MACHINES: usize = [$($number),*].len();

        $(mod $name {
            use super::*;

            #[test]
            fn some_scenarios() {
                run_scenarios($topology, &[$(Fault::$fault)?], |at| at % MACHINES == $number);
            }

            #[test]
            #[ignore = "the machines together take several minutes"]
            fn all_scenarios() {
                run_scenarios($topology, &[$(Fault::$fault)?], |_| true);
            }
        })*
    };
}

machines!(
    0 dgx_h100: "dgx-h100",
    1 dgx_a100: "dgx-a100",
    2 nvl72_slice: "gb200-nvl72:2",
    3 two_nodes: "dgx-h100:2",
    4 pcie_box: "pcie-box",
    5 pcie_box_without_peer_access: "pcie-box" with NoPeerAccess,
);
