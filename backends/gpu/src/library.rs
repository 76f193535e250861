//! Finding a vendor's shared libraries, wherever they were installed.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use itertools::Itertools;

/// The environment variable that lists directories to search before any other, as `PATH` does.
pub const LIBRARY_VARIABLE: &str = "EINSMITH_LIBRARY_PATH";

const LOADER_VARIABLE: &str = "LD_LIBRARY_PATH";

/// Where one vendor's libraries get installed.
#[derive(Clone, Copy, Debug)]
pub struct Toolkit {
    /// The environment variables that name its root, such as `CUDA_HOME`.
    pub root_variables: &'static [&'static str],
    /// Glob patterns for its default roots, such as `/usr/local/cuda*`.
    pub default_roots: &'static [&'static str],
    /// Glob patterns for the library directories of its pip wheels, under `site-packages`.
    pub wheel_directories: &'static [&'static str],
}

impl Toolkit {
    /// The first library with one of `names` that loads and that `accept` takes, or the reason that
    /// there is none.
    ///
    /// `names` are versioned file names, best first. The locations are, in order: the directories
    /// in [`LIBRARY_VARIABLE`], the toolkit's root variables, the conda environment, the system's
    /// loader, the default roots, and pip wheels. The working directory is never searched.
    ///
    /// One that is skipped is unloaded. Otherwise the loader would give it, and what it depends
    /// on, to whoever asks for those names later.
    ///
    /// # Safety
    /// Loading a library runs its initialisers, so `names` are those of the vendor's libraries.
    pub unsafe fn find<T>(
        &self,
        names: &[impl AsRef<str>],
        mut accept: impl FnMut(Library) -> Result<T, String>,
    ) -> Result<T, String> {
        let names: Vec<_> = names.iter().map(AsRef::as_ref).collect();
        let (mut seen, mut reasons) = (HashSet::new(), Vec::new());
        for file in self.list_candidates(&names, &|variable| std::env::var_os(variable)) {
            // SAFETY: the caller guarantees the validity of the name.
            let reason = match unsafe { Library::open(&file) } {
                Ok(library) if !seen.insert(library.path.canonicalize().ok()) => continue,
                Ok(library) => match accept(library.clone()) {
                    Ok(accepted) => {
                        library.leak();
                        return Ok(accepted);
                    }
                    Err(error) => format!("{}: {error}", library.path.display()),
                },
                // The loader was only asked whether it knows the name.
                Err(error) if error.starts_with(&*file.to_string_lossy()) && file.is_relative() => {
                    continue;
                }
                Err(error) if error.contains(&*file.to_string_lossy()) => error,
                Err(error) => format!("{}: {error}", file.display()),
            };
            tracing::debug!(reason, "skipping a library");
            reasons.push(reason);
        }
        Err(match reasons.is_empty() {
            true => format!(
                "{} was not found (if it is installed, name its directory in {LIBRARY_VARIABLE})",
                names.join(" or ")
            ),
            false => reasons.into_iter().unique().join("; "),
        })
    }

    /// The files to try, lazily and in order. A bare name is one for the system's loader.
    fn list_candidates<'a>(
        &'a self,
        names: &'a [&str],
        variable: &'a dyn Fn(&str) -> Option<OsString>,
    ) -> impl Iterator<Item = PathBuf> + 'a {
        let paths = move |name: &str| -> Vec<PathBuf> {
            variable(name).iter().flat_map(std::env::split_paths).collect()
        };
        let files_in = move |directory: PathBuf| {
            let files = names.iter().map(move |name| directory.join(name));
            files.filter(|file| file.is_absolute() && file.is_file())
        };
        let lib_directories =
            |root: PathBuf| ["lib64", "lib"].map(|directory| root.join(directory));

        let roots = self.root_variables.iter().chain(&["CONDA_PREFIX"]).flat_map(move |v| paths(v));
        let named = paths(LIBRARY_VARIABLE).into_iter().chain(roots.flat_map(lib_directories));

        // The loader stops at the first file of a name, which may be one to skip.
        let listed = paths(LOADER_VARIABLE).into_iter();
        let bare = names.iter().map(PathBuf::from);
        let bare = bare.filter(move |name| {
            find_in_relative_directories(paths(LOADER_VARIABLE), name).is_none()
        });

        let defaults =
            self.default_roots.iter().flat_map(|root| expand_glob(root)).flat_map(lib_directories);

        let path_prefixes = paths("PATH").into_iter().filter_map(|bin| Some(bin.parent()?.into()));
        let pythons = (["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().flat_map(paths))
            .chain(path_prefixes)
            .chain(paths("HOME").into_iter().map(|home| home.join(".local")));
        let wheels = pythons.unique().flat_map(move |prefix| {
            let prefix = glob::Pattern::escape(&prefix.to_string_lossy());
            let pattern = move |directory| format!("{prefix}/lib*/python3*/*-packages/{directory}");
            self.wheel_directories
                .iter()
                .flat_map(move |directory| expand_glob(&pattern(directory)))
        });

        let (first, last) = (named.chain(listed), defaults.chain(wheels));
        first.flat_map(files_in).chain(bare).chain(last.flat_map(files_in)).unique()
    }
}

/// The file called `name` that the loader could reach through an empty or relative entry in its
/// path.
pub fn find_in_working_directory(name: &Path) -> Option<PathBuf> {
    find_in_relative_directories(std::env::split_paths(&std::env::var_os(LOADER_VARIABLE)?), name)
}

fn find_in_relative_directories(
    directories: impl IntoIterator<Item = PathBuf>,
    name: &Path,
) -> Option<PathBuf> {
    let relative = directories.into_iter().filter(|directory| directory.is_relative());
    relative.map(|directory| Path::new(".").join(directory).join(name)).find(|file| file.exists())
}

/// The paths that match a glob pattern, last in the alphabet first, which is mostly newest first.
fn expand_glob(pattern: &str) -> Vec<PathBuf> {
    glob::glob(pattern).into_iter().flatten().flatten().sorted().rev().collect()
}

/// A library, which is loaded while a clone of it lasts.
#[derive(Clone, Debug)]
pub struct Library {
    handle: Arc<libloading::Library>,
    path: PathBuf,
}

impl Library {
    /// Loads one file, or gives the loader's message.
    ///
    /// # Safety
    /// Its initialisers run.
    pub unsafe fn open(file: &Path) -> Result<Self, String> {
        // SAFETY: the caller guarantees the validity of the file.
        let handle = unsafe { libloading::Library::new(file) }.map_err(format_loader_error)?;
        let (handle, path) = locate(handle);
        let path = path.unwrap_or_else(|| file.into());
        Ok(Self { handle: Arc::new(handle), path })
    }

    /// Leaves it loaded permanently. A vendor's library that has done work leaves threads and
    /// handlers.
    pub fn leak(self) {
        std::mem::forget(self.handle);
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The function called `name`.
    ///
    /// # Safety
    /// `F` is that function's pointer type, and it is called only while the library is loaded.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller guarantees the validity of the type and for its use.
        let symbol = unsafe { self.handle.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| format!("it lacks the function {name}"))
    }
}

fn format_loader_error(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// Asks the loader which file it took.
#[cfg(target_os = "linux")]
fn locate(library: libloading::Library) -> (libloading::Library, Option<PathBuf>) {
    use std::ffi::{CStr, OsStr, c_char};
    use std::os::unix::ffi::OsStrExt;

    use libloading::os::unix;

    /// The start of `struct link_map`.
    #[repr(C)]
    struct LinkMap {
        base: usize,
        name: *const c_char,
    }
    let handle = unix::Library::from(library).into_raw();
    let mut map: *const LinkMap = std::ptr::null();
    // SAFETY: the handle is open. `dlinfo` points `map` at the loader's record of it, whose name
    // is a C string that lasts while the library is loaded.
    unsafe {
        let found = libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) == 0;
        let path = found.then(|| OsStr::from_bytes(CStr::from_ptr((*map).name).to_bytes()).into());
        (unix::Library::from_raw(handle).into(), path)
    }
}

#[cfg(not(target_os = "linux"))]
fn locate(library: libloading::Library) -> (libloading::Library, Option<PathBuf>) {
    (library, None)
}

/// A library that a driver can do without, and tries to start once, on first use.
pub struct Optional<T> {
    name: &'static str,
    started: OnceLock<Option<T>>,
}

impl<T> Optional<T> {
    /// One that messages call `name`.
    pub fn new(name: &'static str) -> Self {
        Self { name, started: OnceLock::new() }
    }

    /// The library, unless `start` fails or has failed.
    pub fn get(&self, start: impl FnOnce() -> einsmith_core::Result<T>) -> Option<&T> {
        let log = |error: &_| tracing::info!(%error, "working without {}", self.name);
        self.started.get_or_init(|| start().inspect_err(log).ok()).as_ref()
    }
}

/// Declares a struct of C function pointers, and `bind(&Library)`, which names one that is missing.
///
/// Each signature must be the one in the vendor's header.
#[macro_export]
macro_rules! functions {
    ($(#[$attribute:meta])* $visibility:vis struct $table:ident {
        $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*
    }) => {
        $(#[$attribute])*
        #[allow(non_snake_case, clippy::type_complexity)]
        #[derive(Clone, Copy)]
        $visibility struct $table {
            $($visibility $name: unsafe extern "C" fn($($argument: $type),*) $(-> $result)?,)*
        }

        impl $table {
            $visibility fn bind(library: &$crate::Library) -> ::std::result::Result<Self, String> {
                // SAFETY: each field has the type that the vendor's header gives the function.
                Ok(unsafe { Self { $($name: library.function(stringify!($name))?,)* } })
            }
        }
    };
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    const TOOLKIT: Toolkit = Toolkit {
        root_variables: &["ROOT"],
        default_roots: &[],
        wheel_directories: &["vendor/*/lib"],
    };

    fn list_candidates(names: &[&str], variables: &[(&str, PathBuf)]) -> Vec<PathBuf> {
        let variable = |name: &str| {
            variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.into())
        };
        TOOLKIT.list_candidates(names, &variable).collect()
    }

    #[test]
    fn every_kind_of_installation_is_searched_in_order() {
        let home = tempfile::tempdir().unwrap();
        let at = |path: &str| home.path().join(path);
        let mut expected = vec![
            at("named/libx.so.1"),
            at("root/lib64/libx.so.2"),
            at("conda/lib/libx.so.2"),
            at("listed/libx.so.1"),
            at("my [env]/lib64/python3.12/site-packages/vendor/x/lib/libx.so.2"),
            at(".local/lib/python3.9/site-packages/vendor/y/lib/libx.so.1"),
        ];
        for file in &expected {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        expected.splice(4..4, ["libx.so.2".into(), "libx.so.1".into()]);
        let variables = [
            (LIBRARY_VARIABLE, at("named")),
            ("ROOT", at("root")),
            ("CONDA_PREFIX", at("conda")),
            (LOADER_VARIABLE, at("listed")),
            ("PATH", at("my [env]/bin")),
            ("HOME", at("")),
        ];
        assert_eq!(list_candidates(&["libx.so.2", "libx.so.1"], &variables), expected);
    }

    #[test]
    fn the_working_directory_is_never_searched() {
        let variables = [(LIBRARY_VARIABLE, ".:".into()), ("LD_LIBRARY_PATH", "/absent:".into())];
        assert_eq!(list_candidates(&["Cargo.toml"], &variables), [] as [PathBuf; 0]);
    }

    #[test]
    #[cfg(target_env = "gnu")]
    fn only_a_library_that_is_taken_stays_loaded() {
        let name = "libBrokenLocale.so.1";
        for result in [Err("refused".to_owned()), Ok(())] {
            // SAFETY: it is a part of the C library.
            let found = unsafe { TOOLKIT.find(&[name], |_| result.clone()) };
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            assert_eq!([found.is_ok(), maps.contains("libBrokenLocale")], [result.is_ok(); 2]);
        }
    }

    #[test]
    fn result_names_the_path_or_the_reason() {
        crate::functions! {
            struct Maths { fn cos(x: f64) -> f64; }
        }
        // SAFETY: the C library is safe to load, and `cos` takes any number.
        unsafe {
            let library = TOOLKIT.find(&["libabsent.so.1", "libm.so.6"], Ok).unwrap();
            assert!(library.path().is_absolute() && library.path().is_file());
            assert_eq!((Maths::bind(&library).unwrap().cos)(0.0), 1.0);

            let rejected = TOOLKIT.find(&["libm.so.6"], |found| found.function::<fn()>("absent"));
            let path = library.path().display();
            assert_eq!(rejected.unwrap_err(), format!("{path}: it lacks the function absent"));

            let missing = TOOLKIT.find(&["libabsent.so.1"], Ok).unwrap_err();
            assert!(missing.starts_with("libabsent.so.1 was not found"), "{missing}");
        }
    }
}
