//! A reference GEMM that rejects the arguments that the vendors' libraries reject.

use einsmith_core::backend::Address;
use einsmith_core::{C64, Element, Error, Result, Scalar, with_element};
use einsmith_gpu::{Blas, Gemm, Matrix, Solution, Transform};

use crate::driver::Emulator;
use crate::memory::pointer;

/// The one solution that the tuner can select. It computes the same result as the default.
const SOLUTION: Solution = 7;

impl Blas for Emulator {
    fn list_solutions(&self, _: &Gemm) -> Vec<Solution> {
        vec![SOLUTION]
    }

    unsafe fn gemm(
        &self,
        gemm: &Gemm,
        solution: Option<Solution>,
        addresses: [Address; 3],
        alpha: Scalar,
        beta: Scalar,
    ) -> Result<()> {
        self.check_gemm(gemm, solution, addresses)
            .map_err(|error| Error::Device(format!("the emulator rejects {gemm:?}: {error}")))?;
        // SAFETY: each matrix has been checked to be aligned and within an allocation.
        with_element!(gemm.dtype, T => unsafe { multiply::<T>(gemm, addresses, alpha, beta) });
        Ok(())
    }
}

impl Emulator {
    fn check_gemm(
        &self,
        gemm: &Gemm,
        solution: Option<Solution>,
        addresses: [Address; 3],
    ) -> Result<(), String> {
        let &Gemm { dtype, m, n, k, batch, matrices, .. } = gemm;
        if dtype.is_integer() || m.min(n).min(k).min(batch) < 0 {
            return Err("its type or an extent is invalid".into());
        }
        if solution.is_some_and(|solution| solution != SOLUTION) {
            return Err("there is no such solution".into());
        }
        if matrices[2].transform != Transform::None || (batch > 1 && matrices[2].batch_stride == 0)
        {
            return Err("C is transposed or overlaps itself".into());
        }
        for (index, (rows, columns)) in [(m, k), (k, n), (m, n)].into_iter().enumerate() {
            let (Matrix { transform, leading, batch_stride }, name) =
                (matrices[index], ["A", "B", "C"][index]);
            let (rows, columns) =
                if transform == Transform::None { (rows, columns) } else { (columns, rows) };
            if leading < rows.max(1) || batch_stride < 0 {
                return Err(format!("a stride of {name} is too small"));
            }
            if !addresses[index].is_multiple_of(dtype.bytes()) {
                return Err(format!("{name} is misaligned"));
            }
            if rows.min(columns).min(batch) > 0 {
                let span = (batch - 1) as usize * batch_stride as usize
                    + (columns - 1) as usize * leading as usize
                    + rows as usize;
                let result = self.memory.check(addresses[index], span * dtype.bytes());
                result.map_err(|access| format!("{name} accesses {access}"))?;
            }
        }
        Ok(())
    }
}

/// # Safety
/// The addresses are aligned, and valid for every element that `gemm` reaches.
unsafe fn multiply<T: Element>(gemm: &Gemm, addresses: [Address; 3], alpha: Scalar, beta: Scalar) {
    let [alpha, beta] = [alpha, beta].map(|scalar| scalar.get::<T::Accumulator>().to_complex());
    for batch in 0..gemm.batch as usize {
        let element = |index: usize, row: usize, column: usize| {
            let Matrix { transform, leading, batch_stride } = gemm.matrices[index];
            let (row, column) =
                if transform == Transform::None { (row, column) } else { (column, row) };
            let offset = batch * batch_stride as usize + column * leading as usize + row;
            pointer(addresses[index]).cast::<T>().wrapping_add(offset)
        };
        let read = |index: usize, row, column| {
            // SAFETY: the caller guarantees the validity of every element.
            let value = unsafe { *element(index, row, column) }.to_complex();
            if gemm.matrices[index].transform == Transform::Adjoint { value.conj() } else { value }
        };
        // Real types multiply as reals, since an infinity would make the imaginary component NaN.
        let multiply_values =
            |x: C64, y: C64| if T::DTYPE.is_complex() { x * y } else { (x.re * y.re).into() };
        for j in 0..gemm.n as usize {
            for i in 0..gemm.m as usize {
                let terms =
                    (0..gemm.k as usize).map(|l| multiply_values(read(0, i, l), read(1, l, j)));
                let scaled_c = if beta == C64::ZERO {
                    C64::ZERO
                } else {
                    multiply_values(beta, read(2, i, j))
                };
                // SAFETY: as above.
                unsafe {
                    *element(2, i, j) =
                        T::from_complex(multiply_values(alpha, terms.sum()) + scaled_c)
                };
            }
        }
    }
}
