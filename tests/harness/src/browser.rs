//! Headless Chromium, driven by its DevTools protocol over a pipe.

use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader},
    process::{Child, ChildStdout, Command},
    time::timeout,
};

use crate::{until, wait::PATIENCE};

/// The last four keep it from calling home.
const FLAGS: &str = "--headless --disable-gpu --no-first-run --remote-debugging-pipe --window-size=1280,900 \
                     --disable-quic --disable-background-networking --disable-component-update --disable-sync";

pub struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    session: Option<String>,
    calls: u64,
    /// Exceptions, refusals by the content security policy, and failed loads.
    pub errors: Vec<Value>,
    /// What the page said when it was last searched in vain.
    last_text: Value,
    _profile: TempDir,
}

impl Browser {
    /// Needs `chromium` on `PATH`, or `$CHROMIUM_BIN`.
    pub async fn open(url: &str) -> Self {
        let profile = TempDir::new().unwrap();
        // It takes the protocol on descriptors 3 and 4.
        let mut process = Command::new("sh")
            .args(["-c", r#"exec "${CHROMIUM_BIN:-chromium}" "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#, "sh"])
            .args(FLAGS.split_whitespace())
            .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Self {
            process,
            replies,
            session: None,
            calls: 0,
            errors: Vec::new(),
            last_text: Value::Null,
            _profile: profile,
        };

        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"})).await;
        let session =
            browser.call("Target.attachToTarget", json!({"targetId": tab["targetId"], "flatten": true})).await;
        browser.session = session["sessionId"].as_str().map(String::from);
        browser.call("Runtime.enable", json!({})).await;
        browser.call("Log.enable", json!({})).await;
        browser.call("Page.navigate", json!({"url": url})).await;
        browser
    }

    pub async fn call(&mut self, method: &str, params: Value) -> Value {
        const MISSING: &str = "Chromium did not start: put it on PATH, or set CHROMIUM_BIN";
        self.calls += 1;
        let mut call = json!({"id": self.calls, "method": method, "params": params});
        if let Some(session) = &self.session {
            call["sessionId"] = json!(session);
        }
        self.process.stdin.as_mut().unwrap().write_all(format!("{call}\0").as_bytes()).await.expect(MISSING);
        loop {
            let mut bytes = Vec::new();
            timeout(*PATIENCE, self.replies.read_until(0, &mut bytes)).await.unwrap().unwrap();
            let message: Value = serde_json::from_slice(bytes.strip_suffix(b"\0").expect(MISSING)).unwrap();
            if message["id"] == self.calls {
                return message.get("result").unwrap_or_else(|| panic!("{method}: {message}")).clone();
            }
            if message["method"] == "Runtime.exceptionThrown" || message["params"]["entry"]["level"] == "error" {
                self.errors.push(message);
            }
        }
    }

    pub async fn evaluate(&mut self, script: &str) -> Value {
        let result = self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true})).await;
        assert!(result.get("exceptionDetails").is_none(), "{script}: {result}");
        result["result"]["value"].clone()
    }

    /// The text of each visible element that matches.
    pub async fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        let script = format!("{all}.filter((node) => node.checkVisibility()).map((node) => node.textContent)");
        let texts: Vec<String> = serde_json::from_value(self.evaluate(&script).await).unwrap();
        if texts.is_empty() {
            self.last_text = self.evaluate("document.body?.innerText.slice(0, 2000)").await;
        }
        texts
    }

    pub async fn shows(&mut self, selector: &str, count: usize) {
        until(&format!("{count} of {selector}"), async || self.texts(selector).await.len() == count).await;
    }

    /// Waits until a visible element that matches has `text` in it.
    pub async fn says(&mut self, selector: &str, text: &str) {
        let what = format!("{selector} to say {text:?}");
        until(&what, async || self.texts(selector).await.iter().any(|shown| shown.contains(text))).await;
    }

    /// Waits until `script` gives true.
    pub async fn finds(&mut self, script: &str) {
        until(script, async || self.evaluate(script).await == true).await;
    }

    pub async fn resize(&mut self, width: u32) {
        let window = json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", window).await;
    }

    pub async fn click(&mut self, selector: &str) {
        self.evaluate(&format!("document.querySelector({}).click()", json!(selector))).await;
    }

    pub async fn type_in(&mut self, selector: &str, text: &str) {
        self.evaluate(&format!("document.querySelector({}).focus()", json!(selector))).await;
        self.call("Input.insertText", json!({"text": text})).await;
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the page ---\n{}\n{:?}", self.last_text, self.errors);
        }
    }
}
