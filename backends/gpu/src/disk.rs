//! A directory of checksummed entries that processes share. Any error is a cache miss.

use std::collections::HashSet;
use std::fs::{self, File};
use std::hash::Hash;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3Default;

/// A directory that is found with more files than this has its older half deleted.
const MAX_FILES: usize = 20_000;

const ENTRY_SUFFIX: &str = ".einsmith";
const TEMPORARY_PREFIX: &str = "unfinished-";

/// Names an entry, by a hash of all that its contents depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(u128);

impl Key {
    pub fn of(parts: impl Hash) -> Self {
        let mut hasher = Xxh3Default::new();
        parts.hash(&mut hasher);
        Self(hasher.digest128())
    }

    /// Covers the key too, so that a file under another's name does not pass.
    fn checksum(self, contents: &[u8]) -> [u8; 16] {
        Self::of((self, contents)).0.to_le_bytes()
    }
}

pub(crate) struct DiskCache {
    directory: Option<PathBuf>,
    /// What the directory held at first and what was written since: a miss costs no system call.
    known_keys: Mutex<HashSet<Key>>,
}

impl DiskCache {
    pub fn open(directory: Option<PathBuf>) -> Self {
        let files = directory.iter().flat_map(|directory| list_and_prune(directory, MAX_FILES));
        let known_keys = files
            .filter_map(|file| u128::from_str_radix(file.file_stem()?.to_str()?, 16).ok().map(Key));
        Self { known_keys: Mutex::new(known_keys.collect()), directory }
    }

    /// Whether [`Self::read`] is likely to succeed. It does not see other processes' later writes.
    pub fn contains(&self, key: Key) -> bool {
        self.known_keys.lock().contains(&key)
    }

    pub fn read(&self, key: Key) -> Option<Vec<u8>> {
        let path = get_entry_path(self.directory.as_ref()?, key);
        let mut file = File::open(&path).ok().filter(is_trusted)?;
        let (mut checksum, mut contents) = ([0; 16], Vec::new());
        let read = file.read_exact(&mut checksum).and_then(|()| file.read_to_end(&mut contents));
        if read.is_err() || checksum != key.checksum(&contents) {
            tracing::warn!(?path, "skipping a corrupt cache entry");
            return None;
        }
        Some(contents)
    }

    pub fn write(&self, key: Key, contents: &[u8]) {
        let Some(directory) = &self.directory else { return };
        let write = || -> io::Result<()> {
            fs::create_dir_all(directory)?;
            let mut builder = tempfile::Builder::new();
            let mut file =
                builder.prefix(TEMPORARY_PREFIX).suffix(ENTRY_SUFFIX).tempfile_in(directory)?;
            file.write_all(&key.checksum(contents))?;
            file.write_all(contents)?;
            file.persist(get_entry_path(directory, key))?;
            Ok(())
        };
        if let Err(error) = write() {
            return tracing::debug!(?directory, %error, "the cache cannot be written");
        }
        let mut known_keys = self.known_keys.lock();
        if known_keys.len() < 2 * MAX_FILES {
            known_keys.insert(key);
        }
    }
}

fn get_entry_path(directory: &Path, key: Key) -> PathBuf {
    directory.join(format!("{:032x}{ENTRY_SUFFIX}", key.0))
}

/// The cache files in `directory`, after removing the older ones if there are more than
/// `max_count`.
fn list_and_prune(directory: &Path, max_count: usize) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let cache_entries =
        entries.filter(|entry| entry.file_name().to_string_lossy().ends_with(ENTRY_SUFFIX));
    let mut files: Vec<_> = cache_entries.map(|entry| entry.path()).collect();
    if files.len() > max_count {
        files.sort_by_cached_key(|file| file.metadata().and_then(|data| data.modified()).ok());
        for file in files.drain(..files.len() - max_count / 2) {
            // Another process may have removed it first.
            fs::remove_file(file).ok();
        }
    }
    files
}

/// Entries are code, so one that another user wrote is not run.
#[cfg(unix)]
fn is_trusted(file: &File) -> bool {
    use std::os::unix::fs::MetadataExt;
    // SAFETY: `geteuid` has no preconditions.
    let trusted = [0, unsafe { libc::geteuid() }];
    file.metadata().is_ok_and(|metadata| trusted.contains(&metadata.uid()))
}

#[cfg(not(unix))]
fn is_trusted(_: &File) -> bool {
    true
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn entries_persist_and_corruption_is_a_miss() {
        let directory = tempfile::tempdir().unwrap();
        let open = || DiskCache::open(Some(directory.path().join("new")));
        let (key, other) = (Key::of("key"), Key::of("other"));
        open().write(key, b"contents");
        let cache = open();
        assert!(cache.contains(key) && !cache.contains(other));
        assert_eq!(cache.read(key).unwrap(), b"contents");

        let [path, other_path] =
            [key, other].map(|k| get_entry_path(&directory.path().join("new"), k));
        let contents = fs::read(&path).unwrap();
        fs::write(other_path, &contents).unwrap();
        assert_eq!(cache.read(other), None);
        for length in 0..contents.len() {
            fs::write(&path, &contents[..length]).unwrap();
            assert_eq!(cache.read(key), None);
            let mut flipped = contents.clone();
            flipped[length] ^= 1;
            fs::write(&path, flipped).unwrap();
            assert_eq!(cache.read(key), None);
        }
        cache.write(key, b"rewritten");
        assert_eq!(cache.read(key).unwrap(), b"rewritten");
    }

    #[test]
    fn unwritable_directory_is_skipped() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = DiskCache::open(Some(file.path().join("inside")));
        cache.write(Key::of(1), b"contents");
        assert!(!cache.contains(Key::of(1)) && cache.read(Key::of(1)).is_none());
    }

    #[test]
    fn pruning_deletes_only_the_oldest_entries() {
        let directory = tempfile::tempdir().unwrap();
        let notes = directory.path().join("notes.txt");
        let entries = (0..5).map(|index| get_entry_path(directory.path(), Key::of(index)));
        let files: Vec<_> = [notes].into_iter().chain(entries).collect();
        for (age, file) in files.iter().enumerate() {
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(age as u64);
            File::create(file).unwrap().set_modified(time).unwrap();
        }
        assert_eq!(list_and_prune(directory.path(), 5).len(), 5);
        assert_eq!(list_and_prune(directory.path(), 4), files[4..]);
        let left: Vec<_> = files.iter().map(|file| file.exists()).collect();
        assert_eq!(left, [true, false, false, false, true, true]);
    }
}
