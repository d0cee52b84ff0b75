//! The HTTP service under octocrab. It adds the base URL and the API's headers to each request, and
//! converts an error response to an [`ApiError`] that includes the request line and the headers.

use std::time::Duration;

use gridci_engine::submission::get_api_url;
use http::{HeaderMap, Method, Request, Response, StatusCode, Uri, header};
use octocrab::{AuthState, OctoBody, Octocrab, OctocrabBuilder};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::error::{ApiError, ErrorResponse};

/// Later API versions omit a pull request's `merge_commit_sha`.
const API_VERSION: &str = "2022-11-28";
/// Longer than GitHub's server-side timeout of 10 seconds.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Transport {
    http_client: reqwest::Client,
    server_url: String,
    api_url: String,
}

#[derive(Default, Deserialize)]
struct ErrorBody {
    message: String,
}

impl Transport {
    pub fn new(server_url: &str) -> Result<Self, ApiError> {
        let builder = reqwest::Client::builder().user_agent("gridci").timeout(REQUEST_TIMEOUT);
        Ok(Self {
            http_client: builder.build().map_err(ApiError::HttpClient)?,
            server_url: server_url.to_owned(),
            api_url: get_api_url(server_url),
        })
    }

    pub fn build_octocrab(&self, auth_state: AuthState) -> Octocrab {
        let transport = self.clone();
        let service = tower::service_fn(move |request| transport.clone().send_request(request));
        let Ok(octocrab) =
            OctocrabBuilder::new_empty().with_service(service).with_auth(auth_state).build();
        octocrab
    }

    /// Returns the path of `url` relative to the API's base URL, or `None` if `url` is outside the
    /// API and therefore must not receive credentials.
    pub fn strip_base_url(&self, url: &Uri) -> Option<String> {
        let url = url.to_string();
        url.strip_prefix(&self.api_url).filter(|path| path.starts_with('/')).map(str::to_owned)
    }

    /// Posts `body` to `path` of the web server, which is outside the REST API.
    pub async fn post_to_server<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T, ApiError> {
        let request = self.http_client.post(format!("{}{path}", self.server_url));
        let request = request.header(header::ACCEPT, "application/json").json(body);
        let (_, _, body) = read_response(request).await.map_err(|cause| ApiError::Unreachable {
            base_url: self.server_url.clone(),
            request_line: format!("{} {path}", Method::POST),
            cause,
        })?;
        serde_json::from_slice(&body).map_err(|error| ApiError::InvalidResponse(error.into()))
    }

    /// Sends `request`, whose URI is relative to the API's base URL.
    async fn send_request(
        self,
        request: Request<OctoBody>,
    ) -> Result<Response<OctoBody>, ApiError> {
        let (parts, body) = request.into_parts();
        let url = Uri::try_from(format!("{}{}", self.api_url, parts.uri))
            .map_err(|error| ApiError::Other(error.into()))?;
        let request_line = format!("{} {}", parts.method, url.path());
        let request = self
            .http_client
            .request(parts.method, url.to_string())
            .headers(parts.headers)
            .header(header::ACCEPT, "application/vnd.github+json")
            .header("x-github-api-version", API_VERSION)
            .body(reqwest::Body::wrap(body));
        let (status, headers, body) = match read_response(request).await {
            Ok(response) => response,
            Err(cause) => {
                return Err(ApiError::Unreachable { base_url: self.api_url, request_line, cause });
            }
        };
        if status.is_success() || status == StatusCode::NOT_MODIFIED {
            let mut response = Response::new(body.into());
            (*response.status_mut(), *response.headers_mut()) = (status, headers);
            return Ok(response);
        }
        let ErrorBody { message } = serde_json::from_slice(&body).unwrap_or_default();
        let response = Box::new(ErrorResponse { request_line, status, headers, message });
        Err(if status.is_client_error() {
            ApiError::Rejected(response)
        } else {
            ApiError::Unavailable(response)
        })
    }
}

async fn read_response(
    request: reqwest::RequestBuilder,
) -> reqwest::Result<(StatusCode, HeaderMap, bytes::Bytes)> {
    let response = request.send().await?;
    Ok((response.status(), response.headers().clone(), response.bytes().await?))
}
