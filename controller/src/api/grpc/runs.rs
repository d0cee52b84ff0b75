//! The `Runs` service, which implements the command-line client's operations.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use gridci_engine::RerunSelection;
use gridci_proto::approval::Subject;
use gridci_proto::delete_caches_request::Selection;
use gridci_proto::runs_server::Runs;
use gridci_proto::{
    Approval, CacheList, CancelRequest, Chunk, Commit, DeleteCachesRequest, DeleteRequest,
    DispatchRequest, Empty, ListCachesRequest, ListRequest, ManageRunnerRequest, ObjectIds,
    RerunRequest, Run, RunArtifact, RunId, RunList, RunRef, Runners, Secret, Secrets, Source,
    Submission, Update, Upload, WatchRequest,
};
use tonic::{Request, Response, Status, Streaming};

use super::streams::{ResponseStream, convert_upload, stream_blob};
use crate::api::{ApiError, ApiState, get_bearer_digest};
use crate::auth::{Principal, Role};
use crate::storage::db::secrets;

const MAX_LIST_LIMIT: u32 = 1000;

pub struct RunsService {
    pub state: Arc<ApiState>,
}

impl RunsService {
    /// Authenticates a user or admin token. Returns its principal and the message of `request`.
    async fn authenticate_client<T>(
        &self,
        request: Request<T>,
    ) -> Result<(Principal, T), ApiError> {
        let digest = get_bearer_digest(request.metadata().as_ref())?;
        let principal = self.state.authenticator.authenticate(digest).await?;
        if !principal.role.is_client() {
            return Err(ApiError::permission_denied(format!(
                "this is a {} token; a client needs a user or admin token",
                principal.role.as_str()
            )));
        }
        Ok((principal, request.into_inner()))
    }

    async fn authenticate_admin<T>(
        &self,
        request: Request<T>,
        operation: &str,
    ) -> Result<(Principal, T), ApiError> {
        let (principal, message) = self.authenticate_client(request).await?;
        if principal.role != Role::Admin {
            return Err(ApiError::admin_required(operation));
        }
        Ok((principal, message))
    }
}

#[tonic::async_trait]
impl Runs for RunsService {
    type WatchStream = ResponseStream<Update>;
    type DownloadArtifactStream = ResponseStream<Chunk>;

    async fn known_commits(&self, request: Request<Source>) -> Result<Response<ObjectIds>, Status> {
        let (principal, source) = self.authenticate_client(request).await?;
        let submissions = &self.state.services.submissions;
        let object_ids = submissions.list_known_commits(&principal, &source).await?;
        Ok(Response::new(ObjectIds { object_ids }))
    }

    async fn upload_source(
        &self,
        request: Request<Streaming<Upload>>,
    ) -> Result<Response<Empty>, Status> {
        let (principal, upload) = self.authenticate_client(request).await?;
        self.state.services.submissions.upload_source(&principal, convert_upload(upload)).await?;
        Ok(Response::new(Empty {}))
    }

    async fn submit(&self, request: Request<Submission>) -> Result<Response<RunRef>, Status> {
        let (principal, submission) = self.authenticate_client(request).await?;
        let RunId(id) = self.state.services.submissions.submit_run(&principal, submission).await?;
        Ok(Response::new(RunRef { id }))
    }

    async fn show(&self, request: Request<RunRef>) -> Result<Response<Run>, Status> {
        let (principal, RunRef { id }) = self.authenticate_client(request).await?;
        Ok(Response::new(self.state.services.queries.get_run(&principal, RunId(id)).await?))
    }

    async fn list(&self, request: Request<ListRequest>) -> Result<Response<RunList>, Status> {
        let (principal, ListRequest { limit, before_id }) =
            self.authenticate_client(request).await?;
        if limit > MAX_LIST_LIMIT {
            return Err(Status::invalid_argument(format!(
                "the limit is {limit}, but one call lists at most {MAX_LIST_LIMIT} runs"
            )));
        }
        let queries = &self.state.services.queries;
        let runs = queries.list_runs(principal, before_id.map(RunId), limit as usize).await?;
        Ok(Response::new(RunList { runs }))
    }

    async fn watch(
        &self,
        request: Request<WatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let (principal, request) = self.authenticate_client(request).await?;
        let updates = self.state.services.queries.watch_run(&principal, request).await?;
        Ok(Response::new(updates.err_into().boxed()))
    }

    async fn cancel(&self, request: Request<CancelRequest>) -> Result<Response<Empty>, Status> {
        let (principal, CancelRequest { run, force }) = self.authenticate_client(request).await?;
        let services = &self.state.services;
        services.queries.authorize(&principal, RunId(run)).await?;
        services.commands.cancel_run(&principal, RunId(run), force).await?;
        Ok(Response::new(Empty {}))
    }

    async fn rerun(&self, request: Request<RerunRequest>) -> Result<Response<Empty>, Status> {
        let (principal, RerunRequest { run, failed_only, job }) =
            self.authenticate_client(request).await?;
        let selection = match job {
            Some(job) => RerunSelection::Job(job),
            None if failed_only => RerunSelection::Failed,
            None => RerunSelection::All,
        };
        let services = &self.state.services;
        services.queries.authorize(&principal, RunId(run)).await?;
        services.commands.rerun(RunId(run), selection, principal.name).await?;
        Ok(Response::new(Empty {}))
    }

    async fn approve(&self, request: Request<Approval>) -> Result<Response<Empty>, Status> {
        let (principal, Approval { subject }) = self.authenticate_client(request).await?;
        match subject {
            Some(Subject::Run(run)) => {
                let (services, is_admin) = (&self.state.services, principal.role == Role::Admin);
                services.queries.authorize(&principal, RunId(run)).await?;
                services.commands.approve_run(RunId(run), None, principal.name, is_admin).await?;
            }
            Some(Subject::Commit(Commit { repository, sha })) => {
                principal.require_access(&repository)?;
                let approvals = &self.state.require_github()?.approvals;
                approvals.approve_commit(&repository, &sha, &principal.name).await?;
            }
            None => return Err(Status::invalid_argument("an approval requires a run or a commit")),
        }
        Ok(Response::new(Empty {}))
    }

    async fn dispatch(
        &self,
        request: Request<DispatchRequest>,
    ) -> Result<Response<RunRef>, Status> {
        let (principal, request) = self.authenticate_client(request).await?;
        let dispatcher = &self.state.require_github()?.dispatcher;
        principal.require_access(&request.repository)?;
        let RunId(id) = dispatcher.dispatch_workflow(&principal.name, request).await?;
        Ok(Response::new(RunRef { id }))
    }

    async fn set_secret(&self, request: Request<Secret>) -> Result<Response<Empty>, Status> {
        let (principal, secret) =
            self.authenticate_admin(request, "changing a secret or a variable").await?;
        let update = self.state.storage.run_blocking(move |storage| {
            storage.database.write(|db| secrets::set(db, &storage.keys, secret, &principal.name))
        });
        update.await?.map_err(ApiError::invalid_argument)?;
        Ok(Response::new(Empty {}))
    }

    async fn list_secrets(&self, request: Request<Empty>) -> Result<Response<Secrets>, Status> {
        self.authenticate_admin(request, "listing secrets or variables").await?;
        Ok(Response::new(Secrets { secrets: self.state.storage.read(secrets::list).await? }))
    }

    async fn download_artifact(
        &self,
        request: Request<RunArtifact>,
    ) -> Result<Response<Self::DownloadArtifactStream>, Status> {
        let (principal, RunArtifact { run, id }) = self.authenticate_client(request).await?;
        let queries = &self.state.services.queries;
        queries.authorize(&principal, RunId(run)).await?;
        let (_, blob) = queries.get_artifact(RunId(run), id).await?;
        stream_blob(&self.state.storage.blobs, &blob).await
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Result<Response<Empty>, Status> {
        let (principal, DeleteRequest { run, logs_only }) =
            self.authenticate_client(request).await?;
        self.state.services.deletion.delete_run(&principal, RunId(run), logs_only).await?;
        Ok(Response::new(Empty {}))
    }

    async fn list_caches(
        &self,
        request: Request<ListCachesRequest>,
    ) -> Result<Response<CacheList>, Status> {
        let (principal, ListCachesRequest { repository }) =
            self.authenticate_client(request).await?;
        let entries = self.state.services.caches.list_entries(&principal, repository).await?;
        Ok(Response::new(CacheList { entries }))
    }

    async fn delete_caches(
        &self,
        request: Request<DeleteCachesRequest>,
    ) -> Result<Response<CacheList>, Status> {
        let (principal, DeleteCachesRequest { repository, selection }) =
            self.authenticate_client(request).await?;
        let key = match selection {
            Some(Selection::Key(key)) => Some(key),
            Some(Selection::All(_)) => None,
            None => return Err(Status::invalid_argument("select a key or all entries")),
        };
        let caches = &self.state.services.caches;
        let entries = caches.delete_entries(&principal, repository, key).await?;
        Ok(Response::new(CacheList { entries }))
    }

    async fn list_runners(&self, request: Request<Empty>) -> Result<Response<Runners>, Status> {
        self.authenticate_admin(request, "listing runners").await?;
        Ok(Response::new(Runners { runners: self.state.services.fleet.list_runners().await? }))
    }

    async fn manage_runner(
        &self,
        request: Request<ManageRunnerRequest>,
    ) -> Result<Response<Empty>, Status> {
        let (principal, request) = self.authenticate_admin(request, "managing a runner").await?;
        self.state.services.fleet.manage_runner(request, principal.name).await?;
        Ok(Response::new(Empty {}))
    }
}
