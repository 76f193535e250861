//! cuBLAS, on the device's stream.
//!
//! cudarc would open whichever version the loader finds first, so the functions are bound here.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t};
use einsmith_core::backend::Address;
use einsmith_core::{DType, Result, Scalar};
use einsmith_gpu::{Blas, Gemm, Solution};
use parking_lot::Mutex;

use crate::blas_api::{Api, get_cuda_types, get_operation};
use crate::context::Context;
use crate::solutions::{SelectedSolution, Solutions};

pub(crate) struct Cublas {
    api: Api,
    handle: cublasHandle_t,
    /// Its lock is the handle's too: calls share a workspace, so their kernels must not interleave.
    solutions: Mutex<Solutions>,
    context: Arc<Context>,
}

// SAFETY: the handle is used under its lock, with its context current.
unsafe impl Send for Cublas {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cublas {}

impl Cublas {
    pub fn open(context: Arc<Context>, api: Api) -> Result<Self> {
        let (f, mut handle) = (api.functions, null_mut());
        // SAFETY: the context is current, and `Drop` destroys the handle.
        context.enter(|| api.check("cublasCreate", unsafe { (f.cublasCreate_v2)(&mut handle) }))?;
        let solutions = Mutex::new(Solutions::new(api.cublaslt, handle));
        let this = Self { api, handle, solutions, context };
        // Otherwise the default mode, which has no TF32. Atomics are off by default, too.
        let mode = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is new, and the stream outlives it.
        this.context.enter(|| unsafe {
            this.api
                .check("cublasSetStream", (f.cublasSetStream_v2)(handle, this.context.stream))?;
            this.api.check("cublasSetMathMode", (f.cublasSetMathMode)(handle, mode))
        })?;
        Ok(this)
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: the handle and the workspace are exclusively owned, and their work has run.
        self.context.release(|| unsafe {
            self.solutions.get_mut().release()?;
            self.api.check("cublasDestroy", (self.api.functions.cublasDestroy_v2)(self.handle))
        });
    }
}

impl Blas for Cublas {
    fn list_solutions(&self, gemm: &Gemm) -> Vec<Solution> {
        let listed = self.context.enter(|| self.solutions.lock().list(&self.api, gemm));
        listed.inspect_err(|error| tracing::debug!(%error, "no solutions")).unwrap_or_default()
    }

    unsafe fn gemm(
        &self,
        gemm: &Gemm,
        solution: Option<Solution>,
        [a, b, c]: [Address; 3],
        alpha: Scalar,
        beta: Scalar,
    ) -> Result<()> {
        let (element, compute) = get_cuda_types(gemm.dtype, gemm.allows_tf32)?;
        // Only the pedantic types keep `cublasGemmStridedBatchedEx` from using the 3M algorithm.
        let compute = match gemm.dtype {
            DType::C64 => cublasComputeType_t::CUBLAS_COMPUTE_32F_PEDANTIC,
            DType::C128 => cublasComputeType_t::CUBLAS_COMPUTE_64F_PEDANTIC,
            _ => compute,
        };
        let [left, right, output] = gemm.matrices;
        let (mut solutions, stream) = (self.solutions.lock(), self.context.stream);
        self.context.enter(|| {
            if let Some(selected) = SelectedSolution::of(gemm, solution, [a, b, c])
                // SAFETY: the caller guarantees the validity of the addresses.
                && unsafe { solutions.run(&self.api, (gemm, selected), [a, b, c], [&alpha, &beta], stream)? }
            {
                return Ok(());
            }
            // SAFETY: the caller guarantees the validity of the addresses. The factors are read
            // before the call returns, in the accumulator type, which is the scale type of each
            // compute type here.
            #[rustfmt::skip]
            let status = unsafe {
                (self.api.functions.cublasGemmStridedBatchedEx)(
                    self.handle,
                    get_operation(left.transform), get_operation(right.transform),
                    gemm.m, gemm.n, gemm.k,
                    alpha.0.as_ptr().cast(),
                    a, element, left.leading, left.batch_stride,
                    b, element, right.leading, right.batch_stride,
                    beta.0.as_ptr().cast(),
                    c, element, output.leading, output.batch_stride,
                    gemm.batch, compute, cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )
            };
            self.api.check("cublasGemmStridedBatchedEx", status)
        })
    }
}
