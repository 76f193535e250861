//! The template and the search for several contractions in one kernel.
//!
//! A block computes one tile of the output. It copies its tile of each input to shared memory, and
//! runs each stage from there as a direct schedule that writes back to shared memory. The last tile
//! is then stored in the output's order.
//!
//! The result is linear in each intermediate, so a long reduction label of any stage can be tiled
//! too. A block then runs all stages on each K tile, and accumulates the results.

pub(crate) mod anneal;
pub(crate) mod atom_mapping;
pub(crate) mod group;
pub(crate) mod lowering;
pub(crate) mod mma_stage;
pub(crate) mod schedule;
pub(crate) mod search;
pub(crate) mod shared_allocation;
pub(crate) mod stage_cost;
pub(crate) mod tile_search;
pub(crate) mod tiling;
