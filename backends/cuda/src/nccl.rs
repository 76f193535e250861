//! Finds an NCCL that is built for the driver and the device.

use std::ffi::CStr;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use einsmith_gpu::Nccl;

use crate::toolkit::{SupportMatrix, Version, VersionRequirements};

pub(crate) fn find_nccl(requirements: VersionRequirements) -> Result<Nccl, String> {
    requirements.find(&["libnccl.so.2"], ["nvidia-nccl-cu13", "nvidia-nccl-cu12"], |library| {
        if let Some(cuda) = read_nccl_cuda_version(library.path()) {
            requirements.check_driver(cuda.major)?;
            requirements
                .check_device(cuda, SupportMatrix::CUDA)
                .map_err(|error| format!("its CUDA {error}"))?;
        }
        Nccl::bind("NCCL", &library)
    })
}

/// NCCL has no call for the CUDA that it is built for. Its banner, such as `NCCL version
/// 2.27.7+cuda13.0`, is stored a few megabytes into its file, before the kernels.
fn read_nccl_cuda_version(file: &Path) -> Option<Version> {
    let mut start = Vec::new();
    File::open(file).ok()?.take(16 << 20).read_to_end(&mut start).ok()?;
    let version = |text: &[u8]| {
        let text = CStr::from_bytes_until_nul(text.strip_prefix(b"+cuda")?).ok()?;
        let (major, minor) = text.to_str().ok()?.split_once('.')?;
        Some(Version::new(major.parse().ok()?, minor.parse().ok()?))
    };
    start.windows(16).find_map(version)
}
