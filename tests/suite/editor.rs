//! `hocket lsp`, driven over its protocol, and the grammar for editors.

use std::io::BufReader;
use std::process::{Child, ChildStdout, Command, Stdio};

use itertools::Itertools;
use lsp_server::{Message, Notification, Request, Response};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::HOCKET;

/// An editor with one open file.
struct Editor {
    server: Child,
    replies: BufReader<ChildStdout>,
    folder: TempDir,
    text: String,
    version: i32,
}

impl Editor {
    fn start() -> Self {
        let folder = tempfile::Builder::new().prefix("a b").tempdir().unwrap();
        let mut command = Command::new(HOCKET);
        command.arg("lsp").env("HOCKET_CACHE", folder.path());
        let mut server = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(server.stdout.take().unwrap());
        let mut editor = Self { server, replies, folder, text: String::new(), version: 0 };
        let answer = editor.ask("initialize", json!({ "capabilities": {} })).unwrap();
        assert_eq!(answer["capabilities"]["hoverProvider"], true);
        editor.tell("initialized", json!({}));
        let own = json!({ "uri": editor.uri("own.coll"), "languageId": "coll", "version": 0, "text": "" });
        editor.tell("textDocument/didOpen", json!({ "textDocument": own }));
        editor
    }

    fn uri(&self, name: &str) -> String {
        format!("file://{}/{name}", self.folder.path().display()).replace(' ', "%20")
    }

    fn send(&mut self, message: impl Into<Message>) {
        message.into().write(self.server.stdin.as_mut().unwrap()).unwrap();
    }

    fn tell(&mut self, method: &str, params: Value) {
        self.send(Notification::new(method.into(), params));
    }

    /// Returns the result, or the error's code.
    fn ask(&mut self, method: &str, params: Value) -> Result<Value, i32> {
        self.send(Request::new(1.into(), method.into(), params));
        loop {
            if let Message::Response(Response { response_result, .. }) = self.receive() {
                return response_result.map_err(|error| error.code);
            }
        }
    }

    fn receive(&mut self) -> Message {
        Message::read(&mut self.replies).unwrap().expect("the server is still running")
    }

    fn type_in(&mut self, text: &str) {
        (self.text, self.version) = (text.into(), self.version + 1);
        let own = json!({ "uri": self.uri("own.coll"), "version": self.version });
        let change = json!({ "textDocument": own, "contentChanges": [{ "text": text }] });
        self.tell("textDocument/didChange", change);
    }

    /// Replaces the text, and returns the findings for it.
    fn findings(&mut self, text: &str) -> Vec<Value> {
        self.type_in(text);
        self.await_findings()
    }

    fn await_findings(&mut self) -> Vec<Value> {
        loop {
            if let Message::Notification(Notification { params, .. }) = self.receive()
                && params["version"] == self.version
            {
                return params["diagnostics"].as_array().unwrap().clone();
            }
        }
    }

    /// Asks about the position just after the first occurrence of `before`.
    fn ask_after(&mut self, method: &str, before: &str) -> Value {
        let start = &self.text[..self.text.find(before).unwrap() + before.len()];
        let character = start.rsplit('\n').next().unwrap().encode_utf16().count();
        let position = json!({ "line": start.matches('\n').count(), "character": character });
        let params =
            json!({ "textDocument": { "uri": self.uri("own.coll") }, "position": position });
        self.ask(&format!("textDocument/{method}"), params).unwrap()
    }

    fn completions_after(&mut self, before: &str) -> Vec<Value> {
        self.ask_after("completion", before).as_array().unwrap().clone()
    }

    fn stop(mut self) {
        self.ask("shutdown", Value::Null).unwrap();
        self.tell("exit", Value::Null);
        assert!(self.server.wait().unwrap().success());
    }
}

fn start_of(found: &Value) -> [u64; 2] {
    ["line", "character"].map(|field| found["range"]["start"][field].as_u64().unwrap())
}

fn message_of(finding: &Value) -> &str {
    finding["message"].as_str().unwrap()
}

#[test]
fn findings_follow_the_typing() {
    let mut editor = Editor::start();
    let wrong = include_str!("../programs/wrong/forgotten_step.coll");
    (0..wrong.len()).for_each(|typed| editor.type_in(&wrong[..typed]));
    let found = editor.findings(&wrong.replace('\n', "\r\n"));
    assert_eq!((found.len(), start_of(&found[0]), &found[0]["severity"]), (1, [5, 23], &json!(1)));
    assert!(message_of(&found[0]).starts_with("on 4 ranks, output[0][1] lacks rank 1's"));
    assert!(message_of(&found[0]).contains("help: put the loop at line 6 in `step"));
    assert_eq!(editor.findings(include_str!("../../examples/grid.coll")), [] as [Value; 0]);

    // Columns are counted in UTF-16 units.
    let found = editor.findings("algorithm own: allreduce { print(\"𝑥é\", rnaks) }");
    assert_eq!(start_of(&found[0]), [0, 40]);
    let only_even = "algorithm own: allreduce { for r in all { output[r ^ 1] = reduce(input) } }";
    assert!(message_of(&editor.findings(only_even)[0]).starts_with("on 3 ranks, rank 3 is out"));
    let found = editor.findings("algorithm own: allreduce { require ranks == 5, \"five\" }");
    assert_eq!((message_of(&found[0]), &found[0]["severity"]), ("not verified: five", &json!(3)));

    editor.tell(
        "textDocument/didClose",
        json!({ "textDocument": { "uri": editor.uri("own.coll") } }),
    );
    assert_eq!(editor.await_findings(), [] as [Value; 0]);
    editor.stop();
}

#[test]
fn an_error_in_an_import_is_shown_at_its_call() {
    let mut editor = Editor::start();
    let helper = editor.folder.path().join("helper.coll");
    std::fs::write(&helper, "fn fill() { output[9] = input[0] }").unwrap();
    let found = editor.findings("import \"helper.coll\"\nalgorithm own: allreduce { fill() }");
    assert_eq!(start_of(&found[0]), [1, 27]);
    assert_eq!(found[0]["relatedInformation"][0]["location"]["uri"], editor.uri("helper.coll"));
    assert_eq!(editor.ask_after("definition", "{ fi")["uri"], editor.uri("helper.coll"));
    std::fs::write(&helper, "fn fill() { output = reduce(input) }").unwrap();
    editor
        .tell("textDocument/didSave", json!({ "textDocument": { "uri": editor.uri("own.coll") } }));
    assert_eq!(editor.await_findings(), [] as [Value; 0]);
    editor.stop();
}

const PROGRAM: &str = "## The next rank.
fn after(r) { return (r + 1) % ranks }
algorithm own: allreduce {
    let r = missing
    for r in rotate(all, 1) { print(after(r)) }
    output[all] = allreduce_ring(input[r])
}";

#[test]
fn names_have_hovers_and_definitions() {
    let mut editor = Editor::start();
    editor.type_in(PROGRAM);
    let mut hover = |before| editor.ask_after("hover", before)["contents"]["value"].clone();
    assert_eq!(hover("print(af"), "fn after(r)\n\nThe next rank.");
    assert_eq!(hover("% ranks"), "The number of ranks.");
    assert_eq!(hover("own: all"), "Every rank gets the reduction of all inputs.");
    assert!(hover("in rot").as_str().unwrap().starts_with("`rotate(list, k)` starts"));
    assert_eq!(hover("= mis"), Value::Null);
    for (before, start) in [("print(af", [1, 3]), ("print(after(", [4, 8]), ("input[", [3, 8])] {
        assert_eq!(start_of(&editor.ask_after("definition", before)), start, "{before}");
    }
    let built_in = editor.ask_after("definition", "= allreduce_r");
    assert_eq!(built_in["uri"], editor.uri("library/allreduce_ring.coll"));
    let text = std::fs::read_to_string(editor.folder.path().join("library/allreduce_ring.coll"));
    let [line, column] = start_of(&built_in).map(|it| it as usize);
    assert!(text.unwrap().lines().nth(line).unwrap()[column..].starts_with("allreduce_ring"));
    editor.stop();
}

#[test]
fn completion_and_formatting_work_and_bad_requests_do_no_harm() {
    let mut editor = Editor::start();
    editor.type_in(
        "collective mine: input[1] -> output[1] { let partner = 1; output[par\nalgorithm own: ",
    );
    let mut labels = |before| {
        editor.completions_after(before).iter().map(|it| it["label"].clone()).collect_vec()
    };
    let (in_body, in_header) = (labels("output[par"), labels("own: "));
    for name in ["partner", "allgather_ring", "powers_of_two", "rails", "scratch"] {
        assert!(in_body.contains(&json!(name)) && !in_header.contains(&json!(name)), "{name}");
    }
    assert!(!in_body.contains(&json!("par")));
    assert!(in_header.contains(&json!("mine")) && in_header.contains(&json!("alltoall")));

    let document = json!({ "uri": editor.uri("own.coll") });
    let params =
        json!({ "textDocument": document, "options": { "tabSize": 4, "insertSpaces": true } });
    assert_eq!(editor.ask("textDocument/formatting", params.clone()), Ok(Value::Null));
    editor.type_in("let  A=1");
    assert_eq!(editor.ask("textDocument/formatting", params).unwrap()[0]["newText"], "let A = 1\n");

    let far = json!({ "textDocument": document, "position": { "line": u32::MAX, "character": 9 } });
    assert!(editor.ask("textDocument/completion", far).is_ok());
    assert_eq!(editor.ask("textDocument/hover", json!({})), Err(-32602));
    assert_eq!(editor.ask("textDocument/rename", json!({})), Err(-32601));
    editor.tell("textDocument/didChange", json!(7));
    editor.stop();
}

#[test]
fn the_grammar_for_editors_has_the_words_of_the_language() {
    let grammar: Value =
        serde_json::from_str(include_str!("../../editors/vscode/coll.tmLanguage.json")).unwrap();
    let patterns =
        grammar["patterns"].as_array().unwrap().iter().map(|it| it["match"].as_str().unwrap());
    let lists = patterns.filter_map(|it| it.strip_prefix("\\b(")?.split(')').next());
    let coloured = lists.flat_map(|list| list.split('|')).sorted().dedup().collect_vec();

    let mut editor = Editor::start();
    editor.type_in("algorithm all: \n ");
    let known = [editor.completions_after(": "), editor.completions_after("\n ")].concat();
    let standard = known.iter().filter(|it| it["detail"].is_null());
    assert_eq!(
        coloured,
        standard.map(|it| it["label"].as_str().unwrap()).sorted().dedup().collect_vec()
    );
    editor.stop();

    let parser =
        include_str!("../../dsl/src/grammar.pest").lines().filter(|it| !it.starts_with("//"));
    let quoted = parser.flat_map(|line| line.split('"').skip(1).step_by(2));
    for word in quoted.filter(|it| it.len() > 1 && it.chars().all(char::is_lowercase)) {
        assert!(coloured.contains(&word), "{word}");
    }
}
