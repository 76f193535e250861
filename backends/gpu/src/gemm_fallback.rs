//! Calling the vendor's GEMM, and running a generated kernel if the library rejects the call.

use einsmith_core::backend::Address;
use einsmith_core::{Error, Precision, Result, Scalar};
use einsmith_ir::contraction::{
    A, Axis, B, C, Contraction, InputAttributes, MAX_ALIGNMENT, OutputAttributes,
};
use einsmith_kernels::{Buffer, MAX_ARGUMENT_BYTES};
use itertools::Itertools;

use crate::blas::{Gemm, Transform};
use crate::command::CommandSequence;
use crate::context::GpuContext;
use crate::driver::Driver;
use crate::gemm_lowering::GemmCall;

impl<D: Driver> GpuContext<D> {
    /// Enqueues `call`, with `[alpha, beta]` as its factors.
    ///
    /// # Safety
    /// `addresses` are valid for every element of A, B and C that the call accesses.
    pub unsafe fn enqueue_gemm(
        &self,
        call: &GemmCall,
        addresses: [Address; 3],
        [alpha, beta]: [Scalar; 2],
    ) -> Result<()> {
        let Self { driver, pool, .. } = self;
        let missing = || Error::Device("the vendor's GEMM library is not loaded".into());
        let blas = driver.blas().ok_or_else(missing)?;
        let enqueue = |(gemm, addresses): (Gemm, [Address; 3])| {
            // SAFETY: `gemm` accesses only elements that `call` does.
            let multiply = |solution| unsafe {
                pool.call_library(driver, || blas.gemm(&gemm, solution, addresses, alpha, beta))
            };
            let result = match multiply(call.solution) {
                Err(Error::Limit(_)) if call.solution.is_some() => multiply(None),
                result => result,
            };
            let Err(Error::Limit(error)) = result else { return result };
            if !self.is_unsupported(&call.gemm) {
                tracing::info!(error, ?gemm, "using a generated kernel for an unsupported GEMM");
                let key = self.build_unsupported_key(&call.gemm);
                self.unsupported_gemms.insert(key, ());
                self.disk.write(key, &[]);
            }
            let contraction = build_contraction(&GemmCall { gemm, ..*call }, addresses);
            // SAFETY: `contraction` accesses the same elements as `gemm`.
            unsafe { self.launch_generated(contraction, addresses, [alpha, beta]) }
        };
        // A retry must not accumulate into the matrices that a failed call has already enqueued.
        match call.accumulate {
            true => call.gemm.split_batch(addresses).try_for_each(enqueue),
            false => enqueue((call.gemm, addresses)),
        }
    }

    /// Lowers the best generated kernel for `contraction`, from its cached ranking if it has one.
    fn lower_generated(&self, contraction: &Contraction) -> Result<CommandSequence> {
        let op = &contraction.into();
        let stored = self
            .read_ranking(op)
            .and_then(|all| all.iter().find(|each| !each.is_library_call()).cloned());
        let candidate = stored.unwrap_or_else(|| {
            let ranking = self.search_candidates(op, false);
            self.store_ranking(op, &ranking);
            ranking[0].clone()
        });
        self.lower_op(op, &candidate, &|copy| self.lower_optimized(copy))
    }

    /// # Safety
    /// `addresses` are valid for the operands of `contraction`, and have its alignments.
    unsafe fn launch_generated(
        &self,
        contraction: Contraction,
        addresses: [Address; 3],
        [alpha, beta]: [Scalar; 2],
    ) -> Result<()> {
        let sequence = self.lower_generated(&contraction)?;
        let launches = sequence.list_launches().collect_vec();
        let functions = self.load_kernels(&launches)?;
        let workspace_bytes = sequence.workspace_bytes.max(1);
        let workspace = self.pool.allocate(&self.driver, workspace_bytes)?;
        let get_address = |buffer| match buffer {
            Buffer::Operand(index) => addresses[index],
            Buffer::Workspace(offset) => workspace + offset,
            Buffer::Scalar(_) => unreachable!("a GEMM has no epilogue"),
        };
        let mut arguments = [0; MAX_ARGUMENT_BYTES];
        let result = launches.iter().zip(&functions).try_for_each(|(launch, function)| {
            let size = launch.write_arguments(get_address, alpha, beta, &mut arguments);
            // SAFETY: `launch` was lowered for `contraction`, and `function` is its kernel.
            unsafe { self.driver.launch(function, launch.geometry, &arguments[..size]) }
        });
        // SAFETY: the block was allocated above, and the stream orders its reuse after the
        // launches.
        unsafe { self.pool.release(&self.driver, workspace, workspace_bytes) };
        result
    }
}

/// The contraction that computes the same as `call` does at `addresses`.
fn build_contraction(call: &GemmCall, addresses: [Address; 3]) -> Contraction {
    let GemmCall { gemm, scale, accumulate, .. } = *call;
    let [a, b, c] = gemm.matrices.map(|matrix| match matrix.transform {
        Transform::None => [1, matrix.leading as isize],
        Transform::Transpose | Transform::Adjoint => [matrix.leading as isize, 1],
    });
    let axes = [
        (gemm.batch, gemm.matrices.map(|matrix| matrix.batch_stride as isize)),
        (gemm.m, [a[0], 0, c[0]]),
        (gemm.n, [0, b[1], c[1]]),
        (gemm.k, [a[1], b[0], 0]),
    ];
    let axes = axes.map(|(extent, strides)| Axis { extent: extent as usize, strides });
    let alignments = addresses.map(|address| 1 << (address | MAX_ALIGNMENT).trailing_zeros());
    let [load_a, load_b] = [A, B].map(|operand| InputAttributes {
        alignment: alignments[operand],
        conjugate: gemm.matrices[operand].transform == Transform::Adjoint,
    });
    let precision = if gemm.allows_tf32 { Precision::Tf32 } else { Precision::Full };
    let store = OutputAttributes {
        alignment: alignments[C],
        scale,
        accumulate,
        precision,
        is_widened: false,
    };
    Contraction::new(gemm.dtype, axes, load_a, Some(load_b), store)
}
