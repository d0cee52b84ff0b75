//! HTTP requests and replies as fully buffered values, so that every handler is synchronous.

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Method};
use axum::response::Response;
use reqwest::Url;
use serde_json::{Value, json};

pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Request {
    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn get_query_parameter(&self, name: &str) -> Option<String> {
        get_form_field(self.url.query()?.as_bytes(), name)
    }
}

pub fn get_form_field(form: &[u8], name: &str) -> Option<String> {
    form_urlencoded::parse(form).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// The API rule that the request violated, if any. A correct client never sends such a request.
    pub violation: Option<String>,
}

/// The result of a handler. An error reply is the `Err` variant, so that `?` returns it early.
pub type HandlerResult<T = Reply> = Result<T, Reply>;

impl Reply {
    pub fn empty(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: Vec::new(), violation: None }
    }

    pub fn json(status: u16, body: Value) -> Self {
        Self { body: body.to_string().into_bytes(), ..Self::empty(status) }
            .with_header("content-type", "application/json; charset=utf-8")
    }

    pub fn error(status: u16, message: &str) -> Self {
        Self::json(status, json!({ "message": message, "status": status.to_string() }))
    }

    pub fn not_found() -> Self {
        Self::error(404, "Not Found")
    }

    /// Returns an HTML error, because errors from GitHub's gateway are not JSON.
    pub fn server_error(status: u16) -> Self {
        Self { body: b"<html>Server Error</html>".to_vec(), ..Self::empty(status) }
            .with_header("content-type", "text/html")
    }

    pub fn violation(status: u16, reason: &str) -> Self {
        Self { violation: Some(reason.to_owned()), ..Self::error(status, reason) }
    }

    pub fn with_header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.push((name.to_owned(), value.to_string()));
        self
    }

    pub fn into_response(self) -> Response {
        let mut response = Response::builder().status(self.status);
        for (name, value) in self.headers {
            response = response.header(name, value);
        }
        response.body(Body::from(self.body)).expect("a valid status and headers")
    }
}

/// Rejects the request with 422 and records `rule` as a violation, unless `is_satisfied` is true.
pub fn enforce_rule(is_satisfied: bool, rule: &str) -> HandlerResult<()> {
    if is_satisfied { Ok(()) } else { Err(Reply::violation(422, rule)) }
}

/// Returns the content of a JSON string, or an empty string for any other value.
pub fn get_string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns the items of a JSON array, or an empty slice for any other value.
pub fn get_array(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Merges two JSON objects. Fields of `overrides` take precedence.
pub fn merge_objects(mut object: Value, overrides: Value) -> Value {
    for (name, value) in overrides.as_object().expect("a JSON object") {
        object[name] = value.clone();
    }
    object
}
