//! Middleware that applies rate and size limits to every request before its body is read.
//!
//! Whether the caller has a valid token determines the rate limit and the maximum body size. Each
//! route performs its own authorization.

use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};

use super::body::BodyReader;
use super::rate::{HashedRateLimiter, get_network_prefix};
use super::rejection::{RateLimitError, Rejection};
use super::token_cache::TokenCache;
use super::{Limits, MAX_HEADER_BYTES, Peer};
use crate::api::grpc::{self, RpcCredential};
use crate::api::web::{self, Access, Route};
use crate::api::{ApiError, request_metrics};
use crate::auth::Authenticator;
use crate::storage::Storage;

const MAX_BODY_BYTES: usize = 2 << 20;
const MAX_ANONYMOUS_BODY_BYTES: usize = 16 << 10;
/// Estimated memory use of a pending request, although HTTP/2 can encode one in a few bytes.
const REQUEST_OVERHEAD_BYTES: usize = 4 << 10;

pub struct RequestLimiter {
    /// Provides the keys that verify job tokens and session cookies.
    storage: Arc<Storage>,
    token_cache: TokenCache,
    token_limiter: HashedRateLimiter,
    address_limiter: HashedRateLimiter,
    body_reader: BodyReader,
}

async fn limit_request(
    State((limiter, route)): State<(Arc<RequestLimiter>, Option<&'static Route>)>,
    Extension(peer): Extension<Arc<Peer>>,
    request: Request,
    next: Next,
) -> Response {
    peer.record_received_bytes(REQUEST_OVERHEAD_BYTES);
    let path = request.uri().path();
    if grpc::is_rpc_path(path) {
        let rpc_name = grpc::get_rpc_name(path);
        let response = limiter.handle_rpc(&peer, request, next).await;
        request_metrics::record_grpc_response(rpc_name, &response, peer.address);
        response
    } else {
        let response = limiter.handle_http(&peer, route, request, next).await.into_response();
        request_metrics::record_http_response(route, response.status(), peer.address);
        response
    }
}

impl RequestLimiter {
    pub fn new(limits: &Limits, storage: Arc<Storage>, authenticator: Authenticator) -> Arc<Self> {
        Arc::new(Self {
            storage,
            token_cache: TokenCache::new(authenticator),
            token_limiter: HashedRateLimiter::new(limits.token_rate),
            address_limiter: HashedRateLimiter::new(limits.address_rate),
            body_reader: BodyReader::new(limits.body_timeout),
        })
    }

    /// Adds the middleware to `router`. `route` is `None` for the gRPC services and for unknown
    /// paths.
    pub fn wrap_router(self: &Arc<Self>, router: Router, route: Option<&'static Route>) -> Router {
        let middleware = from_fn_with_state((self.clone(), route), limit_request);
        router.layer(DefaultBodyLimit::disable()).layer(middleware)
    }

    async fn handle_rpc(&self, peer: &Peer, request: Request, next: Next) -> Response {
        let (parts, body) = request.into_parts();
        let caller = self.identify_rpc_caller(&parts).await;
        if let Err(error) = self.check_caller_rate_limit(peer, caller.as_deref().ok(), None) {
            return grpc::build_rate_limit_response(error.to_string());
        }
        match caller {
            Ok(_) => next.run(Request::from_parts(parts, body)).await,
            Err(error) => grpc::build_error_response(error),
        }
    }

    /// Returns the caller's rate limit key.
    async fn identify_rpc_caller(&self, parts: &Parts) -> Result<String, ApiError> {
        match RpcCredential::from_request(parts, &self.storage.keys)? {
            RpcCredential::Job(key) => Ok(key.to_string()),
            RpcCredential::TokenDigest(digest) => self.token_cache.verify_token(digest).await,
        }
    }

    async fn handle_http(
        &self,
        peer: &Peer,
        route: Option<&Route>,
        request: Request,
        next: Next,
    ) -> Result<Response, Rejection> {
        let (parts, body) = request.into_parts();
        let caller = match web::get_credential_digest(&parts, &self.storage.keys) {
            Some(digest) => self.token_cache.verify_token(digest).await.ok(),
            None => None,
        };
        // Behind a proxy all clients share one address, so each public route has a separate limit,
        // and overloading one does not block the others.
        let public_path =
            route.filter(|route| route.access.allows_anonymous()).map(|route| route.path);
        // A request whose credential only the handler can verify gets the higher limit. It counts
        // toward the address limit only if the handler rejects it.
        let is_verification_deferred =
            caller.is_none() && route.is_some_and(|route| route.access == Access::HandlerVerified);
        if is_verification_deferred {
            check_rate_limit(&self.token_limiter, peer, |address| (address, public_path), "route")?;
        } else {
            self.check_caller_rate_limit(peer, caller.as_deref(), public_path)?;
        }

        check_header_size(&parts.headers)?;
        let default_max_bytes =
            if caller.is_some() { MAX_BODY_BYTES } else { MAX_ANONYMOUS_BODY_BYTES };
        let max_bytes = route.and_then(|route| route.max_bytes).unwrap_or(default_max_bytes);
        let (body, _buffer_permit) = match parts.method {
            Method::GET | Method::HEAD => (body, None),
            _ => self.body_reader.read(body, max_bytes).await?,
        };
        let response = next.run(Request::from_parts(parts, body)).await;
        if is_verification_deferred && response.status().is_client_error() {
            self.check_caller_rate_limit(peer, None, public_path)?;
        }
        Ok(response)
    }

    /// Counts the request toward the rate limit of the authenticated `caller`, or of the peer's
    /// address if there is none. A valid token is exempt from the address limit, which other
    /// clients may have exhausted.
    fn check_caller_rate_limit(
        &self,
        peer: &Peer,
        caller: Option<&str>,
        public_path: Option<&str>,
    ) -> Result<(), RateLimitError> {
        match caller {
            Some(caller) => {
                peer.mark_authenticated();
                check_rate_limit(&self.token_limiter, peer, |_| caller, "token")
            }
            None => check_rate_limit(
                &self.address_limiter,
                peer,
                |address| (address, public_path),
                "address without a valid token",
            ),
        }
    }
}

/// Counts a request toward the bucket that `build_key` selects for the peer's network. A peer on a
/// Unix socket is not limited.
fn check_rate_limit<K: Hash>(
    limiter: &HashedRateLimiter,
    peer: &Peer,
    build_key: impl FnOnce(IpAddr) -> K,
    caller_kind: &'static str,
) -> Result<(), RateLimitError> {
    match peer.address {
        Some(address) if !limiter.try_acquire(build_key(get_network_prefix(address))) => {
            Err(RateLimitError { caller_kind, requests_per_second: limiter.requests_per_second })
        }
        _ => Ok(()),
    }
}

/// Rejects `headers` that exceed `MAX_HEADER_BYTES`. The HTTP/1 read buffer has the same limit, but
/// a single read can exceed it.
fn check_header_size(headers: &HeaderMap) -> Result<(), Rejection> {
    let sizes = headers.iter().map(|(name, value)| name.as_str().len() + value.len());
    if sizes.sum::<usize>() > MAX_HEADER_BYTES { Err(Rejection::HeadersTooLarge) } else { Ok(()) }
}
