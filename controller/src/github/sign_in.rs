//! Authenticates users with GitHub's OAuth flow, and determines their access to the allowed
//! repositories.

use std::sync::Arc;

use chrono::TimeDelta;
use itertools::Itertools;

use super::client::apps::App;
use super::client::users::{self, AuthorizationCode};
use super::client::{Client, percent_encode};
use super::clock::Clock;
use super::error::{GitHubError, Result};
use super::repositories::Repositories;
use crate::auth::{GitHubUser, Principal, Role};

/// The session lifetime, equal to that of a GitHub user access token.
const SESSION_LIFETIME: TimeDelta = TimeDelta::hours(8);

/// The path that GitHub redirects the browser to after the user has authorized the App.
pub const CALLBACK_PATH: &str = "/sign-in/github/done";

#[derive(Clone)]
pub struct SignIn {
    pub(super) server_url: String,
    pub(super) public_url: Option<String>,
    pub(super) app: Option<Arc<App>>,
    pub(super) client: Client,
    pub(super) repositories: Repositories,
    pub(super) clock: Clock,
}

impl SignIn {
    /// Returns the OAuth authorization URL, or `None` if there is no App or no public URL for the
    /// callback.
    pub fn build_url(&self, state: &str) -> Option<String> {
        let redirect_uri = format!("{}{CALLBACK_PATH}", self.public_url.as_ref()?);
        Some(format!(
            "{}/login/oauth/authorize?client_id={}&state={}&redirect_uri={}",
            self.server_url,
            percent_encode(&self.app.as_ref()?.client_id),
            percent_encode(state),
            percent_encode(&redirect_uri)
        ))
    }

    /// Exchanges the OAuth `code` for the user's identity and repositories. The user's access token
    /// is not stored.
    pub async fn authenticate_user(&self, code: &str) -> Result<Principal> {
        let App { client_id, client_secret, .. } = self.app.as_deref().ok_or(GitHubError::NoApp)?;
        let code = AuthorizationCode { client_id, client_secret, code };
        let user_client =
            self.client.with_user_token(&users::exchange_code(&self.client, &code).await?);
        let login = users::get_login(&user_client).await?;
        let user_repositories = users::list_repositories(&user_client)
            .await?
            .into_iter()
            .map(|repository| repository.fields)
            .filter(|fields| self.repositories.is_allowed(&fields.full_name))
            .collect_vec();
        let writable_repositories = user_repositories
            .iter()
            .filter(|fields| fields.permissions.as_ref().is_some_and(|access| access.can_push))
            .map(|fields| fields.full_name.clone())
            .collect();
        let allowed_repositories = self.repositories.list().await?;
        let public_repositories = allowed_repositories
            .values()
            .map(|repository| &repository.fields)
            .filter(|fields| fields.is_private == Some(false));
        let readable_repositories = user_repositories.iter().chain(public_repositories);
        Ok(Principal {
            repositories: readable_repositories.map(|fields| fields.full_name.clone()).collect(),
            expires_at: Some((self.clock)() + SESSION_LIFETIME),
            github_user: Some(GitHubUser { login: login.clone(), writable_repositories }),
            ..Principal::new(login, Role::User)
        })
    }
}
