//! A map with a limit on its weight, whose hit rate declines gradually past that limit.
//!
//! Exact LRU never hits on a cycle that is longer than its capacity. Scan-resistant policies do, but
//! then never admit a second such cycle. Evicting the older of two random entries handles both.

use std::sync::RwLock;
use std::sync::atomic::{AtomicU64, Ordering};

use indexmap::IndexMap;

const POISON_MESSAGE: &str = "no cache operation panics";

/// A concurrent map from words to values.
pub(super) struct SampledLru<V> {
    max_weight: usize,
    state: RwLock<State<V>>,
}

struct State<V> {
    entries: IndexMap<Box<[u64]>, Entry<V>, foldhash::fast::RandomState>,
    total_weight: usize,
    /// The clock of [`Entry::last_use`]. Hits do not advance it, so they need only a read lock.
    insertion_count: u64,
    rng: fastrand::Rng,
}

struct Entry<V> {
    value: V,
    weight: usize,
    last_use: AtomicU64,
}

impl<V: Clone> SampledLru<V> {
    pub fn new(max_weight: usize) -> Self {
        let (entries, rng) = (IndexMap::default(), fastrand::Rng::with_seed(0));
        Self {
            max_weight,
            state: State { entries, total_weight: 0, insertion_count: 0, rng }.into(),
        }
    }

    #[inline]
    pub fn get(&self, key: &[u64]) -> Option<V> {
        let state = self.state.read().expect(POISON_MESSAGE);
        let entry = state.entries.get(key)?;
        entry.last_use.store(state.insertion_count, Ordering::Relaxed);
        Some(entry.value.clone())
    }

    /// Inserts or replaces a value. One that exceeds the limit by itself becomes the only entry.
    pub fn insert(&self, key: &[u64], value: V, weight: usize) {
        // Dropping a value may wait for a device, so this is dropped after the lock is released.
        let mut evicted = Vec::new();
        let state = &mut *self.state.write().expect(POISON_MESSAGE);
        if let Some(index) = state.entries.get_index_of(key) {
            evicted.push(state.remove_entry(index));
        }
        while state.total_weight + weight > self.max_weight && !state.entries.is_empty() {
            let index = state.select_victim();
            evicted.push(state.remove_entry(index));
        }
        state.insertion_count += 1;
        state.total_weight += weight;
        state
            .entries
            .insert(key.into(), Entry { value, weight, last_use: state.insertion_count.into() });
    }

    pub fn clear(&self) {
        let _evicted;
        let state = &mut *self.state.write().expect(POISON_MESSAGE);
        (_evicted, state.total_weight) = (std::mem::take(&mut state.entries), 0);
    }
}

impl<V> State<V> {
    fn remove_entry(&mut self, index: usize) -> Entry<V> {
        let (_, entry) = self.entries.swap_remove_index(index).expect("the index is in range");
        self.total_weight -= entry.weight;
        entry
    }

    fn select_victim(&mut self) -> usize {
        let [first, second] = [(); 2].map(|()| self.rng.usize(..self.entries.len()));
        std::cmp::min_by_key(first, second, |&index| {
            self.entries[index].last_use.load(Ordering::Relaxed)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// The hit rate of the last of ten cycles through `keys`.
    fn measure_hit_rate(cache: &SampledLru<()>, keys: Range<u64>) -> f64 {
        let is_hit = |key: &u64| {
            cache
                .get(&[*key])
                .or_else(|| {
                    cache.insert(&[*key], (), 1);
                    None
                })
                .is_some()
        };
        let hit_counts: Vec<_> = (0..10).map(|_| keys.clone().filter(is_hit).count()).collect();
        hit_counts[9] as f64 / keys.count() as f64
    }

    #[test]
    fn hit_rate_declines_gradually_after_any_earlier_cycle() {
        let cache = SampledLru::new(1000);
        let cases = [(1000, 1.0), (1050, 0.8), (1200, 0.5), (1500, 0.2), (800, 0.99)];
        for (index, (key_count, min_hit_rate)) in (0..).zip(cases) {
            let hit_rate = measure_hit_rate(&cache, index << 32..(index << 32) + key_count);
            assert!(hit_rate >= min_hit_rate, "{key_count} keys: {hit_rate}");
        }
    }

    #[test]
    fn weight_stays_within_the_limit() {
        let (cache, mut rng) = (SampledLru::new(1000), fastrand::Rng::with_seed(1));
        for _ in 0..5000 {
            let (key, weight) = ([rng.u64(..50)], rng.usize(1..200));
            cache.insert(&key, weight, weight);
            assert_eq!(cache.get(&key), Some(weight));
            assert!((0..50).filter_map(|key| cache.get(&[key])).sum::<usize>() <= 1000);
        }
        cache.clear();
        assert!((0..50).all(|key| cache.get(&[key]).is_none()));
    }
}
