//! A single-flight cache: the first job that requests a key computes its value, and concurrent jobs
//! wait for the result.

use std::sync::{Arc, Mutex};

use indexmap::IndexMap;
use tokio::sync::OnceCell;

const MAX_ENTRIES: usize = 128;

/// An LRU cache in which concurrent requests for the same key share one computation.
pub struct SingleFlightCache<T>(Mutex<IndexMap<String, Arc<OnceCell<T>>>>);

impl<T> Default for SingleFlightCache<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> SingleFlightCache<T> {
    /// Returns the value for `key`, awaiting `initializer` if it is not cached. Errors are not
    /// cached, so the next caller retries.
    pub async fn get_or_try_init<E>(
        &self,
        key: String,
        initializer: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let cell = {
            let mut cells = gridci_common::lock_mutex(&self.0);
            let cell = cells.shift_remove(&key).unwrap_or_default();
            cells.insert(key, cell.clone());
            if cells.len() > MAX_ENTRIES {
                cells.shift_remove_index(0);
            }
            cell
        };
        cell.get_or_try_init(|| initializer).await.cloned()
    }
}
