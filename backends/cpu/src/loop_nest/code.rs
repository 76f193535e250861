//! A scalar function, compiled to instructions on virtual registers that each store one tile.

use einsmith_core::DType;
use einsmith_ir::loop_nest::LoopNest;
use einsmith_ir::scalar::{Binary, Combiner, OUTPUT, ScalarFunction, ScalarOp, Unary};

use super::broadcast::{self, BroadcastKernel};
use super::kernels::{self, Kernel};
use super::reduce::{ReduceKernel, select_reduce_kernels};
use super::traversal::TileTraversal;
use crate::memory::CACHE_LINE;

/// An index into [`Code::registers`].
pub(super) type Register = usize;

/// The operation that writes a register.
#[derive(Clone, Copy)]
pub(super) enum Instruction {
    /// One component of an operand's elements, which have type `dtype`.
    Load {
        operand: usize,
        dtype: DType,
        component: usize,
    },
    Gather {
        operand: usize,
        dtype: DType,
        component: usize,
        offsets: Register,
        /// Whether there is an offset for each row, and not one for each point.
        is_by_row: bool,
    },
    Iota {
        operand: usize,
        bytes: usize,
    },
    Scalar {
        index: usize,
        bytes: usize,
    },
    Literal {
        bits: u64,
        bytes: usize,
    },
    /// With the byte sizes of an output value and of an input value.
    Apply(Kernel, [Register; 3], [usize; 2]),
    /// On a tile and a broadcast vector, with the byte size of a value.
    ApplyBroadcast(BroadcastKernel, [Register; 2], usize),
    Widen(DType, Register),
    Narrow(DType, Register),
    /// One value for each outer index, broadcast along the inner axis.
    Broadcast {
        from: Register,
        bytes: usize,
    },
}

impl Instruction {
    /// The registers that a kernel reads. Other instructions have none.
    pub fn arguments(&self) -> &[Register] {
        match self {
            Self::Apply(_, from, _) => from,
            Self::ApplyBroadcast(_, from, _) => from,
            _ => &[],
        }
    }
}

pub(super) struct Reduction {
    pub term: Register,
    /// The accumulator, with one value for each outer index. A column reduction uses a full tile.
    pub register: Register,
    pub kernels: [ReduceKernel; 2],
    /// The factor that `kernels` apply to each term.
    pub factor: f64,
    /// Combines partial results, with one for each column.
    pub merge: ReduceKernel,
    pub identity: u64,
    pub bytes: usize,
    /// Its index among those of all passes.
    pub index: usize,
}

#[derive(Default)]
pub(super) struct Pass {
    /// The instructions that are invariant along the inner axis, and so run once for each task.
    pub invariant: Vec<(Register, Instruction)>,
    pub per_tile: Vec<(Register, Instruction)>,
    pub reductions: Vec<Reduction>,
}

#[derive(Default)]
pub(super) struct Code {
    /// The last pass stores the results, and the others compute reductions.
    pub passes: Vec<Pass>,
    /// The offset of each register in a thread's workspace.
    pub registers: Vec<usize>,
    pub register_bytes: usize,
    /// The components of the output, in its type.
    pub results: Vec<Register>,
}

struct CodeBuilder<'a> {
    nest: &'a LoopNest,
    traversal: &'a TileTraversal,
    code: Code,
    /// For each node, whether it varies along the inner axis.
    varies: Vec<bool>,
    /// For each computed node, its register, and the register with its broadcast to a full tile.
    computed: Vec<[Option<Register>; 2]>,
}

impl Code {
    pub fn new(nest: &LoopNest, traversal: &TileTraversal) -> Self {
        let function: &ScalarFunction = &nest.function;
        let varies = traversal.inner.varies(function);
        let computed = vec![[None; 2]; varies.len()];
        let mut builder = CodeBuilder { nest, traversal, code: Self::default(), varies, computed };
        (0..=function.count_reduction_passes()).for_each(|pass| builder.add_pass(pass));
        builder.code
    }
}

impl CodeBuilder<'_> {
    fn add_pass(&mut self, pass_index: usize) {
        let (function, mut pass) = (&*self.nest.function, Pass::default());
        // If the inner axis has one tile, registers stay valid across passes.
        if self.traversal.inner.tile_count() > 1 {
            for (node, computed) in function.nodes.iter().zip(&mut self.computed) {
                *computed = [computed[0].filter(|_| matches!(node.op, ScalarOp::Reduce(_))), None];
            }
        }
        // Visiting the nodes in topological order keeps the recursion shallow.
        for id in function.list_pass_nodes(pass_index) {
            if !self.may_be_elided(id) {
                self.emit_value(id, &mut pass);
            }
        }
        let first_index: usize = self.code.passes.iter().map(|pass| pass.reductions.len()).sum();
        for (index, (id, combiner)) in (first_index..).zip(function.list_reductions(pass_index)) {
            let (node, dtype) = (&function.nodes[id], function.nodes[id].dtype);
            let term = self.emit_full_tile(node.arguments[0], &mut pass);
            let (register, bytes) = (self.allocate_register(dtype.bytes(), true), dtype.bytes());
            let (factor, identity) = (combiner.term_map().0, combiner.identity(dtype));
            let merge = select_reduce_kernels(
                if combiner.function() == Binary::Add { Combiner::Sum } else { combiner },
                dtype,
            )[1];
            let kernels = select_reduce_kernels(combiner, dtype);
            pass.reductions.push(Reduction {
                term,
                register,
                kernels,
                factor,
                merge,
                identity,
                bytes,
                index,
            });
            self.computed[id][0] = Some(register);
        }
        if pass_index == function.count_reduction_passes() {
            for &id in &function.results {
                let result = self.emit_result(id, &mut pass);
                self.code.results.push(result);
            }
        }
        self.code.passes.push(pass);
    }

    /// Returns the register with one component of the output, in its type.
    fn emit_result(&mut self, id: usize, pass: &mut Pass) -> Register {
        let (output, varies) = (self.get_storage_dtype(OUTPUT), self.varies[id]);
        let from = if self.get_narrow_dtype(id) == Some(output) {
            self.emit_node(id, pass)
        } else if output.bytes() == 2 {
            let wide = self.emit_value(id, pass);
            self.emit(Instruction::Narrow(output, wide), 2, varies, pass)
        } else {
            self.emit_value(id, pass)
        };
        if varies || self.nest.stores_totals() {
            return from;
        }
        // A broadcast into each tile of the output is faster than a copy of a register.
        let bytes = output.real().bytes();
        self.emit(Instruction::Broadcast { from, bytes }, bytes, true, pass)
    }

    /// The 16-bit type in which node `id` is loaded or rounded, before it is widened.
    fn get_narrow_dtype(&self, id: usize) -> Option<DType> {
        match self.nest.function.nodes[id].op {
            ScalarOp::Load(operand, _) | ScalarOp::Gather(operand, _) => {
                Some(self.get_storage_dtype(operand)).filter(|dtype| dtype.bytes() == 2)
            }
            ScalarOp::Unary(Unary::Round(dtype)) => Some(dtype),
            _ => None,
        }
    }

    /// Whether the users of node `id` may not need its register.
    fn may_be_elided(&self, id: usize) -> bool {
        let source = self.nest.function.nodes[id].op;
        matches!(source, ScalarOp::Cast | ScalarOp::Iota(_)) || self.get_narrow_dtype(id).is_some()
    }

    fn get_storage_dtype(&self, operand: usize) -> DType {
        self.nest.operands[operand].dtype.expect("only an iota has no dtype")
    }

    fn allocate_register(&mut self, bytes: usize, is_full_tile: bool) -> Register {
        let len =
            self.traversal.outer.tile * if is_full_tile { self.traversal.inner.tile } else { 1 };
        self.code.registers.push(self.code.register_bytes);
        // The padding avoids 4K aliasing between a load and an earlier store.
        self.code.register_bytes += (len * bytes).next_multiple_of(CACHE_LINE) + CACHE_LINE;
        self.code.registers.len() - 1
    }

    fn emit(
        &mut self,
        instruction: Instruction,
        bytes: usize,
        varies: bool,
        pass: &mut Pass,
    ) -> Register {
        let register = self.allocate_register(
            bytes,
            varies || matches!(instruction, Instruction::Broadcast { .. }),
        );
        if varies { &mut pass.per_tile } else { &mut pass.invariant }.push((register, instruction));
        register
    }

    /// Returns the register with a full tile of node `id`.
    fn emit_full_tile(&mut self, id: usize, pass: &mut Pass) -> Register {
        let (from, bytes) = (self.emit_value(id, pass), self.nest.function.nodes[id].dtype.bytes());
        if self.varies[id] {
            return from;
        }
        let broadcast = self.computed[id][1].unwrap_or_else(|| {
            self.emit(Instruction::Broadcast { from, bytes }, bytes, false, pass)
        });
        *self.computed[id][1].insert(broadcast)
    }

    fn emit_value(&mut self, id: usize, pass: &mut Pass) -> Register {
        if let Some(register) = self.computed[id][0] {
            return register;
        }
        let mut register = self.emit_node(id, pass);
        if let Some(narrow) = self.get_narrow_dtype(id) {
            register = self.emit(Instruction::Widen(narrow, register), 4, self.varies[id], pass);
        }
        *self.computed[id][0].insert(register)
    }

    /// Returns the register of node `id`, as a full tile if its user `varies`.
    fn emit_argument(&mut self, id: usize, varies: bool, pass: &mut Pass) -> Register {
        if varies { self.emit_full_tile(id, pass) } else { self.emit_value(id, pass) }
    }

    /// If one argument of binary node `id` can be a broadcast vector, returns a kernel and its
    /// arguments.
    fn select_broadcast_kernel(&self, id: usize) -> Option<(BroadcastKernel, [usize; 2])> {
        let node = &self.nest.function.nodes[id];
        let is_by_row = self.traversal.inner_is_columns;
        let columns = if is_by_row { &self.traversal.inner } else { &self.traversal.outer };
        let has_long_rows = columns.tile >= broadcast::get_min_row_length(is_by_row);
        let kernels = broadcast::select_kernels(node, is_by_row)
            .filter(|_| has_long_rows && self.varies[id])?;
        let vector_index = node.arguments.iter().position(|&argument| !self.varies[argument])?;
        Some((
            kernels[vector_index],
            [node.arguments[1 - vector_index], node.arguments[vector_index]],
        ))
    }

    /// Emits the instruction of node `id`, whose values may be of its [`Self::get_narrow_dtype`].
    fn emit_node(&mut self, id: usize, pass: &mut Pass) -> Register {
        let (nodes, varies) = (&self.nest.function.nodes, self.varies[id]);
        let (node, bytes) = (&nodes[id], nodes[id].dtype.bytes());
        let mut arguments: [usize; 3] = std::array::from_fn(|index| {
            *node.arguments.get(index).or(node.arguments.first()).unwrap_or(&id)
        });
        let first = &nodes[arguments[0]];
        // A condition need not be converted to another type of its size.
        if (node.op, first.op) == (ScalarOp::Select, ScalarOp::Cast)
            && nodes[first.arguments[0]].dtype.bytes() == bytes
            && nodes[first.arguments[0]].is_flag()
        {
            arguments[0] = first.arguments[0];
        }
        let mut apply = |this: &mut Self, kernel| {
            Instruction::Apply(
                kernel,
                arguments.map(|id| this.emit_argument(id, varies, pass)),
                [bytes, first.dtype.bytes()],
            )
        };
        let instruction = match node.op {
            ScalarOp::Load(operand, component) => {
                Instruction::Load { operand, dtype: self.get_storage_dtype(operand), component }
            }
            ScalarOp::Gather(operand, component) => {
                let is_by_row = self.traversal.inner_is_columns && !self.varies[arguments[0]];
                let offsets = self.emit_argument(arguments[0], varies && !is_by_row, pass);
                Instruction::Gather {
                    operand,
                    dtype: self.get_storage_dtype(operand),
                    component,
                    offsets,
                    is_by_row,
                }
            }
            ScalarOp::Iota(operand) => Instruction::Iota { operand, bytes },
            ScalarOp::Scalar(index) => Instruction::Scalar { index, bytes },
            ScalarOp::Literal(bits) => Instruction::Literal { bits, bytes },
            ScalarOp::Unary(Unary::Round(dtype)) => {
                Instruction::Narrow(dtype, self.emit_value(arguments[0], pass))
            }
            ScalarOp::Unary(function) => apply(
                self,
                kernels::select_unary(function, node.dtype)
                    .expect("the function is not a rounding"),
            ),
            ScalarOp::Binary(function) => match self.select_broadcast_kernel(id) {
                Some((kernel, arguments)) => Instruction::ApplyBroadcast(
                    kernel,
                    arguments.map(|id| self.emit_value(id, pass)),
                    bytes,
                ),
                None => apply(self, kernels::select_binary(function, node.dtype)),
            },
            ScalarOp::Select => apply(self, kernels::select_conditional(bytes)),
            ScalarOp::Cast => match (first.op, node.dtype) {
                (ScalarOp::Iota(operand), DType::I32) => Instruction::Iota { operand, bytes },
                _ => apply(self, kernels::select_cast(first.dtype, node.dtype)),
            },
            ScalarOp::Reduce(_) => unreachable!("an earlier pass has computed the reduction"),
        };
        self.emit(instruction, self.get_narrow_dtype(id).map_or(bytes, DType::bytes), varies, pass)
    }
}
