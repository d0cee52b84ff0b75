//! Job tokens, with which a job authenticates its transfers. A job token is a signed cell key, so
//! verification needs no database query.

use gridci_proto::CellKey;

use super::AuthError;
use crate::storage::keys::Keys;

const SIGNATURE_PURPOSE: &str = "job";

pub fn sign_job_token(keys: &Keys, key: CellKey) -> String {
    keys.sign(SIGNATURE_PURPOSE, &key.to_string())
}

/// Verifies the signature of `token` and returns its cell key. Does not check the job's lease.
pub fn verify_job_token(keys: &Keys, token: &str) -> Result<CellKey, AuthError> {
    let parse_key = |claim: &str| {
        let (run, cell) = claim.split_once('-')?;
        Some(CellKey { run: run.parse().ok()?, cell: cell.parse().ok()? })
    };
    keys.verify(SIGNATURE_PURPOSE, token).and_then(parse_key).ok_or(AuthError::InvalidJobToken)
}

#[cfg(test)]
mod tests {
    use gridci_proto::{CellNumber, RunId};

    use super::*;

    #[test]
    fn job_token_is_valid_only_for_its_cell_and_purpose() {
        let directory = tempfile::tempdir().unwrap();
        let keys = Keys::load(&directory.path().join("secret.key")).unwrap();
        let key = CellKey { run: RunId(7), cell: CellNumber(2) };

        let token = sign_job_token(&keys, key);

        assert_eq!(verify_job_token(&keys, &token).unwrap(), key);
        for invalid_token in [token.replace("7-2", "7-3"), keys.sign("other", "7-2")] {
            let result = verify_job_token(&keys, &invalid_token);
            assert!(matches!(result, Err(AuthError::InvalidJobToken)));
        }
    }
}
