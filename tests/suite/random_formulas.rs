//! Programs with random formulas give the results of their definitions.

use hocket::{Algorithm, Backend, DataType, Library, Operator};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::formulas::{Case, check_case};
use crate::support::*;

on_both!(random_formulas_agree_with_their_definitions);

/// Returns a formula of `leaves` whose error stays small, because it divides only by numbers above
/// 1.
fn random_formula(random: &mut SmallRng, leaves: &[&str], depth: u32) -> String {
    if depth == 0 {
        return leaves.choose(random).unwrap().to_string();
    }
    let forms = [
        "(A + B)",
        "(A - B)",
        "(A * B)",
        "(A / (abs(B) + 1))",
        "min(A, B)",
        "max(A, B)",
        "(-A * weight)",
        "sqrt(abs(A) + bias)",
        "(A - row_mean(B))",
        "(A * 0.5 + row_max(abs(B)))",
        "f16(A)",
    ];
    let form = *forms.choose(random).unwrap();
    let [a, b] = [(); 2].map(|()| random_formula(random, leaves, depth - 1));
    form.replace('A', &a).replace('B', &b)
}

/// Returns programs that apply one formula before a reduction and another after it. Their
/// algorithms compute the same terms as their definitions, but on other ranks.
pub fn random_programs(count: u64) -> Vec<Algorithm> {
    let program = |seed| {
        let random = &mut SmallRng::seed_from_u64(seed);
        let (before, after) =
            (random_formula(random, &["a", "b"], 1), random_formula(random, &["a", "b"], 2));
        let [extra, result] =
            [(); 2].map(|()| *["", ": f32", ": strided", ": bf16 strided"].choose(random).unwrap());
        let sum = *["allreduce_ring", "allreduce_direct", "allreduce_nvls", "allreduce_tree"]
            .choose(random)
            .unwrap();
        let text = format!(
            "fn before(a, b, weight, bias) {{ return {before} }}
             fn after(a, b, weight, bias) {{ return a + {after} }}
             collective defined{seed}: input[1], extra[1]{extra}, weight: row, bias: scalar -> output[1]{result} {{
                 scratch own[1]: f32
                 own[all] = before(input[all], extra[all], weight, bias)
                 output[all] = after(reduce(own[all]), extra[all], weight, bias)
             }}
             algorithm random{seed}: defined{seed}(lossy = true) {{
                 scratch own[1]: f32
                 scratch total[1]: f32
                 own[all] = before(input[all], extra[all], weight, bias)
                 total[all] = {sum}(own[all])
                 output[all] = after(total[all], extra[all], weight, bias)
             }}"
        );
        Algorithm::parse("random.coll", &text).unwrap()
    };
    (0..count).map(program).collect()
}

fn random_formulas_agree_with_their_definitions(backend: Backend) {
    let programs = random_programs(10);
    on_ranks(
        &programs.iter().cloned().fold(Library::new(), Library::with),
        backend,
        2,
        |communicator| {
            let random = &mut SmallRng::seed_from_u64(1);
            for algorithm in &programs {
                let case = Case {
                    protocol: *protocols(communicator).choose(random).unwrap(),
                    operator: *[Operator::Sum, Operator::Avg, Operator::PreMulSum, Operator::Max]
                        .choose(random)
                        .unwrap(),
                    row: 8 * random.random_range(1..300),
                    in_place: random.random(),
                    ..Case::new(
                        *[DataType::Bf16, DataType::F16, DataType::F32].choose(random).unwrap(),
                    )
                };
                check_case(communicator, algorithm, case)?;
            }
            Ok(())
        },
    );
}
