//! The shared-memory tiles of a fused kernel, and the cost of computing each.

use einsmith_ir::DType;
use einsmith_ir::contraction::{A, Axis, C, Contraction, InputAttributes, OutputAttributes};
use einsmith_ir::fused_op::Label;
use smallvec::SmallVec;

use super::atom_mapping::{AtomMapping, MmaInstruction};
use super::group::FusionGroup;
use super::mma_stage::MmaStage;
use super::schedule::{FusedSchedule, PaddedLayout};
use super::shared_allocation::SharedAllocation;
use super::stage_cost::StageCost;
use crate::atoms::copy::{SharedTile, TileCopy, select_store_copy};
use crate::codegen::kernel::ShapeMode;
use crate::cost::{KernelProfile, ResourceUsage, Traffic};
use crate::problem::{PerAxis, Problem};
use crate::schedule::context::estimate_split_k_reduction_seconds;
use crate::target::BlockResources;
use crate::templates::direct::DirectKernel;
use crate::tiling::Tiling;

/// The maximum number of accesses per thread in one tile copy.
const MAX_COPY_ITERATIONS: usize = 64;

/// A fusion group with a tile shape.
pub(super) struct FusedTiling<'a> {
    pub group: &'a FusionGroup<'a>,
    pub tile_shape: &'a [u16],
    /// For each input.
    pub tilings: Vec<Tiling<'a>>,
    /// For each input, and then for the output.
    pub traffic: Vec<Traffic>,
}

/// A stage on shared-memory tiles.
pub(super) enum TileStage {
    Scalar(Problem),
    Mma(MmaStage),
}

impl<'a> FusedTiling<'a> {
    pub fn new(group: &'a FusionGroup<'a>, tile_shape: &'a [u16]) -> Option<Self> {
        let tilings = group.sources.iter().map(|(problem, labels)| {
            let tile_shape = labels.iter().map(|&label| tile_shape[label].into()).collect();
            Tiling::new(problem, tile_shape, 1, ShapeMode::Constant)
        });
        let tilings: Vec<_> = tilings.collect::<Option<_>>()?;
        let inputs = tilings.iter().map(|tiling| Traffic::from_tiling(tiling, A));
        let traffic =
            inputs.chain([Traffic::from_tiling(&tilings[group.dominant_input], C)]).collect();
        Some(Self { group, tile_shape, tilings, traffic })
    }

    /// Whether a reduction label has several tiles.
    pub fn has_k_loop(&self) -> bool {
        self.tilings[0].k_tile_count > 1
    }

    /// The type of a node's tile. The output's is not rounded until accumulation is complete.
    pub fn get_tile_dtype(&self, id: usize) -> DType {
        let FusionGroup { op, partial, .. } = self.group;
        let is_final = !self.has_k_loop() && !self.tilings[0].problem.has_alpha_or_beta();
        if id == op.output_id() && !is_final { partial.output } else { op.dtype() }
    }

    pub fn size(&self, label: Label) -> usize {
        self.tile_shape[label].into()
    }

    /// The labels along which a node's tile extends, innermost first in main memory.
    pub fn list_tile_labels(&self, id: usize) -> impl Iterator<Item = Label> {
        let axes = self.group.op.values[id].axes.iter().rev();
        axes.filter(|axis| axis.1 != 0 && self.size(axis.0) > 1).map(|axis| axis.0)
    }

    /// The loops of stage `id`.
    pub fn labels(&self, id: usize) -> impl Iterator<Item = Label> {
        let op = self.group.op;
        op.union_labels(&op.values[id].sources).filter(|&label| self.size(label) > 1)
    }

    /// Each label of a tile with its stride, and the tile's length.
    fn compute_strides(&self, layout: &PaddedLayout) -> (PerAxis<(Label, usize)>, usize) {
        let mut len = 1;
        let strides = layout.iter().map(|&(label, padding)| {
            let stride = len;
            len = stride * self.size(label.into()) + usize::from(padding);
            (label.into(), stride)
        });
        (strides.collect(), len)
    }

    /// The tile of node `id`, in terms of the axes of an input's problem.
    fn build_shared_tile(&self, schedule: &FusedSchedule, id: usize, input: usize) -> SharedTile {
        let labels = &self.group.sources[input].1;
        let strides = self.compute_strides(&schedule.layouts[id]).0.into_iter();
        let axes = strides
            .filter_map(|(label, stride)| Some((labels.iter().position(|&l| l == label)?, stride)));
        SharedTile {
            axes: axes.collect(),
            element_bytes: self.get_tile_dtype(id).bytes(),
            max_elements: None,
        }
    }

    pub fn load(&self, schedule: &FusedSchedule, id: usize) -> TileCopy {
        let (tile, threads) = (self.build_shared_tile(schedule, id, id), schedule.threads.into());
        TileCopy::new(&self.tilings[id], A, &tile, threads, 16, self.group.target)
    }

    pub fn store(&self, schedule: &FusedSchedule, dominant_input: &Tiling<'_>) -> TileCopy {
        let FusionGroup { op, target, .. } = *self.group;
        let tile = self.build_shared_tile(schedule, op.output_id(), self.group.dominant_input);
        select_store_copy(dominant_input, &tile, schedule.threads.into(), target)
    }

    /// The extent of the atom of stage `id` along `label`, or 1.
    pub fn get_atom_extent(&self, id: usize, label: Label) -> usize {
        let get_extent = |(instructions, mapping): (MmaInstruction, AtomMapping)| {
            Some(
                instructions.get_shape()
                    [mapping.labels.iter().position(|&atom_label| atom_label == label)?],
            )
        };
        self.group.get_atom_mapping(id).and_then(get_extent).unwrap_or(1)
    }

    /// The number of lanes (threads or thread groups) that `threads` form in stage `id`.
    pub fn count_lanes(&self, id: usize, threads: usize) -> usize {
        threads / self.group.get_atom_mapping(id).map_or(1, |mapped| mapped.0.atom.group_size)
    }

    /// Stage `id` on shared-memory tiles.
    pub fn build_stage(&self, schedule: &FusedSchedule, id: usize) -> Option<TileStage> {
        let problem = self.build_stage_problem(schedule, id);
        let Some((instructions, mapping)) = self.group.get_atom_mapping(id) else {
            return Some(TileStage::Scalar(problem));
        };
        let [rows, columns, k_extent] =
            mapping.labels.map(|atom_label| self.labels(id).position(|label| label == atom_label));
        Some(TileStage::Mma(MmaStage::new(instructions, problem, [rows?, columns?, k_extent?])))
    }

    fn build_stage_problem(&self, schedule: &FusedSchedule, id: usize) -> Problem {
        let (op, (a, b)) = (self.group.op, self.group.get_operands(id));
        let operands = [Some(a), b, Some(id)];
        let strides = operands.map(|id| {
            id.map_or_else(PerAxis::new, |id| self.compute_strides(&schedule.layouts[id]).0)
        });
        let axes = self.labels(id).map(|label| {
            let find_stride = |strides: &PerAxis<(Label, usize)>| {
                strides.iter().find(|axis| axis.0 == label).map_or(0, |axis| axis.1 as isize)
            };
            Axis { extent: self.size(label), strides: strides.each_ref().map(find_stride) }
        });
        let load = |id: usize| InputAttributes {
            conjugate: op.values[id].load.conjugate,
            ..InputAttributes::ALIGNED
        };
        let (a, b, store) = (load(a), b.map(load), OutputAttributes::ALIGNED);
        let contraction = Contraction { dtype: op.dtype(), axes: axes.collect(), a, b, store };
        Problem::from_parts(contraction, self.get_tile_dtype(id), SmallVec::new())
    }

    pub fn build_direct<'p>(
        &self,
        stage: &'p TileStage,
        schedule: &FusedSchedule,
        id: usize,
    ) -> Option<DirectKernel<'p>> {
        let (thread_layout, target) =
            (&schedule.thread_layouts[id - self.group.op.input_count], self.group.target);
        let (TileStage::Scalar(problem) | TileStage::Mma(MmaStage { atoms: problem, .. })) = stage;
        let dominant_operand = thread_layout.dominant_operand.into();
        let direct = DirectKernel::new(
            problem,
            &thread_layout.lanes,
            &thread_layout.values_per_thread,
            dominant_operand,
            1,
            ShapeMode::Constant,
            target,
        )?;
        direct.into_fused_stage(self.count_lanes(id, schedule.threads.into()))
    }

    /// The cost of node `id`, or of the store if `id` is one past the last node.
    pub fn estimate_node_cost(&self, schedule: &FusedSchedule, id: usize) -> Option<StageCost> {
        let (op, costs) = (self.group.op, self.group.target.costs.kernel);
        let setup =
            ResourceUsage::instructions(f64::from(schedule.threads / 32) * costs.copy_instructions);
        let estimate_copy_cost = |copy: &TileCopy, usage: ResourceUsage| {
            let stall_cycles = costs.copy_iteration * copy.count_iterations() as f64;
            let cost = StageCost { usage: usage + setup, stall_cycles, ..StageCost::default() };
            (copy.count_iterations() <= MAX_COPY_ITERATIONS).then_some(cost)
        };
        if id == op.values.len() {
            let (dominant_input, element) = (
                &self.tilings[self.group.dominant_input],
                self.get_tile_dtype(op.output_id()).bytes(),
            );
            let copy = self.store(schedule, dominant_input);
            return estimate_copy_cost(
                &copy,
                copy.estimate_usage(dominant_input, &self.traffic[op.input_count], element),
            );
        }
        let element = self.get_tile_dtype(id).bytes();
        let bytes = self.compute_strides(&schedule.layouts[id]).1 * element;
        if id < op.input_count {
            let copy = self.load(schedule, id);
            let cost = estimate_copy_cost(
                &copy,
                copy.estimate_usage(&self.tilings[id], &self.traffic[id], element),
            )?;
            return Some(StageCost { registers: copy.estimate_registers(element), bytes, ..cost });
        }
        let stage = self.build_stage(schedule, id)?;
        let direct = self.build_direct(&stage, schedule, id)?;
        if let TileStage::Mma(matrix) = &stage {
            return Some(StageCost { bytes, ..matrix.estimate_cost(self.group, &direct) });
        }
        let (usage, stall_cycles) = direct.estimate_shared_usage(self.group.target);
        let BlockResources { registers, shared_bytes: reduction_buffer_bytes, .. } = direct.block();
        Some(StageCost { usage, stall_cycles, registers, bytes, reduction_buffer_bytes })
    }

    /// The kernel's profile, given the `costs` of its nodes, if it fits the device.
    pub fn build_profile(&self, threads: usize, costs: &[StageCost]) -> Option<KernelProfile> {
        let (op, target) = (self.group.op, self.group.target);
        let (loads, stages) = costs.split_at(op.input_count);
        let loading = 32 + loads.iter().map(|load| load.registers).sum::<usize>();
        let registers = stages.iter().map(|stage| stage.registers).fold(loading, usize::max);
        let block = BlockResources {
            threads,
            registers,
            shared_bytes: SharedAllocation::new(op, costs, self.has_k_loop()).bytes(),
        };

        let (inputs, output) = self.traffic.split_at(op.input_count);
        let bytes = inputs.iter().map(|input| input.bytes).sum::<f64>();
        let segments = inputs.iter().map(|input| input.bytes / input.segment_bytes).sum::<f64>();
        let inputs = Traffic { bytes, segment_bytes: bytes / segments, sectors: 0.0 };
        let (store, k_tile_costs) = costs.split_last()?;
        let loading = if self.has_k_loop() { target.costs.kernel.fused_load } else { 0.0 };
        block.fits_target(target).then(|| KernelProfile {
            block,
            tiles: self.tilings[0].tiles,
            k_tile_count: self.tilings[0].k_tile_count,
            per_block: store.usage,
            per_k_tile: k_tile_costs
                .iter()
                .fold(ResourceUsage::default(), |sum, cost| sum + cost.usage),
            k_tiles_in_flight: self.tilings[0].k_tile_count,
            stall_cycles: loading + costs.iter().map(|cost| cost.stall_cycles).sum::<f64>(),
            prologue_sectors: 0.0,
            traffic: [inputs, Traffic::NONE, output[0]],
        })
    }

    /// The number of split-K partitions that fills the device once.
    pub fn splits(&self, profile: &KernelProfile) -> usize {
        let target = self.group.target;
        let max_splits =
            target.multiprocessors * profile.block.count_resident_blocks(target) / profile.tiles;
        profile
            .k_tile_count
            .div_ceil(profile.k_tile_count.div_ceil(max_splits.clamp(1, profile.k_tile_count)))
    }

    /// The time of all launches, given the `costs` of the nodes, if the kernel fits the device.
    pub fn estimate_seconds(&self, threads: usize, costs: &[StageCost]) -> Option<f64> {
        let (profile, FusionGroup { partial, target, .. }) =
            (self.build_profile(threads, costs)?, self.group);
        let splits = self.splits(&profile);
        let total = if splits > 1 {
            estimate_split_k_reduction_seconds(partial, splits, target)
        } else {
            0.0
        };
        Some(profile.estimate_seconds(splits, target) + total)
    }

    pub fn estimate_node_costs(&self, schedule: &FusedSchedule) -> Option<Vec<StageCost>> {
        (0..=self.group.op.values.len()).map(|id| self.estimate_node_cost(schedule, id)).collect()
    }
}
