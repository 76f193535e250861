//! From an einsum with a path to instructions, in a loop over slices if the path has any.

use std::sync::Arc;

use einsmith_ir::contraction::{InputAttributes, OutputAttributes};
use einsmith_ir::cost::CostModel;
use einsmith_ir::fused_op::Label;
use einsmith_ir::layout::{Layout, PerAxis};
use einsmith_ir::network::{ContractionPath, Network, Pairs, SlicedLabel};
use einsmith_ir::program::{
    BufferSlice, Instruction, Operation, Program, ScalarOperand, SliceDimension, SliceLoop,
};
use einsmith_ir::{Result, Scalar};
use itertools::Itertools;

use crate::fuse::contractions::{FusionPlan, FusionProblem};
use crate::fuse::loops::build_narrowing_instruction;
use crate::layout::assign_layouts;
use crate::path::{HoistedNetwork, Subnetwork, hoist_constants};
use crate::tensor_ref::TensorRef;
use crate::tree::build_tree;

/// What lowering needs to know about the device.
pub struct LoweringContext<'a> {
    /// The device's cost model.
    pub model: &'a dyn CostModel,
    /// Returns the fusion of an einsum with several stages, from a cache or from a search.
    pub plan_fusion: &'a dyn Fn(&FusionProblem<'_>) -> FusionPlan,
}

/// An einsum with no empty tensor, and the locations of its tensors.
#[derive(Clone, Copy)]
pub(crate) struct EinsumProblem<'a> {
    pub network: &'a Network,
    pub path: &'a ContractionPath,
    pub inputs: &'a [&'a TensorRef],
    pub output: &'a TensorRef,
    pub store: OutputAttributes,
    pub factors: [ScalarOperand; 2],
}

impl LoweringContext<'_> {
    /// Appends the instructions of `problem`. Returns its order of contraction if fusion changes it.
    pub(crate) fn append_einsum(
        &self,
        program: &mut Program,
        problem: &EinsumProblem<'_>,
    ) -> Result<Option<Pairs>> {
        let EinsumProblem { network, path, inputs, output, store, factors } = *problem;
        if !path.slices.is_empty() {
            return self.append_sliced_einsum(program, problem).map(|()| None);
        }
        let mut tree = build_tree(network, &path.pairs, inputs, output, store)?;
        assign_layouts(&mut tree, self.model);
        let fusion = FusionProblem { tree: &tree, is_path_fixed: path.is_fixed };
        let plan = if tree.stage_ids().len() > 1 {
            (self.plan_fusion)(&fusion)
        } else {
            FusionPlan::default()
        };
        let buffers = inputs.iter().map(|input| input.buffer).collect();
        fusion.append_instructions(
            &plan,
            self.model,
            program,
            (buffers, output.buffer),
            factors,
        )?;
        Ok(plan.pairs)
    }

    fn append_sliced_einsum(
        &self,
        program: &mut Program,
        problem: &EinsumProblem<'_>,
    ) -> Result<()> {
        let EinsumProblem { network, path, output, store, factors, .. } = *problem;
        let (summed, parallel): (Vec<_>, Vec<_>) =
            path.slices.iter().partition(|slice| !network.output.contains(&slice.label));
        let accumulator = output.dtype.accumulator();
        if summed.is_empty() {
            return self.append_loop(program, problem, &parallel, &[]);
        }
        if accumulator == output.dtype {
            program
                .instructions
                .push(output.fill_with_zeros(OutputAttributes { scale: false, ..store }, factors));
            let factors = [factors[0], ScalarOperand::Constant(Scalar::one(accumulator))];
            let problem = EinsumProblem {
                store: OutputAttributes { accumulate: true, ..store },
                factors,
                ..*problem
            };
            return self.append_loop(program, &problem, &[summed, parallel].concat(), &[]);
        }
        // The slices of a 16-bit sum are added in f32, for one block of the output at a time.
        if !parallel.is_empty() {
            return self.append_loop(program, problem, &parallel, &summed);
        }
        let sums = TensorRef::allocate(program, accumulator, &output.layout.shape)?;
        let widened = OutputAttributes { is_widened: true, ..store.for_temporary() };
        self.append_sliced_einsum(
            program,
            &EinsumProblem { output: &sums, store: widened, ..*problem },
        )?;
        program.instructions.extend(build_narrowing_instruction(&sums, output, store, factors));
        Ok(())
    }

    /// Appends the contractions that no slice changes, and then the loop over `slices`, which are
    /// listed innermost first. Each body is sliced again, by `inner_slices`.
    fn append_loop(
        &self,
        program: &mut Program,
        problem: &EinsumProblem<'_>,
        slices: &[SlicedLabel],
        inner_slices: &[SlicedLabel],
    ) -> Result<()> {
        let (Subnetwork { network, pairs, .. }, inputs) =
            self.append_invariants(program, problem)?;
        let operands =
            || network.inputs.iter().zip(&inputs).chain([(&network.output, problem.output)]);

        let (mut body_networks, mut dimensions) =
            (vec![network.restrict_to_slice(slices)], Vec::new());
        for &SlicedLabel { label, block } in slices {
            let extent = network.sizes[label];
            let remainder_bit = if extent.is_multiple_of(block) { 0 } else { body_networks.len() };
            body_networks.extend_from_within(..remainder_bit);
            body_networks
                .iter_mut()
                .rev()
                .take(remainder_bit)
                .for_each(|body| body.sizes[label] = extent % block);
            let byte_strides = operands().map(|(labels, tensor)| {
                let axes =
                    labels.iter().zip(&tensor.layout.strides).filter(|axis| *axis.0 == label);
                axes.map(|axis| axis.1).sum::<isize>() * (block * tensor.dtype.bytes()) as isize
            });
            let block_count = extent.div_ceil(block) as u64;
            dimensions.push(SliceDimension {
                block_count,
                remainder_bit,
                byte_strides: byte_strides.collect(),
            });
        }

        let path = &ContractionPath { pairs, slices: inner_slices.into(), is_fixed: true };
        let bodies = body_networks.iter().map(|network| {
            let select_block = |(index, (labels, tensor)): (usize, (&Vec<Label>, &TensorRef))| {
                let strides =
                    dimensions.iter().map(|dimension| dimension.byte_strides[index].unsigned_abs());
                let alignment = 1
                    << strides
                        .fold(tensor.load.alignment, |all, stride| all | stride)
                        .trailing_zeros();
                TensorRef {
                    buffer: if index < inputs.len() {
                        BufferSlice::Parameter(index)
                    } else {
                        BufferSlice::Output
                    },
                    dtype: tensor.dtype,
                    layout: Layout { shape: network.get_shape(labels), ..tensor.layout.clone() },
                    load: InputAttributes { alignment, ..tensor.load },
                }
            };
            let blocks = operands().enumerate().map(select_block).collect_vec();
            let (output, inputs) =
                (&blocks[inputs.len()], &blocks[..inputs.len()].iter().collect_vec());
            let store = OutputAttributes { alignment: output.load.alignment, ..problem.store };
            let mut body = Program::with_output(output.dtype, output.layout.axes(), store);
            self.append_einsum(
                &mut body,
                &EinsumProblem { network, path, inputs, output, store, ..*problem },
            )?;
            Ok(body)
        });
        let bodies = bodies.collect::<Result<_>>()?;
        let slice_loop = SliceLoop { input_count: inputs.len(), dimensions, bodies };
        tracing::info!(slices = slice_loop.slice_count(), "slicing a contraction");
        let (op, buffers) =
            (Operation::Loop(Arc::new(slice_loop)), operands().map(|(_, tensor)| tensor.buffer));
        program.instructions.push(Instruction::new(op, buffers, ScalarOperand::UNUSED_FACTORS));
        Ok(())
    }

    /// Appends the contractions of operands with no sliced label. Returns the remaining network, and
    /// its inputs.
    fn append_invariants(
        &self,
        program: &mut Program,
        problem: &EinsumProblem<'_>,
    ) -> Result<(Subnetwork, Vec<TensorRef>)> {
        let EinsumProblem { network, path, inputs, .. } = *problem;
        let is_invariant =
            |labels: &Vec<Label>| path.slices.iter().all(|slice| !labels.contains(&slice.label));
        let is_invariant = network.inputs.iter().map(is_invariant).collect_vec();
        let HoistedNetwork { hoisted, mut remainder } =
            hoist_constants(network, &is_invariant, Some(&path.pairs));
        let mut tensors =
            remainder.operands.iter().map(|&index| inputs[index].clone()).collect_vec();
        for Subnetwork { network: part, pairs, operands } in hoisted {
            if let [index] = operands[..] {
                remainder.network.inputs[tensors.len()].clone_from(&network.inputs[index]);
                tensors.push(inputs[index].clone());
                continue;
            }
            let output = TensorRef::allocate(
                program,
                inputs[0].dtype,
                &part.get_shape::<PerAxis<_>>(&part.output),
            )?;
            let problem = EinsumProblem {
                network: &part,
                path: &ContractionPath { pairs, slices: Vec::new(), is_fixed: true },
                inputs: &operands.iter().map(|&index| inputs[index]).collect_vec(),
                output: &output,
                store: problem.store.for_temporary(),
                factors: ScalarOperand::UNUSED_FACTORS,
            };
            self.append_einsum(program, &problem)?;
            tensors.push(output);
        }
        Ok((remainder, tensors))
    }
}
