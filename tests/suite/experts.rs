//! Routing tokens to experts, and the collectives that follow a routing.

use hocket::{
    Algorithm, Arguments, Backend, Buffer, Call, Communicator, DataType, Error, Experts, Library,
    Operator, Protocol, Rank, Routing, RowFor, Target, Tuning,
};
use hocket_engine::trial::Trial;
use hocket_engine::trial::routing::{Choices, RandomRouting};
use itertools::{Itertools, iproduct};

use crate::support::*;

on_both!(
    the_routing_kernel_agrees_with_the_host,
    tokens_reach_their_experts_and_return,
    formulas_apply_to_routed_tokens,
    peers_address_rows_in_windows,
    one_call_serves_every_routing,
    a_call_can_send_first_and_receive_later,
    an_expert_that_does_not_exist_fails_all_ranks,
    too_many_rows_fail_and_write_nothing_out_of_bounds,
);

/// One call of a routed algorithm.
#[derive(Clone, Copy)]
pub struct Case {
    pub protocol: Protocol,
    pub capacity: usize,
    pub row: usize,
    pub offset: usize,
    pub blocks: u32,
    /// The number of experts on each rank, and the number that a token chooses.
    pub experts: (u32, u32),
    pub skew: f64,
    pub is_registered: bool,
}

pub const CASE: Case = Case {
    protocol: Protocol::Bulk,
    capacity: 11,
    row: 768,
    offset: 0,
    blocks: 2,
    experts: (3, 3),
    skew: 0.0,
    is_registered: false,
};

/// Runs the case with each kind of routing that the algorithm takes.
pub fn check_case(
    communicator: &mut Communicator,
    algorithm: &Algorithm,
    case: Case,
) -> Result<(), Error> {
    let target = communicator.hardware().target();
    // Scaled blocks need rows of whole spans.
    let row =
        if algorithm.name().contains("fp8") { case.row.next_multiple_of(256) } else { case.row };
    let trial = Trial::of_algorithm(algorithm, &target, DataType::Bf16, 0, Some(row))?;
    let mut trial = Trial { count: case.capacity * row, offset: case.offset, ..trial };
    let usual = trial.typed.as_ref().unwrap().routing.unwrap().row_for;
    let other = algorithm.name().starts_with("dispatch").then_some(RowFor::Rank);
    for (row_for, has_gaps) in iproduct!([usual].into_iter().chain(other), [true, false]) {
        let (typed, (own, choices)) = (trial.typed.as_mut().unwrap(), case.experts);
        let experts = own * target.ranks;
        typed.routing =
            Some(RandomRouting { experts, choices, row_for, skew: case.skew, has_gaps });
        typed.has_special_values = true;
        trial.seed += 1;
        let mut tuning = forcing(case.protocol);
        tuning.blocks = Some(case.blocks);
        let buffers = buffers(communicator, case.is_registered, trial.data_type, trial.capacity())?;
        check(communicator, Call::algorithm(algorithm.name()).tuning(tuning), &trial, &buffers)?;
    }
    Ok(())
}

/// Makes a routing with the kernel, and compares its tables with those that the host makes.
pub fn check_routing(
    communicator: &mut Communicator,
    random: RandomRouting,
    capacity: usize,
) -> Result<(), Error> {
    let (rank, layout) =
        (communicator.rank(), random.layout(communicator.ranks(), capacity).unwrap());
    let (all, per_token) = (random.choose(layout.clone(), 5), random.choices as usize);
    let chosen = (0..all.tokens(rank)).flat_map(|token| all.of(rank, token));
    let chosen = filled(communicator, &chosen.map(|it| it.map_or(-1, i64::from)).collect_vec())?;
    let memory = filled(communicator, &vec![-1; communicator.routing_len(layout.experts)?])?;
    let routing = communicator.route(layout.experts, chosen.view(), memory.view())?;
    if random.row_for == RowFor::Expert {
        let pairs = iproduct!(0..all.tokens(rank), 0..per_token);
        let weights = pairs.map(|(token, choice)| Choices::weight(rank, token, choice));
        communicator.weigh(routing, filled(communicator, &weights.collect_vec())?.view())?;
    }
    let (found, expected) = (memory.view().read::<i32>()?, all.tables(rank));
    let found: &[u32] = bytemuck::cast_slice(&found);
    for table in [layout.choices, layout.rows, layout.peer_rows, layout.counts.clone()] {
        assert!(found[table.clone()] == expected[table.clone()], "{table:?} of {random:?}");
    }
    assert!(layout.weights.filter(|&at| expected[at] != 0).all(|at| found[at] == expected[at]));
    assert_eq!(bytemuck::cast_slice::<i32, u32>(&routing.counts().read()?), &found[layout.counts]);
    Ok(())
}

fn the_routing_kernel_agrees_with_the_host(backend: Backend) {
    on_ranks(&Library::new(), backend, 3, |communicator| {
        let shapes = [(3, 1, 0), (3, 3, 1), (24, 8, 33), (120, 11, 1500), (300, 32, 70)];
        for ((experts, choices, capacity), row_for, (skew, has_gaps)) in
            iproduct!(shapes, [RowFor::Rank, RowFor::Expert], [(1.0, false), (0.0, true)])
        {
            let random = RandomRouting { experts, choices, row_for, skew, has_gaps };
            check_routing(communicator, random, capacity)?;
        }
        Ok(())
    });
}

fn tokens_reach_their_experts_and_return(backend: Backend) {
    on_ranks(&Library::new(), backend, 3, |communicator| {
        for (name, &protocol) in iproduct!(COLLECTIVES, protocols(communicator)) {
            let case = Case { protocol, ..CASE };
            for case in [
                case,
                Case { capacity: 0, ..case },
                Case { capacity: 150, row: 41, offset: 1, experts: (5, 11), ..case },
                // On a GPU, several blocks share each of these rows.
                Case { capacity: 2, row: 2816, blocks: 16, experts: (1, 1), skew: 1.0, ..case },
            ] {
                check_case(communicator, &Algorithm::load(name)?, case)?;
            }
        }
        Ok(())
    });
}

const COLLECTIVES: [&str; 4] = ["dispatch", "dispatch_fp8", "combine", "combine_weighted"];

const PROGRAMS: [&str; 4] = [
    "collective combine_and_norm: input[ranks]: weighted, shared[1]: strided, weight: row
        -> output[1], greatest[1]: f32 per_row {
        scratch total[1]: f32
        for home in all { total[home] = reduce(input[all][home]) + shared[home] }
        output[all] = total[all] * rsqrt(row_mean(total[all] * total[all]) + 0.5) * weight
        greatest[all] = row_max(total[all])
    }",
    "algorithm dispatch_in_ring: dispatch(chunks = 2) { output[all] = allgather_ring(input[all]) }",
    "algorithm combine_in_ring: combine { output[all] = reduce_scatter_ring(input[all]) }",
    // The constant makes a token count even on a rank that it is not routed to.
    "collective share: input[ranks]: routed -> output[ranks]: routed {
        scratch own[ranks]
        own[all] = input[all] + 1
        for home in all { on home: output[all][home] = reduce(own[all][home]) }
    }",
];

fn formulas_apply_to_routed_tokens(backend: Backend) {
    let programs = PROGRAMS.map(|text| Algorithm::parse("own.coll", text).unwrap());
    let library = programs.iter().cloned().fold(Library::new(), Library::with);
    on_ranks(&library, backend, 4, |communicator| {
        for (algorithm, &protocol) in programs.iter().zip(protocols(communicator).iter().cycle()) {
            let case = Case { protocol, experts: (2, 2), ..CASE };
            check_case(communicator, algorithm, case)?;
            check_case(communicator, algorithm, Case { capacity: 2, blocks: 8, ..case })?;
        }
        Ok(())
    });
}

fn peers_address_rows_in_windows(backend: Backend) {
    let own = PROGRAMS.map(|text| Algorithm::parse("own.coll", text).unwrap());
    let library = own.iter().cloned().fold(Library::new(), Library::with);
    on_ranks(&library, backend, 3, |communicator| {
        let case = Case { is_registered: true, ..CASE };
        for algorithm in routed_algorithms().chain(own.clone()) {
            check_case(communicator, &algorithm, case)?;
        }
        for name in ["dispatch", "combine"] {
            let long = Case { capacity: 150, row: 41, offset: 1, experts: (5, 2), ..case };
            check_case(communicator, &Algorithm::load(name)?, long)?;
        }
        Ok(())
    });
    for name in ["dispatch", "combine"] {
        let mut target = Target::new(8);
        target.registered = hocket_plan::Registered::all_of(None);
        let verified = Algorithm::load(name).unwrap().compile(&target).unwrap();
        assert_eq!(verified.schedule().scratch.slots, [0; 4], "{name}");
    }
}

/// The number of elements in a token of the tests that make their own buffers.
const ROW: usize = 8;

fn follow(
    communicator: &mut Communicator,
    name: &str,
    routing: Routing,
    [input, output]: [hocket::View; 2],
) -> Result<(), Error> {
    let arguments = Arguments { row: ROW, named: &[("routing", routing.into())] };
    communicator.run_with(&Call::algorithm(name), Some(input), Some(output), &arguments)
}

/// On a GPU, the calls are captured once, and only the choices change between replays.
fn one_call_serves_every_routing(backend: Backend) {
    let experts = Experts { count: 8, choices: 2, capacity: 5, row_for: RowFor::Expert };
    on_ranks(&Library::new(), backend, 4, |communicator| {
        let rank = communicator.rank().index();
        let tokens = (0..5 * ROW).map(|at| (100 * rank + at) as f32).collect_vec();
        let [input, output] = [(); 2].map(|()| filled(communicator, &tokens).unwrap());
        let (chosen, weights) = (filled(communicator, &[0_i64; 10])?, [0.5_f32, 4.0].repeat(5));
        let weights = filled(communicator, &weights)?;
        let memory = communicator.allocate(DataType::I32, communicator.routing_len(experts)?)?;
        let rows = communicator.allocate(DataType::F32, 2 * 4 * 5 * ROW)?;
        let both_ways = |communicator: &mut Communicator| {
            let routing = communicator.route(experts, chosen.view(), memory.view())?;
            follow(communicator, "dispatch", routing, [input.view(), rows.view()])?;
            let routing = communicator.weigh(routing, weights.view())?;
            follow(communicator, "combine_weighted", routing, [rows.view(), output.view()])
        };
        let mut graph = None;
        for round in 0..200 {
            let choose = |at: usize| match (round % 4, at % 2) {
                (0, first) => 3 - 4 * first as i64,
                (1, _) if rank == round / 4 % 4 => -1,
                _ => (at * (round + 2) + rank * round / 3) as i64 % 4 * 2 + at as i64 % 2 - 1,
            };
            let choices = (0..10).map(choose).collect_vec();
            chosen.view().write(&choices)?;
            match (&graph, communicator.stream()) {
                (Some(graph), _) => hocket::Graph::replay(graph)?,
                (None, stream) => {
                    both_ways(communicator).and_then(|()| communicator.synchronize())?;
                    graph = stream.map(|it| it.capture(|| both_ways(communicator))).transpose()?;
                }
            }
            let weight =
                |pair: &[i64]| f32::from(pair[0] >= 0) * 0.5 + f32::from(pair[1] >= 0) * 4.0;
            let factors = choices.chunks(2).flat_map(|pair| [weight(pair); ROW]);
            let expected = tokens.iter().zip(factors).map(|(own, factor)| own * factor);
            assert_eq!(output.view().read::<f32>()?, expected.collect_vec(), "round {round}");
        }
        Ok(())
    });
}

/// Dispatches and combines in split calls. Returns whether each call had left its output incomplete
/// when it had sent.
pub fn check_split_calls(
    communicator: &mut Communicator,
    names: [&str; 2],
    tuning: Tuning,
) -> Result<[bool; 2], Error> {
    const TOKENS: usize = 9;
    let (rank, ranks) = (communicator.rank().index(), communicator.ranks());
    let experts =
        Experts { count: ranks, choices: 2, capacity: TOKENS as u32, row_for: RowFor::Rank };
    let choose = |at: usize| ((rank + at / 2 + at % 2) % ranks as usize) as i64;
    let chosen = filled(communicator, &(0..2 * TOKENS).map(choose).collect_vec())?;
    let memory = communicator.allocate(DataType::I32, communicator.routing_len(experts)?)?;
    let routing = communicator.route(experts, chosen.view(), memory.view())?;
    let tokens = (1..=TOKENS * ROW).map(|at| (100 * rank + at) as f32).collect_vec();
    let input = filled(communicator, &tokens)?;
    let rows = filled(communicator, &vec![0.0_f32; ranks as usize * TOKENS * ROW])?;
    let output = filled(communicator, &[0.0_f32; TOKENS * ROW])?;
    let arguments = Arguments { row: ROW, named: &[("routing", routing.into())] };
    let mut run = |name, input: &Buffer, output: &Buffer| {
        let (call, buffers) = (Call::algorithm(name).tuning(tuning), [input.view(), output.view()]);
        let early = communicator
            .run_around(&call, buffers.map(Some), &arguments, || output.view().read::<f32>())?;
        Ok::<_, Error>(early? != output.view().read::<f32>()?)
    };
    let were_incomplete = [run(names[0], &input, &rows)?, run(names[1], &rows, &output)?];
    assert_eq!(output.view().read::<f32>()?, tokens.iter().map(|it| 2.0 * it).collect_vec());
    Ok(were_incomplete)
}

/// Returns a tuning for one tile, and one for several.
pub fn one_tile_and_several(protocol: Protocol) -> [Tuning; 2] {
    [None, Some(64)].map(|slice_bytes| {
        let mut tuning = forcing(protocol);
        (tuning.blocks, tuning.slice_bytes) = (Some(2), slice_bytes);
        tuning
    })
}

fn a_call_can_send_first_and_receive_later(backend: Backend) {
    on_ranks(&Library::new(), backend, 3, |communicator| {
        for tuning in protocols(communicator).iter().copied().flat_map(one_tile_and_several) {
            assert_eq!(
                check_split_calls(communicator, ["dispatch", "combine"], tuning)?,
                [true; 2]
            );
        }
        let buffer = filled(communicator, &[0.0_f32])?;
        let (call, buffers) = (Call::new(hocket::Kind::AllReduce), [Some(buffer.view()); 2]);
        let refusal = communicator.run_around(&call, buffers, &Arguments::default(), || ());
        assert!(refusal.unwrap_err().to_string().contains("only a routed collective"));
        Ok(())
    });
}

fn an_expert_that_does_not_exist_fails_all_ranks(backend: Backend) {
    let experts = Experts { count: 6, choices: 2, capacity: 3, row_for: RowFor::Rank };
    for bad in [6, -2, 1 << 40] {
        let messages = failures(backend, 3, |communicator| {
            let last = if communicator.rank() == Rank(1) { bad } else { 5 };
            let chosen = filled(communicator, &[0_i64, -1, 2, last])?;
            let memory =
                communicator.allocate(DataType::I32, communicator.routing_len(experts)?)?;
            communicator.route(experts, chosen.view(), memory.view()).map(drop)
        });
        let cause =
            format!("a token of rank 1 has chosen expert {bad}, but the experts are 0 to 5");
        assert!(messages.iter().all(|it| it.contains(&cause)), "{messages:#?}");
    }
}

pub fn too_many_rows_fail_and_write_nothing_out_of_bounds(backend: Backend) {
    // Each of the 6 tokens chooses expert 1 twice.
    let too_many = "gives 6 rows to rank 1 or one of its experts, but its call has room for only 4";
    for (row_for, rows, is_registered, cause) in [
        (RowFor::Rank, 4, false, too_many),
        (RowFor::Rank, 4, true, too_many),
        (RowFor::Expert, 6, false, "gives 12 rows to rank 1"),
    ] {
        let experts = Experts { count: 2, choices: 2, capacity: 3, row_for };
        let messages = failures(backend, 2, |communicator| {
            let chosen = filled(communicator, &[1_i64; 6])?;
            let input = filled(communicator, &[1.0_f32; 3 * ROW])?;
            let [output, _] = buffers(communicator, is_registered, DataType::F32, 20 * ROW)?;
            output.view().write(&[7.0_f32; 20 * ROW])?;
            let memory =
                communicator.allocate(DataType::I32, communicator.routing_len(experts)?)?;
            let routing = communicator.route(experts, chosen.view(), memory.view())?;
            let buffers = [input.view(), output.slice(0..rows * ROW)];
            let outcome = follow(communicator, "dispatch", routing, buffers);
            if backend == Backend::Cpu {
                // SAFETY: the buffer is alive in host memory, and its calls have ended.
                #[allow(unsafe_code, reason = "a failed communicator refuses to read")]
                let all = unsafe { *(output.view().address() as *const [f32; 20 * ROW]) };
                assert!(all[rows * ROW..].iter().all(|&it| it == 7.0));
            }
            outcome.and_then(|()| communicator.barrier())
        });
        assert!(messages.iter().all(|it| it.contains(cause)), "{messages:#?}");
    }
}

#[test]
fn calls_that_do_not_fit_their_routing_are_refused() {
    let experts = Experts { count: 4, choices: 2, capacity: 3, row_for: RowFor::Expert };
    on_ranks(&Library::new(), Backend::Cpu, 2, |communicator| {
        let (chosen, data) =
            (filled(communicator, &[0_i64; 8])?, filled(communicator, &[0.0_f32; 999])?);
        let memory = communicator.allocate(DataType::I32, communicator.routing_len(experts)?)?;
        let routing = communicator.route(experts, chosen.slice(0..2), memory.view())?;
        let refused = |outcome: Result<(), Error>, cause: &str| {
            assert!(matches!(&outcome, Err(Error::Usage(it)) if it.contains(cause)), "{outcome:?}");
        };
        for (experts, chosen, memory, cause) in [
            (experts, chosen.view(), memory.view(), "for 4 tokens, but the capacity is 3"),
            (experts, chosen.slice(0..3), memory.view(), "must be 2 i64s for each token"),
            (experts, chosen.slice(0..2), memory.slice(0..9), "this routing needs"),
            (
                Experts { count: 3, ..experts },
                chosen.view(),
                memory.view(),
                "a multiple of the 2 ranks",
            ),
            (Experts { choices: 33, ..experts }, chosen.view(), memory.view(), "1 to 32 experts"),
            (Experts { capacity: u32::MAX, ..experts }, chosen.view(), memory.view(), "too large"),
        ] {
            refused(communicator.route(experts, chosen, memory).map(drop), cause);
        }
        let rows = |first: usize, count: usize| data.slice(first * ROW..(first + count) * ROW);
        for (name, buffers, cause) in [
            ("dispatch", [rows(0, 4), rows(9, 12)], "4 tokens, but the capacity is 3"),
            ("dispatch", [rows(0, 1), rows(9, 11)], "`output` must have 12 rows, not 11"),
            ("dispatch", [rows(9, 1), rows(9, 12)], "overlaps"),
            ("combine", [rows(9, 12), rows(0, 1)], "needs a routing with a row for each rank"),
        ] {
            refused(follow(communicator, name, routing, buffers), cause);
        }
        let (call, [input, output]) =
            (Call::algorithm("combine_weighted"), [rows(9, 12), rows(0, 1)].map(Some));
        let arguments = Arguments { row: ROW, named: &[("routing", routing.into())] };
        let greatest = call.operator(Operator::Max);
        refused(communicator.run_with(&greatest, input, output, &arguments), "can only sum");
        let without = Arguments { named: &[], ..arguments };
        refused(communicator.run_with(&call, input, output, &without), "does not give `routing`");
        Ok(())
    });
}

#[test]
fn programs_that_mix_up_tokens_are_refused() {
    for (header, body, cause) in [
        (
            "input[1] -> output[ranks]: routed",
            "output[all][0] = input[1]",
            "tokens of rank 1 to output",
        ),
        (
            "input[ranks]: routed -> output[1]",
            "output[0] = reduce(input[0][0], input[0][1])",
            "combines the tokens of rank 0 with those of rank 1",
        ),
        ("input[1] -> output[2]: routed", "output[0][0] = input[0]", "a part for each rank"),
        ("input[1] -> output[ranks]: weighted", "", "only an input can be declared `weighted`"),
        ("input[2] -> output[ranks]: routed", "", "each other operand has one part"),
    ] {
        let text = format!("collective wrong: {header} {{\n{body}\n}}");
        let compiled =
            Algorithm::parse("own.coll", &text).and_then(|it| it.compile(&Target::new(3)));
        let message = compiled.map(drop).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_token_crosses_the_network_only_to_the_nodes_that_need_it() {
    let target = Target::new(12).on_nodes(3).unwrap();
    for name in ["dispatch_hierarchical", "combine_weighted_hierarchical"] {
        let verified = Algorithm::load(name).unwrap().compile(&target).unwrap();
        let (schedule, mut sent) = (verified.schedule(), Vec::new());
        for (rank, _, lane) in schedule.lanes() {
            let mut presence = verified.presence(rank);
            for step in &lane.steps {
                let presence = hocket_plan::StepPresence::take(step, &mut presence);
                let far = step.moves.iter().filter(|one| schedule.crosses_network(rank, one));
                let held = far.flat_map(|one| &one.to).map(|&it| presence.of(it).unwrap());
                sent.extend(
                    held.map(|it| (it.home.0, it.routed_to.map(|it| (it.first.0, it.last.0)))),
                );
            }
        }
        let other_nodes = iproduct!(0..12, 0..3).filter(|(home, node)| home / 4 != *node);
        let expected = other_nodes.map(|(home, node)| (home, Some((4 * node, 4 * node + 3))));
        assert_eq!(sent.into_iter().sorted().collect_vec(), expected.collect_vec(), "{name}");
    }
}

#[test]
fn a_hot_expert_is_simulated_to_be_slower() {
    let command = "explain dispatch --topology dgx-h100:2 --dtype bf16 --size 64MiB --skew 1";
    let chosen = &crate::command_line::json(command)["chosen"];
    let [even, skewed] = ["time_us", "skewed_time_us"].map(|name| chosen[name].as_f64().unwrap());
    assert!(skewed > even, "{chosen}");
}
