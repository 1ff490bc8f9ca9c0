//! What helps an author to find a mistake: histories, `print`, and advice on habits from Python.

use hocket::{Algorithm, Error, Target};
use hocket_engine::authoring::printed;
use itertools::Itertools;
use serde_json::json;

use crate::command_line::{hocket, json};

fn error_of(text: &str, ranks: u32) -> String {
    let outcome = Algorithm::parse("own.coll", text).and_then(|it| it.compile(&Target::new(ranks)));
    outcome.expect_err("the program is wrong").to_string()
}

const FORGOTTEN_STEP: &str = include_str!("../programs/wrong/forgotten_step.coll");

#[test]
fn a_wrong_chunk_has_its_history_and_a_remedy_that_works() {
    let error = error_of(FORGOTTEN_STEP, 4);
    let history = error.lines().map(str::trim).filter(|line| line.starts_with("line "));
    let expected = [
        "line 3: t[0][3] = input[0][3], when r = 0",
        "line 6: t[1][3] = t[0][3], when d = 1, r = 0",
        "line 6: t[2][3] = t[1][3], when d = 1, r = 1",
        "line 6: t[3][3] = t[2][3], when d = 1, r = 2",
        "line 6: t[0][3] = t[3][3], when d = 1, r = 3",
        "line 6: t[2][3] = t[0][3], when d = 2, r = 0",
        "line 6: t[0][3] = t[2][3], when d = 2, r = 2",
        "line 8: output[0][1] = t[0][3], when r = 0, i = 3",
    ];
    assert_eq!(history.collect_vec(), expected, "{error}");
    for ranks in [2, 4, 7, 32] {
        let error = error_of(FORGOTTEN_STEP, ranks);
        assert!(error.contains("own.coll:6:"), "{error}");
        assert!(error.contains("put the loop at line 6 in `step"), "{error}");
    }
    let line = "for r in all { t[(r + d) % ranks][sent] = t[r][sent] }";
    let mended = FORGOTTEN_STEP.replace(line, &format!("step {{ {line} }}"));
    Algorithm::parse("own.coll", &mended).unwrap().compile(&Target::new(7)).unwrap();
    // No remedy is offered where it would not make the program right.
    assert!(!error_of(&FORGOTTEN_STEP.replace("(r - i)", "(r + i)"), 4).contains("help:"));
}

#[test]
fn a_history_follows_calls_and_stays_short() {
    let text = "fn add(r) { output[r] = reduce(output[r], input[r]) }
        algorithm own: allreduce {
            output[all] = allreduce_ring(input[all])
            add(1)
        }";
    let error = error_of(text, 40);
    assert!(error.contains("this adds input[1][0] once too often, when r = 1"), "{error}");
    assert!(error.contains("allreduce_ring.coll:7: output[") && error.contains("40 pieces"));
    assert!(error.lines().count() < 35, "{error}");
    let unwritten = error_of("algorithm own: allreduce { output[0] = reduce(input) }", 3);
    assert!(unwritten.starts_with("output[1][0] is never written"), "{unwritten}");
}

#[test]
fn a_program_too_large_for_a_history_still_gets_its_error() {
    let text = "algorithm own: allreduce(chunks = ranks) {
        for r in all { output[all][r] = input[r][r] }
    }";
    assert!(error_of(text, 4096).contains("last written at own.coll:2"));
}

#[test]
fn print_shows_each_execution_once() {
    let text = r#"fn note() { print("called") }
        algorithm own: allreduce {
            note(); note()
            for r in 0..2 { print("rank", r, next = [r + 1, true], output[r], allreduce_ring) }
            output[all] = allreduce_ring(input[all])
            print(0..2 ** 60)
            print(1 / 0)
        }"#;
    let algorithm = Algorithm::parse("own.coll", text).unwrap();
    let lines = printed(&algorithm, &Target::new(32));
    let expected = [
        "called",
        "called",
        "rank 0 next = [1, true] output[0][0] allreduce_ring",
        "rank 1 next = [2, true] output[1][0] allreduce_ring",
    ];
    assert_eq!((&lines[..4], lines.len()), (&expected.map(String::from)[..], 5));
    assert!(lines[4].starts_with("[0, 1, 2") && lines[4].ends_with(", ...]"));

    let text = "algorithm own: allreduce { for r in all { print(r); output[r] = reduce(input) } }";
    let algorithm = Algorithm::parse("own.coll", text).unwrap();
    assert_eq!(printed(&algorithm, &Target::new(32)).len(), 32);
    assert_eq!(algorithm.compile(&Target::new(32)).unwrap().schedule().ranks.len(), 1);
}

#[test]
fn a_list_that_a_loop_changes_is_not_taken_for_symmetric() {
    let text = "algorithm own: allreduce {
        let seen = [0 for r in all]
        for r in all { seen[0] = seen[0] + 1; output[r] = reduce(input) }
        require seen[0] == ranks, \"every iteration has run\"
    }";
    Algorithm::parse("own.coll", text).unwrap().compile(&Target::new(32)).unwrap();
}

#[test]
fn habits_from_python_get_advice() {
    let statements = [
        ("while n < 3 { n = n + 1 }", "every loop is a `for`"),
        ("while (n < 3) { n = n + 1 }", "every loop is a `for`"),
        ("for r in all { break }", "cannot be left early"),
        ("for r in all { continue }", "in an `if`"),
        ("for r in all:", "in braces"),
        ("for r in range(ranks) {}", "`0..n`"),
        ("for i, r in enumerate(all) {}", "in brackets"),
        ("if n > 1 {} elif n > 0 {}", "`else if`"),
        ("if n > 1 {}\nelif n > 0 {}", "`else if`"),
        ("if n > 1 && n < 3 {}", "`and`"),
        ("if n not in all {}", "not (x in list)"),
        ("if True {}", "lower case"),
        ("n += 1", "x = x + 1"),
        ("n = n // 2", "already rounds down"),
        ("n = 1 if n > 0 else 2", "conditional value"),
        ("n = all[1:3]", "two dots"),
        ("n = all[-1]", "len(list) - 1"),
        ("n = [0] * 4", "to repeat a value"),
        ("n = all[0.5]", "only a formula can use"),
        ("all.append(1)", "list + [item]"),
        ("assert n > 0", "`require"),
        ("def f(x):", "`fn name"),
        ("print('a')", "double quotes"),
        ("total = 1", "let total = "),
        ("output[rank] = input[rank]", "for rank in all"),
        ("LIMIT = 2", "`LIMIT` cannot be changed"),
        ("n = len(\"a\")", "only `print` takes a text"),
    ];
    for (statement, advice) in statements {
        let text =
            format!("let LIMIT = 1\nalgorithm own: allreduce {{\nlet n = 0\n{statement}\n}}");
        let error = error_of(&text, 4);
        assert!(error.contains(advice), "{error}");
    }
    for (item, advice) in
        [("N = 4", "`let name = value`"), ("def f():", "`fn"), ("import os", "other.coll")]
    {
        let error = Algorithm::parse("own.coll", item).unwrap_err();
        assert!(matches!(&error, Error::Usage(text) if text.contains(advice)), "{error}");
    }
    assert!(
        error_of("let A = B\nlet B = A\nalgorithm own: allreduce { print(A) }", 2)
            .contains("ever end")
    );
}

#[test]
fn a_range_of_ranks_is_checked_for_each() {
    let tally = json("check examples/grid.coll --ranks 2..5,8");
    let right = tally["checks"].as_array().unwrap().iter().map(|it| &it["ranks"]).collect_vec();
    assert_eq!((json!(right), &tally["refused"][1]["ranks"]), (json!([2, 4, 8]), &json!(5)));
    let output = hocket("check tests/programs/wrong/forgotten_step.coll --ranks 1..6");
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(output.stdout, b"correct on 1 ranks\nwrong on 2 to 6 ranks\n");
    assert!(output.stderr.starts_with(b"error: on 2 ranks, output[0][1] lacks"));
    assert_eq!(hocket("check examples/grid.coll --ranks 3,5").status.code(), Some(2));
}

#[test]
fn a_simulation_sweeps_a_parameter() {
    let flags = "sim examples/grid.coll --ranks 8 --size 1MiB --set width=";
    let rows = &json(&format!("{flags}2,4"))["rows"];
    assert_eq!(rows[1]["algorithm"], "grid(width=4)");
    assert_eq!(rows[1]["time_us"], json(&format!("{flags}4"))["time_us"]);
    assert_ne!(rows[1]["time_us"], rows[0]["time_us"]);
}

#[test]
fn a_collective_stands_for_the_algorithm_that_is_chosen() {
    for size in ["1KiB", "256MiB"] {
        let flags = format!("allreduce --topology dgx-h100:2 --size {size}");
        let (chosen, call) =
            (&json(&format!("explain {flags}"))["chosen"], json(&format!("sim {flags}")));
        assert_eq!(
            (&call["algorithm"], &call["time_us"]),
            (&chosen["algorithm"], &chosen["time_us"])
        );
        assert_eq!(json(&format!("check {flags}"))["algorithm"], chosen["algorithm"]);
    }
    let run = json("run gather --root 2 --backend cpu");
    assert!(run["algorithm"].as_str().unwrap().starts_with("gather_") && run["wrong"] == 0);
}
