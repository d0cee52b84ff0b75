//! Selects the next cell to start, and its runner and GPUs.

use std::collections::{BTreeMap, HashMap};

use chrono::{DateTime, Utc};
use gridci_lang::request::Request;
use gridci_proto::{CellKey, RunnerId};
use itertools::Itertools;

use super::queue::{Queue, QueueEntry};
use super::runner::Offer;
use super::{Placement, PlacementPreferences};

/// Maximum number of equally ranked runners that are compared by cache locality.
const MAX_LOCALITY_CANDIDATES: usize = 64;

/// Selects the next cell with its request, runner and GPUs. A cell that cannot start reserves the
/// runner that is closest to having capacity for it. Later cells cannot use the resources that it
/// needs there, so small jobs cannot starve a large one.
pub fn select_placement(
    placement: &Placement,
    now: DateTime<Utc>,
) -> Option<(QueueEntry, &Request, &RunnerId, Vec<String>)> {
    let mut reservations: Vec<(&RunnerId, &Request)> = Vec::new();
    for (entry, request, queue) in sort_queue_heads(&placement.queues, now) {
        for Offer { runner_id, .. } in iter_preferred_offers(placement, queue, entry.key) {
            let runner_reservations = reservations.iter().filter(|(id, _)| *id == runner_id);
            let older_requests = runner_reservations.map(|(_, request)| *request).collect_vec();
            if let Some(gpus) =
                placement.runners[runner_id].select_lease_gpus(request, &older_requests)
            {
                return Some((entry, request, runner_id, gpus));
            }
        }
        reservations.extend(queue.offers.first().map(|offer| (&offer.runner_id, request)));
    }
    None
}

/// Returns the first entry of each queue, in scheduling order.
fn sort_queue_heads(
    queues: &BTreeMap<Request, Queue>,
    now: DateTime<Utc>,
) -> impl Iterator<Item = (QueueEntry, &Request, &Queue)> {
    let mut heads = queues
        .iter()
        .filter_map(|(request, queue)| Some((queue.peek(now)?, request, queue)))
        .collect_vec();
    heads.sort_unstable_by_key(|head| head.0);
    // Different labels may match the same machines, so a run's queues share one scheduling key and
    // are ordered by rank.
    let mut keys_by_run = HashMap::new();
    for ((key, entry), request, _) in &mut heads {
        *key = *keys_by_run.entry((entry.key.run, request.gpus > 0)).or_insert(*key);
    }
    heads.sort_unstable_by_key(|head| head.0);
    heads.into_iter().map(|((_, entry), request, queue)| (entry, request, queue))
}

/// Returns the offers of `queue` that have capacity, in the order that cell `key` prefers: the best
/// offer with the fewest cache misses first, and the runner of the previous attempt last.
fn iter_preferred_offers<'a>(
    placement: &'a Placement,
    queue: &'a Queue,
    key: CellKey,
) -> impl Iterator<Item = &'a Offer> {
    let PlacementPreferences { locality_keys, previous_runner_id } = &placement.preferences[&key];
    let iter_offers = || queue.offers.iter().take_while(|offer| offer.has_capacity());
    let is_different_runner =
        move |offer: &&Offer| previous_runner_id.as_ref() != Some(&offer.runner_id);
    let best_offer = queue.offers.first();
    let best_locality_offer = iter_offers()
        .take_while(|offer| best_offer.is_some_and(|best_offer| offer.has_equal_score(best_offer)))
        .take(MAX_LOCALITY_CANDIDATES)
        .filter(is_different_runner)
        .min_by_key(|offer| placement.runners[&offer.runner_id].count_cache_misses(locality_keys));
    best_locality_offer
        .into_iter()
        .chain(iter_offers().filter(is_different_runner))
        .chain(iter_offers().filter(move |offer| !is_different_runner(offer)))
}
