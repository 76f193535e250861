//! Sharded checkpoints: a JSON index that maps each tensor's name to the file that stores it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, Read};
use std::path::{self, Component, Path, PathBuf};

use serde::Deserialize;

use crate::error::create_data_error;
use crate::source::{BYTE_ORDER_MARK, MAX_HEADER_BYTES, Source};

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, PathBuf>,
}

/// `R` is the reader of one shard.
pub struct Shards<R> {
    directory: PathBuf,
    weight_map: HashMap<String, PathBuf>,
    /// A shard is opened when its first tensor is read.
    readers: HashMap<PathBuf, R>,
}

impl<R> Shards<R> {
    pub fn open(source: Source, index_path: &Path) -> io::Result<Self> {
        let mut text = Vec::new();
        source.into_stream().take(MAX_HEADER_BYTES).read_to_end(&mut text)?;
        let Index { weight_map } = serde_json::from_slice(
            text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text),
        )
        .map_err(|cause| create_data_error(format!("this is not a valid shard index: {cause}")))?;
        // Symbolic links are not resolved: in Hugging Face's cache, each file of a snapshot is a link
        // to another directory.
        let is_inside = |shard: &Path| {
            shard.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        if let Some((name, shard)) = weight_map.iter().filter(|(_, shard)| !is_inside(shard)).min()
        {
            return Err(create_data_error(format!(
                "the shard {shard:?} of {name:?} is outside the directory of the index"
            )));
        }
        let mut directory = path::absolute(index_path)?;
        directory.pop();
        Ok(Self { directory, weight_map, readers: HashMap::new() })
    }

    pub fn list_names(&self) -> Vec<String> {
        self.weight_map.keys().cloned().collect()
    }

    /// Calls `read` on the shard that stores `name`, which is one of [`Shards::list_names`].
    pub fn read_from_shard<T>(
        &mut self,
        name: &str,
        open: impl FnOnce(&Path) -> io::Result<R>,
        read: impl FnOnce(&mut R) -> io::Result<T>,
    ) -> io::Result<T> {
        let shard = &self.weight_map[name];
        let reader = match self.readers.entry(shard.clone()) {
            Entry::Occupied(entry) => Ok(entry.into_mut()),
            Entry::Vacant(entry) => {
                open(&self.directory.join(shard)).map(|reader| entry.insert(reader))
            }
        };
        reader
            .and_then(read)
            .map_err(|cause| create_data_error(format!("shard {shard:?}: {cause}")))
    }
}
