use einsmith_core::{Expr, Result, matmul};

use crate::{create_mock_device, create_zero_tensor};

#[test]
fn a_repeated_expression_fuses_its_epilogue_where_supported() -> Result<()> {
    let (device, _) = create_mock_device();
    let (x, row) = (create_zero_tensor(&device, &[16, 16]), create_zero_tensor(&device, &[16]));
    let count_kernels_when_hot = |expression: Expr<'_, f32>| -> Result<usize> {
        for _ in 0..8 {
            expression.clone().eval()?;
            device.finish_compiling();
        }
        Ok(expression.kernels()?.len())
    };
    assert_eq!((matmul(&x, &x) + &row).gelu().kernels()?.len(), 2);
    assert_eq!(count_kernels_when_hot((matmul(&x, &x) + &row).gelu())?, 1);
    assert_eq!(count_kernels_when_hot(matmul(&x, &x).softmax(1))?, 2);
    assert_eq!(count_kernels_when_hot(matmul(&x, &row) + &x)?, 2);
    Ok(())
}

#[test]
fn changing_extents_and_scalars_compiles_nothing() -> Result<()> {
    let (device, driver) = create_mock_device();
    let run = |length: usize| {
        let x = create_zero_tensor(&device, &[12, length]);
        (&x * length as f64).softmax(1).eval().map(drop)
    };
    // A row is no whole number of vectors, or one, or several.
    [2, 4, 8].into_iter().try_for_each(run)?;
    let compiled = driver.counts().compilations;
    (2..1000).try_for_each(run)?;
    assert_eq!(driver.counts().compilations, compiled);
    Ok(())
}
