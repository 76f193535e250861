//! Factorisation on the host, in double precision, of a tensor on any device.

use einsmith_core::backend::solver::Kind;
use einsmith_core::internal::Factors;
use einsmith_core::{C64, Element, Error, Result, Tensor};
use einsmith_faer::Field;

/// Factorises a matrix whose type and shape are valid for `kind`.
pub fn factorise<T: Element>(kind: Kind, matrix: &Tensor<T>) -> Result<Factors<T>> {
    check_memory(matrix)?;
    let (elements, columns) = (matrix.to_vec()?, matrix.shape()[1]);
    if let Some(index) = elements.iter().position(|element| !element.to_complex().is_finite()) {
        let (index, value) = ([index / columns, index % columns], elements[index]);
        return Err(Error::Limit(format!(
            "{kind} needs finite elements, but {index:?} is {value}"
        )));
    }
    // The elements that `eigh` ignores must not affect the scale.
    let values = elements.iter().enumerate().map(|(index, element)| match element.to_complex() {
        _ if kind == Kind::Eigh && index / columns < index % columns => C64::ZERO,
        z if kind == Kind::Eigh && index / columns == index % columns => z.re.into(),
        z => z,
    });
    let max = values.clone().fold(f64::MIN_POSITIVE, |max, z| max.max(z.re.abs()).max(z.im.abs()));
    // A power of two keeps squares in range, and adds no rounding error.
    let scale = max.log2().floor().min(1023.0).exp2();
    let scaled = values.map(|z| z / scale);
    match T::DTYPE.is_complex() {
        true => factorise_scaled(kind, matrix, &scaled.collect::<Vec<_>>(), scale),
        false => factorise_scaled(kind, matrix, &scaled.map(|z| z.re).collect::<Vec<_>>(), scale),
    }
}

/// faer aborts if an allocation fails, so this first reserves the peak memory of a factorisation.
fn check_memory<T: Element>(matrix: &Tensor<T>) -> Result<()> {
    // The input's copies, the factors and the workspace, all in double precision.
    const COPY_COUNT: usize = 12;
    let element_bytes = if T::DTYPE.is_complex() { size_of::<C64>() } else { size_of::<f64>() };
    let bytes = matrix.len().saturating_mul(COPY_COUNT * element_bytes);
    (std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes))
        .map_err(|_| Error::OutOfMemory { device: "host".into(), bytes })
}

/// Factorises `matrix`, which is `scale × elements`.
fn factorise_scaled<T: Element, F: Field + Copy + Into<C64>>(
    kind: Kind,
    matrix: &Tensor<T>,
    elements: &[F],
    scale: f64,
) -> Result<Factors<T>> {
    let shape @ [rows, columns] = [0, 1].map(|axis| matrix.shape()[axis]);
    let einsmith_faer::Factors { left, values, right } = match kind {
        Kind::Qr => F::qr(elements, shape),
        Kind::Svd => F::svd(elements, shape),
        Kind::Eigh => F::eigh(elements, shape),
    };
    let convert = |value: C64, scale: f64| match T::from_complex(value * scale) {
        element if element.to_complex().is_finite() => Ok(element),
        _ => Err(Error::Limit(format!(
            "the result of {kind} overflows {}: divide the matrix by a constant first",
            T::DTYPE
        ))),
    };
    let upload = |shape: [usize; 2], elements: Vec<F>, scale: f64| {
        let elements = elements.into_iter().map(|element| convert(element.into(), scale));
        matrix.device().tensor_from_slice(shape, &elements.collect::<Result<Vec<_>>>()?)
    };
    values.iter().try_for_each(|&value| convert(value.into(), scale).map(drop))?;
    let inner = rows.min(columns);
    let left = upload([rows, inner], left, 1.0)?;
    let right = match kind {
        Kind::Qr => upload([inner, columns], right, scale)?,
        Kind::Svd => upload([inner, columns], right, 1.0)?,
        Kind::Eigh => left.clone(),
    };
    Ok(Factors { left, values: values.into_iter().map(|value| value * scale).collect(), right })
}
