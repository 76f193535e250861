//! Contracting ndarray's arrays in place.

use std::assert_matches;

use einsmith::ndarray::{Array, Array2, ArrayD, IxDyn, arr0, array};
use einsmith::{C64, Error, einsum_arrays, einsum_arrays_into, s};

fn create_test_matrix(rows: usize, columns: usize) -> Array2<f64> {
    Array::from_shape_fn((rows, columns), |(i, j)| ((7 * i + 3 * j) % 11) as f64 - 5.0)
}

#[test]
fn views_of_any_strides_agree_with_ndarray() {
    let (a, b, row) =
        (create_test_matrix(70, 90), create_test_matrix(50, 45), create_test_matrix(1, 45));
    let lefts = [a.slice(s![..;-1, ..;2]), a.slice(s![3..48, 1..]).reversed_axes()];
    for left in lefts {
        for right in [b.t(), b.slice(s![..45;-1, ..]), row.broadcast((45, 45)).unwrap()] {
            let product = einsum_arrays("ik,kj->ij", &[&left, &right]).unwrap();
            assert!(product.is_standard_layout());
            assert_eq!(product, left.dot(&right).into_dyn());
        }
    }
}

#[test]
fn a_strided_output_keeps_its_other_elements() {
    let (a, b) = (create_test_matrix(20, 30), create_test_matrix(30, 17));
    let (mut output, slice_spec) = (create_test_matrix(20, 34), s![..;-1, 1..;2]);
    let mut expected = output.clone();
    expected.slice_mut(slice_spec).assign(&(2.0 * a.dot(&b) - 3.0 * &output.slice(slice_spec)));
    einsum_arrays_into("ik,kj->ij", &[&a, &b], 2.0, -3.0, &mut output.slice_mut(slice_spec))
        .unwrap();
    assert_eq!(output, expected);
}

#[test]
fn a_zero_beta_does_not_read_the_output() {
    let (z, mut output) = (array![C64::I, C64::ONE], arr0(C64::from(f64::NAN)));
    einsum_arrays_into("i,i->", &[&z, &z], C64::ONE, C64::ZERO, &mut output).unwrap();
    assert_eq!(output, arr0(C64::ZERO));
}

#[test]
fn empty_arrays_give_empty_results_or_zeros() {
    let empty = create_test_matrix(3, 0);
    assert_eq!(
        einsum_arrays("ik,jk->ij", &[&empty, &empty]).unwrap(),
        ArrayD::<f64>::zeros(IxDyn(&[3, 3]))
    );
    assert_eq!(einsum_arrays("ik->ki", &[&empty]).unwrap().shape(), [0, 3]);
}

#[test]
fn bad_arguments_are_errors() {
    let (a, one) = (create_test_matrix(2, 3), arr0(1.0));
    assert_matches!(einsum_arrays::<f64>("->", &[]), Err(Error::Notation(_)));
    assert_matches!(einsum_arrays("ik,kj->ij", &[&a, &a]), Err(Error::Shape(_)));
    let mut output = create_test_matrix(2, 3);
    assert_matches!(
        einsum_arrays_into("ij->ji", &[&a], 1.0, 0.0, &mut output),
        Err(Error::Shape(_))
    );
    assert_eq!(output, a);
    let huge = one.broadcast((1 << 28, 1 << 28)).unwrap();
    assert_matches!(einsum_arrays("ij->ji", &[&huge]), Err(Error::OutOfMemory { .. }));
}
