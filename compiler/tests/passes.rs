//! Runs the text tests of the compiler's passes, which are the files in `tests/passes`.
//!
//! A test is an ordinary program. Its header names a pass and describes the target, and its lines
//! that start with `#>` hold the program as it is printed after that pass:
//!
//! ```text
//! # pass: fusion
//! # target: ranks=3 buffers=registered
//! # A sentence that says what the test shows.
//! algorithm ...
//!
//! #>   graph of ...
//! #> - a line that the pass removed
//! #> + a line that the pass added
//! ```
//!
//! Where the pass before leaves the program in the same form, `-` and `+` mark what this pass
//! changed. A line `# expect: unchanged` in the header demands that the pass changes nothing, even
//! when the expectations are regenerated. Every program must also compile and pass the verifier.
//!
//! `SNAPSHOTS=overwrite cargo test -p hocket-compiler --test passes` regenerates the `#>` lines.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hocket_compiler::{Pass, compile, print_after};
use hocket_dsl::{Program, Request};
use hocket_plan::{Kind, NicReach, Partition, Rank, Registered, Target, Wire, Wiring, verify};
use itertools::Itertools;
use similar::TextDiff;
use snapbox::{Assert, Data};
use strum::VariantArray;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const EXPECTATION: &str = "#>";

#[test]
fn each_pass_prints_what_its_files_expect() {
    let failure = |path: PathBuf| Some(format!("{}: {}", path.display(), run(&path).err()?));
    let failures = files().filter_map(failure).join("\n\n");
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn every_pass_has_a_file_in_which_it_acts() {
    let texts = files().map(|path| std::fs::read_to_string(path).unwrap()).collect_vec();
    for pass in Pass::VARIANTS.iter().map(Pass::to_string) {
        let acts = |text| header(text, "pass") == Some(&pass) && header(text, "expect").is_none();
        assert!(texts.iter().map(String::as_str).any(acts), "no file tests the pass {pass}");
    }
}

fn files() -> impl Iterator<Item = PathBuf> {
    let paths = std::fs::read_dir("tests/passes").unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "coll")).sorted()
}

fn run(path: &Path) -> Result<()> {
    let text = std::fs::read_to_string(path)?;
    let source = text.lines().filter(|line| !line.starts_with(EXPECTATION)).join("\n");
    let pass = header(&source, "pass").ok_or("the header names no pass")?;
    let pass: Pass = pass.parse().map_err(|_| format!("there is no pass `{pass}`"))?;
    // One short name for all files keeps the printed source lines short.
    let program = Program::default().with_text(Path::new("test.coll"), &source);
    let algorithm = program.and_then(|it| Arc::new(it).main()).map_err(|it| it.to_string())?;
    let target = target(header(&source, "target").unwrap_or_default(), algorithm.kind())?;
    let trace = algorithm.expand(&target, &Request::default()).map_err(|it| it.to_string())?;

    let print = |&pass: &Pass| print_after(pass, trace.clone(), &target);
    let after = print(&pass);
    let before = Pass::VARIANTS.iter().take_while(|&&earlier| earlier != pass).last().map(print);
    let must_act = match header(&source, "expect") {
        None => true,
        Some("unchanged") => false,
        Some(other) => return Err(format!("`{other}` is not a value of `expect`").into()),
    };
    if must_act == (before.as_ref() == Some(&after)) {
        let fault = if must_act { "changed nothing" } else { "must change nothing, but did" };
        return Err(format!("the pass {fault}:\n{}", expectation(before, &after)).into());
    }
    verify(compile(trace, &target))?;

    let actual = format!("{}\n\n{}", source.trim_end(), expectation(before, &after));
    let expected = Data::read_from(path, None).raw();
    Ok(Assert::new().action_env("SNAPSHOTS").try_eq(None, actual.into(), expected)?)
}

/// Returns the value of the line `# key: value` in the comments at the top of a file.
fn header<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut lines = text.lines().map_while(|line| line.strip_prefix("# "));
    lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(": "))
}

/// Formats the `#>` lines. Two texts are in the same form if they have the same heading.
fn expectation(before: Option<String>, after: &str) -> String {
    let before = before.filter(|before| before.lines().next() == after.lines().next());
    let diff = TextDiff::from_lines(before.as_deref().unwrap_or(after), after);
    let lines = diff.iter_all_changes();
    lines.map(|line| format!("{EXPECTATION} {} {}", line.tag(), line.value())).collect()
}

/// Parses settings such as `ranks=4 nodes=2`. The default is [`Target::new`] with two ranks.
fn target(settings: &str, kind: Option<Kind>) -> Result<Target> {
    let mut target = Target::new(2);
    for setting in settings.split_whitespace() {
        match setting.split_once('=').unwrap_or_default() {
            ("ranks", count) => target.ranks = count.parse()?,
            ("nodes", count) => target = target.on_nodes(count.parse()?)?,
            ("lanes", count) => target.lanes = count.parse()?,
            ("in_place", truth) => target.in_place = truth.parse()?,
            ("pipelined", truth) => target.is_pipelined = truth.parse()?,
            ("protocol", name) => target.protocol = name.parse()?,
            ("direction", name) => target.direction = Some(name.parse()?),
            ("buffers", "registered") => target.registered = Registered::all_of(kind),
            ("nic_reach", "windows") => target.nic_reach = NicReach::Windows,
            ("links", pairs) => target.wiring = Some(Arc::new(wiring(pairs, target.ranks)?)),
            _ => return Err(format!("`{setting}` is not a setting of the target").into()),
        }
    }
    target.check()?;
    Ok(target)
}

/// Parses links such as `0-1,1-2`, each of which works in both directions.
fn wiring(pairs: &str, ranks: u32) -> Result<Wiring> {
    let mut wires = vec![Vec::new(); ranks as usize];
    for pair in pairs.split(',') {
        let (a, b) = pair.split_once('-').ok_or("a link is written as `0-1`")?;
        let (a, b) = (Rank(a.parse()?), Rank(b.parse()?));
        wires[a.index()].push(Wire { to: b, rate: 1 });
        wires[b.index()].push(Wire { to: a, rate: 1 });
    }
    Ok(Wiring::new(wires, Partition::default()))
}
