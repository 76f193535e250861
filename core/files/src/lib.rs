//! Tensors in `.npy`, `.npz` and `.safetensors` files.
//!
//! [`load_npy`] and [`Archive`] read tensors as a type that the caller names. Where the files decide
//! the type, [`load`] reads an [`Array`] on the host, and [`common_dtype`] returns the type in which
//! several are computed. [`save_npy`], [`save_npz`] and [`save_safetensors`] write.

mod archive;
mod array;
mod bytes;
mod error;
mod float8;
mod npy;
mod replace;
mod save;
mod shards;
mod source;
mod stored;

use std::collections::HashMap;
use std::path::Path;

use einsmith_core::{Device, Element, Result, Tensor};
use itertools::Itertools;

pub use archive::Archive;
pub use array::{Array, common_dtype};
pub use save::{save_npy, save_npz, save_safetensors};

use crate::archive::ArchiveReader;
use crate::error::{create_data_error, create_file_error};
use crate::source::{Format, Source};

/// Reads a `.npy` file, or the tensor called `name` in a file that [`Archive`] can open.
///
/// The format is detected from the contents. An archive of one tensor needs no name.
pub fn load(path: &Path, name: Option<&str>) -> Result<Array> {
    Ok(load_all([(path, name)])?.remove(0))
}

/// As [`load`] for each path and name. An archive is opened once, so a pipe may be named repeatedly.
pub fn load_all<'a>(
    operands: impl IntoIterator<Item = (&'a Path, Option<&'a str>)>,
) -> Result<Vec<Array>> {
    let operands = operands.into_iter().collect_vec();
    let last_uses: HashMap<_, _> = operands.iter().map(|(path, _)| *path).zip(0..).collect();
    let mut readers = HashMap::new();
    let mut read_array = |index: usize, path: &'a Path, name: Option<&str>| {
        let mut reader = match readers.remove(path) {
            Some(reader) => reader,
            None => match (Source::open(path)?, name) {
                (source @ Source { format: Format::Npy, .. }, None) => {
                    return npy::read_array(&mut source.into_stream());
                }
                (Source { format: Format::Npy, .. }, Some(name)) => {
                    return Err(create_data_error(format!(
                        "a .npy file holds one unnamed tensor, so none is called {name:?}"
                    )));
                }
                (source, _) => ArchiveReader::open(source, path)?,
            },
        };
        let array = reader.read_array(name);
        if index < last_uses[path] {
            readers.insert(path, reader);
        }
        array
    };
    let arrays = operands.iter().enumerate().map(|(index, &(path, name))| {
        read_array(index, path, name).map_err(|cause| create_file_error(path, &cause))
    });
    arrays.collect()
}

/// Copies a `.npy` file's tensor to `device`, converted as by [`Array::into_tensor`].
pub fn load_npy<T: Element>(path: impl AsRef<Path>, device: &Device) -> Result<Tensor<T>> {
    load(path.as_ref(), None)?.into_tensor(device)
}
