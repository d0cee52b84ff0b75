//! Loads a workflow together with all reusable workflows that it calls.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use futures_util::future::join_all;
use itertools::Itertools;

use crate::Tuning;
use crate::diagnostic::{Diagnostic, Position, Problems};
use crate::workflow::{Permissions, Remote, Uses, Workflow};

const MAX_CALL_DEPTH: usize = 10;
const MAX_CALLED_FILES: usize = 50;

/// The location of a workflow file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// A path relative to the root of the run's repository.
    Local(String),
    Remote(Remote),
}

impl Origin {
    /// Resolves `target` relative to this file. A local call uses the repository and ref of the
    /// calling file.
    fn resolve_call(&self, target: &Uses) -> Option<Self> {
        match (self, target) {
            (_, Uses::Image(_)) => None,
            (_, Uses::Remote(remote)) => Some(Self::Remote(remote.clone())),
            (Self::Local(_), Uses::Local(path) | Uses::SameRepository(path)) => {
                Some(Self::Local(path.clone()))
            }
            (Self::Remote(caller), Uses::Local(path) | Uses::SameRepository(path)) => {
                Some(Self::Remote(Remote { path: path.clone(), ..caller.clone() }))
            }
        }
    }

    pub(crate) fn get_file_name(&self) -> &str {
        self.path().rsplit('/').next().unwrap_or_default()
    }

    fn path(&self) -> &str {
        match self {
            Self::Local(path) | Self::Remote(Remote { path, .. }) => path,
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Local(path) => formatter.write_str(path),
            Self::Remote(remote) => remote.fmt(formatter),
        }
    }
}

/// The result of looking up a called workflow.
#[derive(Clone)]
pub enum Lookup {
    /// The source text of the file.
    Found(String),
    /// The reason to show in the diagnostic of the calling job.
    Failed(String),
    /// The file is unavailable, for example a remote file in offline mode. The call is not
    /// validated.
    Skipped,
}

#[derive(Debug)]
pub struct File {
    pub origin: Origin,
    pub(crate) is_root: bool,
    pub source: Arc<str>,
    pub workflow: Workflow,
    /// Maps the index of a calling job to the index of the called file.
    pub callees: HashMap<usize, usize>,
}

/// A root workflow, the workflows that it calls, and its tuning file.
#[derive(Debug)]
pub struct Bundle {
    /// The root workflow is first.
    pub files: Vec<File>,
    pub tuning: Tuning,
    pub diagnostics: Vec<Diagnostic>,
}

impl Bundle {
    pub fn load(path: &str, source: &str, lookup: &mut dyn FnMut(&Origin) -> Lookup) -> Self {
        let mut loader = Loader {
            lookup,
            files: Vec::new(),
            problems: Vec::new(),
            visited_calls: HashSet::new(),
        };
        loader.add_file(Origin::Local(path.to_owned()), source);
        loader.visit_calls(&mut vec![0], None);
        let problems_by_file = loader.problems.into_iter().zip(&loader.files);
        let diagnostics = problems_by_file
            .flat_map(|(problems, file)| {
                problems.into_diagnostics(&file.origin.to_string(), &file.source)
            })
            .collect();
        Self { files: loader.files, tuning: Tuning::default(), diagnostics }
    }

    /// Loads a bundle like [`load`](Self::load), and calls `fetch` for each file that `lookup`
    /// skips.
    pub async fn load_with_fetch<E: fmt::Display, F: Future<Output = Result<String, E>>>(
        path: &str,
        source: &str,
        lookup: impl Fn(&Origin) -> Lookup,
        fetch: impl Fn(Origin) -> F,
    ) -> Self {
        let mut fetched_sources = HashMap::<Origin, Lookup>::new();
        loop {
            let mut missing_origins = Vec::new();
            let bundle =
                Self::load(path, source, &mut |origin| match fetched_sources.get(origin) {
                    Some(lookup_result) => lookup_result.clone(),
                    None => {
                        let lookup_result = lookup(origin);
                        if matches!(lookup_result, Lookup::Skipped)
                            && !missing_origins.contains(origin)
                        {
                            missing_origins.push(origin.clone());
                        }
                        lookup_result
                    }
                });
            if missing_origins.is_empty() || !bundle.is_valid() {
                return bundle;
            }
            let sources = join_all(missing_origins.iter().cloned().map(&fetch)).await;
            let sources = sources.into_iter().map(|source| {
                source.map_or_else(|error| Lookup::Failed(format!("{error:#}")), Lookup::Found)
            });
            fetched_sources.extend(missing_origins.into_iter().zip(sources));
        }
    }

    /// Adds a tuning file and validates its entries against the workflows of this bundle.
    pub fn apply_tuning(&mut self, path: &str, source: &str) {
        let mut problems = Problems::default();
        self.tuning = Tuning::read(source, &mut problems);
        self.files.iter().for_each(|file| self.tuning.check_file(file, &mut problems));
        self.diagnostics.extend(problems.into_diagnostics(path, source));
    }

    /// Returns true if [`apply_tuning`](Self::apply_tuning) would report no error for `tuning`.
    pub fn is_tuning_valid(&self, tuning: &str) -> bool {
        let mut problems = Problems::default();
        let tuning = Tuning::read(tuning, &mut problems);
        self.files.iter().for_each(|file| tuning.check_file(file, &mut problems));
        problems.into_result(()).is_ok()
    }

    /// Returns the location and source text of each file.
    pub fn iter_sources(&self) -> impl Iterator<Item = (String, String)> {
        self.files.iter().map(|file| (file.origin.to_string(), file.source.to_string()))
    }

    pub fn get_root_file(&self) -> &File {
        &self.files[0]
    }

    pub fn is_valid(&self) -> bool {
        !self.diagnostics.iter().any(Diagnostic::is_error)
    }
}

#[derive(Debug, thiserror::Error)]
enum CallError {
    #[error("'{0}' is not a file inside a repository")]
    InvalidPath(Origin),
    #[error("cannot read {origin}: {reason}")]
    Unreadable { origin: Origin, reason: String },
    #[error("a run may call at most {MAX_CALLED_FILES} different workflows")]
    TooManyFiles,
    #[error("this call is recursive: {}", .call_chain.iter().join(" calls "))]
    Recursive { call_chain: Vec<Origin> },
    #[error("workflows may call each other at most {MAX_CALL_DEPTH} levels deep")]
    TooDeep,
}

struct Loader<'a> {
    lookup: &'a mut dyn FnMut(&Origin) -> Lookup,
    files: Vec<File>,
    problems: Vec<Problems>,
    /// The `(file index, call depth, permissions)` combinations that were already validated.
    visited_calls: HashSet<(usize, usize, Option<Permissions>)>,
}

impl Loader<'_> {
    fn add_file(&mut self, origin: Origin, source: &str) -> usize {
        let mut problems = Problems::default();
        let workflow = Workflow::read(source, &mut problems);
        if let Some(interface) =
            workflow.triggers.call_interface.as_ref().filter(|_| !self.files.is_empty())
        {
            interface.check_defaults(&mut problems);
        }
        self.files.push(File {
            origin,
            is_root: self.files.is_empty(),
            source: source.into(),
            workflow,
            callees: HashMap::new(),
        });
        self.problems.push(problems);
        self.files.len() - 1
    }

    fn find_or_load_file(&mut self, origin: Origin) -> Result<Option<usize>, CallError> {
        if let Some(index) = self.files.iter().position(|file| file.origin == origin) {
            return Ok(Some(index));
        }
        if origin.path().split('/').any(|segment| matches!(segment, "" | "..")) {
            return Err(CallError::InvalidPath(origin));
        }
        if self.files.len() > MAX_CALLED_FILES {
            return Err(CallError::TooManyFiles);
        }
        match (self.lookup)(&origin) {
            Lookup::Found(source) => Ok(Some(self.add_file(origin, &source))),
            Lookup::Failed(reason) => Err(CallError::Unreadable { origin, reason }),
            Lookup::Skipped => Ok(None),
        }
    }

    /// Validates the calls in the last file of `call_stack`, whose caller has
    /// `granted_permissions`.
    fn visit_calls(
        &mut self,
        call_stack: &mut Vec<usize>,
        granted_permissions: Option<Permissions>,
    ) {
        let caller = call_stack[call_stack.len() - 1];
        if !self.visited_calls.insert((caller, call_stack.len(), granted_permissions)) {
            return;
        }
        for index in 0..self.files[caller].workflow.jobs.len() {
            let File { origin, workflow, .. } = &self.files[caller];
            let job = &workflow.jobs[index];
            let granted_permissions =
                job.permissions.or(workflow.permissions).or(granted_permissions);
            let Some(call) = job.as_call() else { continue };
            let Some(target) = call.target.as_ref().and_then(|target| origin.resolve_call(target))
            else {
                continue;
            };
            let position = call.position;
            match self.find_or_load_file(target).and_then(|callee| {
                callee.map(|callee| self.check_call_stack(call_stack, callee)).transpose()
            }) {
                Ok(Some(callee)) => {
                    self.files[caller].callees.insert(index, callee);
                    self.check_call(caller, index, callee, granted_permissions);
                    call_stack.push(callee);
                    self.visit_calls(call_stack, granted_permissions);
                    call_stack.pop();
                }
                Ok(None) => {}
                Err(error) => self.problems[caller].add_error(position, error),
            }
        }
    }

    fn check_call_stack(&self, call_stack: &[usize], callee: usize) -> Result<usize, CallError> {
        if call_stack.contains(&callee) {
            let files = call_stack.iter().chain([&callee]);
            let call_chain = files.map(|&file| self.files[file].origin.clone()).collect();
            return Err(CallError::Recursive { call_chain });
        }
        if call_stack.len() >= MAX_CALL_DEPTH {
            return Err(CallError::TooDeep);
        }
        Ok(callee)
    }

    fn check_call(
        &mut self,
        caller: usize,
        job: usize,
        callee: usize,
        granted_permissions: Option<Permissions>,
    ) {
        let job = &self.files[caller].workflow.jobs[job];
        let File { origin, workflow, .. } = &self.files[callee];
        let problems = &mut self.problems[caller];
        let mut report_error = |position: Position, reason: String| {
            problems.add_error(position, format!("{origin} {reason}"))
        };
        let requested_permissions =
            workflow.jobs.iter().map(|job| job.permissions).chain([workflow.permissions]).flatten();
        if let Some(excess_permissions) = granted_permissions.and_then(|granted_permissions| {
            requested_permissions.into_iter().find_map(|requested_permissions| {
                requested_permissions.describe_excess(&granted_permissions)
            })
        }) {
            report_error(
                job.position,
                format!("requests more permissions than this job has: {excess_permissions}"),
            );
        }
        match (job.as_call(), &workflow.triggers.call_interface) {
            (Some(call), Some(interface)) => call.check_arguments(interface, problems),
            (Some(call), None) => {
                report_error(call.position, "cannot be called: it lacks 'on: workflow_call'".into())
            }
            (None, _) => {}
        }
    }
}
