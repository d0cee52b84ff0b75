//! Loads a workflow from disk, together with the reusable workflows that it calls.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use gridci_git::Remote;
use gridci_lang::{Bundle, Diagnostic, Lookup, Origin, Tuning};

use crate::input::read_text;
use crate::output::print_stderr;

/// Loads one workflow file, its reusable workflows and its tuning file.
pub struct Loader<'a> {
    file: &'a Path,
    source: String,
    /// The root of the repository that contains the file. If `None`, local reusable workflows are
    /// not loaded.
    root: Option<PathBuf>,
    /// The file's path relative to `root`.
    relative_path: String,
    /// The path and the contents of the tuning file.
    pub tuning: Option<(String, String)>,
}

impl<'a> Loader<'a> {
    pub fn open(file: &'a Path) -> Result<Self> {
        let source = read_text(file)?;
        let canonical_path = file.canonicalize().unwrap_or_else(|_| file.to_owned());
        let is_repository_root = |directory: &&Path| {
            directory.join(".git").exists()
                || canonical_path.starts_with(directory.join(".github/workflows"))
        };
        let root = canonical_path.ancestors().skip(1).find(is_repository_root).map(Path::to_owned);
        let name = root
            .as_ref()
            .and_then(|root| canonical_path.strip_prefix(root).ok())
            .or(canonical_path.file_name().map(Path::new));
        Ok(Self {
            file,
            source,
            relative_path: name.unwrap_or(file).to_string_lossy().into_owned(),
            root,
            tuning: None,
        })
    }

    /// Loads the tuning file `file`, or else the repository's tuning file if it exists.
    pub fn with_tuning(self, file: Option<&PathBuf>) -> Result<Self> {
        let default_path =
            self.root.as_ref().map(|root| root.join(Tuning::PATH)).filter(|path| path.exists());
        let tuning = match (file, default_path) {
            (Some(file), _) => Some((file.to_string_lossy().into_owned(), read_text(file)?)),
            (None, Some(default_path)) => {
                Some((self.to_display_path(Tuning::PATH), read_text(&default_path)?))
            }
            (None, None) => None,
        };
        Ok(Self { tuning, ..self })
    }

    /// Uses `root` as the repository root if the file is not in a repository.
    pub fn with_default_root(self, root: &Path) -> Self {
        Self { root: self.root.or_else(|| Some(root.to_owned())), ..self }
    }

    fn read_local_workflow(&self, origin: &Origin) -> Lookup {
        let (Origin::Local(path), Some(root)) = (origin, &self.root) else {
            return Lookup::Skipped;
        };
        read_text(&root.join(path))
            .map_or_else(|error| Lookup::Failed(error.root_cause().to_string()), Lookup::Found)
    }

    fn finalize_bundle(&self, mut bundle: Bundle) -> Bundle {
        bundle
            .diagnostics
            .iter_mut()
            .for_each(|diagnostic| diagnostic.file = self.to_display_path(&diagnostic.file));
        self.tuning.iter().for_each(|(path, source)| bundle.apply_tuning(path, source));
        bundle
    }

    /// Converts the repository-relative `name` to a path that is valid from the user's working
    /// directory.
    fn to_display_path(&self, name: &str) -> String {
        let argument_path = self.file.to_string_lossy();
        match (argument_path.strip_suffix(&self.relative_path), &self.root) {
            _ if name == self.relative_path => argument_path.into_owned(),
            _ if name.contains('@') => name.to_owned(),
            (Some(prefix), _) => format!("{prefix}{name}"),
            (None, root) => {
                root.clone().unwrap_or_default().join(name).to_string_lossy().into_owned()
            }
        }
    }

    /// Loads the workflow and its local reusable workflows, but none from other repositories.
    pub fn load_offline(&self) -> Bundle {
        self.finalize_bundle(Bundle::load(&self.relative_path, &self.source, &mut |origin| {
            self.read_local_workflow(origin)
        }))
    }

    pub async fn load_with_remotes(&self, server: &str, token: &str) -> Bundle {
        let fetch = async |origin| {
            let Origin::Remote(file) = origin else {
                bail!("the workflow is not in a git repository")
            };
            let remote = Remote::new(server, &file.repository, token)?;
            Ok(remote.read_file(&file.git_ref, &file.path).await?)
        };
        let fetch = async |origin| fetch(origin).await.map_err(|error| format!("{error:#}"));
        self.finalize_bundle(
            Bundle::load_with_fetch(
                &self.relative_path,
                &self.source,
                |origin| self.read_local_workflow(origin),
                fetch,
            )
            .await,
        )
    }
}

/// Validates a workflow, or a tuning file against the workflows in the adjacent `workflows`
/// directory.
pub fn check_file(file: &Path) -> Result<Vec<Diagnostic>> {
    if !file.ends_with("gridci.yml") || file.ends_with("workflows/gridci.yml") {
        return Ok(Loader::open(file)?.with_tuning(None)?.load_offline().diagnostics);
    }
    let (path, directory) = (file.to_string_lossy(), file.with_file_name("workflows"));
    let read_workflow = |name: &str| read_text(&directory.join(name)).ok();
    Ok(Tuning::check_all_entries(&path, &read_text(file)?, read_workflow))
}

/// Prints the diagnostics of `bundle`, and returns an error if any of them is an error.
pub fn require_valid_bundle(bundle: Bundle) -> Result<Bundle> {
    bundle.diagnostics.iter().for_each(print_stderr);
    match bundle.diagnostics.iter().filter(|diagnostic| Diagnostic::is_error(diagnostic)).count() {
        0 => Ok(bundle),
        1 => bail!("the workflow has an error"),
        error_count => bail!("the workflow has {error_count} errors"),
    }
}
