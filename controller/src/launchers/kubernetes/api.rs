//! A minimal Kubernetes API client for one namespace.

use std::path::{Path, PathBuf};

use http::header::CONTENT_TYPE;
use http::{Method, StatusCode};
use serde_json::Value;

use super::{Settings, get_str};
use crate::launchers::backend::BACKEND_TIMEOUT;
use crate::launchers::error::{BackendError, InvalidSetting, TokenFileError};
use crate::storage::tls::read_certificate_chain;

const SERVICE_ACCOUNT_DIRECTORY: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub struct ApiClient {
    client: reqwest::Client,
    server: String,
    namespace: String,
    token_file: PathBuf,
}

fn get_in_cluster_url() -> Option<String> {
    let host = std::env::var("KUBERNETES_SERVICE_HOST").ok()?;
    let port = std::env::var("KUBERNETES_SERVICE_PORT").ok()?;
    Some(if host.contains(':') {
        format!("https://[{host}]:{port}")
    } else {
        format!("https://{host}:{port}")
    })
}

/// Builds an HTTP client that trusts only `ca_file`, or the system's roots if it is `None`.
fn build_http_client(ca_file: Option<&Path>) -> Result<reqwest::Client, InvalidSetting> {
    let to_client_error = |error: reqwest::Error| InvalidSetting::HttpClient(error.into());
    let mut builder = reqwest::Client::builder().timeout(BACKEND_TIMEOUT).user_agent("gridci");
    if let Some(ca_file) = ca_file {
        let chain = read_certificate_chain(ca_file)
            .map_err(|error| InvalidSetting::CaFile(error.into()))?;
        let roots = chain.iter().map(|certificate| reqwest::Certificate::from_der(certificate));
        let roots: Vec<_> = roots.collect::<Result<_, _>>().map_err(to_client_error)?;
        builder = builder.tls_certs_only(roots);
    }
    builder.build().map_err(to_client_error)
}

impl ApiClient {
    pub fn open(settings: &Settings) -> Result<Self, InvalidSetting> {
        let server = settings.server.clone().or_else(get_in_cluster_url);
        let server = server.ok_or(InvalidSetting::MissingServer)?;
        if !server.starts_with("https://") {
            return Err(InvalidSetting::InsecureServer);
        }
        let get_in_cluster_path = |file| {
            settings.server.is_none().then(|| PathBuf::from(SERVICE_ACCOUNT_DIRECTORY).join(file))
        };
        let token_file = settings.token_file.clone().or(get_in_cluster_path("token"));
        let token_file = token_file.ok_or(InvalidSetting::MissingTokenFile)?;
        if let Err(cause) = std::fs::read_to_string(&token_file) {
            return Err(TokenFileError { path: token_file, cause }.into());
        }
        let ca_file = settings.ca_file.clone().or(get_in_cluster_path("ca.crt"));
        Ok(Self {
            client: build_http_client(ca_file.as_deref())?,
            server: server.trim_end_matches('/').into(),
            namespace: settings.namespace.clone(),
            token_file,
        })
    }

    /// Sends a request and returns the JSON response. `path_suffix` is appended to the collection's
    /// path.
    pub async fn send_request(
        &self,
        method: Method,
        (group, kind): (&str, &str),
        path_suffix: &str,
        body: Option<Value>,
    ) -> Result<Value, BackendError> {
        // Reads the token for every request, because the kubelet rotates it.
        let token = tokio::fs::read_to_string(&self.token_file)
            .await
            .map_err(|cause| TokenFileError { path: self.token_file.clone(), cause })?;
        let url =
            format!("{}/{group}/namespaces/{}/{kind}{path_suffix}", self.server, self.namespace);
        let mut request = self.client.request(method.clone(), url).bearer_auth(token.trim());
        if let Some(body) = body {
            request = request.header(CONTENT_TYPE, "application/json").body(body.to_string());
        }
        let to_transport_error = |error: reqwest::Error| BackendError::Unreachable(error.into());
        let response = request.send().await.map_err(to_transport_error)?;
        let status = response.status();
        let response_bytes = response.bytes().await.map_err(to_transport_error)?;
        let response_body: Value = serde_json::from_slice(&response_bytes).unwrap_or_default();
        let is_already_deleted = method == Method::DELETE && status == StatusCode::NOT_FOUND;
        if !status.is_success() && !is_already_deleted {
            let message = get_str(&response_body["message"]).to_owned();
            return Err(BackendError::RequestRejected { status, message });
        }
        Ok(response_body)
    }
}
