//! Execution of one scheduled contraction, one cache block at a time.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use einsmith_core::backend::Address;
use einsmith_core::{Error, Result, Scalar};
use einsmith_ir::contraction::{A, B, Contraction, OutputAttributes};

use crate::block::{BlockTables, BlockTablesBuilder};
use crate::grid::{Grid, Position};
use crate::memory::L2_CACHE_BYTES;
use crate::operands::{C, X, Y};
use crate::parallel::{TaskQueue, run_tasks, split_range};
use crate::schedule::cost::select_thread_count;
use crate::schedule::geometry::Packing;
use crate::schedule::vectorization::VectorAxisKind;
use crate::schedule::{Access, Schedule};
use crate::simd::avx512::store_fence;
use crate::simd::copy::StridedCopy;
use crate::simd::micro_kernel::{BetaMode, Epilogue, MicroTileLoop};
use crate::simd::prefetch::Prefetcher;
use crate::simd::{KernelSet, Kernels};

/// How an op partitions its output.
#[derive(Clone)]
pub(crate) struct OutputTiles {
    /// The extent and the stride of each axis of the output.
    pub axes: Vec<(usize, isize)>,
    /// The extents of each variant of a tile.
    pub variant_extents: Vec<Vec<usize>>,
    pub count: usize,
}

/// What runs on each tile of the output once that is complete.
#[derive(Clone, Copy)]
pub(crate) struct TileHook<'a> {
    /// It receives the tile's variant and the address of its first element.
    pub apply: &'a (dyn Fn(usize, Address) -> Result<()> + Sync),
    /// The threads that it can keep busy by itself.
    pub min_threads: usize,
}

/// A contraction with its schedule.
pub(crate) struct ScheduledOp {
    pub schedule: Schedule,
    /// The bytes that its threads share, for packed operands and partial sums.
    pub shared_bytes: usize,
    kernels: Arc<Kernels>,
    output_kernels: Arc<Kernels>,
    grid: Grid,
    /// One for each variant of the grid, made by the first thread that needs it.
    blocks: Box<[OnceLock<BlockTables>]>,
    /// The index of X, Y and C among the op's operands.
    operand_indices: [usize; 3],
    store: OutputAttributes,
    /// The epilogue of a reduction's first cache block, without alpha and beta.
    epilogue: Epilogue,
    packings: [Packing; 3],
    /// Where each operand's buffer starts: in the thread's workspace, or in the shared memory.
    buffers: [usize; 3],
    /// The offset of the split-K partial sums in the shared memory.
    partial_sums: usize,
    /// The workspace offset of the staging buffer for 16-bit elements.
    narrow_buffer: usize,
    workspace_bytes: usize,
    max_threads: usize,
}

impl ScheduledOp {
    pub fn new(contraction: &Contraction, schedule: Schedule, kernel_set: &KernelSet) -> Self {
        let Schedule { plan, geometry, parameters } = &schedule;
        let [kernels, output_kernels] = [contraction.dtype, contraction.output_dtype()]
            .map(|dtype| kernel_set.get(dtype).clone());
        let (narrow, wide) = (kernels.dtype.bytes(), kernels.dtype.accumulator().bytes());
        let grid = Grid::new(&schedule, [narrow, narrow, output_kernels.dtype.bytes()]);
        let packings = [X, Y, C].map(|operand| match parameters.access[operand] {
            Access::InPlace => Packing::default(),
            _ => geometry.compute_packing(plan, operand, &kernels),
        });

        let (mut workspace_bytes, mut shared_bytes) = (0, 0);
        let reserve = |used: &mut usize, bytes: usize| std::mem::replace(used, *used + bytes);
        let buffers = [X, Y, C].map(|operand| match parameters.access[operand] {
            Access::Shared => {
                reserve(&mut shared_bytes, grid.tile_counts[operand] * packings[operand].len * wide)
            }
            _ => reserve(&mut workspace_bytes, packings[operand].len * wide),
        });
        let partial_count =
            if parameters.splits > 1 { parameters.splits * grid.tile_counts[C] } else { 0 };
        let partial_sums = reserve(&mut shared_bytes, partial_count * packings[C].len * wide);
        let longest = packings.iter().map(|packing| packing.len).max().unwrap_or(0);
        let narrow_buffer =
            reserve(&mut workspace_bytes, if narrow < wide { longest * narrow } else { 0 });

        let [x, y] = if plan.swapped { [B, A] } else { [A, B] };
        let conjugate = [contraction.a.conjugate, contraction.b.is_some_and(|b| b.conjugate)];
        let epilogue = Epilogue {
            alpha: None,
            beta_mode: BetaMode::Zero,
            conjugate: [conjugate[x], conjugate[y]],
            x_is_one: plan.unary,
            single_term: plan.loops.iter().all(|axis| axis.is_in(C)),
            reduces_lanes: plan.vector_axis == VectorAxisKind::Dot,
            non_temporal: parameters.non_temporal && parameters.access[C] == Access::InPlace,
        };
        Self {
            shared_bytes,
            blocks: (0..grid.variants).map(|_| OnceLock::new()).collect(),
            grid,
            operand_indices: if contraction.b.is_some() { [x, y, C] } else { [0, 0, 1] },
            store: contraction.store,
            epilogue,
            packings,
            buffers,
            partial_sums,
            narrow_buffer,
            workspace_bytes,
            max_threads: if plan.context.threads > 1.0 {
                select_thread_count(parameters.cycles)
            } else {
                1
            },
            kernels,
            output_kernels,
            schedule,
        }
    }

    pub fn describe_output_tiles(&self) -> OutputTiles {
        let loops =
            || self.schedule.plan.loops.iter().enumerate().filter(|(_, axis)| axis.is_in(C));
        let list_extents = |variant| {
            let sizes = self.grid.get_block_sizes(&self.schedule, variant);
            loops().map(|(index, _)| sizes[index]).collect()
        };
        OutputTiles {
            axes: loops().map(|(_, axis)| (axis.extent, axis.strides[C])).collect(),
            variant_extents: (0..self.grid.variants).map(list_extents).collect(),
            count: self.grid.tile_counts[C],
        }
    }

    /// The first block's tables are the largest, and the first run would build them anyway.
    pub fn heap_bytes(&self) -> usize {
        let tables = self.get_block_tables(&self.grid.locate(0));
        self.blocks.len() * (size_of::<BlockTables>() + tables.heap_bytes())
    }

    /// Runs the op on its `operands`, and meanwhile prefetches `next_op_lines` for whatever follows it.
    ///
    /// # Safety
    /// As for `Executable::launch`, and `shared` has [`Self::shared_bytes`] for this op alone.
    pub unsafe fn run(
        &self,
        operands: &[Address],
        [alpha, beta]: [Scalar; 2],
        shared: Address,
        next_op_lines: &[Address],
        hook: Option<TileHook<'_>>,
    ) -> Result<()> {
        let Schedule { plan, parameters, .. } = &self.schedule;
        let mut tensors = self.operand_indices.map(|index| operands[index]);
        if plan.unary {
            tensors[X] = self.kernels.ones.as_ptr() as Address;
        }
        let beta_mode = match self.store.accumulate {
            false => BetaMode::Zero,
            true if beta == self.kernels.one => BetaMode::One,
            true => BetaMode::General(beta),
        };
        let alpha = self.store.scale.then_some(alpha);
        let epilogue = Epilogue { alpha, beta_mode, ..self.epilogue };
        let invocation = Invocation {
            op: self,
            tensors,
            shared,
            next_op_lines,
            prefetch: self.select_prefetched(),
            epilogue,
            shared_may_underflow: AtomicBool::new(false),
            hook,
            hook_error: OnceLock::new(),
        };
        let max_threads = hook.map_or(0, |hook| hook.min_threads).max(self.max_threads);
        let phase = |tasks, work: unsafe fn(&Invocation<'_>, TaskQueue<'_>, Address)| {
            let work = |queue: TaskQueue<'_>, workspace| {
                // SAFETY: the caller guarantees that the memory is valid, and a phase ends before
                // the next starts.
                unsafe { work(&invocation, queue, workspace) };
                if parameters.non_temporal {
                    store_fence();
                }
            };
            run_tasks(tasks, max_threads, self.workspace_bytes, &work)
        };

        if plan.vector_axis == VectorAxisKind::Copy {
            phase(self.grid.tile_counts[C], copy_blocks)?;
            return invocation.hook_error.into_inner().map_or(Ok(()), Err);
        }
        if parameters.access.contains(&Access::Shared) {
            phase(self.count_shared_tiles(X) + self.count_shared_tiles(Y), pack_shared)?;
        }
        phase(self.grid.tile_counts[C] * parameters.splits, compute_blocks)?;
        if parameters.splits > 1 {
            phase(self.grid.tile_counts[C], reduce_partial_sums)?;
        }
        invocation.hook_error.into_inner().map_or(Ok(()), Err)
    }

    /// The operands to prefetch. This does not affect results, so it may depend on the thread count
    /// and the processor.
    fn select_prefetched(&self) -> [bool; 3] {
        let Schedule { plan, parameters, .. } = &self.schedule;
        if self.max_threads < 2 || !parameters.prefetch.contains(&true) {
            return parameters.prefetch;
        }
        // A thread takes the same cache blocks each time, so its own cache keeps what only it
        // reads.
        let operand_bytes = plan.elements.iter().sum::<f64>() * self.kernels.dtype.bytes() as f64;
        let bytes = plan.context.reuse_distance_bytes.into_iter().fold(operand_bytes, f64::max);
        let threads = self.max_threads.min(einsmith_threads::count_threads());
        let fits = bytes < 0.75 * (threads * *L2_CACHE_BYTES) as f64;
        let is_partitioned = |i: usize| {
            self.grid.tile_counts[i] == self.grid.tile_counts[C] * self.grid.reduction_blocks
        };
        [X, Y, C].map(|operand| parameters.prefetch[operand] && !(fits && is_partitioned(operand)))
    }

    fn get_block_tables(&self, position: &Position) -> &BlockTables {
        self.blocks[position.variant].get_or_init(|| {
            let builder = BlockTablesBuilder {
                schedule: &self.schedule,
                kernels: &self.kernels,
                output_kernels: &self.output_kernels,
                packings: &self.packings,
                sizes: self.grid.get_block_sizes(&self.schedule, position.variant),
                odd_loop: (self.schedule.plan.odd_loop)
                    .filter(|&index| self.grid.is_boundary(position.variant, index)),
            };
            builder.build()
        })
    }

    fn count_shared_tiles(&self, operand: usize) -> usize {
        if self.schedule.parameters.access[operand] == Access::Shared {
            self.grid.tile_counts[operand]
        } else {
            0
        }
    }

    fn buffer_bytes(&self, operand: usize) -> usize {
        self.packings[operand].len * self.kernels.dtype.accumulator().bytes()
    }

    /// Whether `operand` is stored in 16 bits.
    fn is_narrow(&self, operand: usize) -> bool {
        let dtype = if operand == C { self.output_kernels.dtype } else { self.kernels.dtype };
        dtype != dtype.accumulator()
    }

    /// Zeroes a buffer. Stale padding could be slow to multiply, enter a sum, or set
    /// `may_underflow`.
    ///
    /// # Safety
    /// `buffer` holds the operand's packing, and the thread has exclusive access.
    unsafe fn clear(&self, operand: usize, buffer: Address) {
        // SAFETY: the caller guarantees that the buffer is valid.
        unsafe { (buffer as *mut u8).write_bytes(0, self.buffer_bytes(operand)) };
    }

    /// Whether vectors have lanes that no copy fills.
    fn has_idle_lanes(&self) -> bool {
        let geometry = &self.schedule.geometry;
        let last =
            geometry.vector_loop_count.checked_sub(1).map(|index| geometry.partitions[index]);
        geometry.inner_vector_extent
            * last.map_or(1, |partition| partition.size.min(partition.last))
            < self.kernels.lanes
    }
}

/// One invocation of an op.
///
/// Its methods and the phases below share one precondition: the addresses are valid as
/// [`ScheduledOp::run`] requires, and `workspace` is thread-local and of the op's size. Tasks write
/// tiles of C and of the shared memory that no other task of their phase accesses.
struct Invocation<'a> {
    op: &'a ScheduledOp,
    tensors: [Address; 3],
    shared: Address,
    next_op_lines: &'a [Address],
    prefetch: [bool; 3],
    epilogue: Epilogue,
    /// Whether [`Self::pack`] returned true for any shared buffer.
    shared_may_underflow: AtomicBool,
    hook: Option<TileHook<'a>>,
    hook_error: OnceLock<Error>,
}

impl Invocation<'_> {
    fn locate_in_tensor(&self, operand: usize, position: &Position) -> Address {
        self.tensors[operand].wrapping_add(position.offsets[operand])
    }

    fn locate_shared_buffer(&self, operand: usize, position: &Position) -> Address {
        self.shared
            + self.op.buffers[operand]
            + position.tile_indices[operand] * self.op.buffer_bytes(operand)
    }

    fn locate_partial_sum(&self, task: usize) -> Address {
        self.shared + self.op.partial_sums + task * self.op.buffer_bytes(C)
    }

    /// Runs the hook on the tile of C at `position`, which is complete.
    fn finish_tile(&self, position: &Position) {
        if let Some(Err(error)) =
            self.hook.map(|hook| (hook.apply)(position.variant, self.locate_in_tensor(C, position)))
        {
            _ = self.hook_error.set(error);
        }
    }

    /// Packs an operand's tile into `buffer`. Returns whether it contains bf16 pairs whose products
    /// may underflow, which need the exact kernel.
    unsafe fn pack(
        &self,
        operand: usize,
        position: &Position,
        buffer: Address,
        workspace: Address,
        prefetcher: &mut Prefetcher<'_>,
    ) -> bool {
        let op = self.op;
        let Kernels { routines, dtype, .. } = &*op.kernels;
        let (has_pairs, len) = (op.schedule.plan.has_pairs(operand), op.packings[operand].len);
        let widens = op.is_narrow(operand) && !has_pairs;
        let target = if widens { workspace + op.narrow_buffer } else { buffer };
        // SAFETY: the copies were made for this cache block, and both buffers hold the operand's
        // packing.
        unsafe {
            for ([from, to], copy) in &op.get_block_tables(position).pack_copies[operand] {
                routines.copy(
                    copy,
                    self.locate_in_tensor(operand, position).wrapping_add(*from),
                    target + to,
                    prefetcher,
                );
            }
            if widens {
                routines.widen(*dtype, target, buffer, len);
            }
            has_pairs && routines.may_underflow(buffer, len)
        }
    }

    /// Writes the thread's buffer of C to its tensor, if it has one.
    unsafe fn unpack(
        &self,
        position: &Position,
        workspace: Address,
        prefetcher: &mut Prefetcher<'_>,
    ) {
        let op = self.op;
        let Kernels { routines, dtype, .. } = &*op.kernels;
        let Some(copy) = &op.get_block_tables(position).store else { return };
        let buffer = workspace + op.buffers[C];
        let source = if op.is_narrow(C) { workspace + op.narrow_buffer } else { buffer };
        // SAFETY: as in `pack`.
        unsafe {
            if op.is_narrow(C) {
                routines.narrow(*dtype, buffer, source, op.packings[C].len);
            }
            routines.copy(copy, source, self.locate_in_tensor(C, position), prefetcher);
        }
    }

    /// Lists in `lines` the cache lines that `next` needs and `position` does not, and the
    /// partition of `next_op_lines` for `block_index`. They are fetched in `prefetch_batch_count`
    /// batches.
    fn create_prefetcher<'l>(
        &self,
        block_index: usize,
        [position, next]: [&Position; 2],
        prefetch_batch_count: usize,
        lines: &'l mut Vec<Address>,
    ) -> Prefetcher<'l> {
        lines.clear();
        for operand in [X, Y, C].into_iter().filter(|&i| self.prefetch[i]) {
            if next.tile_indices[operand] != position.tile_indices[operand] {
                let base = match self.op.schedule.parameters.access[operand] {
                    Access::Shared => self.locate_shared_buffer(operand, next),
                    _ => self.locate_in_tensor(operand, next),
                };
                self.op.get_block_tables(next).segments[operand].append_line_addresses(base, lines);
            }
        }
        if !self.next_op_lines.is_empty() {
            let block_count = self.op.grid.tile_counts[C] * self.op.grid.reduction_blocks;
            lines.extend(
                &self.next_op_lines
                    [split_range(self.next_op_lines.len(), block_count, block_index)],
            );
        }
        Prefetcher { batch_len: lines.len().div_ceil(prefetch_batch_count), lines }
    }
}

unsafe fn copy_blocks(invocation: &Invocation<'_>, queue: TaskQueue<'_>, _: Address) {
    let mut lines = Vec::new();
    for task in queue {
        let [position, next] =
            [task, task + 1].map(|block_index| invocation.op.grid.locate(block_index));
        if let Some(copy) = &invocation.op.get_block_tables(&position).store {
            let [source, target] =
                [Y, C].map(|operand| invocation.locate_in_tensor(operand, &position));
            let prefetcher = &mut invocation.create_prefetcher(
                task,
                [&position, &next],
                copy.prefetch_batch_count(),
                &mut lines,
            );
            // SAFETY: the copy was made for this cache block.
            unsafe { invocation.op.kernels.routines.copy(copy, source, target, prefetcher) };
            invocation.finish_tile(&position);
        }
    }
}

unsafe fn pack_shared(invocation: &Invocation<'_>, queue: TaskQueue<'_>, workspace: Address) {
    let op = invocation.op;
    for task in queue {
        let (operand, tile) =
            task.checked_sub(op.count_shared_tiles(X)).map_or((X, task), |tile| (Y, tile));
        let position = op.grid.locate_operand_tile(operand, tile);
        let buffer = invocation.locate_shared_buffer(operand, &position);
        // SAFETY: this task has exclusive access to the buffer.
        unsafe {
            if op.has_idle_lanes() || op.schedule.plan.paired {
                op.clear(operand, buffer);
            }
            if invocation.pack(operand, &position, buffer, workspace, &mut Prefetcher::default()) {
                invocation.shared_may_underflow.store(true, Ordering::Relaxed);
            }
        }
    }
}

unsafe fn compute_blocks(invocation: &Invocation<'_>, queue: TaskQueue<'_>, workspace: Address) {
    let op = invocation.op;
    let (grid, parameters) = (&op.grid, &op.schedule.parameters);
    if op.has_idle_lanes() && op.workspace_bytes > 0 {
        // SAFETY: the workspace is this long. What other ops left there might be slow to multiply.
        unsafe { (workspace as *mut u8).write_bytes(0, op.workspace_bytes) };
    }
    let (mut packed, mut cleared_variants, mut lines) =
        ([usize::MAX; 2], [usize::MAX; 2], Vec::new());
    let (shared_may_underflow, mut may_underflow) =
        (invocation.shared_may_underflow.load(Ordering::Relaxed), [false; 3]);
    for task in queue {
        let (parallel, split) = (task / parameters.splits, task % parameters.splits);
        let Range { start: first, end } =
            split_range(grid.reduction_blocks, parameters.splits, split);
        let mut epilogue = Epilogue {
            beta_mode: if split == 0 { invocation.epilogue.beta_mode } else { BetaMode::Zero },
            ..invocation.epilogue
        };
        let mut position = grid.locate(parallel * grid.reduction_blocks + first);
        for k_block in first..end {
            let bases = [X, Y, C].map(|operand| match parameters.access[operand] {
                Access::InPlace => invocation.locate_in_tensor(operand, &position),
                Access::Private => workspace + op.buffers[operand],
                Access::Shared => invocation.locate_shared_buffer(operand, &position),
            });
            let block_index = parallel * grid.reduction_blocks + k_block;
            let (block, next) = (op.get_block_tables(&position), grid.locate(block_index + 1));
            let is_stale = [X, Y, C].map(|operand| {
                let tile = position.tile_indices[operand];
                parameters.access[operand] == Access::Private
                    && match operand {
                        C => k_block == 0 && epilogue.beta_mode != BetaMode::Zero,
                        _ => std::mem::replace(&mut packed[operand], tile) != tile,
                    }
            });
            let stale = [X, Y, C].into_iter().filter(|&operand| is_stale[operand]);
            let unpacks = k_block + 1 == grid.reduction_blocks && parameters.splits == 1;
            let pack_copies =
                stale.clone().flat_map(|operand| &block.pack_copies[operand]).map(|load| &load.1);
            let copies = pack_copies.chain(block.store.as_ref().filter(|_| unpacks));
            let prefetch_batch_count = block.prefetch_batch_count
                + copies.map(StridedCopy::prefetch_batch_count).sum::<usize>();
            let mut prefetcher = invocation.create_prefetcher(
                block_index,
                [&position, &next],
                prefetch_batch_count,
                &mut lines,
            );
            for operand in stale {
                let has_new_shape = op.schedule.plan.has_pairs(operand)
                    && std::mem::replace(&mut cleared_variants[operand], position.variant)
                        != position.variant;
                // SAFETY: the buffer is this operand's region of the workspace.
                unsafe {
                    if has_new_shape {
                        op.clear(operand, bases[operand]);
                    }
                    may_underflow[operand] = invocation.pack(
                        operand,
                        &position,
                        bases[operand],
                        workspace,
                        &mut prefetcher,
                    );
                }
            }
            for pass in &block.passes {
                let tile_loop = MicroTileLoop {
                    bases,
                    batches: &block.batches,
                    rows: &pass.rows,
                    columns: &pass.columns,
                    k_offsets: &block.k_offsets,
                    rows_inner: parameters.rows_inner,
                    may_underflow: shared_may_underflow || may_underflow.contains(&true),
                    epilogue: &epilogue,
                };
                // SAFETY: the tables were made for this cache block, in these tensors and buffers.
                unsafe { op.kernels.micro_tiles[pass.kernel].1.run(&tile_loop, &mut prefetcher) };
            }
            if unpacks {
                // SAFETY: this task has exclusive access to the tile of C.
                unsafe { invocation.unpack(&position, workspace, &mut prefetcher) };
                invocation.finish_tile(&position);
            }
            (epilogue.beta_mode, position) = (BetaMode::One, next);
        }
        if parameters.splits > 1 {
            let partial = (workspace + op.buffers[C]) as *const u8;
            // SAFETY: this task has exclusive access to its partial sum.
            unsafe {
                partial.copy_to_nonoverlapping(
                    invocation.locate_partial_sum(task) as _,
                    op.buffer_bytes(C),
                )
            };
        }
    }
}

unsafe fn reduce_partial_sums(
    invocation: &Invocation<'_>,
    queue: TaskQueue<'_>,
    workspace: Address,
) {
    let op = invocation.op;
    let (splits, bytes) = (op.schedule.parameters.splits, op.buffer_bytes(C));
    for parallel in queue {
        let get_partial = |split: usize| invocation.locate_partial_sum(parallel * splits + split);
        // SAFETY: the previous phase wrote every partial sum, and this task has exclusive access to
        // these.
        unsafe {
            // Pairwise summation keeps the error from growing linearly with `splits`.
            for gap in (0..splits.next_power_of_two().ilog2()).map(|level| 1 << level) {
                for split in (0..splits - gap).step_by(2 * gap) {
                    op.kernels.routines.add(get_partial(split + gap), get_partial(split), bytes);
                }
            }
            (get_partial(0) as *const u8)
                .copy_to_nonoverlapping((workspace + op.buffers[C]) as _, bytes);
            let position = op.grid.locate(parallel * op.grid.reduction_blocks);
            invocation.unpack(&position, workspace, &mut Prefetcher::default());
            invocation.finish_tile(&position);
        }
    }
}
