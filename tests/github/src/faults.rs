//! Deterministic fault injection for REST calls.

use crate::http::{HandlerResult, Reply};
use crate::state::ServerState;

#[derive(Default)]
pub struct FaultInjector {
    pub seed: u64,
    pub error_percent: u8,
    pub lost_reply_percent: u8,
}

pub enum Fault {
    /// Respond with this status without handling the request.
    Error(u16),
    /// Handle the request, then respond with a gateway error.
    LostReply,
}

impl FaultInjector {
    pub fn next_fault(&mut self) -> Option<Fault> {
        // A linear congruential generator. Its high bits are the most random.
        self.seed = self.seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let sample = ((self.seed >> 33) % 100) as u8;
        match sample.checked_sub(self.error_percent) {
            None => Some(Fault::Error([500, 502, 503, 504][usize::from(sample % 4)])),
            Some(remainder) => (remainder < self.lost_reply_percent).then_some(Fault::LostReply),
        }
    }
}

impl ServerState {
    pub fn check_path_rejection(&self, path: &str) -> HandlerResult<()> {
        match &self.path_rejection {
            Some((path_substring, status)) if path.contains(path_substring) => {
                Err(Reply::error(*status, "Rejected"))
            }
            _ => Ok(()),
        }
    }
}
