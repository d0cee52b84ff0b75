//! Cryptographically secure random values for tokens, keys and unique names.

#[derive(Debug, thiserror::Error)]
#[error("cannot read random bytes from the operating system: {0}")]
pub struct RandomError(getrandom::Error);

pub fn generate_random_bytes<const BYTE_COUNT: usize>() -> Result<[u8; BYTE_COUNT], RandomError> {
    let mut bytes = [0; BYTE_COUNT];
    getrandom::fill(&mut bytes).map_err(RandomError)?;
    Ok(bytes)
}

/// Returns `BYTE_COUNT` random bytes as `2 * BYTE_COUNT` hexadecimal digits.
pub fn generate_random_hex<const BYTE_COUNT: usize>() -> Result<String, RandomError> {
    generate_random_bytes::<BYTE_COUNT>().map(hex::encode)
}
