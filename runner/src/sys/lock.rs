//! Advisory file locks for async code.

use std::fs::{File, TryLockError};
use std::io;
use std::time::Duration;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Polls `try_lock` until it locks `file`, without blocking the thread. Calls `on_wait` once if the
/// lock is not immediately available.
pub async fn lock_file(
    file: &File,
    try_lock: impl Fn(&File) -> Result<(), TryLockError>,
    on_wait: impl FnOnce(),
) -> io::Result<()> {
    let mut pending_callback = Some(on_wait);
    while let Err(error) = try_lock(file) {
        if let TryLockError::Error(error) = error {
            return Err(error);
        }
        if let Some(callback) = pending_callback.take() {
            callback();
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
