//! Householder QR, and products with sequences of reflections.
//!
//! A block of reflections is `I − V T⁻¹ Vᴴ`, as in `faer::linalg::householder`: V is the unit lower
//! trapezoid of `basis`, and the upper triangles T of all blocks are adjacent in `factors`.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::householder::{
    apply_block_householder_sequence_on_the_left_in_place_scratch as get_workspace_size,
    apply_block_householder_sequence_on_the_left_in_place_with_conj as apply_sequence,
    apply_block_householder_transpose_on_the_left_in_place_with_conj as apply_transposed_block,
    make_householder_in_place,
};
use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::linalg::qr::no_pivoting::factor::recommended_block_size;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Conj, Mat, MatMut, MatRef, Par, c64};

use crate::parallelism::limit_parallelism;
use crate::types::Scalar;

/// Storage for the factors of `count` reflections of `matrix`.
pub fn allocate_factors<T: Scalar>(matrix: MatRef<'_, T>, count: usize) -> Mat<T> {
    Mat::zeros(recommended_block_size::<T>(matrix.nrows(), matrix.ncols()), count)
}

/// Multiplies `target` on the left by the reflections, or by their conjugates.
pub fn apply_reflections<T: Scalar>(
    basis: MatRef<'_, T>,
    factors: MatRef<'_, T>,
    conjugation: Conj,
    target: MatMut<'_, T>,
    par: Par,
) {
    let size = get_workspace_size::<T>(basis.nrows(), factors.nrows(), target.ncols());
    let mut workspace = MemBuffer::new(size);
    apply_sequence(basis, factors, conjugation, target, par, MemStack::new(&mut workspace));
}

/// `matrix = Q R`, with Q as a sequence of reflections.
pub struct Qr<T> {
    /// R on and above the diagonal, and the basis of the reflections below it.
    packed: Mat<T>,
    factors: Mat<T>,
}

impl<T: Scalar> Qr<T> {
    pub fn new(matrix: MatRef<'_, T>, par: Par) -> Self {
        let (rows, columns) = matrix.shape();
        let inner = rows.min(columns);
        let (mut packed, mut factors) = (matrix.to_owned(), allocate_factors(matrix, inner));
        let block_size = factors.nrows();
        let mut workspace = MemBuffer::new(get_workspace_size::<T>(rows, block_size, columns));
        let stack = MemStack::new(&mut workspace);
        for start in (0..inner).step_by(block_size) {
            let width = block_size.min(inner - start);
            let factor = factors.as_mut().submatrix_mut(0, start, width, width);
            eliminate_columns(packed.as_mut().get_mut(start.., start..), factor, par, stack);
        }
        Self { packed, factors }
    }

    pub fn extract_r(&self) -> Mat<T> {
        let mut r = Mat::zeros(self.factors.ncols(), self.packed.ncols());
        for column in 0..r.ncols() {
            let end = r.nrows().min(column + 1);
            r.as_mut().get_mut(..end, column).copy_from(self.packed.get(..end, column));
        }
        r
    }

    /// The thin Q times the square matrix `right`.
    pub fn multiply_q(&self, right: MatRef<'_, T>, par: Par) -> Mat<T> {
        let inner = self.factors.ncols();
        let mut product = Mat::zeros(self.packed.nrows(), inner);
        product.as_mut().subrows_mut(0, inner).copy_from(right);
        let basis = self.packed.as_ref().subcols(0, inner);
        apply_reflections(basis, self.factors.as_ref(), Conj::No, product.as_mut(), par);
        product
    }
}

/// Factorises as many leading columns of `matrix` as `factor` has, and updates the other columns.
///
/// The recursion is Elmroth and Gustavson's, which does most of the work in matrix products.
fn eliminate_columns<T: Scalar>(
    matrix: MatMut<'_, T>,
    mut factor: MatMut<'_, T>,
    par: Par,
    stack: &mut MemStack,
) {
    let (rows, width) = (matrix.nrows(), factor.ncols());
    let (mut panel, trailing) = matrix.split_at_col_mut(width);
    if width == 1 {
        let (head, tail) = panel.rb_mut().col_mut(0).split_at_row_mut(1);
        let tau = make_householder_in_place(head.get_mut(0), tail).tau;
        factor[(0, 0)] = T::from_complex(tau.into());
    } else {
        let half = width / 2;
        let (first, mut coupling, _, second) = factor.rb_mut().split_at_mut(half, half);
        eliminate_columns(panel.rb_mut(), first, par, stack);
        eliminate_columns(panel.rb_mut().get_mut(half.., half..), second, par, stack);

        // The off-diagonal block of T is V₁ᴴ V₂.
        let (v1_top, v2_top, v1_bottom, v2_bottom) =
            panel.rb().get(half.., ..).split_at(width - half, half);
        let one = T::from_complex(c64::ONE);
        triangular::matmul(
            coupling.rb_mut(),
            BlockStructure::Rectangular,
            Accum::Replace,
            v1_top.adjoint(),
            BlockStructure::Rectangular,
            v2_top,
            BlockStructure::UnitTriangularLower,
            one,
            Par::Seq,
        );
        let par = limit_parallelism(par, [half, half, rows]);
        matmul(coupling, Accum::Add, v1_bottom.adjoint(), v2_bottom, one, par);
    }
    if trailing.ncols() > 0 {
        let par = limit_parallelism(par, [rows, trailing.ncols(), width]);
        apply_transposed_block(panel.rb(), factor.rb(), Conj::Yes, trailing, par, stack);
    }
}
