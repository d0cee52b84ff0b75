//! The thread that serves HTTP and sends webhooks.

use std::net::TcpListener;
use std::thread::JoinHandle;

use axum::extract::State;
use axum::response::Response;
use tokio::sync::{mpsc, oneshot};

use crate::clock::Clock;
use crate::http::{HandlerResult, Reply, Request};
use crate::state::{ServerState, SharedState};
use crate::{app, rest, sign_in, smart_http, webhooks};

pub struct Server {
    pub url: String,
    shutdown_handle: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    pub fn start(clock: Clock) -> (Self, SharedState) {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free loopback port");
        listener.set_nonblocking(true).expect("the socket supports non-blocking mode");
        let url = format!("http://{}", listener.local_addr().expect("a bound address"));
        let (outbox, outbox_receiver) = mpsc::unbounded_channel();
        let state = SharedState::new(ServerState::new(url.clone(), clock, outbox));
        let (stop_sender, stop_receiver) = oneshot::channel();
        let server_state = state.clone();
        let thread = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.expect("a runtime").block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).expect("a listener");
                tokio::spawn(webhooks::run_delivery_loop(server_state.clone(), outbox_receiver));
                let router = axum::Router::new().fallback(handle_request).with_state(server_state);
                tokio::spawn(axum::serve(listener, router).into_future());
                stop_receiver.await.ok();
            });
        });
        (Self { url, shutdown_handle: Some((stop_sender, thread)) }, state)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop_sender, thread)) = self.shutdown_handle.take() {
            drop(stop_sender);
            thread.join().ok();
        }
    }
}

async fn handle_request(
    State(state): State<SharedState>,
    request: axum::extract::Request,
) -> Response {
    let (head, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else {
        return Reply::error(400, "The body was truncated").into_response();
    };
    let handler_task = tokio::task::spawn_blocking(move || {
        let url = format!("{}{}", state.lock().url, head.uri).parse();
        let Ok(url) = url else { return Reply::not_found() };
        let request = Request { method: head.method, url, headers: head.headers, body };
        let reply = route_request(&state, &request).unwrap_or_else(|error_reply| error_reply);
        if let Some(reason) = &reply.violation {
            state.lock().violations.push(format!("{} {}: {reason}", request.method, head.uri));
        }
        reply
    });
    handler_task.await.unwrap_or_else(|_| Reply::server_error(500)).into_response()
}

fn route_request(state: &SharedState, request: &Request) -> HandlerResult {
    if let Some(path) = request.url.path().strip_prefix("/api/v3") {
        return rest::handle_request(&mut state.lock(), request, path);
    }
    match request.url.path().split('/').skip(1).collect::<Vec<_>>()[..] {
        ["settings", "apps", "new"] | ["organizations", _, "settings", "apps", "new"] => {
            app::submit_manifest(&mut state.lock(), request)
        }
        ["login", "oauth", "authorize"] => sign_in::authorize_user(&mut state.lock(), request),
        ["login", "oauth", "access_token"] => sign_in::exchange_code(&mut state.lock(), request),
        [owner, name, ref endpoint_segments @ ..] => {
            let repo = format!("{owner}/{}", name.strip_suffix(".git").unwrap_or(name));
            smart_http::handle_request(state, request, &repo, &endpoint_segments.join("/"))
        }
        _ => Err(Reply::not_found()),
    }
}
