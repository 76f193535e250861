//! Bindings to NCCL, or to RCCL, which has the same interface.

#![allow(non_camel_case_types)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::offset_of;

use einsmith_core::backend::{CommunicatorId, LibraryInfo};
use einsmith_core::{Error, Result};

use crate::library::Library;

/// A `cudaStream_t` or a `hipStream_t`.
pub type Stream = *mut c_void;

pub(crate) type ncclComm_t = *mut c_void;
pub(crate) type ncclResult_t = c_int;
pub(crate) type ncclDataType_t = c_int;
pub(crate) type ncclRedOp_t = c_int;

#[repr(C)]
pub(crate) struct ncclUniqueId(pub CommunicatorId);

/// The layout of NCCL 2.14. Later versions read `size` bytes, and use defaults for their new
/// fields.
#[repr(C)]
pub(crate) struct ncclConfig_t {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// Later versions read a field here, for which `INT_MIN` means unset.
    padding: c_int,
}

/// Only a non-blocking communicator can be aborted safely.
pub(crate) const NON_BLOCKING: ncclConfig_t = ncclConfig_t {
    size: size_of::<ncclConfig_t>(),
    magic: 0xcafe_beef,
    version: 21400,
    blocking: 0,
    padding: c_int::MIN,
};

/// Declares the functions and constants, and lists the conditions that C++ checks against the
/// header.
macro_rules! declare {
    (
        $(const $constant:ident = $value:literal;)*
        $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty;)*
    ) => {
        $(#[allow(non_upper_case_globals)] pub(crate) const $constant: c_int = $value;)*
        crate::functions! {
            pub(crate) struct Api { $(fn $name($($argument: $type),*) -> $result;)* }
        }
        const CONSTANTS: &[(&str, c_int)] = &[$((stringify!($constant), $value)),*];
        const SIGNATURES: &[(&str, &[&str])] =
            &[$((stringify!($name), &[stringify!($result), $(stringify!($type)),*])),*];
    };
}

declare! {
    const ncclSuccess = 0;
    const ncclInProgress = 7;
    const ncclSum = 0;
    const ncclUint32 = 3;
    const ncclUint64 = 5;
    const ncclFloat32 = 7;
    const ncclFloat64 = 8;

    fn ncclGetVersion(version: *mut c_int) -> ncclResult_t;
    fn ncclGetErrorString(result: ncclResult_t) -> *const c_char;
    fn ncclGetUniqueId(id: *mut ncclUniqueId) -> ncclResult_t;
    fn ncclCommInitRankConfig(
        communicator: *mut ncclComm_t, size: c_int, id: ncclUniqueId, rank: c_int,
        config: *mut ncclConfig_t,
    ) -> ncclResult_t;
    fn ncclCommGetAsyncError(communicator: ncclComm_t, status: *mut ncclResult_t) -> ncclResult_t;
    fn ncclCommAbort(communicator: ncclComm_t) -> ncclResult_t;
    fn ncclAllReduce(
        source: *const c_void, target: *mut c_void, count: usize, dtype: ncclDataType_t,
        operation: ncclRedOp_t, communicator: ncclComm_t, stream: Stream,
    ) -> ncclResult_t;
}

/// A loaded NCCL or RCCL.
#[derive(Clone)]
pub struct Nccl {
    pub(crate) name: &'static str,
    pub(crate) api: Api,
    /// Its file and its version.
    pub info: LibraryInfo,
}

impl Nccl {
    /// Binds `library`, which messages call `name`.
    pub fn bind(name: &'static str, library: &Library) -> Result<Self, String> {
        let (api, mut number) = (Api::bind(library)?, 0);
        // SAFETY: the call needs no device, and writes one integer.
        unsafe { (api.ncclGetVersion)(&mut number) };
        let version = format!("{}.{}.{}", number / 10_000, number / 100 % 100, number % 100);
        Ok(Self { name, api, info: LibraryInfo { path: library.path().into(), version } })
    }

    /// C++ conditions that hold if these declarations agree with the vendor's header.
    ///
    /// They take `Stream`, `c_int`, `c_char`, `c_void` and `usize` to be defined.
    #[doc(hidden)]
    pub fn list_static_assertions() -> Vec<String> {
        let format_c_type = |rust: &&str| match rust.split_once(' ') {
            Some(("*const", pointee)) => format!("const {pointee}*"),
            Some((_, pointee)) => format!("{pointee}*"),
            None => rust.to_string(),
        };
        let signatures = SIGNATURES.iter().map(|(name, types)| {
            let types: Vec<_> = types.iter().map(format_c_type).collect();
            format!("std::is_same_v<decltype({name}), {}({})>", types[0], types[1..].join(", "))
        });
        let sizes = [
            ("ncclUniqueId", size_of::<ncclUniqueId>()),
            ("ncclComm_t", size_of::<ncclComm_t>()),
            ("ncclResult_t", size_of::<ncclResult_t>()),
            ("ncclDataType_t", size_of::<ncclDataType_t>()),
            ("ncclRedOp_t", size_of::<ncclRedOp_t>()),
        ];
        let sizes = sizes.map(|(name, size)| format!("sizeof({name}) == {size}"));
        let constants = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}"));
        let offsets = [
            ("magic", offset_of!(ncclConfig_t, magic)),
            ("version", offset_of!(ncclConfig_t, version)),
            ("blocking", offset_of!(ncclConfig_t, blocking)),
        ];
        let offsets =
            offsets.map(|(name, offset)| format!("offsetof(ncclConfig_t, {name}) == {offset}"));
        signatures.chain(sizes).chain(constants).chain(offsets).collect()
    }

    pub(crate) fn check(&self, call: &str, result: ncclResult_t) -> Result<()> {
        if result == ncclSuccess || result == ncclInProgress {
            return Ok(());
        }
        // SAFETY: the library has a static message for every code.
        let message = unsafe { CStr::from_ptr((self.api.ncclGetErrorString)(result)) };
        Err(Error::Device(format!("{}'s {call} failed: {}", self.name, message.to_string_lossy())))
    }
}
