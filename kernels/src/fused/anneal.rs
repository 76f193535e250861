//! Simulated annealing of a fused kernel's tile layouts and thread layouts.
//!
//! Each tile must avoid bank conflicts both when written and when read, and a thread layout that
//! vectorises accesses to one tile may prevent that for the next. So no greedy order is sufficient.

use std::iter::repeat_n;

use einsmith_ir::contraction::C;
use fastrand::Rng;
use itertools::Itertools;

use super::schedule::{FusedSchedule, ThreadLayout};
use super::stage_cost::StageCost;
use super::tiling::FusedTiling;
use crate::problem::PerAxis;

/// The moves per node: proportional to the kernel's time, and clamped to `MOVE_LIMITS`.
const MOVES_PER_SECOND: f64 = 15e6;
const MOVE_LIMITS: [f64; 2] = [30.0, 1000.0];

/// The initial temperature, as a fraction of the kernel's time.
const TEMPERATURE: f64 = 0.012;

/// One loop of a stage: its extent, and whether it indexes A, B and C.
type Loop = (usize, [bool; 3]);

#[derive(Clone)]
struct State {
    schedule: FusedSchedule,
    costs: Vec<StageCost>,
    seconds: f64,
}

struct Annealer<'a> {
    tiles: &'a FusedTiling<'a>,
    /// For each stage.
    loops: Vec<PerAxis<Loop>>,
    /// For each node, what reads it. The store is one past the last node.
    readers: Vec<usize>,
    rng: Rng,
}

/// An annealed schedule for a tile shape, and its time. The result is deterministic.
pub(super) fn anneal_schedule(
    tiles: &FusedTiling<'_>,
    threads: usize,
) -> Option<(FusedSchedule, f64)> {
    let mut annealer = Annealer::new(tiles);
    let mut state = annealer.create_initial_state(threads)?;
    let mut best = state.clone();
    let moves = (state.seconds * MOVES_PER_SECOND).clamp(MOVE_LIMITS[0], MOVE_LIMITS[1]) as usize;
    let moves = moves * state.costs.len();
    for remaining_moves in (0..moves).rev() {
        let Some(next) = annealer.propose_move(&state) else { continue };
        let temperature = TEMPERATURE * (remaining_moves as f64 / moves as f64).powi(3);
        if next.seconds <= state.seconds * (1.0 - temperature * annealer.rng.f64().ln()) {
            state = next;
            if state.seconds < best.seconds {
                best = state.clone();
            }
        }
    }
    Some((best.schedule, best.seconds))
}

impl<'a> Annealer<'a> {
    fn new(tiles: &'a FusedTiling<'a>) -> Self {
        let op = tiles.group.op;
        let mut readers = vec![op.values.len(); op.values.len()];
        let loops = op.stage_ids().map(|id| {
            op.values[id].sources.iter().for_each(|&source| readers[source] = id);
            let (a, b) = tiles.group.get_operands(id);
            let is_strided = |label, id: Option<usize>| {
                id.is_some_and(|id| tiles.list_tile_labels(id).contains(&label))
            };
            let describe = |label| {
                (
                    tiles.size(label) / tiles.get_atom_extent(id, label),
                    [Some(a), b, Some(id)].map(|id| is_strided(label, id)),
                )
            };
            tiles.labels(id).map(describe).collect()
        });
        Self { tiles, loops: loops.collect(), readers, rng: Rng::with_seed(0) }
    }

    /// Tiles have their tensors' axis order, and threads have the minimum number of accumulators.
    fn create_initial_state(&self, threads: usize) -> Option<State> {
        let tiles = self.tiles;
        let layout = |id| tiles.list_tile_labels(id).map(|label| (label as u16, 0)).collect();
        let thread_layouts =
            self.loops.iter().zip(tiles.group.op.stage_ids()).map(|(loops, id)| {
                let lanes = loops
                    .iter()
                    .map(|&(size, is_strided)| if is_strided[C] { size as u16 } else { 1 });
                let values_per_thread = PerAxis::from_iter(repeat_n(1, loops.len()));
                let mut thread_layout = ThreadLayout {
                    lanes: lanes.collect(),
                    values_per_thread,
                    dominant_operand: C as u8,
                };
                fit_thread_layout(&mut thread_layout, loops, tiles.count_lanes(id, threads), None)
                    .map(|()| thread_layout)
            });
        let schedule = FusedSchedule {
            tile_shape: tiles.tile_shape.into(),
            threads: threads as u16,
            matrix: tiles.group.instructions.is_some(),
            layouts: (0..self.readers.len()).map(layout).collect(),
            thread_layouts: thread_layouts.collect::<Option<_>>()?,
        };
        self.evaluate_state(tiles.estimate_node_costs(&schedule)?, schedule)
    }

    fn evaluate_state(&self, costs: Vec<StageCost>, schedule: FusedSchedule) -> Option<State> {
        Some(State {
            seconds: self.tiles.estimate_seconds(schedule.threads.into(), &costs)?,
            schedule,
            costs,
        })
    }

    fn propose_move(&mut self, state: &State) -> Option<State> {
        let op = self.tiles.group.op;
        let (mut schedule, id) = (state.schedule.clone(), self.rng.usize(..op.values.len()));
        // A tile's layout and the thread layout of a stage that accesses it often improve only
        // together.
        let (changes_layout, changes_threads) =
            [(true, false), (false, true), (true, true)][self.rng.usize(..3)];
        let changed = [id, self.readers[id]];
        if changes_layout {
            self.mutate_tile_layout(&mut schedule, id)?;
        }
        let stage = changed[self.rng.usize(..2)].clamp(op.input_count, op.output_id());
        if changes_threads {
            self.mutate_thread_layout(&mut schedule, stage)?;
        }
        let mut costs = state.costs.clone();
        let changed =
            changed.into_iter().filter(|_| changes_layout).chain(changes_threads.then_some(stage));
        for id in changed.sorted().dedup() {
            costs[id] = self.tiles.estimate_node_cost(&schedule, id)?;
        }
        self.evaluate_state(costs, schedule)
    }

    fn mutate_tile_layout(&mut self, schedule: &mut FusedSchedule, id: usize) -> Option<()> {
        let (layout, rng) = (&mut schedule.layouts[id], &mut self.rng);
        let from = rng.choice(0..layout.len())?;
        if rng.bool() {
            let to = if rng.bool() { 0 } else { rng.usize(..layout.len()) };
            let moved = layout.remove(from);
            layout.insert(to, moved);
        } else {
            if rng.bool() {
                layout.iter_mut().for_each(|axis| axis.1 = 0);
            }
            layout[from].1 = rng.choice([0, 1, 2, 4, 8])?;
        }
        Some(())
    }

    fn mutate_thread_layout(&mut self, schedule: &mut FusedSchedule, id: usize) -> Option<()> {
        let (stage, is_matrix) =
            (id - self.tiles.group.op.input_count, self.tiles.group.get_atom_mapping(id).is_some());
        let (thread_layout, loops, rng) =
            (&mut schedule.thread_layouts[stage], &self.loops[stage], &mut self.rng);
        if rng.u8(..4) == 0 {
            thread_layout.dominant_operand = rng.u8(..3);
            return Some(());
        }
        let mut axis = 0;
        for _ in 0..rng.usize(1..=2) {
            axis = rng.choice(0..loops.len())?;
            let (size, is_strided) = loops[axis];
            let (lanes, values_per_thread) = if is_strided[C] {
                let values_per_thread =
                    rng.choice([1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 16])?.min(size);
                (size.div_ceil(values_per_thread), values_per_thread)
            } else if is_matrix {
                (1, 1)
            } else {
                let values_per_thread = rng.choice([1, 2, 4, 8])?.min(size);
                let lanes = if rng.bool() { 1 } else { 2 << rng.u8(..5) };
                (size.div_ceil(values_per_thread).min(lanes), values_per_thread)
            };
            (thread_layout.lanes[axis], thread_layout.values_per_thread[axis]) =
                (lanes as u16, values_per_thread as u16);
        }
        fit_thread_layout(
            thread_layout,
            loops,
            self.tiles.count_lanes(id, schedule.threads.into()),
            Some(axis),
        )
    }
}

/// Increases the values per thread, along any axis but `frozen`, until `threads` suffice.
fn fit_thread_layout(
    thread_layout: &mut ThreadLayout,
    loops: &[Loop],
    threads: usize,
    frozen: Option<usize>,
) -> Option<()> {
    while thread_layout.lanes.iter().map(|&lanes| f64::from(lanes)).product::<f64>()
        > threads as f64
    {
        let count_fragment_elements = |operand: usize| {
            let values_per_thread = thread_layout
                .values_per_thread
                .iter()
                .zip(loops)
                .filter(|(_, l)| l.1[operand] && l.1[C]);
            values_per_thread
                .map(|(&values_per_thread, _)| f64::from(values_per_thread))
                .product::<f64>()
        };
        let values_per_thread = [0, 1, 2].map(count_fragment_elements);
        let growable = (0..loops.len()).filter(|&i| loops[i].1[C] && thread_layout.lanes[i] > 1);
        let grown = growable.filter(|&axis| Some(axis) != frozen).map(|axis| {
            let (size, is_strided) = loops[axis];
            let new_values = size.div_ceil(usize::from(thread_layout.lanes[axis]) - 1);
            let (lanes, factor) = (
                size.div_ceil(new_values),
                new_values as f64 / f64::from(thread_layout.values_per_thread[axis]),
            );
            let values_per_thread =
                [0, 1, 2].map(|i| values_per_thread[i] * if is_strided[i] { factor } else { 1.0 });
            // The instructions for each useful multiply-add.
            let cost = (values_per_thread.iter().sum::<f64>() / values_per_thread[C])
                * (lanes * new_values) as f64
                / size as f64;
            (cost, axis, lanes as u16, new_values as u16)
        });
        let (_, axis, lanes, values_per_thread) = grown.min_by(|x, y| x.0.total_cmp(&y.0))?;
        (thread_layout.lanes[axis], thread_layout.values_per_thread[axis]) =
            (lanes, values_per_thread);
    }
    Some(())
}
