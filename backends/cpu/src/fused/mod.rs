//! Ops that run together on one cache block at a time, so that their intermediates stay in cache.
//!
//! A cache block is a range of each of the output's labels. A thread claims a block and runs each
//! op's schedule on it, with tiles of the intermediates in its workspace.

pub(crate) mod blocking;

use std::fmt;
use std::sync::OnceLock;

use einsmith_core::backend::Address;
use einsmith_core::{Result, Scalar};
use einsmith_ir::contraction::Contraction;
use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::liveness::assign_buffers;
use einsmith_ir::program::{Bindings, BufferSlice, Instruction, Program, SliceDimension};
use smallvec::SmallVec;

use self::blocking::CacheBlocking;
use crate::nest::{ContiguousSegments, Dim};
use crate::op::{OutputTiles, ScheduledOp, TileHook};
use crate::parallel::run_tasks;
use crate::schedule::cost::select_thread_count;
use crate::schedule::{Schedule, ScheduleContext};
use crate::simd::KernelSet;

/// One value for each input, and then one for the output.
type PerOperand<T> = SmallVec<T, 16>;

/// The ops for one shape of cache block.
struct Variant {
    ops: Vec<(Instruction, ScheduledOp)>,
    /// The size of the intermediates, after which the ops' shared memory starts in the workspace.
    tile_bytes: usize,
    cycles: f64,
    /// The inputs that are prefetched, and how their tiles are stored.
    prefetched: Vec<(usize, ContiguousSegments)>,
}

pub(crate) struct FusedOps {
    /// The estimate for one core.
    pub cycles: f64,
    pub output_tiles: OutputTiles,
    /// Innermost first.
    dimensions: Vec<SliceDimension>,
    variants: Vec<Variant>,
    workspace_bytes: usize,
}

impl FusedOps {
    pub const FAMILY: &str = "fused";

    pub fn new(
        tree: &FusedOp,
        CacheBlocking { sizes, .. }: CacheBlocking,
        kernel_set: &KernelSet,
        schedule: impl Fn(&Contraction, ScheduleContext) -> Schedule,
    ) -> Result<Self> {
        let (mut dimensions, mut shapes) = (Vec::new(), vec![sizes.clone()]);
        for label in tree.output().labels().rev() {
            let (extent, size) = (tree.extents[label], sizes[label]);
            let operands = tree.values[..tree.input_count].iter().chain([tree.output()]);
            let block_bytes = (size * tree.dtype().bytes()) as isize;
            let byte_strides =
                operands.map(|value| value.stride(label).unwrap_or(0) * block_bytes).collect();
            let remainder_bit = if extent % size == 0 { 0 } else { shapes.len() };
            shapes.extend_from_within(..remainder_bit);
            shapes
                .iter_mut()
                .rev()
                .take(remainder_bit)
                .for_each(|last| last[label] = extent % size);
            if size < extent {
                dimensions.push(SliceDimension {
                    block_count: extent.div_ceil(size) as u64,
                    remainder_bit,
                    byte_strides,
                });
            }
        }

        let variants = shapes.iter().enumerate().map(|(variant, sizes)| {
            let repeats = SliceDimension::count_slices(&dimensions, variant) as f64;
            Variant::new(tree, sizes, repeats, kernel_set, &schedule)
        });
        let variants = variants.collect::<Result<Vec<_>>>()?;
        let workspace_sizes = variants.iter().flat_map(|variant| {
            variant.ops.iter().map(|(_, op)| variant.tile_bytes + op.shared_bytes)
        });
        let block_count =
            dimensions.iter().map(|dimension| dimension.block_count as usize).product();
        let output_tiles = OutputTiles {
            axes: tree.list_axes(tree.output_id()).collect(),
            variant_extents: shapes
                .iter()
                .map(|sizes| tree.output().labels().map(|label| sizes[label]).collect())
                .collect(),
            count: block_count,
        };
        Ok(Self {
            cycles: variants[0].cycles * block_count as f64,
            workspace_bytes: workspace_sizes.max().unwrap_or(0),
            dimensions,
            variants,
            output_tiles,
        })
    }

    pub fn heap_bytes(&self) -> usize {
        let ops = self.variants.iter().flat_map(|variant| &variant.ops);
        ops.map(|(instruction, op)| size_of_val(instruction) + size_of_val(op) + op.heap_bytes())
            .sum()
    }

    /// The variant of the block with `block_index`, and its first element in each of `operands`.
    fn locate(&self, block_index: usize, operands: &[Address]) -> (usize, PerOperand<Address>) {
        let mut starts = PerOperand::from(operands);
        (SliceDimension::locate_slice(&self.dimensions, block_index as u64, &mut starts), starts)
    }

    /// # Safety
    /// As for `Executable::launch`.
    pub unsafe fn run(
        &self,
        operands: &[Address],
        factors: [Scalar; 2],
        hook: Option<TileHook<'_>>,
    ) -> Result<()> {
        let first_error = OnceLock::new();
        run_tasks(
            self.output_tiles.count,
            hook.map_or(0, |hook| hook.min_threads).max(select_thread_count(self.cycles)),
            self.workspace_bytes,
            &|mut queue, workspace| {
                let mut lines = Vec::new();
                let result = queue.try_for_each(|block_index| {
                    let (variant, starts) = self.locate(block_index, operands);
                    let (next, next_starts) = self.locate(block_index + 1, operands);
                    lines.clear();
                    for (input, segments) in self.variants[next]
                        .prefetched
                        .iter()
                        .filter(|p| next_starts[p.0] != starts[p.0])
                    {
                        segments.append_line_addresses(next_starts[*input], &mut lines);
                    }
                    let (parameters, output) =
                        (&starts[..starts.len() - 1], starts[starts.len() - 1]);
                    let bindings =
                        Bindings { parameters, scalars: &factors, output, workspace, zero: 0 };
                    // SAFETY: the block is within the caller's tensors, this task has exclusive access
                    // to its tile of the output, and the workspace is thread-local.
                    unsafe { self.variants[variant].run(&bindings, &lines)? };
                    hook.map_or(Ok(()), |hook| (hook.apply)(variant, output))
                });
                result.unwrap_or_else(|error| _ = first_error.set(error));
            },
        )?;
        first_error.into_inner().map_or(Ok(()), Err)
    }
}

impl Variant {
    fn new(
        tree: &FusedOp,
        sizes: &[usize],
        repeats: f64,
        kernel_set: &KernelSet,
        schedule: impl Fn(&Contraction, ScheduleContext) -> Schedule,
    ) -> Result<Self> {
        let tile = tree.create_tile(sizes);
        let large = (0..tree.input_count)
            .filter(|&id| blocking::exceeds_cache(tree, id, kernel_set.get(tree.dtype())));
        let prefetched = large.map(|id| {
            let bytes = tree.dtype().bytes();
            let dims = tile.values[id].axes.iter().rev().map(|&(label, stride)| Dim {
                extent: sizes[label],
                strides: [stride * bytes as isize],
            });
            (id, ContiguousSegments::new(dims, bytes))
        });
        let prefetched = prefetched.collect();

        let mut program = Program::from_stages(&tile);
        assign_buffers(&mut program, |_| 0)?;
        // Inputs are in cache by the time that they are read, but the output passes through it.
        let output_traffic_bytes =
            2.0 * (tree.element_count(tree.output_id()) * tree.dtype().bytes()) as f64;
        let ops = program.instructions.into_iter().zip(tile.list_contractions()).map(
            |(instruction, stage)| {
                let get_distance = |index: usize| {
                    if instruction.operands[index] == BufferSlice::Output {
                        output_traffic_bytes
                    } else {
                        0.0
                    }
                };
                let output_index = instruction.op.output_index();
                let context = ScheduleContext {
                    threads: 1.0,
                    repeats,
                    reuse_distance_bytes: [0, output_index - 1, output_index].map(get_distance),
                };
                (instruction, ScheduledOp::new(&stage, schedule(&stage, context), kernel_set))
            },
        );
        let ops: Vec<_> = ops.collect();
        let cycles = ops.iter().map(|(_, op)| op.schedule.parameters.cycles).sum();
        Ok(Self { ops, tile_bytes: program.workspace_bytes, cycles, prefetched })
    }

    /// Runs the ops on one cache block. Each prefetches its partition of `lines`.
    ///
    /// # Safety
    /// As for `Executable::launch`, with [`FusedOps::workspace_bytes`] in the workspace.
    unsafe fn run(&self, bindings: &Bindings<'_>, mut lines: &[Address]) -> Result<()> {
        let lines_per_cycle = lines.len() as f64 / self.cycles;
        self.ops.iter().try_for_each(|(instruction, op)| {
            let count = (lines_per_cycle * op.schedule.parameters.cycles).ceil() as usize;
            let op_lines = lines.split_off(..count.min(lines.len())).unwrap_or_default();
            let operands: SmallVec<Address, 3> =
                instruction.operands.iter().map(|&operand| bindings.get_address(operand)).collect();
            let factors = instruction.factors.map(|factor| bindings.get_scalar(factor));
            // SAFETY: the caller's precondition is the same.
            unsafe {
                op.run(&operands, factors, bindings.workspace + self.tile_bytes, op_lines, None)
            }
        })
    }
}

impl fmt::Display for FusedOps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Variant { ops, tile_bytes, .. } = &self.variants[0];
        write!(
            f,
            "{} cache blocks, with {} KiB of intermediates",
            self.output_tiles.count,
            tile_bytes.div_ceil(1024)
        )?;
        ops.iter().try_for_each(|(_, op)| write!(f, "; {}", op.schedule.plan.vector_axis.name()))
    }
}
