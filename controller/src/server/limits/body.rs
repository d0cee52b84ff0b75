//! Reads HTTP request bodies with size and time limits.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use futures_util::TryStreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::rejection::Rejection;

/// Maximum total bytes buffered for all requests. A webhook's signature can be verified only after
/// its entire body is buffered.
const MAX_BUFFERED_BYTES: usize = 128 << 20;
/// A body up to this size does not count toward `MAX_BUFFERED_BYTES`, so concurrent webhooks cannot
/// block a form submission.
const MAX_UNCOUNTED_BYTES: usize = 16 << 10;

pub struct BodyReader {
    capacity: Semaphore,
    timeout: Duration,
}

/// The buffer capacity reserved for one body; released on drop.
type BufferPermit<'a> = Option<SemaphorePermit<'a>>;

impl BodyReader {
    pub fn new(timeout: Duration) -> Self {
        Self { capacity: Semaphore::new(MAX_BUFFERED_BYTES), timeout }
    }

    /// Buffers `body`, which must not exceed `max_bytes`.
    pub async fn read(
        &self,
        body: Body,
        max_bytes: usize,
    ) -> Result<(Body, BufferPermit<'_>), Rejection> {
        if body.size_hint().lower() > max_bytes as u64 {
            return Err(Rejection::BodyTooLarge { max_bytes });
        }
        let result = tokio::time::timeout(self.timeout, self.read_chunks(body, max_bytes)).await;
        result.map_err(|_| Rejection::BodyTimeout)?
    }

    async fn read_chunks(
        &self,
        body: Body,
        max_bytes: usize,
    ) -> Result<(Body, BufferPermit<'_>), Rejection> {
        let (mut chunks, mut buffer) = (body.into_data_stream(), Vec::new());
        let mut permit: BufferPermit = None;
        while let Some(chunk) = chunks.try_next().await.map_err(|_| Rejection::BodyInterrupted)? {
            if buffer.len() + chunk.len() > max_bytes {
                return Err(Rejection::BodyTooLarge { max_bytes });
            }
            buffer.extend_from_slice(&chunk);
            if buffer.len() > MAX_UNCOUNTED_BYTES {
                let chunk_permit = self.capacity.try_acquire_many(chunk.len() as u32);
                let chunk_permit = chunk_permit.map_err(|_| Rejection::BufferFull)?;
                match &mut permit {
                    Some(permit) => permit.merge(chunk_permit),
                    None => permit = Some(chunk_permit),
                }
            }
        }
        Ok((buffer.into(), permit))
    }
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;
    use axum::response::IntoResponse;

    use super::*;

    #[tokio::test]
    async fn only_large_bodies_consume_shared_capacity() {
        let reader = BodyReader {
            capacity: Semaphore::new(3 * MAX_UNCOUNTED_BYTES),
            timeout: Duration::MAX,
        };
        let read_body = |bytes| reader.read(vec![0_u8; bytes].into(), usize::MAX);
        let first_body = read_body(3 * MAX_UNCOUNTED_BYTES).await.unwrap();
        let rejection = read_body(2 * MAX_UNCOUNTED_BYTES).await.unwrap_err();
        assert!(matches!(rejection, Rejection::BufferFull), "{rejection}");
        assert_eq!(rejection.into_response().status(), StatusCode::TOO_MANY_REQUESTS);
        assert!(read_body(MAX_UNCOUNTED_BYTES).await.is_ok());
        drop(first_body);
        assert!(read_body(2 * MAX_UNCOUNTED_BYTES).await.is_ok());
    }
}
