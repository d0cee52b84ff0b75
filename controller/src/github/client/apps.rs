//! Endpoints for the App: its registration, installations, tokens and webhook deliveries.

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use octocrab::models::apps::CreateInstallationAccessToken;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    ApiError, Caller, Client, RepositoryFields, WithJson, add_page_size, deserialize_or_default,
    percent_encode,
};

/// Access levels (`read`, `write` or `admin`), keyed by permission name.
pub type Permissions = HashMap<String, String>;

/// The App credentials that GitHub returns at the end of the manifest flow. octocrab's `App`
/// rejects an owner that is an enterprise or has a null `gravatar_id`.
#[derive(Clone, Serialize, Deserialize)]
pub struct App {
    pub id: u64,
    pub slug: String,
    pub pem: String,
    pub webhook_secret: Option<String>,
    pub client_id: String,
    pub client_secret: String,
}

/// octocrab's `Installation` has no `suspended_at`, and omits most permissions.
#[derive(Deserialize)]
pub struct Installation {
    pub id: u64,
    #[serde(default, deserialize_with = "deserialize_or_default")]
    pub permissions: Permissions,
    pub suspended_at: Option<IgnoredAny>,
}

/// octocrab's `InstallationToken` also parses the token's repositories, and rejects one whose
/// license has a null `spdx_id`.
#[derive(Clone, Deserialize)]
pub struct InstallationToken {
    #[serde(rename = "token")]
    pub value: String,
    pub expires_at: DateTime<Utc>,
}

/// Restricts an installation token to one repository and a set of permissions.
pub struct TokenScope {
    pub repository_id: u64,
    pub permissions: Permissions,
}

/// An entry of the App's webhook delivery log. octocrab's call for the log discards the `Link`
/// header, which has the cursor of the next page.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DeliveryLogEntry {
    pub id: u64,
    pub guid: String,
    pub event: Option<String>,
    pub action: Option<String>,
    pub delivered_at: Option<DateTime<Utc>>,
    /// The HTTP status of the controller's response.
    pub status_code: Option<i64>,
}

/// Exchanges the `code` from the manifest flow for the new App and its credentials.
pub async fn convert_manifest(client: &Client, code: &str) -> Result<App, ApiError> {
    let path = format!("/app-manifests/{}/conversions", percent_encode(code));
    client.execute_request(Caller::Anonymous, client.octocrab.post(path, None::<&()>)).await
}

pub async fn list_installations(client: &Client) -> Result<Vec<Installation>, ApiError> {
    client.list_items(Caller::App, "/app/installations").await
}

pub async fn list_installation_repositories(
    client: &Client,
    installation_id: u64,
) -> Result<Vec<WithJson<RepositoryFields>>, ApiError> {
    client.list_items(Caller::Account(installation_id), "/installation/repositories").await
}

/// Creates an installation token. Without a `scope`, it has all of the installation's access.
pub async fn create_token(
    client: &Client,
    installation_id: u64,
    scope: Option<TokenScope>,
) -> Result<InstallationToken, ApiError> {
    let mut body = CreateInstallationAccessToken::default();
    if let Some(TokenScope { repository_id, permissions }) = scope {
        body.repository_ids = Some(vec![repository_id.into()]);
        body.permissions = Some(permissions);
    }
    let path = format!("/app/installations/{installation_id}/access_tokens");
    client.execute_request(Caller::App, client.get_app_octocrab().post(path, Some(&body))).await
}

/// Revokes the installation token `token`. Fails permanently if it is already invalid.
pub async fn revoke_token(client: &Client, token: &str) -> Result<(), ApiError> {
    let octocrab = client.octocrab.user_access_token(token.to_owned())?;
    client.execute_request(Caller::Anonymous, octocrab.apps().revoke_installation_token()).await
}

/// Returns the entries of the delivery log since `cutoff`, newest first.
pub async fn list_deliveries(
    client: &Client,
    cutoff: DateTime<Utc>,
) -> Result<Vec<DeliveryLogEntry>, ApiError> {
    let first_page = client.get(Caller::App, &add_page_size("/app/hook/deliveries")).await?;
    let is_before_cutoff =
        |entry: &DeliveryLogEntry| entry.delivered_at.is_some_and(|time| time < cutoff);
    client.collect_pages(Caller::App, first_page, is_before_cutoff).await
}

pub async fn get_delivery_payload(client: &Client, delivery_id: u64) -> Result<Value, ApiError> {
    let apps = client.get_app_octocrab().apps();
    let delivery =
        client.execute_request(Caller::App, apps.get_webhook_delivery(delivery_id)).await?;
    Ok(delivery.request.payload.unwrap_or_default())
}
