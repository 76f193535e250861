//! Opening a file or a pipe, and detecting its format.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek};
use std::path::Path;

use crate::error::create_data_error;
use crate::npy;

/// The safetensors format's limit on the size of a header, which also bounds a shard index.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Enough to distinguish the formats.
const PREFIX_BYTES: u64 = 64;
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Npy,
    Npz,
    Safetensors,
    /// The JSON index of a sharded checkpoint.
    ShardIndex,
}

pub trait SeekableRead: Read + Seek + Send + Sync {}

impl<T: Read + Seek + Send + Sync> SeekableRead for T {}

/// An open file, of which only a prefix has been read.
pub struct Source {
    pub format: Format,
    prefix: Vec<u8>,
    file: File,
}

impl Source {
    pub fn open(path: &Path) -> io::Result<Self> {
        let (file, mut prefix) = (File::open(path)?, Vec::new());
        // One read of a pipe may return fewer bytes.
        (&file).take(PREFIX_BYTES).read_to_end(&mut prefix)?;
        Ok(Self { format: detect_format(&prefix)?, prefix, file })
    }

    pub fn into_stream(self) -> impl Read {
        Cursor::new(self.prefix).chain(BufReader::new(self.file))
    }

    /// A pipe cannot seek, so it is read into memory.
    pub fn into_seekable(mut self) -> io::Result<Box<dyn SeekableRead>> {
        if self.file.metadata()?.is_file() {
            self.file.rewind()?;
            return Ok(Box::new(BufReader::new(self.file)));
        }
        self.file.read_to_end(&mut self.prefix)?;
        Ok(Box::new(Cursor::new(self.prefix)))
    }
}

fn detect_format(prefix: &[u8]) -> io::Result<Format> {
    let text = prefix.strip_prefix(BYTE_ORDER_MARK).unwrap_or(prefix).trim_ascii_start();
    let message = match prefix {
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => return Ok(Format::Npz),
        [_, _, _, _, _, 0, 0, 0, b'{', ..] => return Ok(Format::Safetensors),
        _ if prefix.starts_with(npy::MAGIC) => return Ok(Format::Npy),
        _ if text.starts_with(b"{") => return Ok(Format::ShardIndex),
        [] => "the file is empty",
        _ if prefix.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the data: run `git lfs pull`"
        }
        _ => "this is not a .npy, .npz or .safetensors file: it has no such header",
    };
    Err(create_data_error(message))
}
