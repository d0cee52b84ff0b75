//! Counts requests by route and status code, and rejected requests by reason.

use std::net::IpAddr;
use std::sync::LazyLock;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use super::{Label, create_counter_family};

/// Label value for a path that matches no route, because a client can send arbitrary paths.
const UNKNOWN_ROUTE: &str = "other";

#[derive(Clone, Copy)]
pub enum RejectionReason {
    Unauthenticated,
    Forbidden,
    RateLimit,
    SizeLimit,
    Timeout,
    ConnectionLimit,
}

impl RejectionReason {
    const ALL: [Self; 6] = [
        Self::Unauthenticated,
        Self::Forbidden,
        Self::RateLimit,
        Self::SizeLimit,
        Self::Timeout,
        Self::ConnectionLimit,
    ];

    /// Returns the documented value of the `reason` label.
    fn as_str(self) -> &'static str {
        match self {
            Self::Unauthenticated => "unauthenticated",
            Self::Forbidden => "forbidden",
            Self::RateLimit => "rate",
            Self::SizeLimit => "size",
            Self::Timeout => "slowness",
            Self::ConnectionLimit => "crowding",
        }
    }
}

/// The status code names from the gRPC specification, indexed by code.
const GRPC_CODE_NAMES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

type LabelPair = [(&'static str, &'static str); 2];
type RequestLabels = (LabelPair, [(&'static str, u16); 1]);

static HTTP_REQUESTS: LazyLock<Family<RequestLabels, Counter>> = LazyLock::new(Family::default);
static GRPC_REQUESTS: LazyLock<Family<LabelPair, Counter>> = LazyLock::new(Family::default);
static REJECTIONS: LazyLock<Family<Label, Counter>> = LazyLock::new(|| {
    create_counter_family("reason", RejectionReason::ALL.map(RejectionReason::as_str))
});

pub fn register_metrics(registry: &mut Registry) {
    registry.register("http_requests", "HTTP requests", HTTP_REQUESTS.clone());
    registry.register(
        "grpc_requests",
        "gRPC calls, by the status in their response headers",
        GRPC_REQUESTS.clone(),
    );
    registry.register("refusals", "Rejected requests and connections", REJECTIONS.clone());
}

/// Counts an HTTP request. `route` is the method and the path pattern of the matching route.
pub fn count_http_request(route: Option<(&'static str, &'static str)>, status: u16) {
    let (method, path) = route.unwrap_or((UNKNOWN_ROUTE, UNKNOWN_ROUTE));
    HTTP_REQUESTS.get_or_create(&([("method", method), ("route", path)], [("code", status)])).inc();
}

/// Counts a call of the RPC `name`. `code` is the numeric gRPC status code.
pub fn count_grpc_request(name: Option<&'static str>, code: i32) {
    let code_name = usize::try_from(code).ok().and_then(|index| GRPC_CODE_NAMES.get(index));
    let labels =
        [("rpc", name.unwrap_or(UNKNOWN_ROUTE)), ("code", *code_name.unwrap_or(&"UNKNOWN"))];
    GRPC_REQUESTS.get_or_create(&labels).inc();
}

pub fn count_rejection(reason: RejectionReason) {
    REJECTIONS.get_or_create(&[("reason", reason.as_str())]).inc();
}

/// Counts a rejection and logs it at debug level only, because any client can cause an unlimited
/// number of them. `route` is a path pattern or an RPC name.
pub fn record_rejection(reason: RejectionReason, route: Option<&str>, address: Option<IpAddr>) {
    count_rejection(reason);
    let (route, reason) = (route.unwrap_or(UNKNOWN_ROUTE), reason.as_str());
    let address = address.map(tracing::field::display);
    tracing::debug!(route, reason, address, "request refused");
}
