//! Removes the git objects that only expired or deleted runs reference.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Context;
use chrono::{DateTime, Utc};
use gridci_common::compute_repository_key;
use gridci_git::{GarbageCollector, TipsByBoundary};
use gridci_proto::{RunId, Source};

use crate::storage::db::{runs, sources};
use crate::storage::writer::Writer;
use crate::storage::{Result, Storage};

/// The sources of one repository's runs.
#[derive(Default)]
struct StoredSources {
    retained_tips: TipsByBoundary,
    /// The shallow boundaries of all runs, including expired runs.
    boundaries: BTreeSet<Vec<String>>,
    next_run_id: RunId,
}

/// Expires the sources of the runs that ended by `cutoff`. An error in one repository does not stop
/// the others; the first error is returned.
pub(super) async fn expire_sources(
    storage: &Arc<Storage>,
    writer: &Writer,
    cutoff: DateTime<Utc>,
) -> Result<()> {
    let mut result = Ok(());
    for repository in
        writer.call(move |transaction| sources::mark_expired(transaction.db, cutoff)).await?
    {
        let collection_result = collect_garbage(storage, writer, repository.clone()).await;
        let describe_error = || format!("cannot remove the unused git objects of {repository}");
        result = result.and(collection_result.with_context(describe_error));
    }
    Ok(result?)
}

async fn collect_garbage(
    storage: &Arc<Storage>,
    writer: &Writer,
    repository: String,
) -> anyhow::Result<()> {
    let git_stores = &storage.git_stores;
    let stored_sources = load_sources(storage, repository.clone(), RunId(0)).await?;
    let source = Source { repository: repository.clone(), ..Source::default() };
    for shallow_commits in stored_sources.boundaries {
        git_stores.migrate_shallow_store(&Source { shallow_commits, ..source.clone() }).await?;
    }
    let store = git_stores.open_store(&source).await?;
    let imported_packs =
        git_stores.import_packs(&store, &compute_repository_key(&repository)).await?;
    let mut collector = GarbageCollector::new(&store)?;
    collector.retain(&stored_sources.retained_tips).await?;

    let guard = git_stores.lock_exclusively().await;
    // A submission releases its guard before its transaction commits, so wait for the driver's
    // current batch.
    writer.call(|_| Ok(())).await?;
    let new_sources = load_sources(storage, repository.clone(), stored_sources.next_run_id).await?;
    collector.retain(&new_sources.retained_tips).await?;
    collector.finish().await?;
    drop(guard);

    git_stores.remove_imported_packs(&source, imported_packs).await?;
    tracing::info!("retention has removed the unused git objects of {repository}");
    Ok(writer.call(move |transaction| sources::mark_removed(transaction.db, &repository)).await?)
}

/// Loads the sources of the runs of `repository` that have an id >= `first_run`.
async fn load_sources(
    storage: &Arc<Storage>,
    repository: String,
    first_run: RunId,
) -> Result<StoredSources> {
    let query = storage.read(move |db| {
        let mut stored_sources =
            StoredSources { next_run_id: runs::get_next_id(db)?, ..Default::default() };
        sources::for_each_source(db, &repository, first_run, |source, is_retained| {
            if is_retained {
                let tips = stored_sources.retained_tips.entry(source.shallow_commits.clone());
                tips.or_default().extend(source.list_tips());
            }
            stored_sources.boundaries.insert(source.shallow_commits);
        })?;
        Ok(stored_sources)
    });
    query.await
}
