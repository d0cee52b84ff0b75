//! The OAuth web flow with which a user signs in through the App.

use reqwest::Url;
use serde_json::{Value, json};

use crate::GitHub;
use crate::http::{HandlerResult, Reply, Request, enforce_rule, get_string};
use crate::state::{ServerState, generate_random_hex};

impl GitHub {
    /// Sets the user for subsequent sign-ins, who authorizes the App immediately.
    pub fn set_browser_user(&self, login: &str) {
        self.lock_state().browser_user = login.to_owned();
    }
}

pub fn authorize_user(server_state: &mut ServerState, request: &Request) -> HandlerResult {
    enforce_rule(
        request.get_query_parameter("client_id").as_ref()
            == Some(&server_state.registration().app.client_id),
        "`client_id` must be the App's client id",
    )?;
    let mut redirect_url =
        Url::parse(&request.get_query_parameter("redirect_uri").unwrap_or_default())
            .map_err(|_| Reply::violation(422, "`redirect_uri` must be a valid URL"))?;
    let code = generate_random_hex(10);
    redirect_url
        .query_pairs_mut()
        .append_pair("code", &code)
        .extend_pairs(request.get_query_parameter("state").map(|state| ("state", state)));
    server_state.sign_in_codes.insert(code, server_state.browser_user.clone());
    Ok(Reply::empty(302).with_header("location", redirect_url))
}

/// Exchanges an authorization code for a token. A failure is reported in the `error` field of a 200
/// reply.
pub fn exchange_code(server_state: &mut ServerState, request: &Request) -> HandlerResult {
    enforce_rule(
        request.get_header("accept") == Some("application/json"),
        "`Accept` must be application/json, or the reply is form-encoded",
    )?;
    let fields: Value = serde_json::from_slice(&request.body).unwrap_or_default();
    let is_secret_valid = fields["client_secret"] == *server_state.registration().app.client_secret;
    let Some(login) =
        server_state.sign_in_codes.remove(get_string(&fields["code"])).filter(|_| is_secret_valid)
    else {
        return Ok(Reply::json(200, json!({ "error": "bad_verification_code" })));
    };
    let token = format!("ghu_{}", generate_random_hex(18));
    server_state.personal_tokens.insert(token.clone(), login);
    Ok(Reply::json(200, json!({ "access_token": token, "token_type": "bearer" })))
}
