use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::{find_free_ports, has_program, start_server};

const ACCESS_KEY_ID: &str = "gridci-test-key";
const SECRET_ACCESS_KEY: &str = "gridci-test-secret";

/// A private S3 server (SeaweedFS) with one bucket. It stops when it is dropped.
pub struct S3 {
    server: Child,
    endpoint: String,
    _directory: TempDir,
}

impl S3 {
    pub const URL: &str = "s3://gridci/site";

    /// Starts a server on loopback. Returns `None` if SeaweedFS or curl is not installed.
    pub fn start() -> Option<Self> {
        Self::start_on_host("127.0.0.1")
    }

    /// Starts a server on `host`, which must be a local address, such as that of a test's network
    /// bridge.
    pub fn start_on_host(host: &str) -> Option<Self> {
        let directory =
            (has_program("weed") && has_program("curl")).then(tempfile::tempdir)?.unwrap();
        let mut server_command = Command::new("weed");
        server_command
            .current_dir(&directory)
            .env("AWS_ACCESS_KEY_ID", ACCESS_KEY_ID)
            .env("AWS_SECRET_ACCESS_KEY", SECRET_ACCESS_KEY);
        server_command
            .args(["server", "-dir=.", "-s3", "-master.telemetry=false", "-s3.port.iceberg=0"])
            .args(["-master.volumeSizeLimitMB=1000", "-volume.max=100", "-volume.minFreeSpace=0"])
            .args([
                "-master.peers=none",
                "-filer.localSocket=filer.sock",
                "-s3.localSocket=s3.sock",
            ])
            .args([format!("-ip={host}"), format!("-ip.bind={host}")]);
        let ports = find_free_ports::<8>();
        for (component, ports) in ["s3", "master", "volume", "filer"].iter().zip(ports.chunks(2)) {
            server_command.arg(format!("-{component}.port={}", ports[0]));
            server_command.arg(format!("-{component}.port.grpc={}", ports[1]));
        }
        let endpoint = format!("http://{host}:{}", ports[0]);
        let send_put = |path: &str| {
            let mut curl = Command::new("curl");
            curl.args(["-sf", "--noproxy", "*", "-XPUT", "--aws-sigv4", "aws:amz:us-east-1:s3"])
                .args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--max-time", "20"])
                .args([
                    "--user",
                    &format!("{ACCESS_KEY_ID}:{SECRET_ACCESS_KEY}"),
                    &format!("{endpoint}/{path}"),
                ]);
            curl.stdout(Stdio::null()).status().unwrap().success()
        };
        let server = start_server(&mut server_command, &directory.path().join("log"), || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            send_put("gridci")
        });
        Some(Self { server, endpoint, _directory: directory })
    }

    /// Returns the environment variables for a client. The explicit keys prevent it from querying a
    /// cloud metadata service for credentials.
    pub fn get_env_vars(&self) -> [(&'static str, &str); 5] {
        [
            ("AWS_ENDPOINT_URL", &self.endpoint),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_REGION", "us-east-1"),
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY_ID),
            ("AWS_SECRET_ACCESS_KEY", SECRET_ACCESS_KEY),
        ]
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
