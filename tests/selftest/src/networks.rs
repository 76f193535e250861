//! Random networks on random views, unfused and fused.

use einsmith_core::testing::PlanTesting;
use einsmith_core::{DType, Device, Element, Result, with_element};
use fastrand::Rng;
use itertools::Itertools;
use rayon::prelude::*;

use crate::contractions::{LONG_EXTENT, Template};
use crate::layout::LayoutKind::{Dense, Offset, Padded, Permuted, Reversed, Stepped};
use crate::report::Report;
use crate::schedules::{Problem, TestFixture};
use crate::selection::Selection;

/// The number of random networks that a fused case generates before it fails.
const MAX_GENERATION_ATTEMPTS: usize = 50;

/// The maximum iteration count of a network's loops, all of which the reference executes.
const MAX_VOLUME: usize = 40_000;

/// The maximum number of fused cases. Each costs one or two compilations.
const MAX_FUSED_CASES: usize = 100;

/// Evaluates `count` random expressions. Up to 100 more, of three or more operands, also run fused.
pub fn check_networks(device: &Device, count: usize, selection: &Selection) -> Report {
    let cases = |kind: &'static str, count: usize| {
        let dtypes = (0..count).zip(DType::ALL.into_iter().cycle());
        dtypes.map(move |(index, dtype)| (format!("{kind}_{index}/{dtype}"), (kind, dtype)))
    };
    let selected = selection
        .select_cases(cases("random", count).chain(cases("fused", count.min(MAX_FUSED_CASES))));
    let run = |(name, (kind, dtype)): &(String, (&str, DType))| with_element!(*dtype, T => check_case::<T>(device, name, *kind == "fused", selection));
    selected.par_iter().with_max_len(1).map(run).sum()
}

/// Checks the first random network that has a fused schedule, or any network if not `is_fused`.
fn check_case<T: Element>(
    device: &Device,
    name: &str,
    is_fused: bool,
    selection: &Selection,
) -> Report {
    let rng = &mut selection.create_rng(name);
    for _ in 0..MAX_GENERATION_ATTEMPTS {
        match check_random_network::<T>(device, name, is_fused, selection, rng) {
            Ok(Some(report)) => return report,
            Ok(None) => {}
            Err(error) => return Report::from_check(name.into(), || Err(error.into())),
        }
    }
    Report::from_check(name.into(), || {
        Err(format!("none of {MAX_GENERATION_ATTEMPTS} random networks has a fused schedule")
            .into())
    })
}

/// Returns `None` if `is_fused` and the device cannot fuse the generated network.
fn check_random_network<T: Element>(
    device: &Device,
    name: &str,
    is_fused: bool,
    selection: &Selection,
    rng: &mut Rng,
) -> Result<Option<Report>> {
    let operand_count = rng.usize(if is_fused { 3..8 } else { 1..6 });
    let is_16_bit = T::DTYPE.bytes() == 2;
    // These types have MMA instructions in fused ops.
    let fills_atoms = is_fused && (is_16_bit || T::DTYPE.real() == DType::F64);
    // With elements of ±1, no intermediate of any path exceeds the reduction volume, so a 16-bit
    // type holds each one exactly.
    let (values, max_reduction_volume): (&[i64], _) = match T::DTYPE {
        DType::Bf16 => (&[-1, 1], 1 << 8),
        DType::F16 => (&[-1, 1], 1 << 11),
        _ => (&[-2, -1, 1, 2], usize::MAX),
    };
    let (expr, extents) = generate_network(rng, operand_count, fills_atoms, max_reduction_volume);
    let conjugated = (0..operand_count).filter(|_| rng.bool()).collect_vec();
    let layout_kinds = [Dense, Permuted, Padded, Offset, Reversed, Stepped];
    let template = Template {
        name,
        expr: &expr,
        extents: &extents,
        operands: layout_kinds[rng.usize(..layout_kinds.len())],
        destination: layout_kinds[rng.usize(..layout_kinds.len())],
        conjugated: &conjugated,
        has_alpha: rng.bool(),
        has_beta: rng.bool(),
    };
    let problem = Problem::from_values(&template, T::DTYPE.is_complex(), selection, values);
    let fixture = TestFixture::<T>::new(device, &problem)?;
    if !is_fused {
        return Ok(Some(fixture.check_without_plan(name)));
    }
    let [unfused_count, fused_count] = fixture.plan(0)?.count_schedules_by_fusion();
    if fused_count == 0 {
        return Ok(None);
    }
    let fused_reports = (unfused_count..unfused_count + fused_count).flat_map(|schedule| {
        let report = fixture.check_schedule(name, schedule).0;
        let fusion_report =
            Report::from_check(format!("{name} is fused on schedule {schedule}"), || match report
                .families
                .iter()
                .any(|(_, family)| family.starts_with("fused"))
            {
                true => Ok(()),
                false => {
                    Err(format!("{expr} with extents {extents:?} ran on {:?}", report.families)
                        .into())
                }
            });
        [report, fusion_report]
    });
    let unfused_reports =
        [fixture.check_schedule(name, unfused_count - 1).0, fixture.check_without_plan(name)];
    Ok(Some(fused_reports.chain(unfused_reports).sum()))
}

/// An expression, and the extent of each label in the order in which they first appear.
///
/// A label may occur in any number of operands, repeat within one, or be reduced in a single one.
fn generate_network(
    rng: &mut Rng,
    operands: usize,
    fills_atoms: bool,
    max_reduction_volume: usize,
) -> (String, Vec<usize>) {
    let last = b'a' + rng.u8(1..8);
    let mut term = |_| (0..rng.usize(..5)).map(|_| char::from(rng.u8(b'a'..=last))).collect();
    let terms: Vec<String> = (0..operands).map(&mut term).collect();
    let labels = terms.iter().flat_map(|term| term.chars()).unique().collect_vec();
    let mut output = labels.iter().filter(|_| rng.u8(..5) < 2).collect_vec();
    rng.shuffle(&mut output);

    let mut extents = labels.iter().map(|_| rng.usize(1..5)).collect_vec();
    // A label that repeats within an operand stays short.
    let is_unrepeated = |&label: &char| terms.iter().all(|term| term.matches(label).count() < 2);
    for index in labels.iter().positions(is_unrepeated).filter(|_| fills_atoms) {
        let others = extents.iter().product::<usize>() / extents[index];
        if others * 20 <= MAX_VOLUME {
            extents[index] = rng.usize(6..=20);
        }
    }
    // One label is long, so that it spans several tiles.
    if let Some(long) = rng.choice(labels.iter().positions(is_unrepeated).collect_vec()) {
        let max_factor = MAX_VOLUME / extents.iter().product::<usize>();
        extents[long] *= rng.usize(1..=max_factor.clamp(1, 200));
    }
    let reduced = labels.iter().positions(|label| !output.contains(&label)).collect_vec();
    // `Template::generate_shapes` may add 16 to a long extent.
    let bound_extent = |extent: usize| if extent >= LONG_EXTENT { extent + 16 } else { extent };
    while reduced.iter().map(|&index| bound_extent(extents[index])).product::<usize>()
        > max_reduction_volume
        && let Some(&longest) = reduced.iter().max_by_key(|&&index| extents[index])
    {
        extents[longest] = extents[longest].div_ceil(2);
    }
    (format!("{}->{}", terms.join(","), output.into_iter().join("")), extents)
}
