//! The `delete` and `cache` commands.

use std::process::ExitCode;

use anyhow::{Context, Result};
use gridci_controller::{Config, Listener, Server, Storage};
use gridci_git::WorkTree;
use gridci_proto::delete_caches_request::Selection;
use gridci_proto::{DeleteCachesRequest, DeleteRequest, Empty, ListCachesRequest, ListedCache};
use gridci_report::format::{format_size, format_timestamp_ms};
use gridci_report::prelude::*;
use gridci_transport::Address;
use itertools::Itertools;

use super::local::get_actor;
use crate::args::{CacheCommand, CacheRepository, ControllerTarget, DeleteArgs};
use crate::client::Client;
use crate::output::{print_json, print_stderr, print_table};

pub async fn delete_run(args: DeleteArgs) -> Result<ExitCode> {
    let request = DeleteRequest { run: args.run.0, logs_only: args.logs };
    call_controller(&args.target, async |mut client| Ok(client.rpc.delete(request).await?)).await?;
    print_stderr(format!(
        "Deleted {}run {}.",
        if args.logs { "the logs of " } else { "" },
        args.run
    ));
    Ok(ExitCode::SUCCESS)
}

pub async fn manage_caches(command: CacheCommand) -> Result<ExitCode> {
    match command {
        CacheCommand::List { json, repository } => {
            let request = ListCachesRequest { repository: repository.resolve_name().await? };
            let list_caches =
                async |mut client: Client| Ok(client.rpc.list_caches(request).await?);
            let entries =
                call_controller(&repository.target, list_caches).await?.into_inner().entries;
            if json {
                print_json(&entries.iter().map(ListedCache::to_json).collect_vec())?;
            } else {
                let to_row = |entry: ListedCache| {
                    [
                        entry.key,
                        entry.scope,
                        format_size(entry.bytes),
                        format_timestamp_ms(entry.used_at),
                    ]
                };
                print_table(
                    ["KEY", "SCOPE", ">SIZE", "LAST USED"],
                    entries.into_iter().map(to_row),
                )?;
            }
        }
        CacheCommand::Delete { key, repository, .. } => {
            let name = repository.resolve_name().await?;
            let selection = Some(key.map_or(Selection::All(Empty {}), Selection::Key));
            let request = DeleteCachesRequest { repository: name.clone(), selection };
            let delete_caches =
                async |mut client: Client| Ok(client.rpc.delete_caches(request).await?);
            let entries =
                call_controller(&repository.target, delete_caches).await?.into_inner().entries;
            let noun = if entries.len() == 1 { "entry" } else { "entries" };
            let total_size = format_size(entries.iter().map(|entry| entry.bytes).sum());
            print_stderr(format!(
                "Deleted {} cache {noun} of {name} ({total_size}).",
                entries.len()
            ));
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl CacheRepository {
    async fn resolve_name(&self) -> Result<String> {
        if let Some(name) = &self.repo {
            return Ok(name.clone());
        }
        let tree = WorkTree::discover(&std::env::current_dir()?).await;
        Ok(tree
            .context("specify the repository with --repo OWNER/NAME")?
            .get_repository_name()
            .await)
    }
}

/// Runs `request` against the configured controller or, if there is none, an in-process controller
/// on the local data directory.
async fn call_controller<T>(
    target: &ControllerTarget,
    request: impl AsyncFnOnce(Client) -> Result<T>,
) -> Result<T> {
    if target.connection.url.is_some() || target.connection.token().is_ok() {
        return request(target.connection.create_client()?).await;
    }
    let data_directory = target.data.resolve_path()?;
    Storage::open_existing(&data_directory)
        .context("GRIDCI_TOKEN is not set, so the local data directory is used")?;
    let (server, token, _) = Server::new_private(&data_directory, Config::default(), &get_actor())?;
    let socket_directory = tempfile::tempdir()?;
    let socket = socket_directory.path().join("socket");
    let _server = tokio::spawn(server.serve(Listener::bind_unix(&socket)?));
    request(Client::new(&Address::from_socket_path(&socket)?, &token)?).await
}
