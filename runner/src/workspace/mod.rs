//! The directory that a job can write to, and the mapping between its paths on the host and in the
//! job's steps.
//!
//! A job in a container can create symlinks in the workspace that point anywhere on the host. The
//! runner therefore accesses the workspace only through [`cap_std`], which does not follow symlinks
//! that leave it.

use std::borrow::Cow;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt as _, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};

use crate::sys::JobUser;

/// The workspace root in a container, as on GitHub. Builds that record absolute paths depend on
/// this value being stable.
pub const ROOT_IN_CONTAINER: &str = "/__w";
pub const HOME_IN_CONTAINER: &str = "/github/home";
/// `GITHUB_WORKSPACE` in the container of a Docker action.
pub const WORKSPACE_IN_ACTION: &str = "/github/workspace";
pub const TEMP_DIRECTORY: &str = "_temp";
pub const HOME_DIRECTORY: &str = "_home";

pub const TEMP_FILE_MODE: u32 = 0o666;
/// Without this flag, opening a named pipe blocks until it has a writer.
const NON_BLOCKING: i32 = rustix::fs::OFlags::NONBLOCK.bits() as i32;
const MAX_STEP_FILE_BYTES: u64 = 4 << 20;

/// A job's root directory, which contains `GITHUB_WORKSPACE`, `RUNNER_TEMP` and `HOME`.
pub struct Workspace {
    root: PathBuf,
    directory: Dir,
    /// The path of `GITHUB_WORKSPACE` relative to `root`: `name/name`, as on GitHub.
    repository_path: PathBuf,
    is_in_container: OnceLock<()>,
    /// Set if the job's steps run on the host as a user other than the runner's.
    owner: OnceLock<JobUser>,
}

/// A path in a workspace, in its relative, host and step forms.
#[derive(Clone, Debug)]
pub struct WorkspacePath {
    pub relative_path: PathBuf,
    pub host_path: PathBuf,
    /// The absolute path that is valid for the job's steps.
    pub step_path: String,
}

impl WorkspacePath {
    pub fn file_name(&self) -> Cow<'_, str> {
        self.relative_path.file_name().unwrap_or_default().to_string_lossy()
    }

    pub fn to_container_path(&self) -> String {
        Path::new(ROOT_IN_CONTAINER).join(&self.relative_path).to_string_lossy().into_owned()
    }
}

impl Workspace {
    pub fn create(root: PathBuf, repository: &str) -> Result<Self> {
        let name = repository.rsplit('/').next().unwrap_or(repository);
        let repository = Path::new(name).join(name);
        for subdirectory in [Path::new(""), Path::new(name), &repository, Path::new(TEMP_DIRECTORY)]
        {
            fs::create_dir_all(root.join(subdirectory))
                .with_context(|| format!("cannot create a workspace in {}", root.display()))?;
        }
        let directory = Dir::open_ambient_dir(&root, cap_std::ambient_authority())?;
        Ok(Self {
            root,
            directory,
            repository_path: repository,
            is_in_container: OnceLock::new(),
            owner: OnceLock::new(),
        })
    }

    /// Creates the job's home directory. The steps of `gridci run` need it only when they run in a
    /// container.
    pub fn create_home(&self) -> io::Result<()> {
        self.directory.create_dir_all(HOME_DIRECTORY)
    }

    /// Makes the workspace writable for any container user. The permissions of the parent directory
    /// exclude other host users.
    pub fn grant_container_access(&self) -> io::Result<()> {
        self.create_home()?;
        for directory in self
            .repository_path
            .ancestors()
            .chain([Path::new(TEMP_DIRECTORY), Path::new(HOME_DIRECTORY)])
        {
            self.directory
                .set_permissions(Path::new(".").join(directory), build_permissions(0o777))?;
        }
        Ok(())
    }

    /// Changes the owner of the workspace to `user`, and only then lets `user` traverse the parent
    /// directory.
    pub fn change_owner(&self, user: &JobUser) -> io::Result<()> {
        chown_tree(user, &self.root)?;
        self.owner.get_or_init(|| user.clone());
        self.root.parent().map_or(Ok(()), |parent| user.grant_traverse(parent))
    }

    /// Changes the owner of `tree`, which the runner created for the job, to the workspace's owner,
    /// if one is set.
    pub fn chown_to_job_user(&self, tree: &Path) -> io::Result<()> {
        self.owner.get().map_or(Ok(()), |owner| chown_tree(owner, tree))
    }

    pub fn open_directory(&self, workspace_path: &WorkspacePath) -> Result<Dir> {
        let directory = self.directory.open_dir(Path::new(".").join(&workspace_path.relative_path));
        directory.with_context(|| {
            format!("{} is not a directory in the workspace", workspace_path.step_path)
        })
    }

    /// Switches step paths to the paths inside the job container.
    pub fn enter_container(&self) {
        self.is_in_container.get_or_init(|| ());
    }

    fn get_step_root(&self) -> &Path {
        self.is_in_container.get().map_or(&self.root, |()| Path::new(ROOT_IN_CONTAINER))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn resolve_path(&self, relative_path: impl AsRef<Path>) -> WorkspacePath {
        let relative_path = relative_path.as_ref().to_owned();
        let step_path = self.get_step_root().join(&relative_path).to_string_lossy().into_owned();
        WorkspacePath { host_path: self.root.join(&relative_path), step_path, relative_path }
    }

    /// Returns the path of `GITHUB_WORKSPACE`.
    pub fn get_repository_path(&self) -> WorkspacePath {
        self.resolve_path(&self.repository_path)
    }

    /// Maps `path`, as a step or a Docker action would write it, to a workspace path. Returns
    /// `None` if it is outside the workspace.
    pub fn map_step_path(&self, path: &Path) -> Option<WorkspacePath> {
        let path = normalize_path(&Path::new(&self.get_repository_path().step_path).join(path));
        let mount_points = [
            (self.root.as_path(), Path::new("")),
            (Path::new(ROOT_IN_CONTAINER), Path::new("")),
            (Path::new(WORKSPACE_IN_ACTION), &self.repository_path),
            (Path::new(HOME_IN_CONTAINER), Path::new(HOME_DIRECTORY)),
        ];
        mount_points.into_iter().find_map(|(step_path, relative_path)| {
            Some(self.resolve_path(normalize_path(
                &relative_path.join(path.strip_prefix(step_path).ok()?),
            )))
        })
    }

    pub fn to_repository_path(&self, path: &Path) -> Option<PathBuf> {
        Some(
            self.map_step_path(path)?
                .relative_path
                .strip_prefix(&self.repository_path)
                .ok()?
                .to_owned(),
        )
    }

    /// Returns the host path of `workspace_path` with all symlinks resolved. Fails if it is outside
    /// the workspace.
    pub fn canonicalize_path(&self, workspace_path: &WorkspacePath) -> Result<PathBuf> {
        let canonical_path = self.directory.canonicalize(&workspace_path.relative_path);
        Ok(self
            .root
            .join(canonical_path.with_context(|| {
                format!("{} is not in the workspace", workspace_path.step_path)
            })?))
    }

    /// Reads a text file of at most `max_bytes`. Returns `None` if the file does not exist.
    pub fn read_file(
        &self,
        workspace_path: &WorkspacePath,
        max_bytes: u64,
    ) -> Result<Option<String>> {
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(NON_BLOCKING);
        match self.directory.open_with(&workspace_path.relative_path, &options) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => read_text(
                file.map(cap_std::fs::File::into_std),
                &workspace_path.step_path,
                max_bytes,
            )
            .map(Some),
        }
    }

    /// Reads a small text file at a `path` that a step specified. `path` may be outside the
    /// workspace only if the job runs with the runner's privileges.
    pub fn read_step_file(&self, path: &Path) -> Result<String> {
        let display_path = path.to_string_lossy();
        match self.map_step_path(path) {
            Some(workspace_path) => self
                .read_file(&workspace_path, MAX_STEP_FILE_BYTES)?
                .with_context(|| format!("{display_path} does not exist")),
            None => {
                let has_runner_privileges =
                    self.is_in_container.get().is_none() && self.owner.get().is_none();
                ensure!(has_runner_privileges, "{display_path} is outside the workspace");
                let file = fs::File::options().read(true).custom_flags(NON_BLOCKING).open(path);
                read_text(file, &display_path, MAX_STEP_FILE_BYTES)
            }
        }
    }

    /// Creates a file in `RUNNER_TEMP` that any container user can read and write.
    pub fn write_temp_file(&self, name: &str, content: impl AsRef<[u8]>) -> Result<WorkspacePath> {
        let workspace_path = self.resolve_path(Path::new(TEMP_DIRECTORY).join(name));
        let create_file = || {
            self.directory.open_with(
                &workspace_path.relative_path,
                OpenOptions::new().write(true).create_new(true),
            )
        };
        // A step may have deleted the directory.
        let file = create_file().or_else(|_| {
            self.directory.create_dir_all(TEMP_DIRECTORY)?;
            self.directory.set_permissions(TEMP_DIRECTORY, build_permissions(0o777))?;
            create_file()
        });
        let mut file =
            file.with_context(|| format!("cannot create {}", workspace_path.step_path))?;
        file.set_permissions(build_permissions(TEMP_FILE_MODE))?;
        io::Write::write_all(&mut file, content.as_ref())?;
        Ok(workspace_path)
    }

    /// Replaces the content of a file created by [`write_temp_file`](Self::write_temp_file).
    pub fn rewrite_temp_file(
        &self,
        workspace_path: &WorkspacePath,
        content: impl AsRef<[u8]>,
    ) -> Result<()> {
        // Do not recreate a file that a step has deleted.
        if self.directory.remove_file(&workspace_path.relative_path).is_ok() {
            self.write_temp_file(&workspace_path.file_name(), content)?;
        }
        Ok(())
    }

    /// Moves the file or directory `private_path`, which the runner created, to `name` in the
    /// workspace root.
    pub fn move_into_workspace(&self, private_path: &Path, name: &str) -> Result<WorkspacePath> {
        self.chown_to_job_user(private_path)?;
        rustix::fs::renameat(rustix::fs::CWD, private_path, &self.directory, name)?;
        Ok(self.resolve_path(name))
    }
}

/// Makes `user` the owner of the tree at `root`, while the runtime moves its other tasks to another
/// thread. Unlike `spawn_blocking`, this cannot outlive a cancelled step and race with the next
/// step's changes to the tree.
fn chown_tree(user: &JobUser, root: &Path) -> io::Result<()> {
    tokio::task::block_in_place(|| user.chown_recursive(root))
}

fn build_permissions(mode: u32) -> cap_std::fs::Permissions {
    cap_std::fs::Permissions::from_std(fs::Permissions::from_mode(mode))
}

fn read_text(file: io::Result<fs::File>, display_path: &str, max_bytes: u64) -> Result<String> {
    let (file, mut bytes) =
        (file.with_context(|| format!("cannot read {display_path}"))?, Vec::new());
    ensure!(file.metadata()?.is_file(), "{display_path} is not a regular file");
    file.take(max_bytes + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {display_path}"))?;
    ensure!(
        bytes.len() as u64 <= max_bytes,
        "{display_path} is larger than the limit of {} MiB",
        max_bytes >> 20
    );
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

/// Removes the `.` and `..` components of `path` lexically, without accessing the file system.
pub fn normalize_path(path: &Path) -> PathBuf {
    let mut result = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(result.pop()),
            _ => result.push(component),
        }
    }
    result
}

/// Deletes `path` recursively, including read-only directories such as Go's module cache.
/// Blocks, so it must not be called on an async thread.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let directories = walkdir::WalkDir::new(path)
                .into_iter()
                .flatten()
                .filter(|entry| entry.file_type().is_dir());
            for directory in directories {
                let _ = fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o700));
            }
            fs::remove_dir_all(path)
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
