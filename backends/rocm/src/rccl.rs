//! Finds the RCCL of the runtime's release.

use einsmith_gpu::Nccl;

use crate::runtime;

pub(crate) fn find_rccl() -> Result<Nccl, String> {
    // SAFETY: that is the name of AMD's library.
    unsafe {
        runtime::find_matching_library(
            "RCCL",
            |_| "librccl.so.1".into(),
            |library, _| Nccl::bind("RCCL", &library),
        )
    }
}
