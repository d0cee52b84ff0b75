//! Tests the limits on request size, request rate and unauthenticated connections.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use gridci_proto::MAX_MESSAGE_BYTES;
use tonic::Code;

use super::rpc::RpcClient;
use super::{build_get_request, build_post_request, send_request};
use crate::support::{Cluster, Sandbox};

const LIST_RPC_PATH: &str = "/gridci.v1.Runs/List";
/// Exceeds the rate limiter's burst size plus the tokens that are refilled during the test on a
/// slow machine.
const MAX_REQUESTS: usize = 1000;

fn connect_tcp(cluster: &Cluster) -> TcpStream {
    let stream = TcpStream::connect(cluster.url.trim_start_matches("http://")).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    stream
}

/// Sends `request` and returns the response's status code, which may arrive before the request is
/// complete.
fn send_raw_request(cluster: &Cluster, request: &str) -> String {
    let (mut stream, mut status_line) = (connect_tcp(cluster), [0; 12]);
    let _ = stream.write_all(request.as_bytes());
    stream.read_exact(&mut status_line).unwrap();
    String::from_utf8_lossy(&status_line[9..]).into_owned()
}

#[test]
fn rate_limit_rejects_excess_requests_without_affecting_other_tokens() {
    let cluster = Cluster::start(Sandbox::new(""), "limits: {token-rate: 1, address-rate: 1}");
    let exceed_rate_limit = |path, token: &str| {
        let mut responses = (0..MAX_REQUESTS)
            .map(|_| build_get_request(&cluster, path).bearer_auth(token).send().unwrap());
        let accepted_count =
            responses.by_ref().take(10).filter(|response| response.status() != 429).count();
        let rejection = responses.find(|response| response.status() == 429).unwrap();
        assert_eq!(
            (accepted_count, rejection.headers()["retry-after"].as_bytes()),
            (10, &b"1"[..])
        );
        rejection.text().unwrap()
    };
    assert!(
        exceed_rate_limit("/api/runs", "wrong")
            .contains("address without a valid token is 1 per second")
    );
    assert_eq!(send_request(build_get_request(&cluster, "/healthz")).0, 200);
    assert!(
        exceed_rate_limit("/api/runs", &cluster.admin_token)
            .contains("for one token is 1 per second")
    );

    let rpc_client = RpcClient::connect(&cluster);
    for token in ["wrong", &cluster.admin_token] {
        let mut rejections = (0..MAX_REQUESTS)
            .filter_map(|_| rpc_client.call_rpc(LIST_RPC_PATH, Some(token), vec![vec![]]).err());
        let rejection = rejections.find(|status| status.code() == Code::Unavailable).unwrap();
        assert!(rejection.message().starts_with("too many requests"), "{rejection}");
    }

    let other_token = cluster.create_token(&["--role=admin"]);
    rpc_client.call_rpc(LIST_RPC_PATH, Some(&other_token), vec![vec![]]).unwrap();
}

#[test]
fn failed_sign_ins_do_not_block_valid_token() {
    let cluster = Cluster::start(Sandbox::new(""), "limits: {address-rate: 1}");
    let sign_in = |token: &str| {
        send_request(build_post_request(&cluster, "/sign-in", &format!("token={token}"))).0
    };
    assert!((0..MAX_REQUESTS).any(|_| sign_in("wrong") == 429));
    assert_eq!(sign_in(&cluster.admin_token), 303);
}

#[test]
fn rate_limited_job_loses_no_log_lines() {
    let script = "steps:\n- run: for n in $(seq 30); do echo line $n; sleep 0.05; done";
    let cluster = Cluster::start(Sandbox::with_job(script), "limits: {token-rate: 1}");
    let _runner = cluster.start_runner("host", "", &[]);
    cluster.submit_and_wait(&[]).assert_success();
    let (_, log) = send_request(
        build_get_request(&cluster, "/runs/1/jobs/1/log").bearer_auth(&cluster.admin_token),
    );
    assert!((1..=30).all(|n| log.matches(&format!("line {n}\n")).count() == 1), "{log}");
}

#[test]
fn oversized_or_slow_request_is_rejected() {
    let cluster = Cluster::start(Sandbox::new(""), "limits: {body-timeout: 200ms}");
    let token = format!("authorization: Bearer {}\r\n", cluster.admin_token);
    for (path, header, limit) in [
        ("/sign-in", "", 16 << 10),
        ("/dispatch", &token, 2 << 20),
        ("/github/webhook", "", 25 << 20),
    ] {
        let send_content_length = |bytes: usize| {
            let head = format!("POST {path} HTTP/1.1\r\n{header}content-length: {bytes}\r\n\r\n");
            send_raw_request(&cluster, &head)
        };
        assert_eq!(
            [send_content_length(limit), send_content_length(limit + 1)],
            ["408", "413"],
            "{path}"
        );
    }

    let cluster = Cluster::start(Sandbox::new(""), "");
    let chunk = format!("1000\r\n{}\r\n", "x".repeat(0x1000));
    let chunked_request =
        format!("POST /sign-in HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n{}", chunk.repeat(5));
    assert_eq!(send_raw_request(&cluster, &chunked_request), "413");
    let build_request_with_header =
        |bytes| format!("GET /healthz HTTP/1.1\r\nx: {}\r\n\r\n", "x".repeat(bytes));
    assert_eq!(send_raw_request(&cluster, &build_request_with_header(60 << 10)), "200");
    assert_eq!(send_raw_request(&cluster, &build_request_with_header(70 << 10)), "431");

    let message = vec![vec![0; MAX_MESSAGE_BYTES + 1]];
    let rejection = RpcClient::connect(&cluster)
        .call_rpc(LIST_RPC_PATH, Some(&cluster.admin_token), message)
        .unwrap_err();
    assert_eq!(rejection.code(), Code::OutOfRange, "{rejection}");
}

#[test]
fn idle_anonymous_connections_are_evicted_for_authenticated_clients() {
    let limits = "limits: {anonymous-connections: 4, anonymous-timeout: 1h}";
    let cluster = Cluster::start(Sandbox::with_job("steps: [run: 'true']"), limits);
    let _runner = cluster.start_runner("host", "", &[]);
    let idle_connections = Vec::from_iter((0..20).map(|_| connect_tcp(&cluster)));
    for mut stream in &idle_connections[..16] {
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    cluster.submit_and_wait(&[]).assert_success();
    assert!(!cluster.sandbox.read_file("controller.err").contains("runner disconnected"));
}

#[test]
fn anonymous_connection_is_closed_after_timeout() {
    let cluster = Cluster::start(Sandbox::new(""), "limits: {anonymous-timeout: 200ms}");
    for request in ["", "GET /healthz HTTP/1.1\r\n\r\n"] {
        let mut stream = connect_tcp(&cluster);
        stream.write_all(request.as_bytes()).unwrap();
        let read_result = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(
            matches!(read_result, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)),
            "{read_result:?}"
        );
    }
}

#[test]
fn invalid_limit_setting_is_rejected_with_its_name() {
    let sandbox = Sandbox::new("");
    for setting in ["token-rate: 0", "anonymous-connections: 0", "body-timeout: 0s", "rate: 1"] {
        let config = sandbox.write_file("controller.yml", format!("limits: {{{setting}}}"));
        let name = setting.split(':').next().unwrap();
        let mut serve_command =
            sandbox.build_gridci_command(&["serve", "--listen=127.0.0.1:0", "--config", &config]);
        assert_eq!(sandbox.spawn_process("serve", &mut serve_command).wait_for_exit(), Some(2));
        assert!(
            sandbox.read_file("serve.err").contains(name),
            "{}",
            sandbox.read_file("serve.err")
        );
    }
}
