//! The properties of a GPU that code generation depends on.

use crate::cost_tables::CostTables;

/// A GPU's instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Architecture {
    /// An NVIDIA GPU of this compute capability, times ten: 90 for Hopper, which is built as
    /// `sm_90a`.
    Cuda(u32),
    /// An AMD GPU, by the hexadecimal digits of its name: `0x90a` for gfx90a.
    Amd(u32),
}

impl Architecture {
    /// Whether this is an NVIDIA GPU of at least this compute capability, times ten.
    pub(crate) fn is_cuda_at_least(self, capability: u32) -> bool {
        matches!(self, Self::Cuda(actual) if actual >= capability)
    }

    pub(crate) fn is_amd(self) -> bool {
        matches!(self, Self::Amd(_))
    }

    /// Whether it has MMA instructions for which there is an atom: `mma.sync`, MFMA or WMMA.
    pub(crate) fn has_mma(self) -> bool {
        matches!(self, Self::Cuda(80..) | Self::Amd(0x90a | 0x942 | 0x950 | 0x1100..0x1170))
    }
}

/// The limits and the size of one GPU.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// The instruction set.
    pub architecture: Architecture,
    /// The number of threads in a warp or wavefront.
    pub warp_size: usize,
    /// The number of multiprocessors or compute units.
    pub multiprocessors: usize,
    /// The maximum dynamic shared memory per block, in bytes.
    pub shared_bytes: usize,
    /// The constants of the cost models.
    pub costs: CostTables,
}

impl Target {
    /// An H100 SXM, on which the cost model is calibrated.
    pub const H100: Self = Self {
        architecture: Architecture::Cuda(90),
        warp_size: 32,
        multiprocessors: 132,
        shared_bytes: 227 << 10,
        costs: CostTables::DEFAULT,
    };

    pub(crate) fn has_asynchronous_copies(&self) -> bool {
        self.architecture.is_cuda_at_least(80)
    }

    /// Whether f64 throughput is at least half that of f32, as on data-centre GPUs.
    pub fn has_fast_f64(&self) -> bool {
        matches!(
            self.architecture,
            Architecture::Cuda(60 | 70 | 80 | 90 | 100) | Architecture::Amd(0x908..0x1000)
        )
    }

    /// The maximum number of resident threads per multiprocessor.
    pub(crate) fn max_resident_threads(&self) -> usize {
        match self.architecture {
            Architecture::Cuda(75 | 107) => 1024,
            Architecture::Cuda(..=80 | 90 | 100 | 103) | Architecture::Amd(_) => 2048,
            Architecture::Cuda(_) => 1536,
        }
    }
}

/// The resources of a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockResources {
    pub threads: usize,
    /// An estimate, for each thread.
    pub registers: usize,
    pub shared_bytes: usize,
}

impl BlockResources {
    /// The occupancy, in blocks per multiprocessor.
    pub fn count_resident_blocks(&self, target: &Target) -> usize {
        let threads = self.threads.next_multiple_of(32);
        // Each of four schedulers has its own quarter of the registers.
        let warps = 4 * (512 / self.registers.clamp(24, 255).next_multiple_of(8));
        let by_memory = (target.shared_bytes + 1024) / (self.shared_bytes + 1024);
        (warps * 32 / threads).min(by_memory).min(target.max_resident_threads() / threads).min(32)
    }

    pub fn fits_target(&self, target: &Target) -> bool {
        self.threads <= 1024 && self.registers <= 255 && self.count_resident_blocks(target) > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resident_threads_match_the_compute_capability() {
        let targets = [75, 89, 100, 107, 120].map(|capability| Target {
            architecture: Architecture::Cuda(capability),
            ..Target::H100
        });
        assert_eq!(
            targets.map(|target| target.max_resident_threads()),
            [1024, 1536, 2048, 1024, 1536]
        );
    }
}
