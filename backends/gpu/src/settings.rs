//! The user's settings of a GPU backend.

use std::path::PathBuf;

const CACHE_VARIABLE: &str = "EINSMITH_CACHE_DIR";
const POOL_VARIABLE: &str = "EINSMITH_POOL";

/// The cache and memory settings of a [`Gpu`](crate::Gpu).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The directory for compiled kernels and decisions. Without one they last for the process.
    pub cache_directory: Option<PathBuf>,
    /// Whether released memory is kept for reuse. If not, each buffer is an allocation of exactly
    /// its size, which is slow but lets a memory checker see every overrun.
    pub pool: bool,
}

impl Settings {
    /// The user's cache directory and a pool, unless `EINSMITH_CACHE_DIR` or `EINSMITH_POOL=0` is
    /// set.
    pub fn from_environment() -> Self {
        let named = std::env::var_os(CACHE_VARIABLE).and_then(|dir| std::path::absolute(dir).ok());
        Self {
            cache_directory: named.or_else(|| Some(dirs::cache_dir()?.join("einsmith"))),
            pool: std::env::var_os(POOL_VARIABLE).is_none_or(|value| value != "0"),
        }
    }
}
