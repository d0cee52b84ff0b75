//! The `Jobs` service, which transfers a job's logs, source, artifacts and caches. A job token is
//! valid only for that job, and only while it has its lease.

use std::sync::Arc;

use gridci_proto::jobs_server::Jobs;
use gridci_proto::{
    Artifact, ArtifactName, Artifacts, BlobId, CacheEntry, CacheMatch, CacheQuery, CellKey, Chunk,
    Empty, GitHubToken, LogChunk, LogLength, ObjectIds, Upload, UploadLength,
};
use tonic::{Request, Response, Status, Streaming};

use super::authenticate_job;
use super::streams::{ResponseStream, convert_upload, stream_blob, stream_chunks};
use crate::api::{ApiError, ApiState};
use crate::github::JobTokens;
use crate::runs::JobServices;
use crate::storage::Storage;

type ChunkStream = ResponseStream<Chunk>;

pub struct JobsService {
    storage: Arc<Storage>,
    jobs: JobServices,
    github_tokens: Option<JobTokens>,
}

impl JobsService {
    pub fn new(state: &ApiState) -> Self {
        Self {
            storage: state.storage.clone(),
            jobs: state.services.jobs.clone(),
            github_tokens: state.github.as_ref().map(|github| github.job_tokens.clone()),
        }
    }

    /// Returns the calling job's key and the message of `request`. The services check the lease.
    fn authenticate_request<T>(&self, request: Request<T>) -> Result<(CellKey, T), ApiError> {
        let key = authenticate_job(&self.storage.keys, request.metadata().as_ref())?;
        Ok((key, request.into_inner()))
    }
}

#[tonic::async_trait]
impl Jobs for JobsService {
    type FetchSourceStream = ChunkStream;
    type DownloadArtifactStream = ChunkStream;
    type DownloadCacheStream = ChunkStream;

    async fn append_log(&self, request: Request<LogChunk>) -> Result<Response<LogLength>, Status> {
        let (key, chunk) = self.authenticate_request(request)?;
        Ok(Response::new(LogLength { bytes: self.jobs.logs.append_chunk(key, chunk).await? }))
    }

    async fn fetch_source(
        &self,
        request: Request<ObjectIds>,
    ) -> Result<Response<ChunkStream>, Status> {
        let (key, ObjectIds { object_ids }) = self.authenticate_request(request)?;
        Ok(stream_chunks(self.jobs.sources.create_pack(key, &object_ids).await?))
    }

    async fn upload_artifact(
        &self,
        request: Request<Streaming<Upload>>,
    ) -> Result<Response<Artifact>, Status> {
        let (key, upload) = self.authenticate_request(request)?;
        Ok(Response::new(self.jobs.artifacts.upload_artifact(key, convert_upload(upload)).await?))
    }

    async fn resume_upload(
        &self,
        request: Request<Upload>,
    ) -> Result<Response<UploadLength>, Status> {
        let (key, Upload { part: header }) = self.authenticate_request(request)?;
        let bytes = self.jobs.uploads.get_resume_offset(key, header).await?;
        Ok(Response::new(UploadLength { bytes }))
    }

    async fn list_artifacts(&self, request: Request<Empty>) -> Result<Response<Artifacts>, Status> {
        let (key, _) = self.authenticate_request(request)?;
        Ok(Response::new(Artifacts { artifacts: self.jobs.artifacts.list_artifacts(key).await? }))
    }

    async fn download_artifact(
        &self,
        request: Request<BlobId>,
    ) -> Result<Response<ChunkStream>, Status> {
        let (key, BlobId { id }) = self.authenticate_request(request)?;
        stream_blob(&self.storage.blobs, &self.jobs.artifacts.get_blob(key, id).await?).await
    }

    async fn delete_artifact(
        &self,
        request: Request<ArtifactName>,
    ) -> Result<Response<Artifacts>, Status> {
        let (key, ArtifactName { name }) = self.authenticate_request(request)?;
        Ok(Response::new(Artifacts {
            artifacts: self.jobs.artifacts.delete_artifact(key, name).await?,
        }))
    }

    async fn save_cache(
        &self,
        request: Request<Streaming<Upload>>,
    ) -> Result<Response<CacheEntry>, Status> {
        let (key, upload) = self.authenticate_request(request)?;
        Ok(Response::new(self.jobs.caches.save_entry(key, convert_upload(upload)).await?))
    }

    async fn find_cache(
        &self,
        request: Request<CacheQuery>,
    ) -> Result<Response<CacheMatch>, Status> {
        let (key, query) = self.authenticate_request(request)?;
        Ok(Response::new(CacheMatch { entry: self.jobs.caches.find_entry(key, query).await? }))
    }

    async fn download_cache(
        &self,
        request: Request<BlobId>,
    ) -> Result<Response<ChunkStream>, Status> {
        let (key, BlobId { id }) = self.authenticate_request(request)?;
        stream_blob(&self.storage.blobs, &self.jobs.caches.get_blob(key, id).await?).await
    }

    async fn verify_cache(&self, request: Request<BlobId>) -> Result<Response<Empty>, Status> {
        let (key, BlobId { id }) = self.authenticate_request(request)?;
        self.jobs.caches.verify_entry(key, id).await?;
        Ok(Response::new(Empty {}))
    }

    async fn renew_git_hub_token(
        &self,
        request: Request<Empty>,
    ) -> Result<Response<GitHubToken>, Status> {
        let (key, _) = self.authenticate_request(request)?;
        let tokens = self.github_tokens.as_ref().ok_or_else(ApiError::github_not_connected)?;
        Ok(Response::new(tokens.get_token(key).await?))
    }
}
