//! Plays a scenario on a page in headless Chromium, through its DevTools protocol.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use hocket_testing::ignore;
use serde_json::{Value, json};

/// Chromium reads commands from descriptor 3 and answers on descriptor 4.
const START: &str = r#"exec timeout 300 chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#;

struct Browser {
    process: Child,
    answers: BufReader<ChildStdout>,
    session: Option<Value>,
    commands: u32,
}

/// Opens `page`, and returns what `scenario` gives. The scenario is the body of an async function,
/// and may use the helpers in `browser.js`. Any script error fails the test, and the test is
/// ignored if there is no Chromium.
pub fn play(page: &Path, width: u32, scenario: &str) -> Value {
    if !Command::new("chromium").arg("--version").output().is_ok_and(|it| it.status.success()) {
        ignore("there is no chromium");
    }
    let (html, helpers) = (std::fs::read_to_string(page).unwrap(), include_str!("browser.js"));
    std::fs::write(
        page,
        format!("{html}<script>{helpers}play(async () => {{{scenario}}})</script>"),
    )
    .unwrap();
    let mut browser = Browser::start(&page.with_file_name("profile"));
    let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
    let attach = json!({ "targetId": target["targetId"], "flatten": true });
    browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
    let size = json!({ "width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false });
    browser.call("Emulation.setDeviceMetricsOverride", size);
    browser.call("Emulation.setFocusEmulationEnabled", json!({ "enabled": true }));
    browser.call("Runtime.enable", json!({}));
    browser.call("Runtime.addBinding", json!({ "name": "tellTest" }));
    browser.send("Page.navigate", json!({ "url": format!("file://{}", page.display()) }));
    loop {
        let event = browser.receive();
        let Some(payload) = event["params"]["payload"].as_str() else { continue };
        let mut message: Value = serde_json::from_str(payload).unwrap();
        let Some(key_events) = message["keyEvents"].as_array() else {
            assert_eq!(message["errors"], json!([]));
            return message["result"].take();
        };
        for key_event in key_events {
            browser.call("Input.dispatchKeyEvent", key_event.clone());
        }
        browser.send("Runtime.evaluate", json!({ "expression": "resume()" }));
    }
}

impl Browser {
    fn start(profile: &Path) -> Self {
        let mut process = Command::new("sh")
            .args(["-c", START, "sh", "--headless", "--remote-debugging-pipe", "--disable-gpu"])
            .args(["--no-first-run", "--disable-background-networking", "--disable-quic"])
            .args(["--disable-component-update", "--disable-sync"])
            .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", profile.display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        Self { process, answers, session: None, commands: 0 }
    }

    fn send(&mut self, method: &str, params: Value) {
        self.commands += 1;
        let mut command = json!({ "id": self.commands, "method": method, "params": params });
        self.session.iter().for_each(|session| command["sessionId"] = session.clone());
        self.process.stdin.as_ref().unwrap().write_all(format!("{command}\0").as_bytes()).unwrap();
    }

    fn receive(&mut self) -> Value {
        let mut bytes = Vec::new();
        self.answers.read_until(0, &mut bytes).unwrap();
        assert_eq!(bytes.pop(), Some(0), "the browser ended before the scenario did");
        serde_json::from_slice(&bytes).unwrap()
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.send(method, params);
        loop {
            let mut answer = self.receive();
            if answer["id"] == self.commands {
                assert!(answer["error"].is_null(), "{method}: {answer}");
                return answer["result"].take();
            }
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Waiting closes the pipe, at which Chromium exits.
        self.process.wait().ok();
    }
}
