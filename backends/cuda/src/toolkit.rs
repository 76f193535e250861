//! Where NVIDIA's libraries are installed, and which versions a driver and a device support.

use cudarc::cublas::sys::libraryPropertyType;
use einsmith_core::backend::LibraryInfo;
use einsmith_gpu::{Library, Toolkit};

pub(crate) const TOOLKIT: Toolkit = Toolkit {
    root_variables: &["CUDA_HOME", "CUDA_PATH"],
    // The last two hold the driver, in containers and on NixOS.
    default_roots: &[
        "/usr/local/cuda",
        "/usr/local/cuda-*",
        "/opt/cuda",
        "/usr/local/nvidia",
        "/run/opengl-driver",
    ],
    wheel_directories: &["nvidia/*/lib"],
};

/// The major versions of CUDA that are supported, best first.
pub(crate) const MAJORS: [i32; 2] = [13, 12];

/// Compute capabilities, times ten.
pub(crate) const TURING: u32 = 75;
pub(crate) const BLACKWELL: u32 = 100;

/// A library's version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    pub major: i32,
    pub minor: i32,
    pub patch: i32,
}

impl Version {
    pub const fn new(major: i32, minor: i32) -> Self {
        Self { major, minor, patch: 0 }
    }

    /// What `doctor` says of a `library` of this version.
    pub fn of(self, library: &Library) -> LibraryInfo {
        LibraryInfo { path: library.path().into(), version: self.to_string() }
    }

    /// # Safety
    /// `get_property` is a library's function of that name, which writes one integer.
    pub unsafe fn read(
        get_property: unsafe extern "C" fn(libraryPropertyType, *mut i32) -> u32,
    ) -> Self {
        let mut version = Self::new(0, 0);
        // SAFETY: the caller guarantees the validity of the function.
        unsafe {
            get_property(libraryPropertyType::MAJOR_VERSION, &mut version.major);
            get_property(libraryPropertyType::MINOR_VERSION, &mut version.minor);
            get_property(libraryPropertyType::PATCH_LEVEL, &mut version.patch);
        }
        version
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self { major, minor, patch: 0 } => write!(f, "{major}.{minor}"),
            Self { major, minor, patch } => write!(f, "{major}.{minor}.{patch}"),
        }
    }
}

/// The driver and the device that a toolkit library must support, if known.
#[derive(Clone, Copy, Default)]
pub(crate) struct VersionRequirements {
    pub driver: Option<Version>,
    /// The device's compute capability, times ten.
    pub capability: Option<u32>,
}

impl VersionRequirements {
    /// The newest major version of CUDA that the driver runs.
    pub fn get_max_major(self) -> i32 {
        self.driver.map_or(MAJORS[0], |driver| driver.major.min(MAJORS[0]))
    }

    /// The `name` of a library in each major version of CUDA that the driver runs.
    pub fn list_library_names(self, name: impl Fn(i32) -> String) -> Vec<String> {
        MAJORS.into_iter().filter(|&major| major <= self.get_max_major()).map(name).collect()
    }

    /// Finds a library that `accept` takes, or else says which of the `wheels` to install.
    ///
    /// Those are the pip packages for each of [`MAJORS`].
    pub fn find<T>(
        self,
        names: &[impl AsRef<str>],
        wheels: [&str; 2],
        accept: impl Fn(Library) -> Result<T, String>,
    ) -> Result<T, String> {
        // SAFETY: these are the names of NVIDIA's libraries.
        unsafe { TOOLKIT.find(names, accept) }.map_err(|error| {
            let (reason, wheel) = match self.driver {
                _ if self.is_before_turing() => ("CUDA 13 dropped this GPU, so ".into(), wheels[1]),
                Some(driver) if self.get_max_major() < MAJORS[0] => {
                    (format!("the driver runs CUDA up to {driver}, so "), wheels[1])
                }
                _ => (String::new(), wheels[0]),
            };
            format!("{error}; {reason}install or update the pip package {wheel}")
        })
    }

    pub fn is_before_turing(self) -> bool {
        self.capability.is_some_and(|capability| capability < TURING)
    }

    /// Rejects a library that is built for a newer `major` version of CUDA than the driver runs.
    pub fn check_driver(self, major: i32) -> Result<(), String> {
        match self.driver.filter(|driver| driver.major < major) {
            Some(_) => Err(format!("it is built for CUDA {major}")),
            None => Ok(()),
        }
    }

    /// Rejects a `version` that has dropped the device, or that is older than it.
    pub fn check_device(self, version: Version, support: SupportMatrix) -> Result<(), String> {
        match self.capability {
            Some(capability)
                if (capability < TURING && version >= support.drops_pre_turing)
                    || (capability >= BLACKWELL && version < support.adds_blackwell) =>
            {
                Err(format!("{version} has no kernels for sm_{capability}"))
            }
            _ => Ok(()),
        }
    }
}

/// The versions in which a library dropped the devices before Turing, and added Blackwell.
#[derive(Clone, Copy)]
pub(crate) struct SupportMatrix {
    pub drops_pre_turing: Version,
    pub adds_blackwell: Version,
}

impl SupportMatrix {
    /// Those of CUDA itself, whose versions cuBLAS follows.
    pub const CUDA: Self =
        Self { drops_pre_turing: Version::new(13, 0), adds_blackwell: Version::new(12, 8) };
}
