//! Counts responses by route and status, and classifies the rejections among them.

use std::net::IpAddr;

use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::Response;
use tonic::Code;

use super::web::Route;
use crate::metrics::{self, RejectionReason};

pub fn record_http_response(
    route: Option<&'static Route>,
    status: StatusCode,
    address: Option<IpAddr>,
) {
    let labels = route.map(|route| (route.method.as_str(), route.path));
    metrics::count_http_request(labels, status.as_u16());
    let reason = match status {
        StatusCode::UNAUTHORIZED => RejectionReason::Unauthenticated,
        StatusCode::FORBIDDEN => RejectionReason::Forbidden,
        StatusCode::TOO_MANY_REQUESTS => RejectionReason::RateLimit,
        StatusCode::PAYLOAD_TOO_LARGE | StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE => {
            RejectionReason::SizeLimit
        }
        StatusCode::REQUEST_TIMEOUT => RejectionReason::Timeout,
        _ => return,
    };
    metrics::record_rejection(reason, route.map(|route| route.path), address);
}

/// Records a gRPC `response`. A call that fails before its first message has its status in the
/// response headers.
pub fn record_grpc_response(
    rpc_name: Option<&'static str>,
    response: &Response,
    address: Option<IpAddr>,
) {
    let headers = response.headers();
    let code =
        headers.get("grpc-status").map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    metrics::count_grpc_request(rpc_name, code.into());
    let reason = match code {
        Code::Unauthenticated => RejectionReason::Unauthenticated,
        Code::PermissionDenied => RejectionReason::Forbidden,
        Code::Unavailable if headers.contains_key(RETRY_AFTER) => RejectionReason::RateLimit,
        Code::OutOfRange | Code::ResourceExhausted => RejectionReason::SizeLimit,
        _ => return,
    };
    metrics::record_rejection(reason, rpc_name, address);
}
