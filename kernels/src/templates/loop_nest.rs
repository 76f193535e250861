//! Kernels for elementwise expressions and reductions.
//!
//! Extents and strides are always arguments, so a scalar function is compiled once for all shapes.
//! Only the number of loops and each operand's access along the innermost are compiled in.

use einsmith_ir::loop_nest::{LoopNest, count_points};
use einsmith_ir::scalar::ScalarFunction;
use einsmith_ir::{Error, Result};

use super::loop_nest_schedule::{LoopNestSchedule, find_aligned_prefix};
use crate::codegen::builder::KernelBuilder;
use crate::codegen::entry_point::{EntryPoint, MAX_INDEX};
use crate::codegen::header::Header;
use crate::codegen::kernel::ShapeMode;
use crate::codegen::launch::{Buffer, Launch, LoweredOp};
use crate::codegen::loop_arguments::{encode_loop, list_buffers, needs_64_bit_offsets};
use crate::codegen::scalar_function::ScalarFunctionCode;
use crate::target::{BlockResources, Target};

/// The launches that compute `nest`.
pub fn lower_loop_nest(nest: &LoopNest, target: &Target) -> Result<LoweredOp> {
    let Some(prefix) = find_aligned_prefix(nest) else { return lower_chunk(nest, nest, 0, target) };
    let lower = |first: usize, end: usize| {
        let mut chunk = nest.clone();
        chunk.parallel[0].extent = end - first;
        lower_chunk(&chunk, nest, first, target)
    };
    let mut lowered = lower(0, prefix)?;
    lowered.launches.extend(lower(prefix, nest.parallel[0].extent)?.launches);
    Ok(lowered)
}

/// The launches for `nest`, which starts at index `first` of the innermost loop of `full_nest`.
fn lower_chunk(
    nest: &LoopNest,
    full_nest: &LoopNest,
    first: usize,
    target: &Target,
) -> Result<LoweredOp> {
    let build_pass_launch = |schedule, passes| {
        build_launch(nest, schedule, passes, (first, needs_64_bit_offsets(full_nest)), target)
    };
    let schedule = LoopNestSchedule::new(nest, target);
    let reduction_passes = nest.function.count_reduction_passes();
    // If a row is split among blocks, each pass is a separate launch.
    let launches: Option<Vec<_>> = match schedule.splits {
        1 => build_pass_launch(&schedule, [0, reduction_passes]).map(|launch| vec![launch]),
        _ => (0..=reduction_passes).map(|pass| build_pass_launch(&schedule, [pass; 2])).collect(),
    };
    let launches = launches.ok_or_else(|| {
        let (axes, tensors) = (nest.parallel.len() + nest.reduced.len(), nest.operands.len());
        Error::Limit(format!("no kernel supports {nest} of {tensors} tensors with {axes} axes"))
    })?;
    let reduction_count = count_reductions(&nest.function);
    let partials =
        if schedule.splits > 1 { schedule.splits * count_points(&nest.parallel) } else { 0 };
    Ok(LoweredOp { launches, workspace_bytes: partials.saturating_mul(8 * reduction_count) })
}

fn count_reductions(function: &ScalarFunction) -> usize {
    (0..function.count_reduction_passes()).map(|pass| function.list_reductions(pass).count()).sum()
}

fn build_launch(
    nest: &LoopNest,
    schedule: &LoopNestSchedule,
    passes: [usize; 2],
    (first, has_64_bit_offsets): (usize, bool),
    target: &Target,
) -> Option<Launch> {
    let (function, operands) = (&nest.function, nest.operands.len());
    let (rows, columns) = (count_points(&schedule.rows), count_points(&schedule.columns));
    let rows_per_block = schedule.threads / schedule.lanes;
    let tiles = rows.div_ceil(rows_per_block);
    let stores_reductions = nest.stores_totals() && passes[0] == function.count_reduction_passes();
    let blocks = tiles.checked_mul(if stores_reductions { 1 } else { schedule.splits })?;
    if blocks >= MAX_INDEX {
        return None;
    }
    let mut kernel =
        KernelBuilder::new(target.architecture, has_64_bit_offsets, ShapeMode::Dynamic);
    let row_width = if schedule.rows_are_inner { schedule.width } else { 1 };
    kernel.declare_constants([
        ("WARP_SIZE", target.warp_size),
        ("THREADS", schedule.threads),
        // The workspace comes first.
        ("FIRST_OPERAND", 1),
        ("OPERANDS", operands),
        ("WIDTH", schedule.width),
        ("ROW_WIDTH", row_width),
        ("UNROLLED", schedule.unrolled),
        ("RETAINS_INPUTS", schedule.retains_inputs.into()),
        ("SPLITS", (schedule.splits > 1 && !nest.reduced.is_empty()).into()),
        ("FIRST_PASS", passes[0]),
        ("LAST_PASS", passes[1]),
        ("STORING_PASS", function.count_reduction_passes()),
        ("STORES_REDUCTIONS", nest.stores_totals().into()),
        ("ROW_MODES", schedule.rows.len()),
        ("COLUMN_MODES", schedule.columns.len()),
    ]);
    let lane_stride = if schedule.rows_are_inner { rows_per_block } else { 1 };
    let counts =
        [rows, columns, tiles, schedule.splits, schedule.columns_per_block, schedule.lanes];
    let row_shift = if schedule.rows_are_inner { 0 } else { schedule.lanes.ilog2() as usize };
    let threads = [lane_stride.ilog2() as usize, row_shift, rows_per_block];
    kernel
        .declare_arguments("COUNTS", counts.into_iter().chain(threads).map(|count| count as isize));
    kernel.declare_arguments("INNER_STRIDES", schedule.inner_strides.iter().copied());
    kernel.declare_arguments(
        "ORIGIN",
        schedule.inner_strides.iter().map(|stride| stride * first as isize),
    );
    kernel.declare_arguments("ROW_LAYOUT", schedule.rows.iter().flat_map(encode_loop));
    kernel.declare_arguments("COLUMN_LAYOUT", schedule.columns.iter().flat_map(encode_loop));
    kernel.include_header(Header::ScalarFunctions);
    kernel.include_header(Header::LoopNestOperands);
    kernel.include_header(Header::LoopNestReduction);
    let accesses = nest.operands.iter().map(|operand| operand.dtype).zip(schedule.accesses.clone());
    kernel.declare_scalar_function(ScalarFunctionCode {
        function: function.clone(),
        operands: accesses.collect(),
        retains_inputs: schedule.retains_inputs,
        register_operand: None,
    });
    kernel.include_header(Header::LoopNest);

    let has_reduction = !nest.reduced.is_empty();
    // There is one slot per thread, or per warp and reduction if each warp is within one row.
    let warp_slots = schedule.threads / target.warp_size * count_reductions(function);
    let slots = schedule.threads.max(if lane_stride == 1 { warp_slots } else { 0 });
    let shared_bytes = usize::from(has_reduction) * slots * row_width * 8;
    let block =
        BlockResources { threads: schedule.threads, registers: schedule.registers, shared_bytes };
    let buffers =
        [Buffer::Workspace(0)].into_iter().chain(list_buffers(nest, operands - 1, 0)).collect();
    let family = if has_reduction { "reduce" } else { "elementwise" };
    EntryPoint { family, block, blocks, buffers, conditional: false }.finish(kernel, target)
}
