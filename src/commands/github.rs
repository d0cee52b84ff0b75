//! The `github`, `dispatch`, `approve`, `secret` and `variable` commands.

use std::io::IsTerminal;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use gridci_controller::{AppSetup, GitHubConnection, Storage, serve_app_setup, store_token};
use gridci_proto::RunId;
use gridci_proto::approval::Subject;
use gridci_proto::{Approval, Commit, DispatchRequest, Empty, Secret};
use gridci_report::format::format_timestamp_ms;
use itertools::Itertools;
use serde_json::json;

use super::clients::follow_run;
use crate::args::{
    ApproveArgs, DispatchArgs, GithubCommand, GithubRepositories, SecretArgs, SecretCommand,
    SecretSelector,
};
use crate::input::read_text;
use crate::output::{print_json, print_line, print_stderr, print_table, sanitize_for_terminal};
use crate::submission::to_proto_pairs;

pub async fn manage_connection(command: GithubCommand) -> Result<ExitCode> {
    let data_directory = match command {
        GithubCommand::Status { json, data } => return print_status(&data.resolve_path()?, json),
        GithubCommand::Setup { connection_args, org, public_url, name, read_only, listen } => {
            let owner = connection_args.repo[0].split('/').next().unwrap_or_default();
            let name = name.unwrap_or_else(|| format!("gridci-{owner}"));
            let setup = AppSetup {
                server: connection_args.server.github_url,
                repositories: connection_args.repo,
                public_url,
                organisation: org,
                name,
                is_read_only: read_only,
            };
            let print_setup_url = |url: &str| {
                print_stderr(format!(
                    "Open this in a browser where you are signed in to GitHub:\n  {url}"
                ))
            };
            let data_directory = connection_args.data.create_if_missing()?;
            let storage = Arc::new(Storage::open(&data_directory)?);
            print_replacement_notice(GitHubConnection::load(&storage)?);
            let install_url = serve_app_setup(setup, storage, listen, print_setup_url).await?;
            print_stderr(format!(
                "The App was created. Install it on your repositories at\n  {install_url}"
            ));
            data_directory
        }
        GithubCommand::Token { connection_args } => {
            let data_directory = connection_args.data.create_if_missing()?;
            let storage = Arc::new(Storage::open(&data_directory)?);
            print_replacement_notice(GitHubConnection::load(&storage)?);
            let token = read_value("Personal token")?;
            let stored_token = store_token(
                &storage,
                &connection_args.server.github_url,
                connection_args.repo,
                token.trim(),
            )
            .await?;
            print_stderr(format!(
                "gridci will set commit statuses as {}.",
                sanitize_for_terminal(&stored_token.login)
            ));
            for name in stored_token.inaccessible_repositories {
                print_stderr(format!(
                    "warning: this token cannot read {name}, so its events will not start runs"
                ));
            }
            data_directory
        }
        GithubCommand::Add(GithubRepositories { repo, data }) => {
            let storage = Storage::open_existing(&data.resolve_path()?)?;
            GitHubConnection::add_repositories(&storage, repo)?;
            data.resolve_path()?
        }
        GithubCommand::Remove(GithubRepositories { repo, data }) => {
            let storage = Storage::open_existing(&data.resolve_path()?)?;
            GitHubConnection::remove_repositories(&storage, &repo)?;
            data.resolve_path()?
        }
    };
    if let Some(connection) = GitHubConnection::load(&Storage::open_existing(&data_directory)?)? {
        print_stderr(format!("Connected repositories: {}", format_repositories(&connection)));
    }
    print_stderr("Then start `gridci serve`, or restart it.");
    Ok(ExitCode::SUCCESS)
}

fn format_repositories(connection: &GitHubConnection) -> String {
    if connection.repositories.is_empty() {
        "none".into()
    } else {
        connection.repositories.join(", ")
    }
}

fn format_identity(connection: &GitHubConnection) -> String {
    connection
        .app
        .as_ref()
        .map_or("a personal token".into(), |app| format!("the App {}", sanitize_for_terminal(app)))
}

fn print_replacement_notice(stored_connection: Option<GitHubConnection>) {
    if let Some(stored_connection) = stored_connection {
        print_stderr(format!(
            "This replaces {} on {}, which is connected to: {}",
            format_identity(&stored_connection),
            stored_connection.server,
            format_repositories(&stored_connection)
        ));
    }
}

fn print_status(data_directory: &Path, is_json: bool) -> Result<ExitCode> {
    let connection = GitHubConnection::load(&Storage::open_existing(data_directory)?)?;
    match &connection {
        _ if is_json => print_json(&connection)?,
        None => print_line("Not connected to GitHub; `gridci github setup` connects it.")?,
        Some(connection) => print_line(format!(
            "Server:        {}\nIdentity:      {}\nPublic URL:    {}\nRepositories:  {}",
            connection.server,
            format_identity(connection),
            connection.public_url.as_deref().unwrap_or("none"),
            format_repositories(connection)
        ))?,
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn dispatch_workflow(args: DispatchArgs) -> Result<ExitCode> {
    let mut client = args.follow.connection.create_client()?;
    let request = DispatchRequest {
        repository: args.repo,
        workflow: args.workflow,
        git_ref: args.git_ref,
        inputs: to_proto_pairs(&args.input),
    };
    let id = RunId(client.rpc.dispatch(request).await?.into_inner().id);
    follow_run(client, id, &args.follow).await
}

pub async fn send_approval(args: ApproveArgs) -> Result<ExitCode> {
    let subject = match args.repo {
        Some(repository) => Subject::Commit(Commit { repository, sha: args.subject }),
        None => Subject::Run(
            args.subject
                .parse()
                .ok()
                .context("specify a run id, or a commit together with --repo")?,
        ),
    };
    args.connection.create_client()?.rpc.approve(Approval { subject: Some(subject) }).await?;
    print_stderr("Approved.");
    Ok(ExitCode::SUCCESS)
}

pub async fn manage_secrets(args: SecretArgs, is_variable: bool) -> Result<ExitCode> {
    let mut client = args.connection.create_client()?;
    let build_secret = |selector: SecretSelector, value| Secret {
        scope: selector.repo.or(selector.org).unwrap_or_default(),
        environment: selector.env.unwrap_or_default(),
        is_variable,
        name: selector.name,
        value,
        updated_at: 0,
    };
    match args.command {
        SecretCommand::Set(selector) => {
            let value = read_value("Value")?;
            ensure!(
                is_variable || !value.is_empty(),
                "standard input is empty; it must contain the secret's value"
            );
            client.rpc.set_secret(build_secret(selector, Some(value))).await?;
        }
        SecretCommand::Delete(selector) => {
            drop(client.rpc.set_secret(build_secret(selector, None)).await?)
        }
        SecretCommand::List { json } => {
            let secrets = client.rpc.list_secrets(Empty {}).await?.into_inner().secrets.into_iter();
            let rows = secrets.filter(|secret| secret.is_variable == is_variable).map(|secret| {
                [
                    secret.name,
                    secret.scope,
                    secret.environment,
                    format_timestamp_ms(secret.updated_at),
                ]
            });
            if json {
                let to_json = |[name, scope, environment, updated_at]: [String; 4]| json!({ "name": name, "scope": scope, "environment": Some(environment).filter(|name| !name.is_empty()), "updated_at": updated_at });
                print_json(&rows.map(to_json).collect_vec())?;
            } else {
                print_table(["NAME", "SCOPE", "ENVIRONMENT", "UPDATED"], rows)?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Reads standard input, without its trailing newline. On a terminal, shows `prompt` and reads one
/// line without echo.
fn read_value(prompt: &str) -> Result<String> {
    if std::io::stdin().is_terminal() {
        let terminal = console::Term::stderr();
        terminal.write_str(&format!("{prompt}: "))?;
        return Ok(terminal.read_secure_line()?);
    }
    let text = read_text("/dev/stdin".as_ref())?;
    Ok(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(&text).to_owned())
}
