//! Reading a declared number of bytes into memory that a tensor can own.

use std::io::{self, Read};
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use einsmith_core::host_memory::advise_huge_pages;

use crate::error::create_data_error;

/// Vector loads are fastest from memory that starts at a cache line.
const CACHE_LINE_BYTES: usize = 64;

/// What was read, after some padding.
pub(crate) struct Bytes {
    padded: Vec<u8>,
    start: usize,
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.padded[self.start..]
    }
}

impl DerefMut for Bytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.padded[self.start..]
    }
}

/// The caller has checked that they can be cast to `T`.
impl<T: Pod> AsMut<[T]> for Bytes {
    fn as_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self)
    }
}

/// The next `len` bytes. Memory grows as they arrive, so a corrupt length only reserves address space.
pub(crate) fn read_bytes(reader: &mut dyn Read, len: usize, section: &str) -> io::Result<Bytes> {
    // Growing may copy all that has been read, so it is done in few steps.
    const INITIAL_BYTES: usize = 64 << 20;
    const GROWTH_FACTOR: usize = 16;
    let mut padded = Vec::<u8>::new();
    padded.try_reserve_exact(len.min(INITIAL_BYTES) + CACHE_LINE_BYTES)?;
    let start = padded.as_ptr().addr().wrapping_neg() % CACHE_LINE_BYTES;
    padded.resize(start, 0);
    let mut bytes = Bytes { padded, start };
    while bytes.len() < len {
        let end = len.min(INITIAL_BYTES.max(bytes.len().saturating_mul(GROWTH_FACTOR)));
        let chunk_bytes = end - bytes.len();
        bytes.padded.try_reserve_exact(chunk_bytes)?;
        advise_huge_pages(bytes.as_ptr() as usize, end);
        if reader.take(chunk_bytes as u64).read_to_end(&mut bytes.padded)? < chunk_bytes {
            return Err(create_data_error(format!(
                "the {section} ends after {} of {len} bytes",
                bytes.len()
            )));
        }
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_read_in_chunks_up_to_their_length() {
        let len = (64 << 20) + 5;
        let mut reader = io::repeat(0).take(len as u64 - 1).chain(&[7, 8][..]);
        let bytes = read_bytes(&mut reader, len, "data").unwrap();
        assert_eq!((bytes.len(), bytes[len - 1]), (len, 7));
        let error = read_bytes(&mut reader, len, "data").err().unwrap();
        assert_eq!(error.to_string(), format!("the data ends after 1 of {len} bytes"));
    }

    #[test]
    fn bytes_start_at_a_cache_line() {
        for len in [1, 1000, 1 << 20] {
            let bytes = read_bytes(&mut io::repeat(7), len, "data").unwrap();
            assert_eq!((bytes.as_ptr().addr() % CACHE_LINE_BYTES, &*bytes), (0, &vec![7; len][..]));
        }
    }
}
