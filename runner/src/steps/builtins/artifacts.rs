//! Built-in implementations of `actions/upload-artifact` and `actions/download-artifact`.

use anyhow::{Context, Result, bail, ensure};
use gridci_proto::Artifact;
use gridci_proto::artifact_header::Mode;
use gridci_report::format::format_size;
use itertools::Itertools;

use super::transfer::{download_blob, upload_archive};
use super::{Inputs, Outputs};
use crate::client::build_artifact_header;
use crate::steps::StepContext;
use crate::steps::files::{ArchiveFormat, Search};
use crate::steps::helper::Task;
use crate::steps::helper_client::{count_files, run_helper};

/// GitHub's default level, 6, takes several times as long and makes files only a few percent
/// smaller.
const DEFAULT_COMPRESSION_LEVEL: u8 = 1;

pub(super) async fn upload_artifact(
    context: &mut StepContext<'_>,
    inputs: &Inputs,
    major_version: u32,
) -> Result<Outputs> {
    let path = inputs.get_required_text("path")?;
    let if_no_files_found = inputs.get_text("if-no-files-found").unwrap_or("warn".into());
    ensure!(
        matches!(&*if_no_files_found, "warn" | "error" | "ignore"),
        "if-no-files-found must be warn, error or ignore, not '{if_no_files_found}'"
    );
    let level = inputs
        .get_text("compression-level")
        .map_or(Ok(DEFAULT_COMPRESSION_LEVEL), |level| level.parse());
    let level =
        level.ok().filter(|level| *level <= 9).context("compression-level must be 0 to 9")?;
    let should_skip_hidden = !inputs.get_bool("include-hidden-files", false)?;
    let search = Search {
        should_follow_links: true,
        should_skip_hidden,
        ..Search::new(path.clone(), context.workspace)
    };

    let matches = count_files(context, &search).await?;
    if matches.count == 0 {
        let message = format!(
            "No files were found with the provided path: {path}. No artifacts will be uploaded."
        );
        match &*if_no_files_found {
            "error" => bail!(message),
            "warn" => context.console.log_warning(message),
            _ => context.console.log_line(message),
        }
        return Ok(Vec::new());
    }
    let is_zipped = major_version < 7 || inputs.get_bool("archive", true)?;
    ensure!(
        is_zipped || matches.count == 1,
        "with 'archive: false' the path must match one file, not {}",
        matches.count
    );
    let name = if is_zipped {
        inputs.get_text("name").unwrap_or("artifact".into())
    } else {
        matches.first_name
    };
    let mode = match major_version {
        3 => Mode::Merge,
        _ if inputs.get_bool("overwrite", false)? => Mode::Overwrite,
        _ => Mode::Create,
    };
    let format = if is_zipped { ArchiveFormat::Zip { level } } else { ArchiveFormat::Raw };
    let retention_days = inputs
        .get_text("retention-days")
        .map(|retention_days| retention_days.parse::<u32>())
        .transpose();
    let retention_days = retention_days
        .context("retention-days must be a non-negative integer")?
        .filter(|retention_days| *retention_days > 0);
    let header = build_artifact_header(&name, mode, is_zipped, retention_days, context.console)?;
    let stored_blob = upload_archive(context, header, search, format).await?;
    let file_noun = if matches.count == 1 { "file" } else { "files" };
    context.console.log_line(format!(
        "Uploaded {name}: {} {file_noun}, {}, SHA-256 {}",
        matches.count,
        format_size(stored_blob.bytes),
        stored_blob.sha256
    ));
    Ok(vec![("artifact-id", stored_blob.id.to_string()), ("artifact-digest", stored_blob.sha256)])
}

pub(super) async fn download_artifacts(
    context: &mut StepContext<'_>,
    inputs: &Inputs,
    major_version: u32,
) -> Result<Outputs> {
    let selected_artifacts = select_artifacts(context.client.list_artifacts().await?, inputs)?;
    let name_count = selected_artifacts.iter().map(|artifact| &artifact.name).unique().count();
    let is_flat = inputs.get_text("name").is_some()
        || inputs.get_bool("merge-multiple", false)?
        || (major_version >= 5 && name_count == 1);
    let should_keep_zip = inputs.get_bool("skip-decompress", false)?;
    let path = inputs.get_text("path").unwrap_or_default();
    let path = if path.starts_with(['/', '~']) {
        path
    } else {
        format!("{}/{path}", context.workspace.get_repository_path().step_path)
    };
    let mut download_path = path.clone();
    for artifact in &selected_artifacts {
        let archive = download_blob(context, artifact.into()).await?;
        let name = match artifact.is_zipped {
            true => should_keep_zip.then(|| format!("{}.zip", artifact.name)),
            false => Some(artifact.name.clone()),
        };
        let destination = if is_flat { path.clone() } else { format!("{path}/{}", artifact.name) };
        let output_path = run_helper(context, &Task::Unzip { archive, destination, name }).await?;
        context.console.log_line(format!(
            "Downloaded {}: {}, into {output_path}",
            artifact.name,
            format_size(artifact.bytes)
        ));
        download_path = if is_flat {
            output_path
        } else {
            output_path.rsplit_once('/').unwrap_or_default().0.to_owned()
        };
    }
    if selected_artifacts.is_empty() {
        context.console.log_line("No artifact matches");
    }
    Ok(vec![("download-path", download_path.trim_end_matches('/').to_owned())])
}

fn select_artifacts(mut artifacts: Vec<Artifact>, inputs: &Inputs) -> Result<Vec<Artifact>> {
    let available_names =
        artifacts.iter().map(|artifact| &artifact.name).unique().take(10).join(", ");
    let available_names = if available_names.is_empty() {
        "it has none".into()
    } else {
        format!("it has {available_names}")
    };
    match (inputs.get_text("name"), inputs.get_text("artifact-ids"), inputs.get_text("pattern")) {
        (Some(_), Some(_), _) => {
            bail!("the inputs 'name' and 'artifact-ids' are mutually exclusive")
        }
        (Some(name), ..) => {
            artifacts.retain(|artifact| artifact.name == name);
            ensure!(
                !artifacts.is_empty(),
                "the run has no artifact called '{name}'; {available_names}"
            );
        }
        (_, Some(ids), _) => {
            artifacts
                .retain(|artifact| ids.split(',').any(|id| id.trim() == artifact.id.to_string()));
            ensure!(!artifacts.is_empty(), "the run has no artifact with the ids {ids}");
        }
        (.., Some(pattern)) => {
            let (should_match, text) =
                pattern.strip_prefix('!').map_or((true, &*pattern), |suffix| (false, suffix));
            let glob = globset::Glob::new(text)
                .with_context(|| format!("the pattern '{pattern}' is invalid"))?
                .compile_matcher();
            artifacts.retain(|artifact| glob.is_match(&artifact.name) == should_match);
        }
        _ => {}
    }
    Ok(artifacts)
}
