//! A real Kubernetes control plane on loopback: etcd, API server, controllers and scheduler.

use gridci_test_dependencies::find_free_ports;
use reqwest::Method;
use reqwest::blocking::Client;
use serde_json::{Value, json};

use crate::support::{Process, Sandbox, has_program, wait_until};

const TOKEN: &str = "test-admin";
const REQUIRED_PROGRAMS: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "openssl"];

pub struct ApiServer {
    _daemons: [Process; 4],
    client: Client,
    pub url: String,
    pub sandbox: Sandbox,
}

impl ApiServer {
    pub fn start() -> Option<Self> {
        let sandbox = REQUIRED_PROGRAMS.into_iter().all(has_program).then(|| Sandbox::new(""))?;
        let [port, etcd_endpoint, peer_port] = find_free_ports();
        let (url, etcd_endpoint) =
            (format!("https://127.0.0.1:{port}"), format!("http://127.0.0.1:{etcd_endpoint}"));
        sandbox.write_file("repo/tokens.csv", format!("{TOKEN},admin,admin,system:masters\n"));
        sandbox.run_shell("openssl ecparam -name prime256v1 -genkey -noout -out accounts.key");
        let config = json!({
            "clusters": [{ "name": "test", "cluster": { "server": url, "certificate-authority": "apiserver.crt" } }],
            "users": [{ "name": "admin", "user": { "token": TOKEN } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "admin" } }],
            "current-context": "test",
        });
        sandbox.write_file("repo/kubeconfig", config.to_string());
        let start_daemon = |program: &str, flags: &str| {
            sandbox.spawn_process(
                program,
                sandbox.build_command(program).args(flags.split_whitespace()),
            )
        };
        let etcd = start_daemon(
            "etcd",
            &format!(
                "--unsafe-no-fsync --listen-client-urls={etcd_endpoint} --advertise-client-urls={etcd_endpoint}
                --listen-peer-urls=http://127.0.0.1:{peer_port}"
            ),
        );
        let server = start_daemon(
            "kube-apiserver",
            &format!(
                "--etcd-servers={etcd_endpoint} --bind-address=127.0.0.1 --secure-port={port} --cert-dir=.
                --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
                --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-issuer={url}
                --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
                --service-cluster-ip-range=10.0.0.0/24 --disable-admission-plugins=TaintNodesByCondition"
            ),
        );
        sandbox.wait_for_text("kube-apiserver.err", "Serving securely");
        let root_certificates = reqwest::Certificate::from_pem_bundle(
            sandbox.read_file("repo/apiserver.crt").as_bytes(),
        );
        let client = Client::builder()
            .no_proxy()
            .tls_certs_only(root_certificates.unwrap())
            .build()
            .unwrap();
        wait_until("the API server is ready", || {
            let response = client.get(format!("{url}/readyz")).bearer_auth(TOKEN).send();
            response.is_ok_and(|response| response.status().is_success())
        });
        let common_flags = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0";
        let controller_flags = "--controllers=job,garbagecollector,serviceaccount,statefulset --flex-volume-plugin-dir=.";
        let manager =
            start_daemon("kube-controller-manager", &format!("{common_flags} {controller_flags}"));
        let daemons = [start_daemon("kube-scheduler", common_flags), manager, server, etcd];
        Some(Self { _daemons: daemons, client, url, sandbox })
    }

    #[track_caller]
    pub fn run_kubectl(&self, arguments: &str) -> String {
        self.sandbox
            .run_shell(&format!("kubectl --kubeconfig=kubeconfig --cache-dir=cache {arguments}"))
    }

    /// Sends a request to the API server. Returns the JSON response, or `Value::Null` for status
    /// 404.
    pub fn send_request(&self, method: Method, path: &str, body: Option<Value>) -> Value {
        let media_subtype = if method == Method::PATCH { "merge-patch+json" } else { "json" };
        let request =
            self.client.request(method, format!("{}/{path}", self.url)).bearer_auth(TOKEN);
        let request = request.header("content-type", format!("application/{media_subtype}"));
        let response =
            request.body(body.map(|body| body.to_string()).unwrap_or_default()).send().unwrap();
        let (status, text) = (response.status(), response.text().unwrap());
        assert!(status.is_success() || status == 404, "{path}: {text}");
        if status == 404 { Value::Null } else { serde_json::from_str(&text).unwrap() }
    }

    pub fn get_object(&self, path: &str) -> Value {
        self.send_request(Method::GET, path, None)
    }

    pub fn list_objects(&self, path: &str) -> Vec<Value> {
        self.get_object(path)["items"].as_array().unwrap().clone()
    }
}
