//! Decomposing a convolution into contractions.
//!
//! A convolution without padding is a contraction whose input has overlapping strides. Padding is
//! one copy of the input into a buffer of zeros, which may also transpose it for the product.

use std::iter::repeat_n;

use einsmith_ir::contraction::{
    Axis, Contraction, InputAttributes, MAX_ALIGNMENT, OutputAttributes,
};
use einsmith_ir::convolution::{ConvolutionDescriptor, Dimension, Pass, W};
use einsmith_ir::cost::{Accuracy, CostModel};
use einsmith_ir::layout::{Layout, PerAxis};
use einsmith_ir::program::{BufferSlice, Instruction, Program, ScalarOperand};
use einsmith_ir::{DType, Result};
use itertools::{Itertools, iproduct};
use smallvec::SmallVec;

use crate::fuse::loops::build_narrowing_instruction;
use crate::tensor_ref::TensorRef;

/// A tensor's axes, once its channels are split into groups. The weights' outer axis is their
/// output channel, and that of the others is the batch.
const OUTER: usize = 0;
const GROUP: usize = 1;
const CHANNEL: usize = 2;
const SPATIAL: usize = 3;

/// Padded channels are a multiple of this, which aligns most loads for little more arithmetic.
const CHANNEL_UNIT: usize = 4;

const FACTORS: [ScalarOperand; 2] = ScalarOperand::INHERITED_FACTORS;

/// Which axis of a copy is contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Innermost {
    Spatial,
    Channel,
}

/// Which operands of a pass are copied first, and the layouts of the copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Strategy {
    copies: [Option<Innermost>; 2],
    /// Whether both copies get channels of zeros, up to a multiple of [`CHANNEL_UNIT`].
    pads_channels: bool,
}

fn find_innermost(tensor: &TensorRef) -> Innermost {
    let axes = tensor.layout.axes().enumerate().filter(|(_, (extent, _))| *extent > 1);
    match axes.min_by_key(|(_, (_, stride))| stride.unsigned_abs()) {
        Some((GROUP | CHANNEL, _)) => Innermost::Channel,
        _ => Innermost::Spatial,
    }
}

/// Along one dimension of an input gradient, the phases that have the same number of taps.
///
/// With a stride, an input is read by only every few taps, and its phase is the first of them. So each
/// phase is a convolution of stride 1, and no arithmetic is spent on zeros between outputs.
#[derive(Clone, Copy)]
struct Phases {
    first: usize,
    count: usize,
    taps: usize,
    /// The number of inputs of each phase, and the output that the first one's first tap writes.
    len: usize,
    start: usize,
}

/// The distance between one input's taps, and between the outputs that they read.
fn compute_periods(dimension: &Dimension) -> (usize, usize) {
    let (mut divisor, mut remainder) = (dimension.stride, dimension.dilation);
    while remainder > 0 {
        (divisor, remainder) = (remainder, divisor % remainder);
    }
    (dimension.stride / divisor, dimension.dilation / divisor)
}

/// With a stride, phases cover the padded input. Without one, they cover the input alone.
fn list_phases(dimension: &Dimension) -> SmallVec<Phases, 2> {
    let (period, shift) = compute_periods(dimension);
    let taps = dimension.kernel.div_ceil(period);
    let long_count = dimension.kernel - (taps - 1) * period;
    let kinds = [(0, long_count, taps), (long_count, period - long_count, taps - 1)].into_iter();
    let describe = |(first, count, taps)| match dimension.stride {
        1 => Phases { first, count, taps, len: dimension.input, start: dimension.padding },
        _ => Phases { first, count, taps, len: dimension.output + (taps - 1) * shift, start: 0 },
    };
    kinds.filter(|&(_, count, taps)| count > 0 && taps > 0).map(describe).collect()
}

/// The zeros that `pass` reads on each side of its first operand.
fn compute_padding(dimension: &Dimension, pass: Pass) -> usize {
    if pass != Pass::InputGradient {
        return dimension.padding;
    }
    let Phases { taps, start, .. } = list_phases(dimension)[0];
    ((taps - 1) * compute_periods(dimension).1).saturating_sub(start)
}

/// The candidate decompositions. The first copies the fewest bytes.
///
/// One whose copies exceed the limits on a tensor is omitted.
pub(crate) fn decompose_convolution(
    convolution: &ConvolutionDescriptor,
    model: &dyn CostModel,
) -> Vec<Program> {
    let strategies = list_strategies(convolution).into_iter();
    strategies
        .filter_map(|strategy| build_program(convolution, strategy, Some(model)).ok())
        .collect()
}

/// The contractions that compute `convolution`, without any copies.
pub fn list_convolution_products(convolution: &ConvolutionDescriptor) -> Vec<Contraction> {
    let program =
        build_program(convolution, list_strategies(convolution)[0], None).unwrap_or_default();
    let ops = program.instructions.iter().filter_map(|instruction| instruction.op.as_fused());
    ops.filter_map(|op| op.match_contraction()).filter(|each| each.b.is_some()).collect()
}

fn list_strategies(convolution: &ConvolutionDescriptor) -> Vec<Strategy> {
    let ConvolutionDescriptor { pass, dimensions, axes, .. } = convolution;
    let operands = [0, 1].map(|index| locate_operand(convolution, index));
    let innermost = operands.each_ref().map(find_innermost);
    // A product can start within a copy, but only at the first element of an operand.
    let is_gradient = *pass == Pass::InputGradient;
    let must_copy = [
        dimensions.iter().any(|d| d.padding + compute_padding(d, *pass) > 0),
        is_gradient && dimensions.iter().any(|d| list_phases(d).len() > 1),
    ];
    let list_options = |operand: usize| {
        let minimal = must_copy[operand].then_some(innermost[operand]);
        let is_channels_last =
            innermost[operand] == Innermost::Channel && !(is_gradient && operand == 1);
        let has_channels = axes[pass.roles()[operand]][1].0 > 1;
        let transposed = match (is_channels_last, has_channels) {
            (false, true) => Some(Innermost::Channel),
            (true, _) if must_copy[0] && operand == 0 => Some(Innermost::Spatial),
            _ => minimal,
        };
        [minimal, transposed].into_iter().dedup()
    };
    let pairs = iproduct!(list_options(0), list_options(1).collect_vec());
    let mut strategies =
        pairs.map(|(a, b)| Strategy { copies: [a, b], pads_channels: false }).collect_vec();
    let channels = operands[0].layout.shape[CHANNEL];
    if *pass != Pass::WeightGradient && channels > 1 && !channels.is_multiple_of(CHANNEL_UNIT) {
        strategies.push(Strategy { copies: [Some(Innermost::Channel); 2], pads_channels: true });
    }
    strategies
}

/// Without a `model`, each padded buffer is cleared in full.
fn build_program(
    convolution: &ConvolutionDescriptor,
    strategy: Strategy,
    model: Option<&dyn CostModel>,
) -> Result<Program> {
    let mut builder = ProgramBuilder { convolution, model, program: Program::default() };
    let [first, second] = [0, 1].map(|operand| builder.append_operand_copy(operand, strategy));
    let (operands, result) = ([first?, second?], locate_operand(convolution, 2));
    match convolution.pass {
        Pass::InputGradient => builder.append_input_gradient(&operands, &result)?,
        _ => builder.append_windowed_product(&operands, &result),
    }
    Ok(builder.program)
}

/// One of the two operands, or the result, in the caller's buffer and with its groups as an axis.
fn locate_operand(convolution: &ConvolutionDescriptor, index: usize) -> TensorRef {
    let ConvolutionDescriptor { dtype, pass, groups, .. } = *convolution;
    let role = pass.roles()[index];
    let mut axes = convolution.axes[role].clone();
    let channels = &mut axes[usize::from(role != W)];
    channels.0 /= groups;
    let group = (groups, if groups > 1 { channels.1 * channels.0 as isize } else { 0 });
    axes.insert(GROUP, group);
    if role == W && pass == Pass::InputGradient {
        // The channel is always the axis that is summed.
        axes.swap(OUTER, CHANNEL);
    }
    let (shape, strides) = axes.into_iter().unzip();
    let (buffer, load) = match convolution.loads.get(index) {
        Some(&load) => (BufferSlice::Parameter(index), load),
        None => (
            BufferSlice::Output,
            InputAttributes { alignment: convolution.store.alignment, conjugate: false },
        ),
    };
    TensorRef { buffer, dtype, layout: Layout { shape, strides, offset: 0 }, load }
}

/// `tensor` from further along some axes. Only a temporary can have an offset.
fn advance_tensor(
    tensor: &TensorRef,
    steps: impl IntoIterator<Item = (usize, usize)>,
) -> TensorRef {
    let elements: isize =
        steps.into_iter().map(|(axis, count)| tensor.layout.strides[axis] * count as isize).sum();
    let BufferSlice::Temporary { index, offset } = tensor.buffer else {
        assert_eq!(elements, 0, "every strategy copies an operand that is read from an offset");
        return tensor.clone();
    };
    let offset = offset.wrapping_add_signed(elements * tensor.dtype.bytes() as isize);
    let load = InputAttributes {
        alignment: 1 << (offset | MAX_ALIGNMENT).trailing_zeros(),
        conjugate: false,
    };
    TensorRef { buffer: BufferSlice::Temporary { index, offset }, load, ..tensor.clone() }
}

/// One instruction for each padded axis, which clears both of its sides.
fn clear_padding(padded: &TensorRef, padding: &[usize]) -> Vec<Instruction> {
    let clear_sides = |(axis, &width): (usize, &usize)| {
        let mut sides = padded.clone();
        let Layout { shape, strides, .. } = &mut sides.layout;
        strides.push(strides[axis] * (shape[axis] - width) as isize);
        shape.push(2);
        shape[axis] = width;
        sides.fill_with_zeros(OutputAttributes::ALIGNED, FACTORS)
    };
    padding.iter().enumerate().filter(|(_, width)| **width > 0).map(clear_sides).collect()
}

struct ProgramBuilder<'a> {
    convolution: &'a ConvolutionDescriptor,
    model: Option<&'a dyn CostModel>,
    program: Program,
}

impl ProgramBuilder<'_> {
    /// Returns where the products read an operand. Windows start in its padding, and phases after it.
    fn append_operand_copy(&mut self, index: usize, strategy: Strategy) -> Result<TensorRef> {
        let ConvolutionDescriptor { pass, dimensions, dtype, .. } = self.convolution;
        let source = locate_operand(self.convolution, index);
        let Some(innermost) = strategy.copies[index] else { return Ok(source) };
        let mut padding = PerAxis::from_iter(repeat_n(0, SPATIAL));
        padding.extend(
            dimensions.iter().map(|d| if index == 0 { compute_padding(d, *pass) } else { 0 }),
        );
        let extents = source.layout.shape.iter().zip(&padding);
        let mut shape: PerAxis<_> = extents.map(|(extent, width)| extent + 2 * width).collect();
        if strategy.pads_channels {
            shape[CHANNEL] = shape[CHANNEL].next_multiple_of(CHANNEL_UNIT);
        }
        let padded = self.allocate_tensor(*dtype, &shape, innermost)?;
        if shape != source.layout.shape {
            let mut clearing = vec![padded.fill_with_zeros(OutputAttributes::ALIGNED, FACTORS)];
            if let Some(model) = self.model.filter(|_| !strategy.pads_channels) {
                let estimate = |instructions: &[Instruction]| -> f64 {
                    let ops =
                        instructions.iter().filter_map(|instruction| instruction.op.as_fused());
                    ops.filter_map(|op| {
                        model.estimate_seconds(op, Accuracy::Heuristic, f64::INFINITY)
                    })
                    .sum()
                };
                let sides = clear_padding(&padded, &padding);
                if estimate(&sides) < estimate(&clearing) {
                    clearing = sides;
                }
            }
            self.program.instructions.extend(clearing);
        }
        let interior = advance_tensor(&padded, padding.into_iter().enumerate());
        self.program.instructions.push(source.copy_to(
            &interior,
            OutputAttributes::ALIGNED,
            FACTORS,
        ));
        Ok(if *pass == Pass::InputGradient { interior } else { padded })
    }

    /// The forward pass or the weight gradient, which are one loop nest.
    fn append_windowed_product(&mut self, [first, second]: &[TensorRef; 2], result: &TensorRef) {
        let ConvolutionDescriptor { pass, dimensions, store, .. } = self.convolution;
        let [x, w, y] = match pass {
            Pass::Forward => [first, second, result],
            _ => [first, result, second],
        }
        .map(|tensor| &tensor.layout);
        let mut axes = list_channel_axes([x, w, y], [CHANNEL, OUTER]);
        for (d, axis) in dimensions.iter().zip(SPATIAL..) {
            let [x, w, y] = [x, w, y].map(|layout| layout.strides[axis]);
            axes.push((d.output, [x * d.stride as isize, 0, y]));
            axes.push((d.kernel, [x * d.dilation as isize, w, 0]));
        }
        self.append_product(axes, [first, second, result], *store);
    }

    /// With a stride, the products fill a padded input, whose interior is then copied out.
    fn append_input_gradient(&mut self, [y, w]: &[TensorRef; 2], result: &TensorRef) -> Result<()> {
        let ConvolutionDescriptor { dimensions, store, dtype, .. } = self.convolution;
        let is_strided = dimensions.iter().any(|d| d.stride > 1);
        let padding = dimensions.iter().map(|d| if d.stride > 1 { d.padding } else { 0 });
        let padding = (SPATIAL..).zip(padding).collect_vec();
        // The copy must not round again what it scales or accumulates.
        let is_widened = (store.scale || store.accumulate) && dtype.accumulator() != *dtype;
        let (mut x, mut product_store) = (result.clone(), *store);
        if is_strided {
            padding.iter().for_each(|&(axis, width)| x.layout.shape[axis] += 2 * width);
            let padded_dtype = if is_widened { dtype.accumulator() } else { *dtype };
            x = self.allocate_tensor(padded_dtype, &x.layout.shape, find_innermost(result))?;
            product_store = OutputAttributes { is_widened, ..store.for_temporary() };
            let written =
                dimensions.iter().map(|d| list_phases(d).iter().map(|p| p.count * p.len).sum());
            if x.layout.shape[SPATIAL..] != written.collect::<Vec<usize>>() {
                self.program
                    .instructions
                    .push(x.fill_with_zeros(OutputAttributes::ALIGNED, FACTORS));
            }
        }
        for phases in dimensions.iter().map(list_phases).multi_cartesian_product() {
            let layouts = [&x, w, y].map(|tensor| &tensor.layout);
            let mut axes = list_channel_axes(layouts, [OUTER, CHANNEL]);
            let spatial = || (SPATIAL..).zip(dimensions.iter().zip(&phases));
            for (axis, (d, phases)) in spatial() {
                let [x, w, y] = layouts.map(|layout| layout.strides[axis]);
                let (period, shift) = compute_periods(d);
                axes.push((phases.len, [x * d.stride as isize, 0, y]));
                axes.push((phases.count, [x * d.dilation as isize, w, 0]));
                if phases.taps > 1 {
                    axes.push((phases.taps, [0, w * period as isize, -y * shift as isize]));
                }
            }
            let y = advance_tensor(y, spatial().map(|(axis, (_, phases))| (axis, phases.start)));
            let w = advance_tensor(w, spatial().map(|(axis, (_, phases))| (axis, phases.first)));
            let x =
                advance_tensor(&x, spatial().map(|(axis, (d, p))| (axis, p.first * d.dilation)));
            self.append_product(axes, [&y, &w, &x], product_store);
        }
        if is_strided {
            let mut interior = advance_tensor(&x, padding);
            interior.layout.shape.clone_from(&result.layout.shape);
            self.program.instructions.extend(match is_widened {
                true => build_narrowing_instruction(&interior, result, *store, FACTORS),
                false => Some(interior.copy_to(result, *store, FACTORS)),
            });
        }
        Ok(())
    }

    /// `axes` have the strides of X, W and Y, and `tensors` are the operands and the result.
    fn append_product(
        &mut self,
        axes: Vec<(usize, [isize; 3])>,
        tensors: [&TensorRef; 3],
        store: OutputAttributes,
    ) {
        let (roles, [a, b, c]) = (self.convolution.pass.roles(), tensors.map(|tensor| tensor.load));
        let axes = axes
            .into_iter()
            .map(|(extent, by_role)| Axis { extent, strides: roles.map(|role| by_role[role]) });
        let store = OutputAttributes { alignment: c.alignment, ..store };
        let contraction = Contraction::new(self.convolution.dtype, axes, a, Some(b), store);
        self.program.instructions.push(Instruction::new(
            &contraction,
            tensors.map(|tensor| tensor.buffer),
            FACTORS,
        ));
    }

    fn allocate_tensor(
        &mut self,
        dtype: DType,
        shape: &[usize],
        innermost: Innermost,
    ) -> Result<TensorRef> {
        let mut tensor = TensorRef::allocate(&mut self.program, dtype, shape)?;
        let mut order: PerAxis<usize> = (0..shape.len()).collect();
        if innermost == Innermost::Channel {
            order[GROUP..].rotate_left(SPATIAL - GROUP);
        }
        let mut stride = 1;
        for axis in order.into_iter().rev() {
            tensor.layout.strides[axis] = stride;
            stride *= shape[axis] as isize;
        }
        Ok(tensor)
    }
}

/// The batch, group and channel axes, each with its extent and its strides in X, W and Y.
///
/// `weight_axes` are the axes of W that hold the channels of X and of Y.
fn list_channel_axes([x, w, y]: [&Layout; 3], weight_axes: [usize; 2]) -> Vec<(usize, [isize; 3])> {
    vec![
        (x.shape[OUTER], [x.strides[OUTER], 0, y.strides[OUTER]]),
        (x.shape[GROUP], [x, w, y].map(|layout| layout.strides[GROUP])),
        (x.shape[CHANNEL], [x.strides[CHANNEL], w.strides[weight_axes[0]], 0]),
        (y.shape[CHANNEL], [0, w.strides[weight_axes[1]], y.strides[CHANNEL]]),
    ]
}
