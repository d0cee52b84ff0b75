//! Tests interrupted uploads and uploads to a full disk.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use super::{assert_data_intact, start_populated_cluster};
use crate::support::{Cluster, Sandbox, SmallDisk, WORKFLOW, wait_until};

const MB: u64 = 1_000_000;

fn build_upload_workflow(megabytes: u64) -> String {
    format!(
        "on: push
jobs:
  build:
    runs-on: self-hosted
    steps:
      - run: head -c {megabytes}000000 /dev/urandom | tee large > $SANDBOX/large
      - uses: actions/upload-artifact@v4
        with: {{name: large, path: large, compression-level: 0}}
"
    )
}

/// A TCP proxy that counts the bytes from runners to the controller, and stops forwarding while
/// `sent_bytes` is at least `max_bytes`.
#[derive(Default)]
struct ThrottlingProxy {
    sent_bytes: AtomicU64,
    max_bytes: AtomicU64,
}

impl ThrottlingProxy {
    /// Starts forwarding connections to the controller at `url`, and returns the proxy's URL.
    fn start(self: Arc<Self>, url: &str) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (local_address, target) = (listener.local_addr().unwrap(), url.replace("http://", ""));
        thread::spawn(move || {
            for runner in listener.incoming().flatten() {
                let (proxy, Ok(controller)) = (self.clone(), TcpStream::connect(&target)) else {
                    continue;
                };
                let (mut source, mut destination) =
                    (controller.try_clone().unwrap(), runner.try_clone().unwrap());
                thread::spawn(move || {
                    (
                        std::io::copy(&mut source, &mut destination),
                        destination.shutdown(Shutdown::Both),
                    )
                });
                thread::spawn(move || proxy.forward_bytes(runner, controller));
            }
        });
        format!("http://{local_address}")
    }

    fn forward_bytes(&self, mut runner: TcpStream, mut controller: TcpStream) {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = runner.read(&mut buffer) {
            wait_until("the proxy's byte limit is raised", || {
                self.sent_bytes.load(SeqCst) < self.max_bytes.load(SeqCst)
            });
            self.sent_bytes.fetch_add(length as u64, SeqCst);
            if controller.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
    }
}

#[test]
fn interrupted_upload_is_not_listed_and_resumes_at_its_offset() {
    let mut cluster = Cluster::start(Sandbox::new(&build_upload_workflow(60)), "");
    let proxy =
        Arc::new(ThrottlingProxy { max_bytes: (45 * MB).into(), ..ThrottlingProxy::default() });
    let _runner = cluster.start_runner("one", "", &["--url", &proxy.clone().start(&cluster.url)]);
    let run_id = cluster.submit_run(&[]);
    wait_until("45 MB of the artifact are sent", || proxy.sent_bytes.load(SeqCst) >= 45 * MB);
    assert_eq!(cluster.get_report(&run_id)["jobs"][0]["artifacts"], serde_json::json!([]));

    cluster.restart_controller();
    proxy.max_bytes.store(u64::MAX, SeqCst);

    assert_eq!(
        cluster.wait_for_run(&run_id)["conclusion"],
        "success",
        "{}",
        cluster.get_logs(&run_id)
    );
    assert!(proxy.sent_bytes.load(SeqCst) < 75 * MB, "{:?} bytes were sent", proxy.sent_bytes);
    cluster.run_client(&["artifacts", &run_id, "--output", "../fetched"]).assert_success();
    cluster
        .sandbox
        .run_shell("cmp ../large ../fetched/large/large; test -z \"$(ls ../data/owners/serve)\"");
}

#[test]
fn full_controller_disk_fails_upload_with_reason_and_keeps_data_intact() {
    let mut cluster = start_populated_cluster("");
    cluster.kill_controller();
    cluster.sandbox.run_shell("mv ../data ../moved");
    let Some(_disk) = SmallDisk::mount(cluster.sandbox.get_path("data"), 16) else { return };
    cluster.sandbox.run_shell("cp -a ../moved/{gridci.db*,secret.key,tls,blobs} ../data");
    cluster.restart_controller();
    let runner = cluster.start_runner("large", "", &["--data-dir", "../large-host"]);
    cluster.sandbox.write_file(&format!("repo/{WORKFLOW}"), build_upload_workflow(30));

    cluster
        .submit_and_wait(&[])
        .assert_exit_code(1)
        .assert_stderr_contains(&["the controller's disk is full"]);

    drop(runner);
    assert_data_intact(&cluster);
}
