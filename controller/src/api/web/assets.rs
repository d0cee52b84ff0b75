//! The script and the style sheet of the pages, and the response headers that restrict a page to
//! them.

use std::sync::LazyLock;

use axum::http::{HeaderValue, header};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};

/// Inlined in every page, so that a saved page works offline.
pub const SCRIPT: &str =
    concat!(include_str!("../../../assets/page.js"), include_str!("../../../assets/log.js"));
pub const STYLE: &str = include_str!("../../../assets/style.css");

/// The content security policy: allows only `SCRIPT` to run, and blocks resources from other
/// origins.
static CONTENT_SECURITY_POLICY: LazyLock<String> = LazyLock::new(|| {
    let digest = BASE64_STANDARD
        .encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, SCRIPT.as_bytes()));
    format!(
        "default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    )
});

pub async fn add_security_headers(mut response: Response) -> Response {
    let policy = HeaderValue::from_str(&CONTENT_SECURITY_POLICY);
    response.headers_mut().extend([
        (
            header::CONTENT_SECURITY_POLICY,
            policy.unwrap_or(HeaderValue::from_static("default-src 'none'")),
        ),
        (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
        (header::REFERRER_POLICY, HeaderValue::from_static("same-origin")),
    ]);
    response
}
