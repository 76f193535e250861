//! Every lowering multiplies the same elements as its contraction, and adds them at the same
//! offsets.

use std::assert_matches;
use std::collections::HashMap;

use einsmith_core::DType;
use fastrand::Rng;
use itertools::iproduct;

use super::*;

/// An element of A, B or C: its offset, and whether it is conjugated.
type Element = (isize, bool);

/// The offsets in A, B and C at each point of the loops.
fn list_points(contraction: &Contraction) -> Vec<[isize; 3]> {
    contraction.axes.iter().fold(vec![[0; 3]], |points, axis| {
        let pairs = iproduct!(points, 0..axis.extent as isize);
        pairs.map(|(point, index)| [A, B, C].map(|i| point[i] + index * axis.strides[i])).collect()
    })
}

/// The products that an arrangement forms, in terms of the contraction's own operands.
fn list_products(contraction: &Contraction, lowered_gemm: &LoweredGemm) -> Vec<[Element; 3]> {
    // The output is modelled as following the workspace.
    let workspace_bytes = lowered_gemm.workspace_bytes;
    let compute_address = |buffer: Buffer, offset: isize| {
        let (start, end) = match buffer {
            Buffer::Workspace(start) => (start, workspace_bytes),
            Buffer::Operand(_) => {
                (workspace_bytes, workspace_bytes + count_aliasable_bytes(contraction))
            }
            Buffer::Scalar(_) => panic!("a GEMM operand cannot be a scalar"),
        };
        let address = start + offset as usize * contraction.dtype.bytes();
        assert!(address < end);
        address
    };
    let mut original_elements = HashMap::new();
    for (operand, copy) in lowered_gemm.copies.iter().enumerate() {
        let Some((copy, buffer)) = copy else { continue };
        let (original, packed) = if operand == C { (C, A) } else { (A, C) };
        for point in list_points(copy) {
            let address = compute_address(*buffer, point[packed]);
            let earlier =
                original_elements.insert(address, (operand, point[original], copy.a.conjugate));
            assert_eq!(earlier, None, "two elements share an address");
        }
    }
    let GemmCall { gemm, buffers, .. } = &lowered_gemm.call;
    let terms = iproduct!(0..gemm.batch, 0..gemm.m, 0..gemm.n, 0..gemm.k);
    let product = |(batch, m, n, k)| {
        let mut elements = [None; 3];
        let dimensions = [(m, k, gemm.m, gemm.k), (k, n, gemm.k, gemm.n), (m, n, gemm.m, gemm.n)];
        for ((matrix, buffer), (row, column, rows, columns)) in
            gemm.matrices.iter().zip(buffers).zip(dimensions)
        {
            let is_untransposed = matrix.transform == Transform::None;
            let (row, column, height) =
                if is_untransposed { (row, column, rows) } else { (column, row, columns) };
            assert!(matrix.leading >= height && matrix.batch_stride >= 0);
            let offset =
                (row + column * matrix.leading + batch * matrix.batch_stride as i32) as isize;
            let (operand, offset, conjugated) = match *buffer {
                Buffer::Operand(operand) if lowered_gemm.copies[operand].is_none() => {
                    (operand, offset, false)
                }
                copy => {
                    let Some(&element) = original_elements.get(&compute_address(copy, offset))
                    else {
                        continue;
                    };
                    element
                }
            };
            elements[operand] =
                Some((offset, conjugated != (matrix.transform == Transform::Adjoint)));
        }
        // Padding may reach only padding.
        elements[C].map(|_| elements.map(Option::unwrap))
    };
    terms.filter_map(product).sorted().collect()
}

/// Up to six axes of random dimensions, in random orders, some padded or reversed.
fn generate_contraction(rng: &mut Rng) -> Contraction {
    let stride_masks =
        [[1, 1, 1], [1, 0, 1], [1, 0, 1], [0, 1, 1], [0, 1, 1], [1, 1, 0], [1, 1, 0]];
    let count = rng.usize(..=6);
    let axis = |_| Axis {
        extent: rng.usize(2..4),
        strides: stride_masks[rng.usize(..stride_masks.len())],
    };
    let mut axes = (0..count).map(axis).collect_vec();
    for operand in [A, B, C] {
        rng.shuffle(&mut axes);
        let mut stride = 1;
        for axis in axes.iter_mut().filter(|axis| axis.strides[operand] != 0) {
            stride += isize::from(rng.u8(..8) == 0);
            axis.strides[operand] = if rng.u8(..16) == 0 { -stride } else { stride };
            stride *= axis.extent as isize;
        }
    }
    let [a, b] = [(); 2]
        .map(|()| InputAttributes { conjugate: rng.u8(..4) == 0, ..InputAttributes::ALIGNED });
    Contraction::new(DType::C64, axes, a, Some(b), OutputAttributes::ALIGNED)
}

#[test]
fn every_lowering_forms_the_products_of_its_contraction() {
    let (mut rng, mut direct, mut with_batch_axis, mut aliased) = (Rng::with_seed(1), 0, 0, 0);
    for _ in 0..500 {
        let contraction = generate_contraction(&mut rng);
        let conjugated = [contraction.a.conjugate, contraction.b.unwrap().conjugate, false];
        let elements = |point: [isize; 3]| [A, B, C].map(|i| (point[i], conjugated[i]));
        let expected = list_points(&contraction).into_iter().map(elements).sorted().collect_vec();
        let batch_axes = [None].into_iter().chain((0..contraction.axes.len()).map(Some));
        for (a, b, c, batch_axis) in
            iproduct!([false, true], [false, true], [false, true], batch_axes)
        {
            let lowering = GemmLowering { copied: [a, b, c], batch_axis, solution: None };
            let Some(lowered_gemm) = lowering.apply(&contraction, &Target::H100) else {
                assert!(!(a && b && c && batch_axis.is_none()), "copies support {contraction:?}");
                continue;
            };
            assert_eq!(
                list_products(&contraction, &lowered_gemm),
                expected,
                "{lowering:?} of {contraction:?}"
            );
            direct += usize::from(lowering.is_direct());
            with_batch_axis += usize::from(batch_axis.is_some());
            aliased += usize::from(lowered_gemm.call.buffers[..C].contains(&Buffer::Operand(C)));
        }
    }
    assert!(direct > 100 && with_batch_axis > 100, "{direct} direct, {with_batch_axis} batched");
    assert!(aliased > 100, "only {aliased} copies alias the output");
}

#[test]
fn matrix_products_need_no_copy() {
    let rank_lowerings_of = |dtype, axes: &[(usize, [isize; 3])]| {
        let axes = axes.iter().map(|&(extent, strides)| Axis { extent, strides });
        let contraction = Contraction::new(
            dtype,
            axes,
            InputAttributes::ALIGNED,
            Some(InputAttributes::ALIGNED),
            OutputAttributes::ALIGNED,
        );
        let lowerings = list_lowerings(&contraction, &Target::H100).into_iter();
        lowerings.sorted_by(|a, b| a.1.total_cmp(&b.1)).map(|(lowering, _)| lowering).collect_vec()
    };
    let square = |extent: isize| {
        [[extent, 0, extent], [0, 1, 1], [1, extent, 0]].map(|strides| (extent as usize, strides))
    };
    assert_matches!(rank_lowerings_of(DType::F32, &square(4095))[..], [only] if only.is_direct());
    // Aligning 16-bit columns with a copy is profitable.
    assert_eq!(rank_lowerings_of(DType::Bf16, &square(4095))[0].copied, [true; 3]);
    // akm,nk->anm: a cannot join m, so it is the batch.
    let axes =
        [(64, [1 << 18, 0, 1 << 18]), (512, [1, 0, 1]), (512, [0, 512, 512]), (512, [512, 1, 0])];
    let best = rank_lowerings_of(DType::F64, &axes)[0];
    assert!(best.is_direct() && best.batch_axis.is_some());
}
