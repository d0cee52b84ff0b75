//! The `import` command, which stores a past run's job durations from a table or from GitHub
//! Actions.

use std::process::ExitCode;

use anyhow::Result;
use gridci_controller::{ImportedJob, Storage, read_actions_run};
use gridci_git::WorkTree;
use gridci_proto::{Conclusion, Source, Submission};

use crate::args::ImportArgs;
use crate::output::{print_line, print_stderr, sanitize_for_terminal};
use crate::submission::to_workflow_files;
use crate::times::read_times;
use crate::workflows::{Loader, require_valid_bundle};

pub async fn import_run(args: ImportArgs) -> Result<ExitCode> {
    let token = std::env::var("GITHUB_TOKEN").unwrap_or_default();
    let bundle = require_valid_bundle(
        Loader::open(&args.file)?.load_with_remotes(&args.server.github_url, &token).await,
    )?;
    // Name the repository as `run` and `submit` do, so that their runs use this run as history.
    let repository = match (args.repo, WorkTree::discover(&std::env::current_dir()?).await) {
        (Some(repository), _) => repository,
        (None, Ok(tree)) => tree.get_repository_name().await,
        (None, Err(_)) => "local/imported".into(),
    };
    let mut submission = Submission {
        source: Some(Source { repository, commit: "0".repeat(40), ..Source::default() }),
        git_ref: "refs/heads/imported".into(),
        workflows: to_workflow_files(&bundle),
        event: args.event,
        ..Submission::default()
    };
    let (jobs, actor) = match (&args.times, args.github_run) {
        (Some(times_path), _) => {
            submission.commit_message =
                format!("Imported from {}", times_path.file_name().unwrap_or_default().display());
            let to_imported_job = |(name, duration)| ImportedJob {
                name,
                duration,
                conclusion: Conclusion::Success,
                ..ImportedJob::default()
            };
            (read_times(times_path)?.into_iter().map(to_imported_job).collect(), "import".into())
        }
        (None, id) => {
            read_actions_run(
                &args.server.github_url,
                &token,
                id.unwrap_or_default(),
                &mut submission,
            )
            .await?
        }
    };
    let storage = Storage::open(&args.data.create_if_missing()?)?;
    let (id, unmatched_jobs) = gridci_controller::import_run(&storage, submission, &actor, &jobs)?;
    if let Some(name) = unmatched_jobs.first() {
        print_stderr(format!(
            "warning: {} jobs were imported without matrix values, because their names match no cell of the workflow, such as '{}'",
            unmatched_jobs.len(),
            sanitize_for_terminal(name)
        ));
    }
    print_line(id)?;
    Ok(ExitCode::SUCCESS)
}
