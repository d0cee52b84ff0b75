//! Per-caller rate limiting in bounded memory.

use std::hash::{BuildHasher, Hash, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU32;

use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};

/// Number of token buckets to which callers are hashed, with a random key. Memory use is therefore
/// independent of the number of callers, and no entry needs eviction.
const BUCKET_COUNT: u64 = 1 << 14;
const BURST_SECONDS: NonZeroU32 = NonZeroU32::new(10).unwrap();

pub struct HashedRateLimiter {
    pub requests_per_second: NonZeroU32,
    hasher: RandomState,
    limiter: DefaultKeyedRateLimiter<u64>,
}

impl HashedRateLimiter {
    pub fn new(requests_per_second: NonZeroU32) -> Self {
        let quota = Quota::per_second(requests_per_second)
            .allow_burst(requests_per_second.saturating_mul(BURST_SECONDS));
        Self { requests_per_second, hasher: RandomState::new(), limiter: RateLimiter::keyed(quota) }
    }

    /// Counts one request and returns true, or returns false if `caller` exceeds the rate. The next
    /// request is allowed within one second.
    pub fn try_acquire(&self, caller: impl Hash) -> bool {
        self.limiter.check_key(&(self.hasher.hash_one(caller) % BUCKET_COUNT)).is_ok()
    }
}

/// Returns the /64 prefix of an IPv6 `address`, because one host can use all addresses in it. An
/// IPv4 address is returned unchanged.
pub fn get_network_prefix(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        ipv4_address => ipv4_address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bucket_count_is_bounded_for_many_callers() {
        let rate_limiter = HashedRateLimiter::new(NonZeroU32::MIN);
        (0..5 * BUCKET_COUNT).for_each(|caller| _ = rate_limiter.try_acquire(caller));
        assert!((BUCKET_COUNT / 2..=BUCKET_COUNT).contains(&(rate_limiter.limiter.len() as u64)));
    }

    #[test]
    fn addresses_in_same_ipv6_prefix_share_bucket() {
        let parse_prefix = |text: &str| get_network_prefix(text.parse().unwrap());
        assert_eq!(parse_prefix("2001:db8::1"), parse_prefix("2001:db8::ffff:2"));
        assert_ne!(parse_prefix("2001:db8::1"), parse_prefix("2001:db8:0:1::1"));
        assert_eq!(parse_prefix("::ffff:192.0.2.1"), parse_prefix("192.0.2.1"));
        assert_ne!(parse_prefix("::ffff:192.0.2.1"), parse_prefix("::ffff:192.0.2.2"));
    }
}
