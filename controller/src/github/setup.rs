//! Connects a deployment to GitHub, by creating an App from a manifest or by storing a personal
//! access token.

use std::sync::Arc;

use gridci_engine::submission::get_api_url;
use serde_json::json;

use super::client::{Client, RepositoryClient, USER_ACCOUNT, apps, users};
use super::credentials::Credentials;
use super::error::SetupError;
use super::sign_in::CALLBACK_PATH;
use crate::auth::validate_patterns;
use crate::storage::Storage;

/// The webhook events that the App subscribes to.
const EVENTS: [&str; 18] = [
    "create",
    "delete",
    "deployment",
    "deployment_status",
    "fork",
    "gollum",
    "issue_comment",
    "issues",
    "label",
    "merge_group",
    "milestone",
    "pull_request",
    "pull_request_review",
    "pull_request_review_comment",
    "push",
    "release",
    "repository_dispatch",
    "workflow_dispatch",
];

/// The parameters of the App that `gridci github setup` creates.
pub struct AppSetup {
    pub server: String,
    pub repositories: Vec<String>,
    pub public_url: Option<String>,
    /// The organisation that will own the App. If `None`, the user who creates the App owns it.
    pub organisation: Option<String>,
    pub name: String,
    /// Restricts the App, and therefore every job token, to writing checks and statuses.
    pub is_read_only: bool,
}

pub struct StoredToken {
    pub login: String,
    /// The connected repositories that the token cannot access.
    pub inaccessible_repositories: Vec<String>,
}

impl AppSetup {
    /// Validates the URLs and the repository patterns, and removes trailing slashes from the URLs.
    pub fn validate(self) -> Result<Self, SetupError> {
        let server = normalize_url(&self.server)?;
        let public_url = self.public_url.as_deref().map(normalize_url).transpose()?;
        validate_patterns(&self.repositories)?;
        Ok(Self { server, public_url, ..self })
    }

    /// Returns the URL that the browser posts the manifest to. GitHub passes `state` to the
    /// manifest's redirect URL.
    pub fn build_form_url(&self, state: &str) -> String {
        let owner_path = self
            .organisation
            .as_ref()
            .map(|name| format!("/organizations/{}", name.replace(['/', '?', '#'], "")))
            .unwrap_or_default();
        format!("{}{owner_path}/settings/apps/new?state={state}", self.server)
    }

    /// Returns the App's manifest as JSON. GitHub redirects the browser to `redirect_url` with the
    /// code for [`create_app`](Self::create_app).
    pub fn build_manifest(&self, redirect_url: &str) -> String {
        let level = if self.is_read_only { "read" } else { "write" };
        let base_url = self.public_url.as_ref().unwrap_or(&self.server);
        let manifest = json!({
            "name": self.name,
            "url": base_url,
            "public": false,
            "redirect_url": redirect_url,
            "hook_attributes": {
                "url": format!("{base_url}/github/webhook"),
                "active": self.public_url.is_some(),
            },
            "callback_urls": [format!("{base_url}{CALLBACK_PATH}")],
            "default_events": EVENTS,
            "default_permissions": {
                "checks": "write",
                "statuses": "write",
                "metadata": "read",
                "merge_queues": "read",
                "actions": "read",
                "contents": level,
                "deployments": level,
                "issues": level,
                "packages": level,
                "pull_requests": level,
            },
        });
        manifest.to_string()
    }

    /// Exchanges `code` for the App's credentials and stores them. Returns the URL at which the
    /// user installs the App.
    pub async fn create_app(
        &self,
        storage: &Arc<Storage>,
        code: &str,
    ) -> Result<String, SetupError> {
        let client = Client::new(&self.server, Arc::new(gridci_common::now))?;
        let app = apps::convert_manifest(&client, code).await?;
        let install_url = build_install_url(&self.server, &app.slug);
        let credentials = Credentials {
            server: self.server.clone(),
            repositories: self.repositories.clone(),
            public_url: self.public_url.clone(),
            app: Some(app),
            ..Credentials::default()
        };
        storage.run_blocking(|storage| credentials.connect(storage)).await?;
        Ok(install_url)
    }
}

fn build_install_url(server_url: &str, slug: &str) -> String {
    let is_enterprise_server = get_api_url(server_url).starts_with(server_url);
    let apps_path = if is_enterprise_server { "github-apps" } else { "apps" };
    format!("{server_url}/{apps_path}/{slug}/installations/new")
}

/// Verifies the personal access token `token` with GitHub, and stores it.
pub async fn store_token(
    storage: &Arc<Storage>,
    server_url: &str,
    repositories: Vec<String>,
    token: &str,
) -> Result<StoredToken, SetupError> {
    validate_patterns(&repositories)?;
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(SetupError::InvalidToken);
    }
    let credentials = Credentials {
        server: normalize_url(server_url)?,
        repositories,
        token: token.to_owned(),
        ..Credentials::default()
    };
    let client = credentials.create_client(Arc::new(gridci_common::now))?;
    let login = users::get_login(&client).await?;
    let patterns = storage.run_blocking(|storage| credentials.connect(storage)).await?;
    let mut inaccessible_repositories = Vec::new();
    for name in patterns.into_iter().filter(|pattern| !pattern.ends_with("/*")) {
        let repository = RepositoryClient::new(client.clone(), USER_ACCOUNT, name.clone());
        if repository.check_access().await.is_err_and(|error| error.is_permanent()) {
            inaccessible_repositories.push(name);
        }
    }
    Ok(StoredToken { login, inaccessible_repositories })
}

fn normalize_url(url: &str) -> Result<String, SetupError> {
    if !reqwest::Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https")) {
        return Err(SetupError::InvalidUrl(url.to_owned()));
    }
    Ok(url.trim_end_matches('/').to_owned())
}
