//! `hocket report`, and its page in headless Chromium.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use itertools::Itertools;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::browser::play;
use crate::command_line::json;

/// A temporary folder outside `/tmp`, because a browser that is installed as a snap cannot see
/// `/tmp`.
fn folder() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn report(arguments: &[&str], page: &Path) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hocket"));
    command.arg("report").args(arguments).arg("-o").arg(page).output().unwrap()
}

/// Makes the report for these arguments, and [plays](play) a scenario on it.
fn browse(arguments: &[&str], scenario: &str) -> Value {
    browse_in(1440, 0, arguments, scenario)
}

/// Does the same in a window of any width, for a command that exits with `status`.
fn browse_in(width: u32, status: i32, arguments: &[&str], scenario: &str) -> Value {
    let folder = folder();
    let page = folder.path().join("page.html");
    let output = report(arguments, &page);
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    play(&page, width, scenario)
}

#[test]
fn clicks_show_journeys_steps_and_lines() {
    let scenario = "
        const seen = { verdict: text('#verdict'), axis: text('#time-label'), path: panels() };
        seen.red = [redPixels()];
        await click('#show-path');
        seen.red.push(redPixels());
        await clickChunk('input', 3, 0);
        seen.forward = panels();
        await clickChunk('output', 0, 0);
        seen.backward = panels();
        await click('.line.moves:nth-child(11)');
        seen.line = panels();
        await click('#picture .flow text');
        seen.pair = panels();
        await mouse(['pointermove'], '#timeline', await stepPoint(2, 5));
        seen.hover = [text('#tooltip'), text('.line.hovered .number')];
        await click('#timeline', await stepPoint(2, 1));
        seen.step = panels();
        await click('#clear');
        return { ...seen, cleared: panels() };";
    let seen = browse(&["allreduce_ring"], scenario);
    assert!(seen["verdict"].as_str().unwrap().contains("correct allreduce on 4 ranks"));
    assert!(seen["axis"].as_str().unwrap().contains("simulated, not measured"));

    // One chunk's way twice around the ring: seven steps and six hops.
    let ranks = [2, 3, 0, 1, 2, 3, 0].iter().enumerate();
    let path: Vec<_> = ranks.map(|(at, rank)| format!("rank {rank}, lane 0, step {at}")).collect();
    assert_eq!(seen["path"]["steps"], json!(path));
    assert!(seen["path"]["summary"].as_str().unwrap().starts_with("7 steps, from 0.000 to "));
    assert_eq!(seen["path"]["arrows"], json!(["6", "6", "6", "6"]));
    assert!(seen["red"][0].as_u64().unwrap() > 500 && seen["red"][1] == 0, "{}", seen["red"]);

    // Chunk 0 is reduced from rank 1 on to rank 0, which then shares it.
    let ranks_of = |name: &str| -> String {
        let steps = seen[name]["steps"].as_array().unwrap();
        steps.iter().map(|step| &step.as_str().unwrap()[5..6]).collect()
    };
    assert_eq!(seen["forward"]["title"], "Where input[3][0] goes");
    assert_eq!(ranks_of("forward"), "30123");
    assert_eq!(seen["forward"]["lines"], json!(["7", "10"]));
    assert_eq!(seen["forward"]["origins"][4], "allreduce_ring.coll:10");
    assert_eq!(seen["backward"]["title"], "What made output[0][0]");
    assert_eq!(ranks_of("backward"), "1230");
    // The last move also sends the sum on, but that is no part of making this chunk.
    assert_eq!(seen["backward"]["arrows"], json!(["1", "1", "1"]));

    assert_eq!(seen["forward"]["origins"][1], "allreduce_ring.coll:7 and 10");
    assert_eq!(seen["line"]["lines"], json!(["10"]));
    assert_eq!(seen["line"]["arrows"], json!(["3", "3", "3", "3"]));
    assert_eq!(seen["pair"]["title"], "From rank 0 to rank 1");
    assert_eq!(ranks_of("pair"), "000000");
    assert!(seen["hover"][0].as_str().unwrap().starts_with("rank 2, lane 0, step 5\n"));
    assert_eq!(seen["hover"][1], "10");
    assert_eq!(seen["step"]["title"], "Step: rank 2, lane 0, step 1");
    assert_eq!(seen["step"]["lines"], json!(["7"]));
    assert_eq!(seen["cleared"], seen["path"]);
}

#[test]
fn packets_order_steps_without_any_wait() {
    let arguments = ["allreduce_direct", "--protocol", "packets"];
    let path = browse(&arguments, "return panels()");
    assert!(path["summary"].as_str().unwrap().starts_with("3 steps, from 0.000 to "), "{path}");
}

#[test]
fn a_composed_algorithm_shows_its_files_and_its_network() {
    let scenario = "
        await clickChunk('output', 2, 3);
        const far = texts('#picture .flow.far:not(.dim)').length;
        return { files: texts('#source h3'), machine: text('#machine'), far, ...panels() };";
    let arguments = ["allreduce_hierarchical", "--ranks", "8", "--nodes", "2"];
    let seen = browse(&arguments, scenario);
    assert_eq!(seen["files"][0], "allreduce_hierarchical.coll");
    assert!(seen["files"].as_array().unwrap().contains(&json!("reduce_scatter_direct.coll")));
    assert_eq!(
        (&seen["machine"], &seen["far"]),
        (&json!("2 domains, all pairs linked"), &json!(2))
    );
    let routes = seen["routes"].to_string();
    assert!((0..8).all(|rank| routes.contains(&format!("input[{rank}][3]"))), "{routes}");
}

#[test]
fn a_ring_of_256_ranks_is_small_and_can_be_explored() {
    let scenario = "
        const seen = { bytes: text('#data').length, path: panels() };
        const before = await stepPoint(100, 300);
        await mouse(['wheel'], '#timeline', before, { deltaY: -900 });
        const zoomed = await stepPoint(101, 301);
        await mouse(['pointerdown'], '#timeline', zoomed);
        const left = [zoomed[0] - 80, zoomed[1]];
        await mouse(['pointermove', 'pointerup', 'click'], '#timeline', left);
        seen.dragged = Math.round((await stepPoint(101, 301))[0] - zoomed[0]);
        seen.afterDrag = text('#details-title');
        await click('#timeline', await stepPoint(101, 301));
        seen.step = text('#details-title');
        const { buffer, rank, chunk } = document.querySelector('#follow').elements;
        [buffer.value, rank.value, chunk.value] = ['output', 254, 255];
        await click('#follow button');
        return { ...seen, journey: panels() };";
    let seen = browse(&["allreduce_ring", "--ranks", "256"], scenario);
    assert!(seen["bytes"].as_u64().unwrap() < 2 << 20);
    assert!(seen["path"]["summary"].as_str().unwrap().starts_with("511 steps"));
    assert_eq!(seen["path"]["traffic"], "256 pairs with 510 chunks each");
    assert_eq!((&seen["dragged"], &seen["afterDrag"]), (&json!(-80), &json!("Critical path")));
    assert_eq!(seen["step"], "Step: rank 101, lane 0, step 301");
    let summary = seen["journey"]["summary"].as_str().unwrap();
    assert!(summary.starts_with("511 moves, with 510 chunks sent"), "{summary}");
}

#[test]
fn each_line_is_credited_with_its_own_transfers() {
    let ring = |line| format!("allreduce_ring.coll:{line}");
    for flags in ["", " --protocol packets", " --buffers registered --direction pull"] {
        let arguments = format!("allreduce_ring --ranks 4{flags}");
        let sent = browse(&arguments.split(' ').collect_vec(), "return sentByLine()");
        assert_eq!(sent, json!({ ring(5): 0, ring(7): 12, ring(10): 12 }), "{flags}");
    }
}

#[test]
fn a_line_that_calls_an_algorithm_selects_its_phase() {
    let scenario = "
        const phases = [];
        for (const line of document.querySelectorAll('#source > :first-child .moves')) {
            line.click();
            const [near, far] = [':not(.far)', '.far'].map((kind) => `.flow${kind}:not(.dim)`);
            const files = texts('#source > :has(.lit) h3').slice(1);
            phases.push([line.lastChild.textContent, texts(near).length, texts(far).length, files]);
        }
        return phases;";
    let phases = browse(&["allreduce_hierarchical", "--topology", "dgx-h100:2"], scenario);
    // Each of 16 ranks sends two chunks to each of 7 neighbours, and two chunks along its rail.
    let expected = json!([
        ["224", 112, 0, ["reduce_scatter_direct.coll"]],
        ["32", 0, 16, ["allreduce_ring.coll"]],
        ["224", 112, 0, ["allgather_direct.coll"]],
    ]);
    assert_eq!(phases, expected);
}

#[test]
fn the_answers_are_those_of_the_simulator() {
    let scenario = "
        const { lanes, steps } = await import('schedule');
        const { setFocus, stepFocus } = await import('focus');
        setFocus(stepFocus(lanes.firstStep[lanes.rank.indexOf(0)] + 1));
        const own = (times) => times.slice(0, lanes.firstStep[lanes.rank.indexOf(1)]);
        return {
            answers: text('#answers'), step: text('#details-summary'),
            starts: own(steps.start), ends: own(steps.end),
        };";
    for flags in ["allreduce_ring --size 1MiB", "allreduce --size 300MiB --topology dgx-h100:4"] {
        let seen = browse(&flags.split(' ').collect_vec(), scenario);
        let call = json(&format!("sim {flags} --steps"));
        let figure = |value: &Value| value.as_f64().unwrap();
        let [machine, link] = ["machine", "busiest_link"].map(|it| call[it].as_str().unwrap());
        let expected = format!(
            "{:.2} µs for {} on {machine}, simulated. Busiest link: {link}, {:.1}% of the time.",
            figure(&call["time_us"]),
            bytesize::ByteSize(call["bytes"].as_u64().unwrap()),
            100.0 * figure(&call["busiest_link_busy"]),
        );
        assert!(seen["answers"].as_str().unwrap().trim().starts_with(&expected), "{seen}");
        let steps = call["steps"].as_array().unwrap().iter().filter(|step| step["rank"] == 0);
        let times =
            |field| steps.clone().map(|it| (figure(&it[field]) * 1e3).round() as u64).collect_vec();
        let (starts, ends) = (times("start_us"), times("end_us"));
        let duration = format!("Takes {:.3} µs", (ends[1] - starts[1]) as f64 / 1e3);
        assert_eq!((&seen["starts"], &seen["ends"]), (&json!(starts), &json!(ends)));
        assert!(seen["step"].as_str().unwrap().starts_with(&duration), "{seen}");
    }
}

#[test]
fn tab_goes_through_the_whole_page_and_shortcuts_are_left_alone() {
    let scenario = "
        const [panels, cancelled] = [[], []];
        addEventListener('keydown', (event) => event.defaultPrevented && cancelled.push(event.key));
        for (await press('Tab'); document.activeElement !== document.body; await press('Tab')) {
            if (panels.push(document.activeElement.closest('section').id) > 99) break;
            await press('Control+c', 'Control+f');
        }
        return { panels, cancelled };";
    let seen = browse(&["allreduce_ring"], scenario);
    let panels = seen["panels"].as_array().unwrap().iter().map(|it| it.as_str().unwrap());
    let expected = ["timeline", "source", "chunks", "topology", "details"];
    assert_eq!(panels.dedup().collect_vec(), expected.map(|name| format!("{name}-panel")));
    assert_eq!(seen["cancelled"], json!([]));
}

#[test]
fn every_panel_works_by_keyboard() {
    let scenario = "
        const titles = [];
        const use = async (selector, ...keys) => {
            await tabTo(selector);
            await press(...keys);
            titles.push(text('#details-title'));
        };
        await use('#go-to input', '5', 'Enter');
        await use('#timeline', 'ArrowRight', 'ArrowUp');
        await use('.line', 'ArrowDown', ' ');
        await use('#input', 'ArrowDown', 'ArrowRight', 'ArrowRight', 'Enter');
        await use('#output', 'ArrowUp', 'Enter');
        await use('#picture', 'ArrowRight', 'ArrowRight');
        await use('#clear', 'Enter');
        await use('#details a', 'Enter');
        return titles;";
    let expected = [
        "Moves of rank 5",
        "Step: rank 4, lane 0, step 1",
        "Moves of allreduce_ring.coll:7",
        "Where input[1][2] goes",
        "What made output[0][0]",
        "From rank 1 to rank 2",
        "Critical path",
    ];
    let seen = browse(&["allreduce_ring", "--ranks", "8"], scenario);
    assert_eq!(seen.as_array().unwrap()[..7], expected.map(Value::from));
    assert!(seen[7].as_str().unwrap().starts_with("Step: rank"), "{seen}");
}

#[test]
fn lists_expand_and_a_narrow_window_keeps_the_source_beside_the_timeline() {
    let scenario = "
        const [timeline, source] = ['#timeline-panel', '#source-panel']
            .map((selector) => document.querySelector(selector).getBoundingClientRect());
        const isBeside = timeline.top === source.top && source.right <= innerWidth;
        await click('.line.moves');
        const button = [...document.querySelectorAll('.expand')].find((it) => /^4 more/.test(it.textContent));
        const list = button.parentElement;
        button.click();
        return { isBeside, list: list.textContent };";
    let seen = browse_in(700, 0, &["allreduce_direct", "--ranks", "8"], scenario);
    assert_eq!(seen["isBeside"], true);
    assert_eq!(seen["list"].as_str().unwrap().matches("][").count(), 8, "{seen}");
}

#[test]
fn a_wrong_program_opens_on_its_wrong_chunk() {
    let scenario = "return { verdict: text('#verdict'), fault: text('#fault'), ...panels() }";
    let seen = browse_in(1440, 1, &["tests/programs/wrong/forgotten_step.coll"], scenario);
    assert!(seen["verdict"].as_str().unwrap().starts_with("✗ A wrong alltoall on 4 ranks"));
    assert!(seen["fault"].as_str().unwrap().contains("line 6: t[1][3] = t[0][3], when d = 1"));
    assert_eq!(seen["title"], "What made output[0][1]");
    assert!(seen["lines"].as_array().unwrap().contains(&json!("6")), "{seen}");
}

const MARKUP: &str = r#"<!-- "a" 'b' <img src=x onerror=throw(1)> &amp; {{data}} é"#;

const READ_NAMES: &str = "
    await clickChunk('input', 0, 0);
    return {
        name: text('h1'), file: text('#source h3'), code: texts('#source code'),
        origin: text('#details .origin'), machine: text('#machine'),
        links: texts('#picture .link').length, images: texts('img').length,
    };";

#[test]
fn a_programs_text_and_file_name_stay_text() {
    let (folder, file) = (folder(), format!("{MARKUP}.coll"));
    let comment = format!("# </script><script>throw 1</script>{MARKUP}");
    let program = "algorithm own: broadcast { output[all] = input[root] }";
    let path = folder.path().join(&file);
    fs::write(&path, format!("{comment}\r\n{program}\r\n")).unwrap();
    let seen = browse(&[path.to_str().unwrap()], READ_NAMES);
    assert_eq!(seen["code"], json!([comment, program]));
    assert_eq!((&seen["file"], &seen["origin"]), (&json!(file), &json!(format!("{file}:2"))));
    assert_eq!(seen["images"], 0);
}

#[test]
fn a_stored_schedule_needs_no_source_and_its_names_stay_text() {
    let (folder, name) = (folder(), format!("</title></script>{MARKUP}"));
    let stored = fs::read_to_string("tests/stored/schedule-1.ron").unwrap();
    let mut schedule = hocket_plan::Schedule::from_ron(&stored).unwrap();
    let link = |(a, b)| (hocket::Rank(a), hocket::Rank(b));
    schedule.links = hocket_plan::Links::Only([(0, 1), (1, 2), (2, 0)].map(link).into());
    schedule.name = name.clone();
    schedule.origins.iter_mut().for_each(|origin| origin.file = name.clone());
    let path = folder.path().join("stored.ron");
    fs::write(&path, schedule.to_ron()).unwrap();
    let seen = browse(&[path.to_str().unwrap()], READ_NAMES);
    assert_eq!((&seen["name"], &seen["file"]), (&json!(name), &json!(name)));
    assert_eq!(seen["code"].as_array().unwrap().len(), schedule.origins.iter().unique().count());
    assert_eq!((&seen["machine"], &seen["links"]), (&json!("1 domain, 3 links"), &json!(3)));
    assert_eq!(seen["images"], 0);
}

#[test]
fn a_refusal_leaves_the_old_page() {
    let folder = folder();
    let (page, long) = (folder.path().join("page.html"), folder.path().join("long.coll"));
    fs::write(&page, "old").unwrap();
    let program = "algorithm own: broadcast { output[all] = input[root] }";
    fs::write(&long, "#\n".repeat(50_000) + program).unwrap();
    let cases: [(&[&str], _, _); 3] = [
        (&["allreduce_ring", "--ranks", "4096"], 2, "at most 512 ranks, not 4096"),
        (&[long.to_str().unwrap()], 2, "at most 50000 lines of source, not 50001"),
        (&["tests/programs/wrong/assignments.coll"], 1, "rank 4 is out of range"),
    ];
    for (arguments, status, cause) in cases {
        let output = report(arguments, &page);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(status) && message.contains(cause), "{output:?}");
        assert_eq!(fs::read_to_string(&page).unwrap(), "old");
    }
}
