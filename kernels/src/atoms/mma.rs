//! MMA atoms, and the partition of a tile among a block's thread groups.

use einsmith_ir::DType;
use serde::{Deserialize, Serialize};

use crate::codegen::builder::KernelBuilder;
use crate::codegen::header::Header;
use crate::cost::{ResourceUsage, estimate_multiply_add};
use crate::target::{Architecture, Target};

/// The kind of multiply-accumulate instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum MmaKind {
    /// Scalar multiply-adds.
    Scalar,
    /// Warp-level MMA on f16 or bf16.
    Float16,
    /// Warp-level MMA on f64.
    Float64,
    /// Warpgroup MMA that emulates f32 with three bf16 components.
    Bf16x3,
}

/// The shape of one instruction, and the number of threads that execute it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MmaAtom {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub group_size: usize,
}

/// The partition of a tile: a grid of thread groups, each of which computes a grid of atoms.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TiledMma {
    pub atom: MmaAtom,
    /// The number of thread groups along batch, M, N and K.
    pub grid: [usize; 4],
    /// The number of atoms of one thread group along batch, M, N and K.
    pub repeats: [usize; 4],
}

/// The cycles per multiply-add of the MMA instruction that supports `dtype`, if there is one.
pub(crate) fn estimate_mma_cycles(dtype: DType, target: &Target) -> Option<f64> {
    MmaKind::find_for_dtype(dtype, target).map(|mma_kind| mma_kind.estimate_cycles(dtype, target))
}

impl MmaKind {
    /// The MMA instruction that supports `dtype`.
    pub fn find_for_dtype(dtype: DType, target: &Target) -> Option<Self> {
        let has_mma = target.architecture.has_mma();
        match dtype {
            DType::F16 | DType::Bf16 if has_mma => Some(Self::Float16),
            DType::F64 | DType::C128 if has_mma && target.has_fast_f64() => Some(Self::Float64),
            DType::F32 | DType::C64 if target.architecture == Architecture::Cuda(90) => {
                Some(Self::Bf16x3)
            }
            _ => None,
        }
    }

    /// Like `find_for_dtype`, but excludes bf16x3, which needs a packing kernel and a fallback
    /// kernel.
    pub fn find_native(dtype: DType, target: &Target) -> Option<Self> {
        Self::find_for_dtype(dtype, target).filter(|&matrix| matrix != Self::Bf16x3)
    }

    pub fn family(self) -> &'static str {
        match self {
            Self::Scalar => "tiled",
            Self::Float16 | Self::Float64 => "tiled-matrix",
            Self::Bf16x3 => "tiled-split",
        }
    }

    /// A multiprocessor's cycles for one multiply-add of elements.
    pub fn estimate_cycles(self, dtype: DType, target: &Target) -> f64 {
        let real = match self {
            Self::Scalar => {
                return estimate_multiply_add(dtype.accumulator(), target).math_cycles / 32.0;
            }
            Self::Float16 => target.costs.kernel.mma_float16,
            Self::Float64 => target.costs.kernel.mma_float64,
            Self::Bf16x3 => target.costs.kernel.mma_bf16x3,
        };
        real * if dtype.is_complex() { 4.0 } else { 1.0 }
    }

    /// The shape of one instruction.
    pub fn get_atom(self, dtype: DType, target: &Target) -> MmaAtom {
        let components = if dtype.is_complex() { 2 } else { 1 };
        let (m, n, k, group_size) = match (self, target.architecture.is_amd()) {
            (Self::Scalar, _) => (1, 1, 1, 1),
            (Self::Float16, true) => (16, 16, 16, target.warp_size),
            (Self::Float64, true) => (16, 16, 4, target.warp_size),
            (Self::Float16, false) => (16, 8, 16, 32),
            (Self::Float64, false) => (16, 8, 8, 32),
            (Self::Bf16x3, _) => (64, 8 / components, 16 / components, 128),
        };
        MmaAtom { m, n, k, group_size }
    }

    /// Declares the sizes of `atom`, and the source that loads, multiplies and writes one.
    pub fn declare_atom(
        self,
        kernel: &mut KernelBuilder,
        atom: MmaAtom,
        dtype: DType,
        target: &Target,
    ) {
        kernel.declare_constants([
            ("ATOM_M", atom.m),
            ("ATOM_N", atom.n),
            ("ATOM_K", atom.k),
            ("GROUP_SIZE", atom.group_size),
            ("IS_BF16", (dtype == DType::Bf16).into()),
        ]);
        let headers: &[Header] = match self {
            Self::Scalar => &[Header::ScalarAtom],
            _ if target.architecture.is_amd() => &[Header::AmdAtom],
            Self::Float16 => &[Header::WarpLayout, Header::Float16Atom],
            Self::Float64 => &[Header::WarpLayout, Header::Float64Atom],
            Self::Bf16x3 => &[Header::WarpLayout, Header::Bf16x3],
        };
        headers.iter().for_each(|&header| kernel.include_header(header));
    }

    /// Divides a tile of `tile_shape` (batch, M, N, K) among `threads`.
    ///
    /// `max_width` is how many elements along M, N and K one access to shared memory can cover.
    pub fn partition_tile(
        self,
        dtype: DType,
        tile_shape: [usize; 4],
        threads: usize,
        max_width: [usize; 3],
        k_tile_count: usize,
        target: &Target,
    ) -> Option<TiledMma> {
        let [batch, m, n, k] = tile_shape;
        let unit = self.get_atom(dtype, target);
        let choices: &[usize] = match self {
            Self::Scalar => &[1, 2, 3, 4, 6, 8, 12],
            _ if target.architecture.is_amd() => &[1, 2, 3, 4, 5, 6, 8],
            Self::Float16 => &[1, 2, 3, 4, 5, 6, 8, 9, 12],
            Self::Float64 => &[1, 2, 3, 4, 5, 6, 8, 9],
            Self::Bf16x3 => {
                let (atom, groups) = (unit, threads / 128);
                let repeats = [1, m.div_ceil(64 * groups), n.div_ceil(atom.n), k.div_ceil(atom.k)];
                let fits =
                    batch == 1 && repeats[1] * repeats[2] <= 16 && repeats[1] * repeats[3] <= 4;
                return fits.then_some(TiledMma { atom, grid: [1, groups, 1, 1], repeats });
            }
        };

        let group_count = threads / unit.group_size;
        let registers_per_value = dtype.accumulator().bytes() / 4;
        // Cycles of a multiprocessor in which every thread group does the same.
        let product = self.estimate_cycles(dtype, target) * (unit.m * unit.n * group_count) as f64;
        let load_cycles =
            (dtype.bytes() * group_count) as f64 / if self == Self::Scalar { 256.0 } else { 128.0 };
        let store_cycles = (4 * registers_per_value * unit.m * unit.n * group_count) as f64
            / 64.0
            / k_tile_count as f64;
        let group = |count: usize, max_width: usize| 1 << (count | max_width).trailing_zeros();
        let mut best: Option<(f64, TiledMma)> = None;
        for &rows in choices.iter().take_while(|&&rows| (rows - 1) * unit.m < m + m / 3) {
            for &columns in
                choices.iter().take_while(|&&columns| (columns - 1) * unit.n < n + n / 3)
            {
                let (groups_m, groups_n) =
                    (m.div_ceil(rows * unit.m), n.div_ceil(columns * unit.n));
                if groups_m * groups_n > group_count {
                    continue;
                }
                let batches = batch.div_ceil(group_count / (groups_m * groups_n));
                if batches * rows * columns * unit.m * unit.n * registers_per_value
                    > 144 * unit.group_size
                {
                    continue;
                }
                let atom = match self {
                    Self::Scalar => MmaAtom {
                        m: group(rows, max_width[0]),
                        n: group(columns, max_width[1]),
                        k: group(k, max_width[2]),
                        ..unit
                    },
                    _ => unit,
                };
                let (groups_batch, k_extent) = (batch.div_ceil(batches), k.div_ceil(atom.k));
                let max_slices = (group_count / (groups_m * groups_n * groups_batch)).min(32);
                // Each K slice stages a tile of accumulators, and a small shared memory must fit
                // three blocks.
                let capacity = target.shared_bytes / 3 / (4 * registers_per_value * batch * m * n);
                let max_slices = if target.shared_bytes > 64 << 10 {
                    max_slices
                } else {
                    capacity.clamp(1, max_slices)
                };
                let slices = if k_tile_count * k_extent >= 4 * max_slices {
                    k_extent.div_ceil(k_extent.div_ceil(max_slices))
                } else {
                    1
                };
                let k_extent = k_extent.div_ceil(slices);
                let accumulators = (rows * columns) as f64;
                let cycles_per_k = accumulators * product
                    + 0.5 * (rows * unit.m + columns * unit.n) as f64 * load_cycles;
                let cycles = batches as f64
                    * ((k_extent * atom.k) as f64 * cycles_per_k + accumulators * store_cycles);
                if best.is_none_or(|best| cycles < best.0) {
                    let repeats =
                        [batches, rows * unit.m / atom.m, columns * unit.n / atom.n, k_extent];
                    best = Some((
                        cycles,
                        TiledMma {
                            atom,
                            grid: [groups_batch, groups_m, groups_n, slices],
                            repeats,
                        },
                    ));
                }
            }
        }
        best.map(|best| best.1)
    }

    /// The arithmetic usage of one K tile.
    pub fn estimate_usage(
        self,
        dtype: DType,
        tiled_mma: &TiledMma,
        target: &Target,
    ) -> ResourceUsage {
        let atoms = tiled_mma.repeats.iter().product::<usize>() * tiled_mma.count_warps();
        let MmaAtom { m, n, k, group_size } = tiled_mma.atom;
        if self == Self::Scalar {
            return estimate_multiply_add(dtype.accumulator(), target) * (atoms * m * n * k) as f64;
        }
        let mut math_cycles =
            self.estimate_cycles(dtype, target) * (atoms * m * n * k * 32 / group_size) as f64;
        let mut instructions = atoms * if dtype.is_complex() { 4 } else { 1 };
        let mut energy = 0.0;
        if self == Self::Bf16x3 {
            energy = target.costs.kernel.bf16x3_energy * math_cycles;
            let [_, rows, columns, k_extent] = tiled_mma.repeats;
            instructions = tiled_mma.count_warps() * rows * (k_extent * 90 + columns * 4);
            // The tensor cores idle while A is decomposed, and while each K tile drains.
            let [constant, decomposition, drain] = target.costs.kernel.bf16x3_factor;
            math_cycles *=
                constant + decomposition / columns as f64 + drain / k_extent.min(2) as f64;
        }
        ResourceUsage {
            instructions: instructions as f64,
            math_cycles,
            energy,
            ..ResourceUsage::default()
        }
    }

    /// An estimate of the registers for a thread's accumulators and fragments.
    pub fn estimate_registers(
        self,
        dtype: DType,
        tiled_mma: &TiledMma,
        k_tile_count: usize,
    ) -> usize {
        let ([batches, rows, columns, k_extent], atom) = (tiled_mma.repeats, tiled_mma.atom);
        let registers_per_value = dtype.accumulator().bytes() / 4;
        let accumulators =
            batches * rows * columns * atom.m * atom.n * registers_per_value / atom.group_size;
        match self {
            Self::Scalar => {
                accumulators
                    + ((rows * atom.m + atom.n) * atom.k.max(2) * registers_per_value).min(64)
            }
            Self::Float16 => accumulators + 8 * rows + 8,
            // ptxas rejects the instruction under a very low register limit.
            Self::Float64 => (accumulators + (4 * rows + 4) * registers_per_value).max(32),
            Self::Bf16x3 => accumulators * k_tile_count.min(2) + (8 * rows * k_extent).max(12),
        }
    }
}

impl TiledMma {
    /// The tile that the thread groups cover, along batch, M, N and K.
    pub fn get_padded_shape(&self) -> [usize; 4] {
        let atom = [1, self.atom.m, self.atom.n, self.atom.k];
        std::array::from_fn(|i| atom[i] * self.grid[i] * self.repeats[i])
    }

    pub fn count(&self) -> usize {
        self.grid.iter().product()
    }

    pub fn count_warps(&self) -> usize {
        (self.count() * self.atom.group_size).div_ceil(32)
    }
}
