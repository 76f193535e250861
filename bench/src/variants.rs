//! One expression with new extents in each call, as with sequence lengths and bond dimensions.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use einsmith_core::{Device, Element, Network, Tensor, einsum};
use itertools::Itertools;
use ndarray::s;

use crate::case::{Case, CaseKind};
use crate::check::Expected;
use crate::inputs::Operands;
use crate::measurement::{Measurement, count_kernels};

/// The attempts for each requested variant, after which a case is assumed to have too few.
const MAX_ATTEMPTS: usize = 20;

/// `case` with `count` distinct variants, in which each extent is between half the case's and the case's.
pub fn generate_variants(case: &Case, count: usize) -> Result<Case> {
    ensure!(matches!(case.kind, CaseKind::Einsum { .. }), "it is not an einsum");
    let (full, mut rng) = (case.network()?, fastrand::Rng::with_seed(1));
    let mut generate_sizes =
        || full.sizes().iter().map(|&n| rng.usize(n.div_ceil(2)..=n)).collect_vec();
    let candidates =
        (0..count * MAX_ATTEMPTS).map(|_| generate_sizes()).filter(|sizes| sizes != full.sizes());
    let networks =
        candidates.unique().take(count).map(|s| Network::new(full.inputs(), full.output(), s));
    let variants: Vec<_> =
        networks.map_ok(|variant| variant.input_shapes().collect()).try_collect()?;
    ensure!(variants.len() == count, "its extents give only {} variants", variants.len());
    Ok(Case { name: format!("{}_varied_{count}", case.name), variants, ..case.clone() })
}

/// Evaluates each variant once, on the start of each of the case's `operands`.
pub fn measure<T: Element>(
    device: &Device,
    case: &Case,
    operands: &Operands<T>,
) -> Result<Measurement> {
    let CaseKind::Einsum { expr, .. } = &case.kind else {
        bail!("only an einsum can have variants")
    };
    let views = case.variants.iter().map(|shapes| -> Result<Vec<_>> {
        ensure!(shapes.len() == operands.tensors.len(), "a variant has {} shapes", shapes.len());
        operands.tensors.iter().zip(shapes).map(|(full, shape)| view_prefix(full, shape)).collect()
    });
    let views: Vec<_> = views.try_collect()?;

    // The case's own shapes load the vendor's library, as the baselines' first call does.
    let start = Instant::now();
    einsum(expr, &operands.tensors).eval()?;
    device.synchronize()?;
    let first_call = start.elapsed();

    let (checked, mut results) = ([0, views.len() / 2, views.len() - 1], Vec::new());
    let start = Instant::now();
    for (index, views) in views.iter().enumerate() {
        let result = einsum(expr, views).eval()?;
        results.extend(checked.contains(&index).then_some((index, result)));
    }
    device.synchronize()?;
    let seconds = start.elapsed().as_secs_f64() / views.len() as f64;

    let errors = results.iter().map(|(index, result)| -> Result<_> {
        let network = Network::parse(expr, &case.variants[*index])?;
        let expected = Expected::new(&network, None, T::DTYPE, &operands.host)?;
        Ok((expected.compute_error(result, 1.0)?.abs(), expected.bound))
    });
    let errors: Vec<_> = errors.try_collect()?;
    // A NaN must be the maximum, which a positive one is in this order.
    let excess = |&(error, bound): &(f64, f64)| error / bound.max(f64::MIN_POSITIVE);
    let worst = errors.into_iter().max_by(|a, b| excess(a).total_cmp(&excess(b)));
    let (error, bound) = worst.unwrap_or_default();
    Ok(Measurement {
        us: seconds * 1e6,
        first_call_ms: first_call.as_secs_f64() * 1e3,
        error,
        bound,
        kernels: count_kernels(&einsum(expr, &views[views.len() - 1]).kernels()?),
    })
}

/// The first elements of a row-major tensor, under another shape.
fn view_prefix<T: Element>(full: &Tensor<T>, shape: &[usize]) -> Result<Tensor<T>> {
    let len = shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent));
    let Some(len) = len.filter(|&len| len <= full.len()) else {
        bail!("a variant's shape {shape:?} is larger than the case's {:?}", full.shape());
    };
    Ok(full.reshape([full.len()])?.slice(s![..len])?.reshape(shape)?)
}
