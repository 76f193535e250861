//! Files of several named tensors. Only the requested ones are read.

use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use einsmith_core::{DType, Device, Element, Result, Tensor};
use itertools::Itertools;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use zip::ZipArchive;

use crate::array::{Array, Description};
use crate::bytes::read_bytes;
use crate::error::{create_data_error, create_file_error};
use crate::float8::Float8;
use crate::npy;
use crate::shards::Shards;
use crate::source::{Format, MAX_HEADER_BYTES, SeekableRead, Source};
use crate::stored::StoredType;

const MAX_LISTED_NAMES: usize = 12;

pub const SAFETENSORS_TYPES: [(Dtype, StoredType); 19] = [
    (Dtype::BOOL, StoredType::Bool),
    (Dtype::I8, StoredType::I8),
    (Dtype::I16, StoredType::I16),
    (Dtype::I32, StoredType::Native(DType::I32)),
    (Dtype::I64, StoredType::Native(DType::I64)),
    (Dtype::U8, StoredType::U8),
    (Dtype::U16, StoredType::U16),
    (Dtype::U32, StoredType::U32),
    (Dtype::U64, StoredType::U64),
    (Dtype::F8_E4M3, StoredType::Float8(Float8::E4M3)),
    (Dtype::F8_E5M2, StoredType::Float8(Float8::E5M2)),
    (Dtype::F8_E4M3FNUZ, StoredType::Float8(Float8::E4M3Fnuz)),
    (Dtype::F8_E5M2FNUZ, StoredType::Float8(Float8::E5M2Fnuz)),
    (Dtype::F8_E8M0, StoredType::Float8(Float8::E8M0)),
    (Dtype::F16, StoredType::Native(DType::F16)),
    (Dtype::BF16, StoredType::Native(DType::Bf16)),
    (Dtype::F32, StoredType::Native(DType::F32)),
    (Dtype::F64, StoredType::Native(DType::F64)),
    (Dtype::C64, StoredType::Native(DType::C64)),
];

/// An open `.npz` or `.safetensors` file, or a sharded checkpoint's `model.safetensors.index.json`.
pub struct Archive {
    path: PathBuf,
    reader: ArchiveReader,
}

impl Archive {
    /// Reads the list of tensors. The format is detected from the contents.
    ///
    /// A pipe is read into memory. The shards of an index must be in its directory or below it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let reader = Source::open(path).and_then(|source| ArchiveReader::open(source, path));
        Ok(Self {
            reader: reader.map_err(|cause| create_file_error(path, &cause))?,
            path: path.into(),
        })
    }

    /// The names of the tensors, sorted.
    pub fn names(&self) -> &[String] {
        &self.reader.names
    }

    /// Copies the tensor called `name` to `device`, converted as by [`Array::into_tensor`].
    pub fn tensor<T: Element>(&mut self, name: &str, device: &Device) -> Result<Tensor<T>> {
        let array = self.reader.read_array(Some(name));
        array.map_err(|cause| create_file_error(&self.path, &cause))?.into_tensor(device)
    }
}

pub struct ArchiveReader {
    /// Sorted, for binary search.
    names: Vec<String>,
    storage: Storage,
}

enum Storage {
    Npz(ZipArchive<Box<dyn SeekableRead>>),
    /// The header's offsets are relative to `start`.
    Safetensors {
        file: Box<dyn SeekableRead>,
        header: Metadata,
        start: u64,
    },
    Sharded(Shards<ArchiveReader>),
}

impl ArchiveReader {
    pub fn open(source: Source, path: &Path) -> io::Result<Self> {
        let (mut names, storage) = match source.format {
            Format::Npy => {
                return Err(create_data_error(
                    "a .npy file holds one unnamed tensor: use load_npy",
                ));
            }
            Format::Npz => open_npz(source.into_seekable()?)?,
            Format::Safetensors => open_safetensors(source.into_seekable()?)?,
            Format::ShardIndex => {
                let shards = Shards::open(source, path)?;
                (shards.list_names(), Storage::Sharded(shards))
            }
        };
        names.sort();
        Ok(Self { names, storage })
    }

    /// An archive of one tensor needs no name.
    pub fn read_array(&mut self, name: Option<&str>) -> io::Result<Array> {
        // NumPy finds a member with or without its extension.
        let name = name.map(|name| match (&self.storage, find_name(&self.names, name)) {
            (Storage::Npz(_), None) => name.strip_suffix(".npy").unwrap_or(name),
            _ => name,
        });
        let name = select_name(&self.names, name)?;
        match &mut self.storage {
            Storage::Npz(archive) => {
                let mut read_member = || {
                    let mut member = archive.by_name(&format!("{name}.npy"))?;
                    let array = npy::read_array(&mut member)?;
                    // The checksum is compared when the member's end is reached.
                    io::copy(&mut member, &mut io::sink()).map(|_| array)
                };
                read_member().map_err(|cause| create_data_error(format!("{name:?}: {cause}")))
            }
            Storage::Safetensors { file, header, start } => {
                let info = header.info(name).expect("the names are the header's");
                let Some(&(_, stored)) =
                    SAFETENSORS_TYPES.iter().find(|(dtype, _)| *dtype == info.dtype)
                else {
                    return Err(create_data_error(format!(
                        "{name:?}: dtype {} is not supported",
                        info.dtype
                    )));
                };
                let shape = info.shape.clone();
                file.seek(SeekFrom::Start(*start + info.data_offsets.0 as u64))?;
                Array::read(
                    file,
                    Description { stored, shape, column_major: false, big_endian: false },
                )
            }
            Storage::Sharded(shards) => {
                shards.read_from_shard(name, open_shard, |reader| reader.read_array(Some(name)))
            }
        }
    }
}

fn open_shard(path: &Path) -> io::Result<ArchiveReader> {
    let source = Source::open(path)?;
    match source.format {
        Format::ShardIndex => Err(create_data_error("a shard cannot be another index")),
        _ => ArchiveReader::open(source, path),
    }
}

fn open_npz(file: Box<dyn SeekableRead>) -> io::Result<(Vec<String>, Storage)> {
    let archive = ZipArchive::new(file).map_err(|cause| {
        create_data_error(format!("the archive is truncated or corrupt ({cause})"))
    })?;
    let members: Vec<_> = archive.file_names().try_collect()?;
    if members.iter().any(|member| member.ends_with("/data.pkl")) {
        return Err(create_data_error(
            "this is a pickle from torch.save: save it as .safetensors instead",
        ));
    }
    let names = members.iter().filter_map(|member| member.strip_suffix(".npy"));
    Ok((names.map(String::from).collect(), Storage::Npz(archive)))
}

fn open_safetensors(mut file: Box<dyn SeekableRead>) -> io::Result<(Vec<String>, Storage)> {
    let length = u64::from_le(bytemuck::pod_read_unaligned(&read_bytes(&mut file, 8, "header")?));
    if length > MAX_HEADER_BYTES {
        return Err(create_data_error(format!(
            "the header has {length} bytes; the limit is {MAX_HEADER_BYTES}"
        )));
    }
    let header: Metadata =
        serde_json::from_slice(&read_bytes(&mut file, length as usize, "header")?)
            .map_err(|cause| create_data_error(format!("the header is malformed: {cause}")))?;
    let (actual_bytes, expected_bytes) = (file.seek(SeekFrom::End(0))?, header.data_len() as u64);
    let actual_bytes = actual_bytes.saturating_sub(8 + length);
    if actual_bytes < expected_bytes {
        return Err(create_data_error(format!(
            "the data ends after {actual_bytes} of {expected_bytes} bytes"
        )));
    }
    let names = header.tensors().into_keys().collect();
    Ok((names, Storage::Safetensors { file, header, start: 8 + length }))
}

fn find_name<'a>(sorted_names: &'a [String], name: &str) -> Option<&'a str> {
    let index = sorted_names.binary_search_by(|candidate| candidate.as_str().cmp(name)).ok()?;
    Some(&sorted_names[index])
}

/// The requested name, or the only one.
fn select_name<'a>(sorted_names: &'a [String], requested: Option<&str>) -> io::Result<&'a str> {
    let problem = match (sorted_names, requested) {
        ([], _) => return Err(create_data_error("the file holds no tensors")),
        ([only], None) => return Ok(only),
        (_, None) => "choose a tensor with FILE:NAME".into(),
        (_, Some(requested)) => match find_name(sorted_names, requested) {
            Some(name) => return Ok(name),
            None => format!("no tensor is called {requested:?}"),
        },
    };
    let listed = sorted_names.iter().take(MAX_LISTED_NAMES).map(|name| format!("{name:?}"));
    let omitted_count = sorted_names.len().checked_sub(MAX_LISTED_NAMES).filter(|&count| count > 0);
    let listed = listed.chain(omitted_count.map(|count| format!("and {count} more"))).join(", ");
    Err(create_data_error(format!("{problem}; the file holds {listed}")))
}
