//! What the compiler and the verifier accept and refuse in programs that have formulas.

use hocket::{Algorithm, Protocol, Target};
use hocket_plan::{Schedule, verify};

const NORM: &str = "fn norm(x, eps) { return x * rsqrt(row_mean(x * x) + eps) }
collective fused: input[1], residual[1]: same, eps: scalar -> output[1] {
    output[all] = norm(reduce(input[all]) + residual[all], eps)
}
";

/// Checks that a program is refused with a message, and that the carets are on the marked line.
fn assert_refused(text: &str, message: &str) {
    let error = Algorithm::parse("wrong.coll", text).and_then(|it| it.compile(&Target::new(4)));
    let error = error.map(drop).unwrap_err().to_string();
    let line = text.lines().position(|line| line.ends_with("# here")).unwrap() + 1;
    assert!(
        error.contains(message) && error.contains(&format!("--> wrong.coll:{line}:")),
        "{error}"
    );
}

#[test]
fn wrong_fusions_are_refused_with_their_line() {
    let cases = [
        (
            "total[all] = reduce(input[0..2]) + residual[all] # here
             output[all] = norm(total[all], eps) + reduce(input[2..4])",
            "where the definition has",
        ),
        (
            "total[all] = input[all] + residual[all] # here
             output[all] = norm(reduce(total[all]), eps)",
            "where the definition has",
        ),
        (
            "scratch wire[1]: f8e4m3
             wire[all] = input[all] # here
             output[all] = norm(reduce(wire[all]) + residual[all], eps)",
            "is rounded to f8e4m3",
        ),
        (
            "for r in all { output[r] = norm(reduce(input[rotate(all, r)]) + residual[r], eps) } # here",
            "must have the same bits",
        ),
        (
            "output[all] = input[0..2] + input[0..3] # here",
            "2 ranks cannot be combined with those of 3",
        ),
        ("residual[all] = input[all] # here", "`residual` cannot be written"),
        ("output[all] = eps * 2 # here", "reads no chunk"),
    ];
    for (body, message) in cases {
        assert_refused(
            &format!("{NORM}algorithm wrong: fused {{\nscratch total[1]: f32\n{body}\n}}"),
            message,
        );
    }
    let cut = "collective halves: input[2]: columns -> output[2]: columns {
        output[all] = input[all] / row_max(input[all]) # here
    }";
    assert_refused(cut, "each part holds only a piece of that row");
    let whole = "collective tops: input[1] -> output[1]: per_row {
        output[all] = input[all] # here
    }";
    assert_refused(whole, "which has one number for each");
}

#[test]
fn mistakes_in_a_header_are_named() {
    let cases = [
        ("input[1]: bf61 -> output[1]", "did you mean `bf16`"),
        ("data[1] -> output[1]", "must start with `input`"),
        ("input[1], eps -> output[1]", "needs the number of its parts"),
        ("input[1], ranks: scalar -> output[1]", "has a meaning already"),
        ("input[1] -> output[1]: scaled_fp8", "only scratch and a `routed` output"),
        ("input[1]: f16 f32 -> output[1]", "conflicts with an earlier word"),
    ];
    for (header, message) in cases {
        assert_refused(
            &format!("collective wrong: {header} {{ # here\noutput[all] = input[all] }}"),
            message,
        );
    }
}

#[test]
fn the_norm_is_fused_into_the_moves_that_hold_its_data() {
    let mut target = Target::new(8);
    target.protocol = Protocol::Packets;
    for (fused, plain) in [
        ("allreduce_rmsnorm_one_shot", "allreduce_one_shot"),
        ("allreduce_rmsnorm_two_shot", "allreduce_direct"),
    ] {
        let [fused, plain] = [fused, plain]
            .map(|name| Algorithm::load(name).unwrap().compile(&target).unwrap().costs());
        assert_eq!(
            (fused.steps, fused.moves, fused.traffic),
            (plain.steps, plain.moves, plain.traffic)
        );
    }
}

#[test]
fn a_stored_schedule_keeps_its_formulas_and_any_change_to_them_is_refused() {
    let verified = Algorithm::load("allreduce_rmsnorm_fp8_two_shot")
        .unwrap()
        .compile(&Target::new(2))
        .unwrap();
    let text = verified.schedule().to_ron();
    assert_eq!(Schedule::from_ron(&text).unwrap(), *verified.schedule());
    let (header, rest) = text.split_at(text.find("formulas:").unwrap());
    let changes = [
        ("Multiply", "Add"),
        ("RowSum", "RowMax"),
        ("Argument(1)", "Argument(0)"),
        ("Argument(1)", "Argument(9)"),
        ("Source(OfCall)", "Source(F32)"),
        ("Round(F8E4M3)", "Round(F8E5M2)"),
        ("Round(OfCall)", "Round(Bf16)"),
        ("Sqrt", "Add"),
        ("Formula(0)", "Formula(99)"),
        ("applies: Formula(0)", "applies: Identity"),
    ];
    for (old, new) in changes {
        let changed =
            Schedule::from_ron(&(header.to_string() + &rest.replacen(old, new, 1))).unwrap();
        assert!(verify(changed).is_err(), "{old} became {new}");
    }
}

#[test]
fn a_definition_may_be_too_large_to_be_an_algorithm() {
    let text = "collective scaled: input[1], factor: scalar -> output[1]: f32 {
        output[0] = reduce(input[all]) * factor
    }";
    let halves = "algorithm halves: scaled {
        scratch half[1]
        half[0] = reduce([input[r] for r in 0..300])
        half[1] = reduce([input[r] for r in 300..ranks])
        output[0] = reduce(half[0], half[1]) * factor
    }";
    let (definition, target) = (Algorithm::parse("own.coll", text).unwrap(), Target::new(600));
    let refusal = definition.compile(&target).map(drop).unwrap_err().to_string();
    assert!(refusal.contains("at most 1024 sources"), "{refusal}");
    let algorithm = Algorithm::parse("own.coll", &format!("{text}\n{halves}")).unwrap();
    let verified = algorithm.compile(&target).unwrap();
    assert_eq!(definition.collective(&target).unwrap(), verified.schedule().collective);
}
