//! Loop fusions of maps and reductions. Each instruction of the interpreter is a vector loop over a
//! tile in the L1 cache, so the operands are read from memory once.

mod broadcast;
mod code;
mod kernels;
mod math;
mod prefetch;
mod reduce;
#[cfg(test)]
mod tests;
mod tile;
mod transfer;
mod traversal;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use einsmith_core::backend::Address;
use einsmith_core::{DType, Result};
use einsmith_ir::loop_nest::LoopNest;
use einsmith_ir::scalar::OUTPUT;
use fearless_simd::Level;
use smallvec::SmallVec;

use self::code::{Code, Instruction, Pass, Reduction, Register};
use self::prefetch::{Prefetcher, VALUES_PER_PREFETCH};
use self::tile::Tile;
use self::transfer::{GatherSource, broadcast_to_tile, fill, write_iota};
use self::traversal::TileTraversal;
use crate::parallel::run_tasks;
use crate::schedule::CYCLES_PER_THREAD;
use crate::simd::Kernels;

/// The minimum number of register values for which another thread is profitable.
const VALUES_PER_THREAD: usize = 1 << 18;

/// The buffers and scalars of one run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LoopNestBindings<'a> {
    /// The address of element zero of each operand.
    pub operands: &'a [Address],
    /// The encoding of each scalar.
    pub scalars: &'a [u64],
    /// At least [`Interpreter::workspace_bytes`] bytes.
    pub workspace: Address,
}

pub(crate) struct Interpreter {
    traversal: TileTraversal,
    code: Code,
    output: DType,
    stores_reductions: bool,
    threads: usize,
    /// The number of instructions that prefetch batches are distributed over.
    prefetch_instruction_count: usize,
    level: Level,
    /// Provides the conversions of 16-bit types.
    kernels: Arc<Kernels>,
    description: String,
}

impl Interpreter {
    pub fn new(nest: &LoopNest, level: Level, kernels: Arc<Kernels>) -> Self {
        let traversal = TileTraversal::new(nest);
        let code = Code::new(nest, &traversal);
        let instructions: usize = code.passes.iter().map(|pass| pass.per_tile.len() + 1).sum();
        let values = (traversal.outer.points * traversal.inner.points).saturating_mul(instructions);
        Self {
            output: nest.operands[OUTPUT].dtype.expect("the output has elements"),
            stores_reductions: nest.stores_totals(),
            threads: (values / VALUES_PER_THREAD).max(1),
            prefetch_instruction_count: Prefetcher::count_instructions(nest, &traversal, &code),
            description: nest.to_string(),
            traversal,
            code,
            level,
            kernels,
        }
    }

    fn list_reductions(&self) -> impl Iterator<Item = &Reduction> {
        self.code.passes.iter().flat_map(|pass| &pass.reductions)
    }

    /// The bytes of one reduction's partial results: one for each outer index in each partition.
    fn partial_bytes(&self) -> usize {
        let partition_count =
            if self.traversal.partition_count > 1 { self.traversal.partition_count } else { 0 };
        partition_count.saturating_mul(self.traversal.outer.points).saturating_mul(8)
    }

    /// The address of a partition's partial result for an outer index. Partition 0's become the
    /// final results.
    fn get_partial_address(
        &self,
        workspace: Address,
        reduction: &Reduction,
        partition: usize,
        outer_index: usize,
    ) -> Address {
        let index = partition * self.traversal.outer.points + outer_index;
        workspace + reduction.index * self.partial_bytes() + index * reduction.bytes
    }

    /// Reduces `rows` rows into the first, as a pairwise tree.
    ///
    /// # Safety
    /// They are initialised, and the caller has exclusive access.
    unsafe fn reduce_rows(
        &self,
        reduction: &Reduction,
        start: Address,
        [mut rows, columns]: [usize; 2],
    ) {
        while rows > 1 {
            let (remaining, reduced_count) = (rows.div_ceil(2), rows / 2);
            let tail = start + remaining * columns * reduction.bytes;
            // SAFETY: the last rows are combined into as many at the start, which they do not overlap.
            unsafe {
                (reduction.merge)(self.level, start, tail, [1, reduced_count * columns], 1.0)
            };
            rows = remaining;
        }
    }

    pub const FAMILY: &str = "sweep";

    pub fn thread_count(&self) -> usize {
        self.threads
    }

    pub fn into_single_threaded(self) -> Self {
        Self { threads: 1, ..self }
    }

    /// A heuristic estimate for one core.
    pub fn estimate_cycles(&self) -> f64 {
        self.threads as f64 * CYCLES_PER_THREAD
    }

    pub fn heap_bytes(&self) -> usize {
        // Each register has an instruction in about two lists, and the loops are few.
        1024 + 2 * self.code.registers.len() * size_of::<(Register, Instruction)>()
    }

    pub fn workspace_bytes(&self) -> usize {
        self.partial_bytes().saturating_mul(self.list_reductions().count())
    }

    /// # Safety
    /// As for `Executable::launch`, for every element that the loops and the gathers access.
    pub unsafe fn run(&self, bindings: &LoopNestBindings<'_>) -> Result<()> {
        let Self { traversal, code, .. } = self;
        let run_passes = |passes: Range<usize>, partition_count: usize| {
            let tasks = traversal.outer.tile_count() * partition_count;
            run_tasks(tasks, self.threads, code.register_bytes, &|queue, workspace| {
                let addresses = code.registers.iter().map(|offset| workspace + offset).collect();
                let mut thread = ThreadState {
                    interpreter: self,
                    bindings,
                    workspace,
                    addresses,
                    prefetcher: Prefetcher::new(self.prefetch_instruction_count),
                };
                for task in queue {
                    let (outer, partition) = match traversal.inner_is_columns {
                        true => (task / partition_count, task % partition_count),
                        false => (
                            task % traversal.outer.tile_count(),
                            task / traversal.outer.tile_count(),
                        ),
                    };
                    // SAFETY: the caller guarantees valid bindings, and tasks write disjoint
                    // elements.
                    unsafe {
                        thread.run(passes.clone(), traversal.outer.get_tile_range(outer), partition)
                    };
                }
            })
        };
        if traversal.partition_count == 1 {
            return run_passes(0..code.passes.len(), 1);
        }
        for (pass_index, pass) in code.passes.iter().enumerate() {
            let traverses_inner = !(pass.reductions.is_empty() && self.stores_reductions);
            run_passes(
                pass_index..pass_index + 1,
                if traverses_inner { traversal.partition_count } else { 1 },
            )?;
            for reduction in &pass.reductions {
                let start = self.get_partial_address(bindings.workspace, reduction, 0, 0);
                // SAFETY: every partition has written its partial results to the workspace.
                unsafe {
                    self.reduce_rows(
                        reduction,
                        start,
                        [traversal.partition_count, traversal.outer.points],
                    )
                };
            }
        }
        Ok(())
    }
}

impl fmt::Display for Interpreter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

/// One thread's registers. Its methods are safe to call under [`Interpreter::run`]'s conditions.
struct ThreadState<'a> {
    interpreter: &'a Interpreter,
    bindings: &'a LoopNestBindings<'a>,
    workspace: Address,
    /// The address of each register: in the workspace, or in a dense operand.
    addresses: SmallVec<Address, 32>,
    prefetcher: Prefetcher,
}

impl ThreadState<'_> {
    unsafe fn run(&mut self, passes: Range<usize>, outer: Range<usize>, partition: usize) {
        let interpreter @ Interpreter { traversal, code, .. } = self.interpreter;
        let (workspace, len) = (self.bindings.workspace, outer.len());
        for reduction in code.passes[..passes.start].iter().flat_map(|pass| &pass.reductions) {
            self.addresses[reduction.register] =
                interpreter.get_partial_address(workspace, reduction, 0, outer.start);
        }
        for pass in &code.passes[passes] {
            // SAFETY: the caller's precondition is the same, and only this task writes the
            // partition's partial results.
            unsafe {
                self.run_pass(pass, &outer, traversal.list_partition_tiles(partition));
                for reduction in pass.reductions.iter().filter(|_| traversal.partition_count > 1) {
                    let to = interpreter.get_partial_address(
                        workspace,
                        reduction,
                        partition,
                        outer.start,
                    ) as *mut u8;
                    to.copy_from(self.addresses[reduction.register] as _, len * reduction.bytes);
                }
            }
        }
    }

    unsafe fn run_pass(&mut self, pass: &Pass, outer: &Range<usize>, tiles: Range<usize>) {
        let interpreter @ Interpreter { traversal, level, .. } = self.interpreter;
        let (outer_tile, is_last) =
            (traversal.create_tile(outer.clone(), 0..1), pass.reductions.is_empty());
        let (rows, full_tile) = (
            traversal.count_accumulator_rows(),
            traversal.create_tile(outer.clone(), traversal.inner.get_tile_range(0)),
        );
        // SAFETY: the caller's precondition is the same, and each register has the size of a tile.
        unsafe {
            self.execute(&pass.invariant, &outer_tile, full_tile.shape(), None);
            if is_last && interpreter.stores_reductions {
                return self.store(&outer_tile);
            }
            for reduction in &pass.reductions {
                fill(
                    *level,
                    self.addresses[reduction.register],
                    rows * outer.len(),
                    reduction.bytes,
                    reduction.identity,
                );
            }
            for inner in tiles {
                let tile =
                    traversal.create_tile(outer.clone(), traversal.inner.get_tile_range(inner));
                let destination = if is_last { self.find_dense_output(&tile) } else { None };
                if let Some(destination) = destination {
                    self.prefetcher.record_tile(
                        OUTPUT,
                        destination,
                        tile.len(),
                        interpreter.output.bytes(),
                    );
                }
                self.execute(&pass.per_tile, &tile, tile.shape(), destination);
                for &Reduction { register, term, factor, kernels: [by_row, by_column], .. } in
                    &pass.reductions
                {
                    let (accumulators, values) = (self.addresses[register], self.addresses[term]);
                    match (traversal.inner_is_columns, rows) {
                        (true, _) => by_row(*level, accumulators, values, tile.shape(), factor),
                        (_, 1) => by_column(*level, accumulators, values, tile.shape(), factor),
                        _ => by_column(*level, accumulators, values, [1, tile.len()], factor),
                    }
                }
                if is_last && destination != Some(self.addresses[interpreter.code.results[0]]) {
                    self.store(&tile);
                }
            }
            for reduction in &pass.reductions {
                interpreter.reduce_rows(
                    reduction,
                    self.addresses[reduction.register],
                    [rows, outer.len()],
                );
            }
        }
    }

    /// The address of `tile` in the output, if that is real and has the layout of a register.
    fn find_dense_output(&self, tile: &Tile<'_>) -> Option<Address> {
        let (memory, (bytes, component_count)) =
            (self.bindings.operands[OUTPUT], get_components(self.interpreter.output));
        let mut destination = None;
        tile.for_each_block(OUTPUT, |block| {
            let is_dense = component_count == 1 && block.is_full_and_dense(tile.len());
            destination =
                is_dense.then(|| memory.wrapping_add_signed(block.offset * bytes as isize));
        });
        destination
    }

    /// If the last instruction gives the result, it writes to the `output`, unless it reads there too.
    ///
    /// Broadcasts fill a register of `shape`.
    unsafe fn execute(
        &mut self,
        instructions: &[(Register, Instruction)],
        tile: &Tile<'_>,
        shape: [usize; 2],
        output: Option<Address>,
    ) {
        let Interpreter { traversal, code, level, kernels, .. } = self.interpreter;
        let (len, operands) = (tile.len(), self.bindings.operands);
        let is_full_tile = len == shape[0] * shape[1];
        for (index, &(register, instruction)) in instructions.iter().enumerate() {
            let is_result = index + 1 == instructions.len() && code.results[0] == register;
            let destination = output.filter(|&output| {
                is_result
                    && instruction.arguments().iter().all(|&from| self.addresses[from] != output)
            });
            let to = destination.unwrap_or(self.workspace + code.registers[register]);
            self.addresses[register] = to;
            // SAFETY: `to` is valid for the tile, the instruction's arguments have been written,
            // and the caller guarantees valid operands.
            unsafe {
                match instruction {
                    Instruction::Apply(kernel, from, [output_bytes, input_bytes]) => {
                        let from = from.map(|register| self.addresses[register]);
                        if self.prefetcher.is_idle() || !is_full_tile {
                            kernel(*level, to, from, len);
                            continue;
                        }
                        for start in (0..len).step_by(VALUES_PER_PREFETCH) {
                            self.prefetcher.prefetch_batch();
                            let from = from.map(|address| address + start * input_bytes);
                            kernel(
                                *level,
                                to + start * output_bytes,
                                from,
                                VALUES_PER_PREFETCH.min(len - start),
                            );
                        }
                    }
                    Instruction::ApplyBroadcast(kernel, from, bytes) => {
                        let from @ [values, broadcast_vector] =
                            from.map(|register| self.addresses[register]);
                        let [rows, columns] = tile.shape();
                        if self.prefetcher.is_idle() {
                            kernel(*level, to, from, [rows, columns]);
                            continue;
                        }
                        // Only traversals along rows prefetch, and their broadcast vectors are by
                        // row.
                        let height = VALUES_PER_PREFETCH.div_ceil(columns);
                        for row in (0..rows).step_by(height) {
                            for column in (0..columns).step_by(VALUES_PER_PREFETCH) {
                                self.prefetcher.prefetch_batch();
                                let offset = (row * columns + column) * bytes;
                                let chunk_shape = [
                                    height.min(rows - row),
                                    VALUES_PER_PREFETCH.min(columns - column),
                                ];
                                kernel(
                                    *level,
                                    to + offset,
                                    [values + offset, broadcast_vector + row * bytes],
                                    chunk_shape,
                                );
                            }
                        }
                    }
                    Instruction::Load { operand, dtype, component } => {
                        self.addresses[register] = self.load(operand, dtype, component, tile, to);
                        if self.addresses[register] != to && is_full_tile {
                            self.prefetcher.record_tile(
                                operand,
                                self.addresses[register],
                                len,
                                dtype.bytes(),
                            );
                        }
                    }
                    Instruction::Gather { operand, dtype, component, offsets, is_by_row } => {
                        let ((bytes, component_count), offsets) =
                            (get_components(dtype), self.addresses[offsets]);
                        let table = GatherSource {
                            memory: operands[operand],
                            component_count: component_count as isize,
                            offsets,
                            is_by_row,
                        };
                        tile.for_each_block(operand, |block| {
                            block
                                .select_component(component_count, component)
                                .gather(bytes, table, to)
                        });
                    }
                    Instruction::Iota { operand, bytes } => {
                        tile.for_each_block(operand, |block| write_iota(*level, &block, bytes, to));
                    }
                    Instruction::Scalar { index, bytes } => {
                        fill(*level, to, len, bytes, self.bindings.scalars[index]);
                    }
                    Instruction::Literal { bits, bytes } => fill(*level, to, len, bytes, bits),
                    Instruction::Widen(dtype, from) => {
                        kernels.routines.widen(dtype, self.addresses[from], to, len)
                    }
                    Instruction::Narrow(dtype, from) => {
                        kernels.routines.narrow(dtype, self.addresses[from], to, len)
                    }
                    Instruction::Broadcast { from, bytes } => {
                        broadcast_to_tile(
                            *level,
                            bytes,
                            self.addresses[from],
                            traversal.inner_is_columns,
                            shape,
                            to,
                        );
                    }
                }
            }
        }
    }

    /// Returns the address of the values: `to`, unless they can be read in place.
    unsafe fn load(
        &self,
        operand: usize,
        dtype: DType,
        component: usize,
        tile: &Tile<'_>,
        to: Address,
    ) -> Address {
        let (memory, (bytes, component_count), mut address) =
            (self.bindings.operands[operand], get_components(dtype), to);
        tile.for_each_block(operand, |block| {
            let block = block.select_component(component_count, component);
            if block.is_full_and_dense(tile.len()) {
                address = memory.wrapping_add_signed(block.offset * bytes as isize);
            } else {
                // SAFETY: the caller guarantees that the operand and the register are valid.
                unsafe { block.load(self.interpreter.level, bytes, memory, to) };
            }
        });
        address
    }

    unsafe fn store(&self, tile: &Tile<'_>) {
        let Interpreter { output, level, code, .. } = self.interpreter;
        let (memory, bytes) = (self.bindings.operands[OUTPUT], output.real().bytes());
        // SAFETY: the caller guarantees that the output is valid. A result is never the output's old value.
        tile.for_each_block(OUTPUT, |block| unsafe {
            match code.results[..] {
                [re, im] => block.store_complex(
                    *level,
                    bytes,
                    [self.addresses[re], self.addresses[im]],
                    memory,
                ),
                _ => block.store(*level, bytes, self.addresses[code.results[0]], memory),
            }
        });
    }
}

/// The bytes of one component of an element, and the number of components.
fn get_components(dtype: DType) -> (usize, usize) {
    (dtype.real().bytes(), 1 + usize::from(dtype.is_complex()))
}
