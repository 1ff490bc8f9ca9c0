//! `hocket fmt` keeps every comment and the meaning, and is stable.

use std::path::Path;

use hocket::{Algorithm, Target};
use hocket_engine::authoring;
use itertools::Itertools;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::command_line::hocket;

const MESSY: &str = "\u{feff}\r\n\r\n# top\r\nlet  N=2;\n\n\n## Doc.\nalgorithm a ( w=N among[ 1,2 ] ) :allreduce( chunks=w )
{

\tlet x = [ - 1 , ( 2 ) ,   # one
  # two
3 ][ 1 .. ]   ;  let y=x[0]+
 1;;
require not(y<0),
\"a # b ;\"
if y>0 and
true{ scratch s [1] }
else{
# inside
}
for ( i , r ) in enumerate(0 .. ranks){on r :output[r]=reduce (input);

}

}   # end";

const TIDY: &str = "# top
let N = 2

## Doc.
algorithm a(w = N among [1, 2]): allreduce(chunks = w)
{
    let x = [-1, (2),  # one
        # two
        3][1..]; let y = x[0] +
        1
    require not (y < 0),
        \"a # b ;\"
    if y > 0 and
        true { scratch s[1] }
    else {
        # inside
    }
    for (i, r) in enumerate(0..ranks) { on r: output[r] = reduce(input)
    }
}  # end
";

fn format(text: &str) -> Option<String> {
    authoring::format(Path::new("own.coll"), text).ok()
}

/// The program's assignments, without their line numbers.
fn meaning(text: &str) -> Option<String> {
    let algorithm = Algorithm::parse("own.coll", text).ok()?;
    let trace = algorithm.print_trace(&Target::new(4).on_nodes(2).unwrap()).ok()?;
    Some(trace.lines().map(|line| line.split('#').next().unwrap()).join("\n") + &algorithm.doc())
}

fn comments(text: &str) -> Vec<&str> {
    text.lines().filter_map(|line| Some(line[line.find('#')?..].trim_end())).collect()
}

#[test]
fn a_messy_program_becomes_tidy() {
    assert_eq!(format(MESSY).unwrap(), TIDY);
    assert_eq!(format(TIDY).unwrap(), TIDY);
    assert_eq!(meaning(MESSY).unwrap(), meaning(TIDY).unwrap());
    assert_eq!((format("").unwrap(), format(" # a").unwrap()), ("".into(), "# a\n".into()));
}

#[test]
fn the_library_is_formatted() {
    for (name, text) in hocket_algorithms::files() {
        assert_eq!(format(text).unwrap(), text, "{name}");
    }
}

#[test]
fn random_layouts_keep_their_comments_and_their_meaning() {
    let programs = hocket_algorithms::files().map(|(_, text)| text).chain([TIDY]).collect_vec();
    let (mut random, mut compared) = (SmallRng::seed_from_u64(0), 0);
    for round in 0..3000 {
        let mut text = programs.choose(&mut random).unwrap().to_string();
        for _ in 0..random.random_range(1..5) {
            let gaps = text.match_indices([' ', '\n', '(', ']', '.']).map(|it| it.0).collect_vec();
            let insertions = [" ", "\t", "\n", "\n\n\n", ";", &format!(" # {round}; {{\n")];
            text.insert_str(
                *gaps.choose(&mut random).unwrap(),
                insertions.choose(&mut random).unwrap(),
            );
        }
        let Some(tidy) = format(&text) else { continue };
        assert_eq!(format(&tidy).as_ref(), Some(&tidy), "{text}");
        assert_eq!(comments(&tidy), comments(&text));
        let before = meaning(&text);
        assert_eq!(meaning(&tidy), before, "{text}");
        compared += usize::from(before.is_some());
    }
    assert!(compared > 300, "{compared}");
}

#[test]
fn the_command_changes_files_only_if_all_parse() {
    let folder = tempfile::tempdir().unwrap();
    let [messy, broken] = ["messy.coll", "broken.coll"].map(|name| folder.path().join(name));
    std::fs::write(&messy, MESSY).unwrap();
    std::fs::write(&broken, "algorithm {").unwrap();
    let status = |flags: &str| hocket(&format!("fmt {}{flags}", messy.display())).status.code();
    assert_eq!([status(&format!(" {}", broken.display())), status(" --check")], [Some(2), Some(1)]);
    assert_eq!(std::fs::read_to_string(&messy).unwrap(), MESSY);
    assert_eq!([status(""), status(" --check")], [Some(0), Some(0)]);
    assert_eq!(std::fs::read_to_string(&messy).unwrap(), TIDY);

    std::fs::write(&messy, TIDY.replace('\n', "\r\n")).unwrap();
    let mut command = std::process::Command::new(crate::support::HOCKET);
    let output = command.args(["fmt", "-"]).stdin(std::fs::File::open(&messy).unwrap()).output();
    assert_eq!(output.unwrap().stdout, TIDY.as_bytes());
}
