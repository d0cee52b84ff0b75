//! Endpoints for the authenticated user, and the OAuth exchange that issues a user access token.

use serde::{Deserialize, Serialize};

use super::{ApiError, Caller, Client, RepositoryFields, USER_ACCOUNT, User, WithJson};

const USER_CALLER: Caller = Caller::Account(USER_ACCOUNT);

#[derive(Serialize)]
pub struct AuthorizationCode<'a> {
    pub client_id: &'a str,
    pub client_secret: &'a str,
    pub code: &'a str,
}

/// GitHub reports a failed exchange in the `error` field of a response with status 200.
#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenResponse {
    access_token: Option<String>,
    error: String,
}

/// Exchanges `code` for a user access token. octocrab implements only the device flow.
pub async fn exchange_code(
    client: &Client,
    code: &AuthorizationCode<'_>,
) -> Result<String, ApiError> {
    let response: TokenResponse =
        client.transport.post_to_server("/login/oauth/access_token", code).await?;
    response.access_token.ok_or(ApiError::AuthorizationCodeRejected(response.error))
}

/// Returns the authenticated user's login. octocrab's `Author` rejects a null `gravatar_id`.
pub async fn get_login(client: &Client) -> Result<String, ApiError> {
    Ok(client.get::<User>(USER_CALLER, "/user").await?.login)
}

pub async fn list_repositories(
    client: &Client,
) -> Result<Vec<WithJson<RepositoryFields>>, ApiError> {
    client.list_items(USER_CALLER, "/user/repos").await
}
