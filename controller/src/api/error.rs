//! Maps every domain error to a gRPC code, and every gRPC code to an HTTP status.
//!
//! An internal error is logged here, when it is converted. The services do not log the errors that
//! they return.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use http::StatusCode;
use tonic::{Code, Status};

use crate::auth::AuthError;
use crate::github::{GitHubError, JobTokenError, WebhookError};
use crate::runs::{
    CacheError, CommandError, FleetError, JobError, QueryError, SessionError, SubmitError,
};
use crate::storage::StorageError;
use crate::storage::uploads::UploadError;

/// The error of a request, as it is reported to the client over gRPC or HTTP.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    code: Code,
    message: String,
}

impl ApiError {
    fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }

    pub(super) fn invalid_argument(message: impl Display) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub(super) fn unauthenticated(message: impl Display) -> Self {
        Self::new(Code::Unauthenticated, message)
    }

    pub(super) fn permission_denied(message: impl Display) -> Self {
        Self::new(Code::PermissionDenied, message)
    }

    pub(super) fn not_found(message: impl Display) -> Self {
        Self::new(Code::NotFound, message)
    }

    pub(super) fn unavailable(message: impl Display) -> Self {
        Self::new(Code::Unavailable, message)
    }

    /// Logs `error` for the operator, and converts it to an internal error.
    pub(super) fn internal(error: impl Display) -> Self {
        tracing::error!("{error:#}");
        Self::new(Code::Internal, format!("internal error on the controller: {error:#}"))
    }

    pub(super) fn missing_token() -> Self {
        Self::unauthenticated("this request requires a token")
    }

    pub(super) fn admin_required(operation: &str) -> Self {
        Self::permission_denied(format!("{operation} requires an admin token"))
    }

    pub(super) fn github_not_connected() -> Self {
        Self::new(
            Code::FailedPrecondition,
            "the controller is not connected to GitHub; run `gridci github setup`, and restart it",
        )
    }

    /// Logs and converts an I/O `error` of the blob store.
    pub(super) fn from_blob_error(error: io::Error) -> Self {
        let internal_error = Self::internal(&error);
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::new(
                Code::ResourceExhausted,
                "the controller's disk is full; the data was not stored",
            ),
            // The bucket is unreachable.
            ErrorKind::Other => Self::unavailable(internal_error),
            _ => internal_error,
        }
    }

    pub(super) fn to_http_status(&self) -> StatusCode {
        match self.code {
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::FailedPrecondition => StatusCode::UNPROCESSABLE_ENTITY,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl From<ApiError> for Status {
    fn from(error: ApiError) -> Self {
        Self::new(error.code, error.message)
    }
}

/// Converts each domain error to a `Status` through [`ApiError`], for `?` in gRPC handlers.
macro_rules! impl_status_from {
    ($($error:ty),*) => {$(
        impl From<$error> for Status {
            fn from(error: $error) -> Self {
                ApiError::from(error).into()
            }
        }
    )*};
}

impl_status_from!(
    AuthError,
    CacheError,
    CommandError,
    FleetError,
    GitHubError,
    JobError,
    JobTokenError,
    QueryError,
    SessionError,
    StorageError,
    SubmitError
);

impl From<StorageError> for ApiError {
    fn from(error: StorageError) -> Self {
        if error.is_unavailable() { Self::unavailable(error) } else { Self::internal(error) }
    }
}

impl From<UploadError> for ApiError {
    fn from(error: UploadError) -> Self {
        let code = match error {
            UploadError::MessageTooLarge(_) => Code::OutOfRange,
            UploadError::Interrupted(_) | UploadError::InProgress | UploadError::SourceChanged => {
                Code::Unavailable
            }
            UploadError::MissingDigest => Code::Aborted,
            UploadError::TooLarge { .. } => Code::ResourceExhausted,
            UploadError::DigestMismatch => Code::DataLoss,
            UploadError::Io(cause) => return Self::from_blob_error(cause),
            UploadError::Task(cause) => return Self::internal(cause),
        };
        Self::new(code, error)
    }
}

impl From<AuthError> for ApiError {
    fn from(error: AuthError) -> Self {
        match error {
            AuthError::UnknownToken | AuthError::ExpiredToken | AuthError::InvalidJobToken => {
                Self::unauthenticated(error)
            }
            AuthError::RepositoryDenied { .. } => Self::permission_denied(error),
            AuthError::Storage(cause) => cause.into(),
        }
    }
}

impl From<GitHubError> for ApiError {
    fn from(error: GitHubError) -> Self {
        let code = if error.is_permanent() { Code::FailedPrecondition } else { Code::Unavailable };
        Self::new(code, error)
    }
}

impl From<WebhookError> for ApiError {
    fn from(error: WebhookError) -> Self {
        match error {
            WebhookError::InvalidSignature => Self::unauthenticated(error),
            WebhookError::InvalidRequest => Self::invalid_argument(error),
            WebhookError::Storage(_) => Self::unavailable(error),
        }
    }
}

impl From<JobTokenError> for ApiError {
    fn from(error: JobTokenError) -> Self {
        match error {
            JobTokenError::NoLease => Self::permission_denied(error),
            JobTokenError::Writer(cause) => cause.into(),
            JobTokenError::GitHub(cause) => cause.into(),
        }
    }
}

impl From<QueryError> for ApiError {
    fn from(error: QueryError) -> Self {
        match error {
            QueryError::NotFound(cause) => Self::not_found(cause),
            QueryError::Storage(cause) => cause.into(),
            QueryError::Blob(cause) => Self::from_blob_error(cause),
        }
    }
}

impl From<CommandError> for ApiError {
    fn from(error: CommandError) -> Self {
        match error {
            CommandError::Rejected(_) => Self::new(Code::FailedPrecondition, error),
            CommandError::Query(cause) => cause.into(),
            CommandError::Storage(cause) => cause.into(),
            CommandError::Blob(cause) => Self::from_blob_error(cause),
            CommandError::Internal(cause) => Self::internal(cause),
        }
    }
}

impl From<SubmitError> for ApiError {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::Invalid(_) | SubmitError::MissingHeader | SubmitError::InvalidPack(_) => {
                Self::invalid_argument(error)
            }
            SubmitError::IncompletePack(_) | SubmitError::CommitsNotUploaded => {
                Self::new(Code::FailedPrecondition, error)
            }
            SubmitError::Auth(cause) => cause.into(),
            SubmitError::Upload(cause) => cause.into(),
            SubmitError::Storage(cause) => cause.into(),
            SubmitError::Blob(cause) => Self::from_blob_error(cause),
            SubmitError::Internal(cause) => Self::internal(cause),
        }
    }
}

impl From<CacheError> for ApiError {
    fn from(error: CacheError) -> Self {
        match error {
            CacheError::InvalidRepository(_) => Self::invalid_argument(error),
            CacheError::KeyNotFound { .. } => Self::not_found(error),
            CacheError::Auth(cause) => cause.into(),
            CacheError::Storage(cause) => cause.into(),
        }
    }
}

impl From<FleetError> for ApiError {
    fn from(error: FleetError) -> Self {
        match error {
            FleetError::NotFound(_) => Self::not_found(error),
            FleetError::Storage(cause) => cause.into(),
        }
    }
}

impl From<SessionError> for ApiError {
    fn from(error: SessionError) -> Self {
        let code = match error {
            SessionError::MissingHello => Code::InvalidArgument,
            SessionError::Unsupported(_) => Code::FailedPrecondition,
            SessionError::Denied(_) => Code::PermissionDenied,
            SessionError::Revoked { .. } => Code::Unauthenticated,
            SessionError::Replaced => Code::Aborted,
            SessionError::Auth(cause) => return cause.into(),
            SessionError::Storage(cause) => return cause.into(),
        };
        Self::new(code, error)
    }
}

impl From<JobError> for ApiError {
    fn from(error: JobError) -> Self {
        let code = match error {
            JobError::LeaseEnded => Code::PermissionDenied,
            JobError::Invalid(_) => Code::InvalidArgument,
            JobError::LogTooLarge | JobError::TooManyArtifacts => Code::ResourceExhausted,
            JobError::ArtifactExists { .. } | JobError::CacheExists { .. } => Code::AlreadyExists,
            JobError::CacheNotFound => Code::NotFound,
            // The runner retains the log and retries, for example until disk space is available.
            JobError::LogWrite(cause) => return Self::unavailable(Self::from_blob_error(cause)),
            JobError::Query(cause) => return cause.into(),
            JobError::Upload(cause) => return cause.into(),
            JobError::Storage(cause) => return cause.into(),
            JobError::Blob(cause) => return Self::from_blob_error(cause),
            JobError::Internal(cause) => return Self::internal(cause),
        };
        Self::new(code, error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blob_error_code_depends_on_io_error_kind() {
        let kinds = [ErrorKind::StorageFull, ErrorKind::Other, ErrorKind::NotFound];
        assert_eq!(
            kinds.map(|kind| ApiError::from_blob_error(kind.into()).code),
            [Code::ResourceExhausted, Code::Unavailable, Code::Internal]
        );
    }

    #[test]
    fn log_write_to_full_disk_is_retryable() {
        let status = Status::from(JobError::LogWrite(ErrorKind::StorageFull.into()));
        assert_eq!(status.code(), Code::Unavailable);
        assert!(status.message().contains("disk is full"), "{status}");
    }

    #[test]
    fn wrapped_error_has_code_of_its_cause() {
        let error = ApiError::from(SubmitError::Auth(AuthError::ExpiredToken));
        assert_eq!(error.to_http_status(), StatusCode::UNAUTHORIZED);
        let status = Status::from(JobError::Upload(UploadError::DigestMismatch));
        assert_eq!(status.code(), Code::DataLoss);
    }
}
