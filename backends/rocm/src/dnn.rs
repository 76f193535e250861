//! MIOpen's convolutions, in its immediate mode, which needs no search.

use std::ffi::{c_int, c_void};
use std::ops::RangeInclusive;
use std::sync::{Arc, LazyLock};

use einsmith_core::backend::{Address, LibraryInfo};
use einsmith_core::{DType, Error, Result};
use einsmith_gpu::{DenseConvolution, Dnn, DnnAlgorithm};
use einsmith_ir::convolution::{Pass, W, X, Y};
use parking_lot::Mutex;

use crate::blas::ROCBLAS;
use crate::policy::LibraryPolicy;
use crate::runtime::{Queue, find_matching_library, read_c_string};
use crate::sys::*;

/// How many solutions are asked for, and how many of them are compiled and offered.
const MAX_LISTED_SOLUTIONS: usize = 16;
const MAX_COMPILED_SOLUTIONS: usize = 4;

/// MIOpen's reference kernels, which it lists when it has nothing better.
const NAIVE_SOLUTIONS: RangeInclusive<u64> = 85..=87;

/// The installed MIOpen, or the reason that there is none.
pub static MIOPEN: LazyLock<Result<(Miopen, LibraryInfo), String>> = LazyLock::new(|| {
    ROCBLAS.as_ref().map_err(|_| "it needs rocBLAS")?;
    // SAFETY: this is AMD's library, and the call writes three numbers.
    unsafe {
        find_matching_library(
            "MIOpen",
            |_| "libMIOpen.so.1".into(),
            |library, _| {
                let (api, [mut major, mut minor, mut patch]) = (Miopen::bind(&library)?, [0; 3]);
                let status = (api.miopenGetVersion)(&mut major, &mut minor, &mut patch);
                api.check(status).map_err(|error| error.to_string())?;
                let version = format!("{major}.{minor}.{patch}");
                Ok((api, LibraryInfo { path: library.path().into(), version }))
            },
        )
    }
});

impl Miopen {
    fn check(&self, status: miopenStatus_t) -> Result<()> {
        if status == miopenStatusSuccess {
            return Ok(());
        }
        // SAFETY: MIOpen has a static message for every code.
        let message = unsafe { read_c_string((self.miopenGetErrorString)(status)) };
        Err(Error::Device(format!("MIOpen failed: {message}")))
    }
}

/// A handle, and descriptors that are set for each call.
#[derive(Default)]
struct Handles {
    handle: Option<miopenHandle_t>,
    tensors: Vec<miopenTensorDescriptor_t>,
    convolution: Option<miopenConvolutionDescriptor_t>,
}

/// What one pass is called with: its two operands and its result are in the order of MIOpen's
/// calls.
struct Descriptors {
    handle: miopenHandle_t,
    tensors: [miopenTensorDescriptor_t; 3],
    convolution: miopenConvolutionDescriptor_t,
}

/// The roles of [`Descriptors::tensors`].
fn get_roles(pass: Pass) -> [usize; 3] {
    match pass {
        Pass::Forward => [W, X, Y],
        Pass::InputGradient => [Y, W, X],
        Pass::WeightGradient => [Y, X, W],
    }
}

/// MIOpen on one queue.
pub struct MiopenHandle {
    api: &'static Miopen,
    handles: Mutex<Handles>,
    policy: LibraryPolicy,
    queue: Arc<Queue>,
}

impl MiopenHandle {
    pub fn new(queue: &Arc<Queue>, architecture: &str, policy: LibraryPolicy) -> Result<Self> {
        let rejection = |error: &String| Error::Device(error.clone());
        let (api, _) = MIOPEN.as_ref().map_err(rejection)?;
        // MIOpen calls rocBLAS, which aborts without its kernels.
        ROCBLAS
            .as_ref()
            .map_err(rejection)?
            .find_tensile_library(architecture)
            .map_err(Error::Device)?;
        let mut this = Self { api, handles: Mutex::default(), policy, queue: queue.clone() };
        let (_device_guard, handles) = (queue.enter()?, this.handles.get_mut());
        let (mut handle, mut tensor, mut convolution) = Default::default();
        // SAFETY: the stream outlives the handle, and `Drop` destroys what has been made.
        unsafe {
            api.check((api.miopenCreateWithStream)(&mut handle, queue.stream))?;
            handles.handle = Some(handle);
            for _ in [X, W, Y] {
                api.check((api.miopenCreateTensorDescriptor)(&mut tensor))?;
                handles.tensors.push(tensor);
            }
            api.check((api.miopenCreateConvolutionDescriptor)(&mut convolution))?;
            handles.convolution = Some(convolution);
        }
        Ok(this)
    }

    /// Calls `call` on the current GPU, with the descriptors set to `dense`.
    fn with_descriptors<T>(
        &self,
        dense: &DenseConvolution,
        call: impl FnOnce(Descriptors) -> Result<T>,
    ) -> Result<T> {
        let dtype = match dense.dtype {
            DType::F16 => miopenHalf,
            DType::Bf16 => miopenBFloat16,
            DType::F32 => miopenFloat,
            other => return Err(Error::Device(format!("MIOpen has no convolution in {other}"))),
        };
        let (api, _device_guard, handles) = (self.api, self.queue.enter()?, self.handles.lock());
        let (handle, convolution) =
            (handles.handle.unwrap_or_default(), handles.convolution.unwrap_or_default());
        let rank = dense.shapes[X].len() as c_int;
        let [padding, stride, dilation] =
            [&dense.padding, &dense.stride, &dense.dilation].map(|list| list.as_ptr());
        // On gfx90a, gradients in f16 would otherwise lose bits of their mantissas.
        let attributes = [
            (MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC, 1),
            (MIOPEN_CONVOLUTION_ATTRIB_FP16_ALT_IMPL, 0),
        ];
        // SAFETY: the descriptors are locked, and each array has the length that is passed with it.
        unsafe {
            for (role, &tensor) in handles.tensors.iter().enumerate() {
                let (shape, strides) = (dense.shapes[role].as_ptr(), dense.strides(role));
                api.check((api.miopenSetTensorDescriptor)(
                    tensor,
                    dtype,
                    rank,
                    shape,
                    strides.as_ptr(),
                ))?;
            }
            let set = api.miopenInitConvolutionNdDescriptor;
            api.check(set(convolution, rank - 2, padding, stride, dilation, miopenConvolution))?;
            api.check((api.miopenSetConvolutionGroupCount)(convolution, dense.groups))?;
            for (attribute, value) in attributes {
                api.check((api.miopenSetConvolutionAttribute)(convolution, attribute, value))?;
            }
        }
        call(Descriptors {
            handle,
            tensors: get_roles(dense.pass).map(|role| handles.tensors[role]),
            convolution,
        })
    }

    fn list(
        &self,
        dense: &DenseConvolution,
        descriptors: Descriptors,
    ) -> Result<Vec<DnnAlgorithm>> {
        let DenseConvolution { pass, dtype, .. } = *dense;
        let (api, Descriptors { handle, tensors: [a, b, c], convolution }) =
            (self.api, descriptors);
        let (list, compile) = match pass {
            Pass::Forward => (
                api.miopenConvolutionForwardGetSolution,
                api.miopenConvolutionForwardCompileSolution,
            ),
            Pass::InputGradient => (
                api.miopenConvolutionBackwardDataGetSolution,
                api.miopenConvolutionBackwardDataCompileSolution,
            ),
            Pass::WeightGradient => (
                api.miopenConvolutionBackwardWeightsGetSolution,
                api.miopenConvolutionBackwardWeightsCompileSolution,
            ),
        };
        let unset = miopenConvSolution_t {
            time: 0.0,
            workspace_size: 0,
            solution_id: 0,
            algorithm: miopenConvolutionAlgoGEMM,
        };
        let (mut solutions, mut count) = ([unset; MAX_LISTED_SOLUTIONS], 0);
        // SAFETY: the descriptors are set, and `solutions` has that capacity.
        api.check(unsafe {
            list(
                handle,
                a,
                b,
                convolution,
                c,
                MAX_LISTED_SOLUTIONS,
                &mut count,
                solutions.as_mut_ptr(),
            )
        })?;
        let direct = solutions.into_iter().take(count).filter(|solution| {
            let miopenConvSolution_t { algorithm, workspace_size, solution_id, .. } = *solution;
            // A GEMM with a workspace is im2col, and the weight gradient's rounds after each image.
            (algorithm == miopenConvolutionAlgoGEMM
                && workspace_size == 0
                && !self.policy.may_use_hipblaslt(dtype)
                && pass != Pass::WeightGradient)
                || (algorithm == miopenConvolutionAlgoDirect
                    && !NAIVE_SOLUTIONS.contains(&solution_id))
                || algorithm == miopenConvolutionAlgoImplicitGEMM
        });
        // An installation may lack the compiler that a solution needs.
        let compiled = direct.take(MAX_COMPILED_SOLUTIONS).filter(|solution| {
            // SAFETY: the solution was listed for these descriptors.
            unsafe {
                compile(handle, a, b, convolution, c, solution.solution_id) == miopenStatusSuccess
            }
        });
        Ok(compiled
            .map(|s| DnnAlgorithm { id: s.solution_id, workspace_bytes: s.workspace_size })
            .collect())
    }
}

impl Drop for MiopenHandle {
    fn drop(&mut self) {
        let (api, Handles { handle, tensors, convolution }) =
            (self.api, std::mem::take(self.handles.get_mut()));
        // SAFETY: none of them is used again.
        self.queue.release(|| unsafe {
            tensors
                .into_iter()
                .try_for_each(|tensor| api.check((api.miopenDestroyTensorDescriptor)(tensor)))?;
            convolution.map_or(Ok(()), |handle| {
                api.check((api.miopenDestroyConvolutionDescriptor)(handle))
            })?;
            handle.map_or(Ok(()), |handle| api.check((api.miopenDestroy)(handle)))
        });
    }
}

impl Dnn for MiopenHandle {
    fn list_algorithms(&self, dense: &DenseConvolution) -> Vec<DnnAlgorithm> {
        if self.policy.flushes_subnormals(dense.dtype) {
            return Vec::new();
        }
        let listed = self.with_descriptors(dense, |descriptors| self.list(dense, descriptors));
        listed
            .inspect_err(|error| tracing::debug!(?dense, %error, "MIOpen rejected the call"))
            .unwrap_or_default()
    }

    unsafe fn convolve(
        &self,
        dense: &DenseConvolution,
        DnnAlgorithm { id, workspace_bytes }: DnnAlgorithm,
        addresses: [Address; 3],
        workspace: Address,
    ) -> Result<()> {
        let run = match dense.pass {
            Pass::Forward => self.api.miopenConvolutionForwardImmediate,
            Pass::InputGradient => self.api.miopenConvolutionBackwardDataImmediate,
            Pass::WeightGradient => self.api.miopenConvolutionBackwardWeightsImmediate,
        };
        let [address_a, address_b, address_c] =
            get_roles(dense.pass).map(|role| addresses[role] as *mut c_void);
        // MIOpen rejects a workspace with no size.
        let workspace = if workspace_bytes > 0 { workspace } else { 0 } as *mut c_void;
        self.with_descriptors(dense, |Descriptors { handle, tensors: [a, b, c], convolution }| {
            // SAFETY: the caller guarantees the validity of the addresses and the solution.
            self.api.check(unsafe {
                run(
                    handle,
                    a,
                    address_a,
                    b,
                    address_b,
                    convolution,
                    c,
                    address_c,
                    workspace,
                    workspace_bytes,
                    id,
                )
            })
        })
    }
}
