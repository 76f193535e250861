//! The results of searches and of tuning that the runtime stores with a JIT backend.

use std::hash::Hash;

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::Xxh3Default;

use crate::backend::{Jit, OptimizationLevel};

/// Names one decision, by a hash of the problem that it solves.
#[derive(Clone, Copy)]
pub(super) struct DecisionKey<'a> {
    jit: &'a dyn Jit,
    hash: u128,
}

impl<'a> DecisionKey<'a> {
    pub fn new(jit: &'a dyn Jit, problem: impl Hash) -> Self {
        let mut hasher = Xxh3Default::new();
        problem.hash(&mut hasher);
        Self { jit, hash: hasher.digest128() }
    }

    pub fn read_decision<T: DeserializeOwned>(self, level: OptimizationLevel) -> Option<T> {
        serde_json::from_slice(&self.jit.read_decision(self.hash, level)?).ok()
    }

    pub fn write_decision(self, decision: &impl Serialize) {
        if let Ok(contents) = serde_json::to_vec(decision) {
            self.jit.write_decision(self.hash, &contents);
        }
    }
}
