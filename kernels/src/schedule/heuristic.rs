//! Heuristic schedules, which need no search and few distinct dynamic-shape kernels.

use std::iter::repeat_n;

use einsmith_ir::contraction::{A, B, C, Contraction, DimensionKind};
use itertools::Itertools;

use super::context::ScheduleContext;
use super::estimate::estimate_contraction_seconds;
use super::parameters::{Candidate, KernelTemplate, Schedule};
use crate::atoms::mma::MmaKind;
use crate::codegen::kernel::ShapeMode;
use crate::cost::{convert_cycles_to_seconds, estimate_streaming_seconds};
use crate::problem::{PerAxis, Problem};
use crate::target::Target;
use crate::templates::tiled::TiledConfig;
use crate::templates::transpose::MAX_DYNAMIC_TILE_ELEMENTS;

const THREADS: usize = 256;

/// The minimum K extent for which a reduction across threads is considered.
const MIN_PARALLEL_K_EXTENT: usize = 16;

/// An op is small if its estimated time and its K extent are within these limits.
const SMALL_SECONDS: f64 = 3e-6;
const SMALL_K_EXTENT: usize = 512;

/// From the first estimate, large tiles fill the device and comparing schedules is profitable. From
/// the second, the three launches of bf16x3 emulation are profitable.
const LARGE_SECONDS: f64 = 10e-6;
const BF16X3_SECONDS: f64 = 5e-6;

/// The schedule for a shape that is seen for the first time. Lower it with [`ShapeMode::Dynamic`].
pub fn select_dynamic_schedule(contraction: &Contraction, target: &Target) -> Candidate {
    let context = create_context(contraction, target);
    let mut best =
        list_staged_schedules(&context, estimate_contraction_seconds(contraction, target))
            .find_map(|x| context.estimate_cost(x, true));
    if best.as_ref().is_none_or(|best| best.seconds >= LARGE_SECONDS && !has_reuse(contraction)) {
        best = select_fastest([best, select_direct_schedule(&context, true)]);
    }
    let mut best = best.unwrap_or_else(|| Candidate {
        schedule: create_unsplit_schedule(
            KernelTemplate::Direct { dominant_operand: 0 },
            create_unit_shape(2 * contraction.axes.len()),
        ),
        seconds: f64::MAX,
    });
    best.schedule.swapped = is_swapped(contraction);
    best
}

/// The result of [`select_dynamic_schedule`], then the staged schedules that larger ops would get.
pub fn list_dynamic_candidates(contraction: &Contraction, target: &Target) -> Vec<Candidate> {
    let context = create_context(contraction, target);
    let others = list_staged_schedules(&context, f64::INFINITY).filter_map(|schedule| {
        context.estimate_cost(Schedule { swapped: is_swapped(contraction), ..schedule }, true)
    });
    let all = [select_dynamic_schedule(contraction, target)].into_iter().chain(others);
    all.unique_by(|candidate| candidate.schedule.clone()).collect()
}

/// A schedule for a copy, or for an op that is faster than the cost model. It may not fit the
/// device.
pub fn select_default_schedule(contraction: &Contraction, target: &Target) -> Option<Candidate> {
    let (seconds, k_extent) =
        (estimate_contraction_seconds(contraction, target), contraction.size(DimensionKind::K));
    let is_copy = contraction.b.is_none() && k_extent == 1;
    if !is_copy && (seconds > SMALL_SECONDS || k_extent > SMALL_K_EXTENT) {
        return None;
    }
    let (context, swapped) = (create_context(contraction, target), is_swapped(contraction));
    let by_output = || {
        (k_extent < MIN_PARALLEL_K_EXTENT)
            .then(|| build_direct_schedule(&context.problem, C, THREADS, seconds >= LARGE_SECONDS))
    };
    let schedule = list_staged_schedules(&context, seconds).next().or_else(by_output)?;
    Some(Candidate { schedule: Schedule { swapped, ..schedule }, seconds: 2.0 * seconds })
}

/// The typical time of a dynamic-shape kernel, if `contraction` has reuse and a native MMA
/// instruction.
pub fn estimate_dynamic_seconds(contraction: &Contraction, target: &Target) -> Option<f64> {
    let matrix = MmaKind::find_native(contraction.dtype, target)?;
    let cycles = matrix.estimate_cycles(contraction.dtype, target) * contraction.volume();
    has_reuse(contraction).then(|| {
        target.costs.kernel.launch_seconds
            + convert_cycles_to_seconds(cycles, target)
                / target.costs.heuristic.dynamic_mma_efficiency
    })
}

fn has_reuse(contraction: &Contraction) -> bool {
    [DimensionKind::M, DimensionKind::N, DimensionKind::K]
        .iter()
        .all(|&dimension| contraction.size(dimension) >= 32)
}

fn is_swapped(contraction: &Contraction) -> bool {
    contraction.size(DimensionKind::N) > contraction.size(DimensionKind::M)
}

fn create_context<'a>(contraction: &Contraction, target: &'a Target) -> ScheduleContext<'a> {
    ScheduleContext::new(
        Problem::new(contraction, is_swapped(contraction)),
        ShapeMode::Dynamic,
        target,
    )
}

/// The schedules with shared-memory staging that apply to an op of `seconds`, best first.
fn list_staged_schedules<'j>(
    context: &'j ScheduleContext<'_>,
    seconds: f64,
) -> impl Iterator<Item = Schedule> + 'j {
    let problem = &context.problem;
    let products = list_tiled_configs(context, seconds)
        .into_iter()
        .flatten()
        .map(|config| build_tiled_schedule(problem, config));
    problem.is_transpose().then(|| build_transpose_schedule(problem)).into_iter().chain(products)
}

fn select_fastest(options: impl IntoIterator<Item = Option<Candidate>>) -> Option<Candidate> {
    options.into_iter().flatten().min_by(|x, y| x.seconds.total_cmp(&y.seconds))
}

pub(crate) fn create_unit_shape(len: usize) -> PerAxis<u16> {
    PerAxis::from_iter(repeat_n(1, len))
}

pub(crate) fn create_unsplit_schedule(kind: KernelTemplate, tile_shape: PerAxis<u16>) -> Schedule {
    Schedule { kind, swapped: false, tile_shape, splits: 1 }
}

/// Grows `tile_shape` along each of `axes` in order, up to a volume of `max_elements`.
fn grow_tile(
    problem: &Problem,
    tile_shape: &mut [u16],
    axes: impl Iterator<Item = usize> + Clone,
    max_elements: usize,
) {
    for axis in axes.clone() {
        let others = axes.clone().filter(|&other| other != axis);
        let capacity =
            max_elements / others.map(|other| usize::from(tile_shape[other])).product::<usize>();
        tile_shape[axis] = tile_shape[axis].max(capacity.min(problem.axes()[axis].extent) as u16);
    }
}

/// The best of a few direct schedules, whose threads follow the output or the largest input.
pub(crate) fn select_direct_schedule(
    context: &ScheduleContext<'_>,
    may_split: bool,
) -> Option<Candidate> {
    let problem = &context.problem;
    let is_large =
        estimate_streaming_seconds(problem.bytes.iter().sum(), context.target) >= LARGE_SECONDS;
    let attempt = |dominant_operand, lanes| {
        context.estimate_cost(
            build_direct_schedule(problem, dominant_operand, lanes, is_large),
            may_split,
        )
    };
    let (input, has_long_k) = (
        problem.largest_input(),
        problem.contraction.size(DimensionKind::K) >= MIN_PARALLEL_K_EXTENT,
    );
    let k_parallel = [THREADS, 16].map(|lanes| has_long_k.then(|| attempt(input, lanes)).flatten());
    select_fastest(k_parallel.into_iter().chain([attempt(C, THREADS)]))
}

/// Maps `leading_lanes` consecutive threads along `dominant_operand`, with four elements each. If
/// `is_large`, each has up to 16, since saturating DRAM needs many loads in flight.
fn build_direct_schedule(
    problem: &Problem,
    dominant_operand: usize,
    leading_lanes: usize,
    is_large: bool,
) -> Schedule {
    let is_k_axis = |axis: usize| problem.axes()[axis].kind() == DimensionKind::K;
    let rank = problem.axes().len();
    let mut tile_shape = create_unit_shape(2 * rank);
    let (lanes, values_per_thread) = tile_shape.split_at_mut(rank);
    let mut order = problem.orders[dominant_operand].clone();
    grow_tile(problem, lanes, order.iter().copied(), leading_lanes);
    // The remaining threads go along K if `leading_lanes` reserved them.
    order.extend((0..rank).filter(|&axis| problem.stride(axis, dominant_operand) == 0));
    order.sort_by_key(|&axis| leading_lanes < THREADS && !is_k_axis(axis));
    grow_tile(problem, lanes, order.iter().copied(), THREADS);
    let long = order.into_iter().filter(|&i| problem.axes()[i].extent >= 3 * usize::from(lanes[i]));
    let second_axis_values = is_large.then_some((16 / problem.input_dtype().bytes() as u16).min(4));
    long.zip([4].into_iter().chain(second_axis_values))
        .for_each(|(axis, count)| values_per_thread[axis] = count);
    create_unsplit_schedule(
        KernelTemplate::Direct { dominant_operand: dominant_operand as u8 },
        tile_shape,
    )
}

fn build_transpose_schedule(problem: &Problem) -> Schedule {
    let mut tile_shape = create_unit_shape(problem.axes().len());
    let [a, c] = [A, C].map(|operand| problem.orders[operand].iter().copied());
    grow_tile(problem, &mut tile_shape, a.clone(), 32);
    let mut output_shape = create_unit_shape(tile_shape.len());
    grow_tile(problem, &mut output_shape, c.clone(), 32);
    tile_shape
        .iter_mut()
        .zip(output_shape)
        .for_each(|(size, output_shape)| *size = output_shape.max(*size));
    grow_tile(problem, &mut tile_shape, c, MAX_DYNAMIC_TILE_ELEMENTS);
    create_unsplit_schedule(
        KernelTemplate::Transpose { threads: THREADS as u16, max_width: 1 },
        tile_shape,
    )
}

/// The bf16x3, large-tile and default configurations, where each is applicable.
fn list_tiled_configs(context: &ScheduleContext<'_>, seconds: f64) -> [Option<TiledConfig>; 3] {
    let (problem, contraction) = (&context.problem, &context.problem.contraction);
    let [m, n, k] = [DimensionKind::M, DimensionKind::N, DimensionKind::K]
        .map(|dimension| contraction.size(dimension));
    if !problem.is_binary() || n < 4 || k < 4 {
        return [None; 3];
    }
    let (input, accumulator_bytes) =
        (problem.input_dtype().bytes() as u16, problem.accumulator_dtype().bytes() as u16);
    let matrix = MmaKind::find_for_dtype(problem.input_dtype(), context.target);
    let native_kind =
        MmaKind::find_native(problem.input_dtype(), context.target).unwrap_or(MmaKind::Scalar);
    let (k_extent, threads) = match native_kind {
        MmaKind::Float16 => (32, 128),
        MmaKind::Float64 => (128 / input, 128),
        _ => ((64 / input).max(8), 256),
    };
    let config = |mma_kind, threads, [m, n, k]: [u16; 3]| TiledConfig {
        mma_kind,
        threads,
        max_tile_shape: Some([1, m, n, k]),
    };
    let tile_extent = if 64 * 64 * usize::from(accumulator_bytes) < context.target.shared_bytes {
        64
    } else {
        32
    };
    let default_shape =
        if n > 16 { [tile_extent, tile_extent, k_extent] } else { [128, 16, k_extent] };
    let large_threads = if native_kind == MmaKind::Float64 { 128 } else { 256 };
    let has_large_extents = m > 64 && n > 32 && accumulator_bytes <= 8;
    let is_large = has_large_extents && seconds >= LARGE_SECONDS;
    let uses_bf16x3 = has_large_extents
        && seconds >= BF16X3_SECONDS
        && matrix == Some(MmaKind::Bf16x3)
        && !contraction.overlaps(B);
    [
        uses_bf16x3.then(|| {
            config(MmaKind::Bf16x3, 256, [128, 512 / accumulator_bytes, 128 / accumulator_bytes])
        }),
        is_large
            .then(|| config(native_kind, large_threads, [128, 512 / accumulator_bytes, k_extent])),
        Some(config(native_kind, threads, default_shape)),
    ]
}

/// A tile that fills the maximum shape of `config`, and is contiguous in each operand.
fn build_tiled_schedule(problem: &Problem, config: TiledConfig) -> Schedule {
    let mut tile_shape = create_unit_shape(problem.axes().len());
    for (dimension, operands) in
        [(DimensionKind::M, [A, C]), (DimensionKind::N, [B, C]), (DimensionKind::K, [A, B])]
    {
        let rank =
            |axis: usize| operands.map(|i| problem.stride(axis, i).unsigned_abs().wrapping_sub(1));
        let mut axes: PerAxis<usize> = problem.axes_of(dimension).collect();
        axes.sort_by_key(|&axis| rank(axis).into_iter().min());
        let max_elements = config
            .max_tile_shape
            .map_or(1, |max_tile_shape| usize::from(max_tile_shape[dimension as usize]));
        if let [first, second, ..] = axes[..] {
            // An axis that is innermost in an operand needs a contiguous segment of several
            // elements.
            let min_segments =
                [first, second].map(|axis| if rank(axis).contains(&0) { 8 } else { 1 });
            let extents = [first, second].map(|axis| problem.axes()[axis].extent);
            [tile_shape[first], tile_shape[second]] =
                select_tile_extents(extents, min_segments, max_elements).map(|size| size as u16);
        }
        grow_tile(problem, &mut tile_shape, axes.iter().copied(), max_elements);
    }
    create_unsplit_schedule(KernelTemplate::Tiled(config), tile_shape)
}

/// The extents, with a product of at most `max_elements`, that cover two axes in the fewest tiles.
/// Extents below `min_segments` are penalised.
fn select_tile_extents(
    extents: [usize; 2],
    min_segments: [usize; 2],
    max_elements: usize,
) -> [usize; 2] {
    let firsts = (0..=max_elements.ilog2()).map(|bits| (max_elements >> bits).min(extents[0]));
    let firsts = firsts.flat_map(|size| [size, extents[0].div_ceil(extents[0].div_ceil(size))]);
    let cost = |tile_shape: &[usize; 2]| {
        let axis_costs = [0, 1].map(|i| {
            let shortfall =
                (min_segments[i].min(extents[i]) as f64 / tile_shape[i] as f64).max(1.0);
            extents[i].div_ceil(tile_shape[i]) as f64 * (1.0 + 0.1 * (shortfall - 1.0).powi(2))
        });
        axis_costs[0] * axis_costs[1]
    };
    let tile_shapes = firsts.map(|first| [first, (max_elements / first).min(extents[1])]);
    tile_shapes.min_by(|x, y| cost(x).total_cmp(&cost(y))).unwrap_or([1, 1])
}
