//! The cost and the declarations of fused stages that use MMA instructions.
//!
//! Such a stage is a direct schedule whose lanes are thread groups and whose elements are atoms.
//! Each dimension of the atom maps to one label, which loads pad with zeros.

use einsmith_ir::contraction::{A, B, C, InputAttributes, OutputAttributes};

use super::atom_mapping::{MmaInstruction, OPERAND_DIMENSIONS};
use super::group::FusionGroup;
use super::stage_cost::StageCost;
use crate::atoms::mma::{MmaAtom, MmaKind};
use crate::atoms::shared_layout::declare_tile;
use crate::codegen::builder::KernelBuilder;
use crate::codegen::header::Header;
use crate::cost::ResourceUsage;
use crate::memory::count_bank_cycles;
use crate::problem::Problem;
use crate::templates::direct::{DirectKernel, STAGE_BASE_REGISTERS};

impl MmaInstruction {
    /// The cost of a stage in which each of `group_count` groups has `accumulators` atoms of C and
    /// `rows` fragments of A, given the usage of one group's `accesses`.
    fn estimate_cost(
        &self,
        group: &FusionGroup<'_>,
        group_count: f64,
        [accumulators, rows, k_tile_count]: [f64; 3],
        accesses: ResourceUsage,
    ) -> StageCost {
        let (dtype, MmaAtom { m, n, k, group_size }) = (group.op.dtype(), self.atom);
        let costs = group.target.costs.kernel;
        let products = accumulators * k_tile_count * if dtype.is_complex() { 4.0 } else { 1.0 };
        let math_cycles = self.mma_kind.estimate_cycles(dtype, group.target)
            * (m * n * k) as f64
            * accumulators
            * k_tile_count;
        let mut group_usage = ResourceUsage {
            instructions: products + costs.mma_stage_instructions,
            math_cycles,
            ..ResourceUsage::default()
        } + accesses;
        // A group uses a quarter of the tensor cores, so fewer than four leave some idle.
        let stall_cycles = (4.0 * math_cycles + 2.0 * group_usage.instructions)
            .max(costs.mma_latency * k_tile_count);
        group_usage.math_cycles *= (group_count / 4.0).ceil() * 4.0 / group_count;
        let bytes = accumulators * (m * n * dtype.accumulator().bytes()) as f64
            + ((rows * m as f64 + n as f64) * (2 * k * dtype.bytes()) as f64);
        let registers = STAGE_BASE_REGISTERS + 8 + bytes as usize / (4 * group_size);
        StageCost {
            usage: group_usage * group_count,
            stall_cycles: costs.barrier + stall_cycles,
            registers,
            ..StageCost::default()
        }
    }

    /// The cost of a stage with `accumulators` outputs of `k_extent` terms, assuming good layouts.
    pub fn estimate_heuristic_cost(
        &self,
        group: &FusionGroup<'_>,
        accumulators: f64,
        k_extent: f64,
        threads: usize,
    ) -> StageCost {
        let (MmaAtom { m, n, k, group_size }, bytes) = (self.atom, group.op.dtype().bytes() as f64);
        let costs = group.target.costs.heuristic;
        let atoms = accumulators / (m * n) as f64;
        let atoms_per_group = (atoms / (threads / group_size) as f64).ceil();
        let group_extent = (atoms_per_group * (m * n) as f64).sqrt();
        let wavefronts = (costs.mma_traffic[0] * group_extent * k_extent
            + costs.mma_traffic[1] * group_extent * group_extent)
            * bytes
            / 128.0;
        let accesses = ResourceUsage {
            instructions: costs.mma_instructions[0] * wavefronts
                + costs.mma_instructions[1] * atoms_per_group,
            wavefronts,
            ..ResourceUsage::default()
        };
        self.estimate_cost(
            group,
            (atoms / atoms_per_group).ceil(),
            [atoms_per_group, group_extent / m as f64, k_extent / k as f64],
            accesses,
        )
    }
}

/// A stage that runs MMA instructions on shared-memory tiles.
pub(super) struct MmaStage {
    instructions: MmaInstruction,
    /// The stage's problem, with one element per atom.
    pub atoms: Problem,
    /// For A, B and C: the strides within an atom, and whether accesses along each can be
    /// vectorised.
    strides: [[usize; 2]; 3],
    contiguous: [[bool; 2]; 3],
}

impl MmaStage {
    /// `axes` are the axes of `problem` along the atom's M, N and K.
    pub fn new(instructions: MmaInstruction, problem: Problem, axes: [usize; 3]) -> Self {
        let strides = [A, B, C].map(|i| {
            OPERAND_DIMENSIONS[i]
                .map(|dimension_index| problem.stride(axes[dimension_index], i) as usize)
        });
        let contiguous = [A, B, C].map(|operand| {
            let width = if operand == C { 2 } else { 16 / problem.input_dtype().bytes() as isize };
            let others =
                problem.axes().iter().map(|axis| axis.strides[operand]).filter(|&s| s != 1);
            let is_aligned = others.fold(0, |all, stride| all | stride) % width == 0;
            strides[operand].map(|stride| stride == 1 && is_aligned)
        });
        let Problem { mut contraction, output, buffers, .. } = problem;
        for (axis, atom_extent) in axes.into_iter().zip(instructions.get_shape()) {
            let axis = &mut contraction.axes[axis];
            axis.extent /= atom_extent;
            axis.strides = axis.strides.map(|stride| stride * atom_extent as isize);
        }
        // No access covers two atoms.
        let unaligned = |load: InputAttributes| InputAttributes { alignment: 1, ..load };
        (contraction.a, contraction.b) = (unaligned(contraction.a), contraction.b.map(unaligned));
        contraction.store = OutputAttributes { alignment: 1, ..contraction.store };
        Self {
            instructions,
            atoms: Problem::from_parts(contraction, output, buffers),
            strides,
            contiguous,
        }
    }

    /// A group's usage to read or write one fragment of `operand`, with NVIDIA's fragment layouts.
    fn estimate_access(&self, operand: usize) -> ResourceUsage {
        let ([outer, inner], element) = (self.strides[operand], self.atoms.element_bytes(operand));
        let elements: usize = OPERAND_DIMENSIONS[operand]
            .map(|dimension_index| self.instructions.get_shape()[dimension_index])
            .iter()
            .product();
        let (is_16_bit, [by_outer, by_inner]) =
            (self.instructions.mma_kind == MmaKind::Float16, self.contiguous[operand]);
        let (instructions, wavefronts) = if operand != C && is_16_bit && (by_outer || by_inner) {
            let rows = (0..8).map(|row| (row * outer.max(inner) * element) as isize);
            (1, (elements / 64) as f64 * count_bank_cycles(rows, 16))
        } else {
            let pair = if operand == C || is_16_bit { 2 } else { 1 };
            let width = if operand == C && by_inner && element <= 8 { 2 } else { 1 };
            let lanes = (0..32)
                .map(|lane| ((lane / 4 * outer + lane % 4 * pair * inner) * element) as isize);
            let accesses = elements / (32 * width);
            (accesses * pair, accesses as f64 * count_bank_cycles(lanes, width * element))
        };
        ResourceUsage { instructions: instructions as f64, wavefronts, ..ResourceUsage::default() }
    }

    pub fn estimate_cost(&self, group: &FusionGroup<'_>, direct: &DirectKernel<'_>) -> StageCost {
        let ([rows, columns, accumulators], k_tile_count) =
            (direct.count_fragment_elements().map(|n| n as f64), direct.k_tile_count() as f64);
        let accesses = (self.estimate_access(A) * rows + self.estimate_access(B) * columns)
            * k_tile_count
            + self.estimate_access(C) * accumulators;
        self.instructions.estimate_cost(
            group,
            direct.count_active_lanes() as f64,
            [accumulators, rows, k_tile_count],
            accesses,
        )
    }

    pub fn declare(&self, kernel: &mut KernelBuilder) {
        for operand in [A, B, C] {
            let (strides, contiguous) = (self.strides[operand], self.contiguous[operand]);
            declare_tile(
                kernel,
                operand,
                strides,
                contiguous,
                self.atoms.is_conjugated(operand),
                [],
            );
        }
        kernel.include_header(Header::FusedMmaStage);
    }
}
