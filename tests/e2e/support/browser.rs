//! Controls Chromium through WebDriver.

use reqwest::Method;
use reqwest::blocking::Client;
use serde_json::{Value, json};

use super::{Process, Sandbox, wait_until};

pub struct Browser {
    session_url: String,
    client: Client,
    _driver: Process,
}

impl Browser {
    /// Starts a headless browser that saves downloads in the sandbox's `downloads` directory and
    /// cannot resolve host names.
    pub fn start(sandbox: &Sandbox) -> Self {
        let driver = sandbox
            .spawn_process("chromedriver", sandbox.build_command("chromedriver").arg("--port=0"));
        let port = sandbox.wait_for_value("chromedriver.out", "successfully on port ", '.');
        let mut browser = Self {
            session_url: format!("http://127.0.0.1:{port}/session"),
            client: Client::builder().no_proxy().build().unwrap(),
            _driver: driver,
        };
        let profile = format!("--user-data-dir={}", sandbox.get_path("profile").display());
        let arguments = [
            "--headless",
            "--no-sandbox",
            "--no-proxy-server",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1280,900",
            &profile,
        ];
        let options = json!({ "args": arguments, "prefs": { "download.default_directory": sandbox.get_path("downloads") } });
        let capabilities = json!({ "goog:chromeOptions": options, "goog:loggingPrefs": { "browser": "ALL", "performance": "ALL" } });
        let session =
            browser.send_command("", json!({ "capabilities": { "alwaysMatch": capabilities } }));
        browser.session_url +=
            &format!("/{}", session["sessionId"].as_str().unwrap_or_else(|| panic!("{session}")));
        browser
    }

    fn send_command(&self, path: &str, body: Value) -> Value {
        let response = self
            .client
            .request(Method::POST, format!("{}{path}", self.session_url))
            .body(body.to_string())
            .send()
            .unwrap();
        serde_json::from_str::<Value>(&response.text().unwrap()).unwrap()["value"].take()
    }

    pub fn open_url(&self, url: &str) {
        self.send_command("/url", json!({ "url": url }));
    }

    pub fn evaluate_script(&self, expression: &str) -> Value {
        self.send_command(
            "/execute/sync",
            json!({ "script": format!("return {expression}"), "args": [] }),
        )
    }

    /// Returns the rendered text of every element that matches `selector`.
    pub fn get_texts(&self, selector: &str) -> Vec<String> {
        serde_json::from_value(self.evaluate_script(&format!(
            "[...document.querySelectorAll({selector:?})].map(found => found.innerText)"
        )))
        .unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, text: &str) {
        wait_until(&format!("{selector} shows {text:?}"), || {
            self.get_texts(selector).iter().any(|rendered_text| rendered_text.contains(text))
        });
    }

    /// Performs `action` on the element that matches `selector`. Retries until it succeeds, because
    /// a live update may replace the element.
    #[track_caller]
    fn perform_action(&self, selector: &str, action: &str, body: Value) {
        wait_until(&format!("{selector} accepts the action {action}"), || {
            let element = self
                .send_command("/element", json!({ "using": "css selector", "value": selector }));
            let id = element
                .as_object()
                .filter(|element| element.len() == 1)
                .and_then(|element| element.values().next()?.as_str());
            id.is_some_and(|id| {
                self.send_command(&format!("/element/{id}/{action}"), body.clone()).is_null()
            })
        });
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.perform_action(selector, "click", json!({}));
    }

    /// Types `text` into the element that matches `selector`, and presses Enter.
    #[track_caller]
    pub fn enter_text(&self, selector: &str, text: &str) {
        self.perform_action(selector, "value", json!({ "text": format!("{text}\u{e007}") }));
    }

    /// Returns the console errors and the URLs of requests outside `origin` since the previous
    /// call.
    pub fn drain_errors(&self, origin: &str) -> Vec<String> {
        let read_log = |kind| {
            self.send_command("/se/log", json!({ "type": kind })).as_array().unwrap().clone()
        };
        let errors = read_log("browser")
            .into_iter()
            .filter(|entry| entry["level"] == "SEVERE")
            .map(|entry| entry["message"].to_string());
        let events = read_log("performance").into_iter().map(|entry| {
            serde_json::from_str::<Value>(entry["message"].as_str().unwrap()).unwrap()
        });
        let urls = events.filter_map(|event| {
            Some(event["message"]["params"]["request"]["url"].as_str()?.to_owned())
        });
        errors
            .chain(urls.filter(|url| url.starts_with("http") && !url.starts_with(origin)))
            .collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.client.delete(&self.session_url).send();
    }
}
