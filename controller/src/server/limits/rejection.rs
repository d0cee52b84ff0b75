//! The reasons for which the request limiter rejects a request.

use std::num::NonZeroU32;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::MAX_HEADER_BYTES;

#[derive(Debug, thiserror::Error)]
#[error("too many requests: the limit for one {caller_kind} is {requests_per_second} per second")]
pub struct RateLimitError {
    pub caller_kind: &'static str,
    pub requests_per_second: NonZeroU32,
}

#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error(transparent)]
    RateLimit(#[from] RateLimitError),
    #[error("the request headers are limited to {MAX_HEADER_BYTES} bytes")]
    HeadersTooLarge,
    #[error("the request body is limited to {max_bytes} bytes")]
    BodyTooLarge { max_bytes: usize },
    #[error("the request body was interrupted")]
    BodyInterrupted,
    #[error("the request body was not received within limits.body-timeout")]
    BodyTimeout,
    #[error("too many concurrent requests with large bodies")]
    BufferFull,
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let status = match self {
            Self::RateLimit(_) | Self::BufferFull => StatusCode::TOO_MANY_REQUESTS,
            Self::HeadersTooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::BodyTooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Self::BodyInterrupted => StatusCode::BAD_REQUEST,
            Self::BodyTimeout => StatusCode::REQUEST_TIMEOUT,
        };
        let retry_header =
            (status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
        (status, retry_header, Json(json!({ "message": self.to_string() }))).into_response()
    }
}
