//! Writing tensors to files.

use std::io::{self, Write};
use std::path::Path;

use einsmith_core::{Element, Result, Tensor};
use itertools::Itertools;
use safetensors::tensor::{Metadata, TensorInfo};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::archive::SAFETENSORS_TYPES;
use crate::error::{create_data_error, create_file_error};
use crate::npy;
use crate::replace::replace_file;
use crate::stored::StoredType;

/// Writes `tensor` as a row-major `.npy` file. That format has no bf16, which is widened to f32.
///
/// If this fails, a file that is already at `path` is unchanged.
pub fn save_npy<T: Element>(path: impl AsRef<Path>, tensor: &Tensor<T>) -> Result<()> {
    let (path, elements) = (path.as_ref(), tensor.to_vec()?);
    replace_file(path, &|file| npy::write_array(file, tensor.shape(), &elements))
        .map_err(|cause| create_file_error(path, &cause))
}

/// Writes `tensors` as a `.npz` file, uncompressed as `np.savez` does. bf16 is widened to f32.
///
/// If this fails, a file that is already at `path` is unchanged.
pub fn save_npz<'a, T: Element>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor<T>)>,
) -> Result<()> {
    save_archive(path.as_ref(), tensors, |file, tensors| {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        let mut archive = ZipWriter::new_stream(file);
        for (name, tensor) in tensors {
            archive.start_file(format!("{name}.npy"), options.large_file(true))?;
            npy::write_array(
                &mut archive,
                tensor.shape(),
                &tensor.to_vec().map_err(io::Error::other)?,
            )?;
        }
        Ok(archive.finish().map(drop)?)
    })
}

/// Writes `tensors` as a `.safetensors` file. That format has no c128.
///
/// If this fails, a file that is already at `path` is unchanged.
pub fn save_safetensors<'a, T: Element>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor<T>)>,
) -> Result<()> {
    save_archive(path.as_ref(), tensors, |file, tensors| {
        let entry =
            SAFETENSORS_TYPES.iter().find(|(_, stored)| *stored == StoredType::Native(T::DTYPE));
        let create_type_error =
            || create_data_error(format!("the format has no {}: save it as .npz", T::DTYPE));
        let (dtype, mut end) = (entry.ok_or_else(create_type_error)?.0, 0usize);
        if tensors.iter().any(|(name, _)| name == "__metadata__") {
            return Err(create_data_error("the format reserves the name \"__metadata__\""));
        }
        let entries = tensors.iter().map(|(name, tensor)| {
            let start = end;
            end = end.saturating_add(tensor.len() * size_of::<T>());
            (
                name.clone(),
                TensorInfo { dtype, shape: tensor.shape().into(), data_offsets: (start, end) },
            )
        });
        let header = Metadata::new(None, entries.collect()).map_err(io::Error::other)?;
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
        for (_, tensor) in tensors {
            let mut elements = tensor.to_vec().map_err(io::Error::other)?;
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut elements);
            if cfg!(target_endian = "big") {
                bytes.chunks_exact_mut(T::DTYPE.real().bytes()).for_each(<[u8]>::reverse);
            }
            file.write_all(bytes)?;
        }
        Ok(())
    })
}

/// The tensors are copied to the host one at a time.
fn save_archive<'a, T: Element>(
    path: &Path,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor<T>)>,
    write: impl Fn(&mut dyn Write, &[(String, &Tensor<T>)]) -> io::Result<()>,
) -> Result<()> {
    let tensors = tensors.into_iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor));
    let tensors = tensors.collect_vec();
    let result = match tensors.iter().map(|(name, _)| name).duplicates().next() {
        Some(name) => Err(create_data_error(format!("two tensors are called {name:?}"))),
        None => replace_file(path, &|file| write(file, &tensors)),
    };
    result.map_err(|cause| create_file_error(path, &cause))
}
