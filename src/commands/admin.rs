//! The `token` and `report` commands, which use the data directory directly, whether or not a
//! controller is running.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use gridci_controller::{Config, create_token, list_tokens, render_timing_page, revoke_token};
use gridci_controller::{Principal, Role, Storage};
use gridci_proto::decode_timestamp;
use gridci_report::format::format_timestamp;

use crate::args::{self, ReportArgs, TokenCommand};
use crate::input::read_config;
use crate::output::{print_line, print_stderr, print_table};

/// Default lifetime of a runner token. The credentials of hosts that have joined remain valid after
/// it expires.
const RUNNER_TOKEN_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

pub fn manage_tokens(command: TokenCommand) -> Result<ExitCode> {
    match command {
        TokenCommand::Create { role, repo, name, expires, data } => {
            let role = match role {
                args::Role::Admin => Role::Admin,
                args::Role::User => Role::User,
                args::Role::Runner => Role::Runner,
                args::Role::Metrics => Role::Metrics,
            };
            if role == Role::User && repo.is_empty() {
                print_stderr(
                    "warning: this token has no repositories, so it cannot access any run; add --repo OWNER/NAME",
                );
            }
            let lifetime = expires.or((role == Role::Runner).then_some(RUNNER_TOKEN_LIFETIME));
            let expires_at =
                lifetime.filter(|&lifetime| lifetime != Duration::MAX).map(|lifetime| {
                    let lifetime_ms = lifetime.as_millis().try_into().unwrap_or(i64::MAX);
                    decode_timestamp(gridci_common::now_ms().saturating_add(lifetime_ms))
                });
            let principal = Principal {
                repositories: repo,
                expires_at,
                ..Principal::new(name.unwrap_or_default(), role)
            };
            let data_directory = data.create_if_missing()?;
            let storage = Storage::open(&data_directory)?;
            print_line(create_token(&storage, principal)?)?;
            if !storage.has_controller()? {
                print_stderr(format!(
                    "warning: no controller is running on the data directory {}. The token is valid only for a `gridci serve` on that directory; --data-dir selects another",
                    data_directory.display()
                ));
            }
        }
        TokenCommand::List { data } => {
            let to_row = |principal: Principal| {
                [
                    principal.name,
                    principal.role.as_str().into(),
                    principal.repositories.join(", "),
                    principal.expires_at.map(format_timestamp).unwrap_or_default(),
                ]
            };
            print_table(
                ["NAME", "ROLE", "REPOSITORIES", "EXPIRES"],
                list_tokens(&Storage::open_existing(&data.resolve_path()?)?)?
                    .into_iter()
                    .map(to_row),
            )?;
        }
        TokenCommand::Revoke { name, data } => {
            revoke_token(&Storage::open_existing(&data.resolve_path()?)?, &name)?
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub fn print_timing_page(args: &ReportArgs) -> Result<ExitCode> {
    let storage = Storage::open_existing(&args.data.resolve_path()?)?;
    let config: Config = read_config(args.config.as_ref())?;
    print_line(render_timing_page(&storage, args.run, &config.prices)?)?;
    Ok(ExitCode::SUCCESS)
}
