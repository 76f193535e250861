//! Device memory with bounds checks.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ptr;

use einsmith_core::backend::Address;
use parking_lot::Mutex;

/// The fill byte of uninitialised memory. It is a NaN in every floating-point type.
pub(crate) const POISON: u8 = 0xff;

/// The guard region on each side of a buffer, so that a small overrun cannot reach another.
const GUARD_BYTES: usize = 4096;

/// Poisoned bytes, aligned to 1024.
pub(crate) struct Buffer {
    pub start: Address,
    pub bytes: usize,
}

impl Buffer {
    fn layout(bytes: usize) -> Layout {
        Layout::from_size_align(bytes + 2 * GUARD_BYTES, 1024)
            .expect("sizes are within the capacity")
    }

    pub fn new(bytes: usize) -> Self {
        let layout = Self::layout(bytes);
        // SAFETY: the layout's size is not zero.
        let base = unsafe { alloc::alloc(layout) };
        if base.is_null() {
            alloc::handle_alloc_error(layout);
        }
        let buffer = Self { start: base.expose_provenance() + GUARD_BYTES, bytes };
        buffer.poison();
        buffer
    }

    pub fn poison(&self) {
        // SAFETY: the bytes are this buffer's own, and no reference to them is held.
        unsafe { pointer(self.start).write_bytes(POISON, self.bytes) };
    }

    pub fn contains(&self, address: Address, bytes: usize) -> bool {
        address >= self.start && address.saturating_add(bytes) <= self.start + self.bytes
    }

    /// The offset of `address`, if it is in the buffer or its guard regions.
    pub fn find_offset(&self, address: Address) -> Option<isize> {
        let guarded_range = self.start - GUARD_BYTES..self.start + self.bytes + GUARD_BYTES;
        guarded_range.contains(&address).then(|| address as isize - self.start as isize)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this with the same layout.
        unsafe { alloc::dealloc(pointer(self.start - GUARD_BYTES), Self::layout(self.bytes)) };
    }
}

pub(crate) fn pointer(address: Address) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

fn count_used_bytes(buffers: &BTreeMap<Address, Buffer>) -> usize {
    buffers.values().map(|buffer| buffer.bytes).sum()
}

/// The allocations of one device.
pub(crate) struct Memory {
    capacity: usize,
    buffers: Mutex<BTreeMap<Address, Buffer>>,
}

impl Memory {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, buffers: Mutex::default() }
    }

    pub fn allocate(&self, bytes: usize) -> Option<Address> {
        let mut buffers = self.buffers.lock();
        let buffer =
            (bytes <= self.capacity - count_used_bytes(&buffers)).then(|| Buffer::new(bytes))?;
        Some(buffers.entry(buffer.start).or_insert(buffer).start)
    }

    pub fn free_bytes(&self) -> usize {
        self.capacity - count_used_bytes(&self.buffers.lock())
    }

    /// Returns whether `address` was the start of an allocation.
    pub fn free(&self, address: Address) -> bool {
        self.buffers.lock().remove(&address).is_some()
    }

    /// Returns a description of the access, unless it is within one allocation.
    pub fn check(&self, address: Address, bytes: usize) -> Result<(), String> {
        let buffers = self.buffers.lock();
        let nearest = buffers.range(..=address.saturating_add(GUARD_BYTES)).next_back();
        match nearest.and_then(|(_, buffer)| Some((buffer, buffer.find_offset(address)?))) {
            Some((buffer, _)) if buffer.contains(address, bytes) => Ok(()),
            Some((buffer, offset)) => {
                Err(format!("{bytes} bytes at offset {offset} of a buffer of {}", buffer.bytes))
            }
            None => Err(format!("{bytes} bytes at {address:#x}, which is in no buffer")),
        }
    }
}
