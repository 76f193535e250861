//! New memory on the host, whose first use costs a fault for each page.

use einsmith_ir::program::Address;
use einsmith_ir::{Element, Error, Result};

/// The size of a huge page.
pub const HUGE_PAGE: usize = 2 << 20;

/// Asks Linux to back a range of memory with huge pages, which makes filling it for the first time
/// several times faster. It changes no contents, and does nothing on other systems.
pub fn advise_huge_pages(address: Address, bytes: usize) {
    let start = address.next_multiple_of(HUGE_PAGE);
    let end = (address + bytes) / HUGE_PAGE * HUGE_PAGE;
    if start < end {
        // SAFETY: this advice only changes how pages are backed.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(start as *mut _, end - start, libc::MADV_HUGEPAGE)
        };
    }
}

/// An empty vector with capacity `len`. A failed allocation is an error, where `vec!` would abort.
pub(crate) fn reserved<T: Element>(len: usize) -> Result<Vec<T>> {
    let (mut elements, bytes) = (Vec::<T>::new(), len * size_of::<T>());
    (elements.try_reserve_exact(len))
        .map_err(|_| Error::OutOfMemory { device: "host".into(), bytes })?;
    advise_huge_pages(elements.as_ptr() as Address, bytes);
    Ok(elements)
}

/// The same, filled with zeros.
pub(crate) fn zeroed<T: Element>(len: usize) -> Result<Vec<T>> {
    let mut elements = reserved(len)?;
    elements.resize(len, T::zero());
    Ok(elements)
}
