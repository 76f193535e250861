//! Contraction in double precision on the host. It shares no code with the planner's ops or with
//! any backend.

use std::ops::Range;

use einsmith_core::{C64, Network};
use itertools::Itertools;
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2, LinalgScalar};
use rayon::prelude::*;

use crate::inputs::HostOperand;

/// The outputs, and the terms of each, that one task takes.
const BLOCK_SIZE: usize = 1024;
/// From this M, N and K on, copying a pair into matrices is profitable.
const MIN_MATRIX_EXTENT: usize = 8;
const MATRIX_ROWS_PER_TASK: usize = 128;

/// `f64`, or its complex counterpart.
pub trait DoubleElement: LinalgScalar + Send + Sync + Into<C64> {
    fn from_complex(value: C64) -> Self;
}

impl DoubleElement for f64 {
    fn from_complex(value: C64) -> Self {
        value.re
    }
}

impl DoubleElement for C64 {
    fn from_complex(value: C64) -> Self {
        value
    }
}

/// The indices of one label that are evaluated: `start`, `start + stride` and so on.
#[derive(Clone, Copy, Debug)]
pub struct StridedRange {
    pub start: usize,
    pub stride: usize,
    pub count: usize,
}

/// One op of a path.
struct Op {
    /// Inputs are numbered first, then each result as it is made.
    sources: Vec<usize>,
    parallel: Vec<usize>,
    reduction: Vec<usize>,
}

/// The ops of a valid `path`. A single operand has one op too.
fn build_ops(network: &Network, path: &[(usize, usize)]) -> Vec<Op> {
    let distinct = |labels: &Vec<usize>| labels.iter().copied().unique().collect_vec();
    let mut live = network.inputs().iter().map(distinct).enumerate().collect_vec();
    let mut incidence_counts =
        live.iter().flat_map(|(_, l)| l).chain(network.output()).copied().counts();
    let path_indices = path.iter().map(|&(i, j)| vec![i.max(j), i.min(j)]);
    let path_indices = path_indices.chain(path.is_empty().then(|| vec![0]));
    let op = |(id, path_indices): (usize, Vec<usize>)| {
        let (sources, labels): (_, Vec<_>) =
            path_indices.into_iter().map(|i| live.remove(i)).unzip();
        labels.iter().flatten().for_each(|&label| *incidence_counts.entry(label).or_default() -= 1);
        let labels = labels.into_iter().flatten().unique();
        let (parallel, reduction): (Vec<_>, _) =
            labels.partition(|label| incidence_counts[label] > 0);
        parallel.iter().for_each(|&label| *incidence_counts.entry(label).or_default() += 1);
        live.push((id, parallel.clone()));
        Op { sources, parallel, reduction }
    };
    (network.inputs().len()..).zip(path_indices).map(op).collect()
}

/// The cost of a network along a path.
pub struct Cost {
    pub multiply_adds: f64,
    pub largest_tensor: f64,
    /// The maximum number of terms in one op's sums.
    pub longest_sum: f64,
}

impl Cost {
    pub fn of(network: &Network, path: &[(usize, usize)]) -> Self {
        let size =
            |labels: &Vec<usize>| labels.iter().map(|&l| network.sizes()[l] as f64).product();
        let ops = build_ops(network, path);
        let tensors = network.inputs().iter().chain(ops.iter().map(|op| &op.parallel));
        Self {
            multiply_adds: ops
                .iter()
                .map(|s| -> f64 { size(&s.parallel) * size(&s.reduction) })
                .sum(),
            largest_tensor: tensors.map(size).fold(0.0, f64::max),
            longest_sum: ops.iter().map(|op| size(&op.reduction)).fold(0.0, f64::max),
        }
    }
}

enum Values<'a, W> {
    Input { operand: &'a HostOperand, start: usize },
    Computed(Vec<W>),
}

/// Values, and the stride of each label through them.
struct Strided<'a, W> {
    values: Values<'a, W>,
    axes: Vec<(usize, usize)>,
}

impl<W: DoubleElement> Strided<'_, W> {
    #[inline]
    fn get(&self, offset: usize) -> W {
        match &self.values {
            Values::Input { operand, start } => W::from_complex(operand.get(start + offset)),
            Values::Computed(values) => values[offset],
        }
    }

    /// A label that is repeated traverses a diagonal, and one that is absent has stride 0.
    fn stride(&self, label: usize) -> usize {
        self.axes.iter().filter(|axis| axis.0 == label).map(|axis| axis.1).sum()
    }
}

fn compute_row_major_axes(labels: &[usize], sizes: &[usize]) -> Vec<(usize, usize)> {
    let mut next = 1;
    let axis = |&label: &usize| {
        let stride = next;
        next *= sizes[label];
        (label, stride)
    };
    labels.iter().rev().map(axis).collect()
}

/// The outputs at the indices that `ranges[label]` names, in row-major order.
///
/// Only output labels may have a partial range, `path` is valid, and no label is empty.
pub fn contract<W: DoubleElement>(
    network: &Network,
    path: &[(usize, usize)],
    operands: &[HostOperand],
    ranges: &[StridedRange],
) -> Vec<C64> {
    let counts = ranges.iter().map(|indices| indices.count).collect_vec();
    let inputs = network.inputs().iter().zip(operands).map(|(labels, operand)| {
        let axes = compute_row_major_axes(labels, network.sizes());
        let start = axes.iter().map(|&(label, stride)| ranges[label].start * stride).sum();
        let axes =
            axes.iter().map(|&(label, stride)| (label, ranges[label].stride * stride)).collect();
        Some(Strided::<W> { values: Values::Input { operand, start }, axes })
    });
    let mut tensors = inputs.collect_vec();
    for Op { sources, mut parallel, mut reduction } in build_ops(network, path) {
        let sources = sources.iter().filter_map(|&id| tensors[id].take()).collect_vec();
        let size =
            |source: &&Strided<W>| source.axes.iter().map(|a| counts[a.0]).product::<usize>();
        // Loops that follow the larger source stay in cache.
        if let Some(larger) = sources.iter().max_by_key(size) {
            for labels in [&mut parallel, &mut reduction] {
                labels.sort_by_key(|&label| std::cmp::Reverse(larger.stride(label)));
            }
        }
        let values = multiply_matrices(&sources, &mut parallel, &reduction, &counts)
            .unwrap_or_else(|| sum_products(&sources, &parallel, &reduction, &counts));
        let axes = compute_row_major_axes(&parallel, &counts);
        tensors.push(Some(Strided { values: Values::Computed(values), axes }));
    }
    let result = tensors.into_iter().flatten().collect_vec();
    sum_products(&result, network.output(), &[], &counts).into_iter().map(Into::into).collect()
}

/// A nest of loops, innermost first: each one's extent, and its stride in up to two sources.
struct Loops(Vec<(usize, [usize; 2])>);

impl Loops {
    fn new<W: DoubleElement>(sources: &[Strided<W>], labels: &[usize], counts: &[usize]) -> Self {
        let strides = |label| [0, 1].map(|i| sources.get(i).map_or(0, |s| s.stride(label)));
        let labels = labels.iter().rev().filter(|&&label| counts[label] > 1);
        Self(labels.map(|&label| (counts[label], strides(label))).collect())
    }

    fn len(&self) -> usize {
        self.0.iter().map(|&(extent, _)| extent).product()
    }

    /// The offsets of the given iterations.
    fn compute_offsets(&self, iterations: Range<usize>) -> Vec<[usize; 2]> {
        let (mut rest, mut offsets) = (iterations.start, [0; 2]);
        let mut take_coordinate = |&(extent, strides): &(usize, [usize; 2])| {
            let index = rest % extent;
            rest /= extent;
            offsets = [offsets[0] + index * strides[0], offsets[1] + index * strides[1]];
            index
        };
        let mut indices = self.0.iter().map(&mut take_coordinate).collect_vec();
        let advance = |_| {
            let current = offsets;
            for (index, &(extent, strides)) in indices.iter_mut().zip(&self.0) {
                *index += 1;
                offsets = [offsets[0] + strides[0], offsets[1] + strides[1]];
                if *index < extent {
                    break;
                }
                *index = 0;
                offsets = [offsets[0] - extent * strides[0], offsets[1] - extent * strides[1]];
            }
            current
        };
        iterations.map(advance).collect()
    }
}

/// The sum over `reduction` of one source, or of the product of two, row-major in `parallel`.
fn sum_products<W: DoubleElement>(
    sources: &[Strided<W>],
    parallel: &[usize],
    reduction: &[usize],
    counts: &[usize],
) -> Vec<W> {
    let [parallel, reduction] =
        [parallel, reduction].map(|labels| Loops::new(sources, labels, counts));
    let mut result = vec![W::zero(); parallel.len()];
    result.par_chunks_mut(BLOCK_SIZE).enumerate().for_each(|(chunk, result)| {
        let outputs =
            parallel.compute_offsets(chunk * BLOCK_SIZE..chunk * BLOCK_SIZE + result.len());
        let partial_sums = |first: usize| {
            let terms = reduction.compute_offsets(first..reduction.len().min(first + BLOCK_SIZE));
            let sum = |&[a, b]: &[usize; 2]| match sources {
                [x, y] => {
                    terms.iter().fold(W::zero(), |s, t| s + x.get(a + t[0]) * y.get(b + t[1]))
                }
                _ => terms.iter().fold(W::zero(), |s, t| s + sources[0].get(a + t[0])),
            };
            outputs.iter().map(sum).collect_vec()
        };
        let add = |a: Vec<W>, b: Vec<W>| a.into_iter().zip(b).map(|(a, b)| a + b).collect();
        let sums = (0..reduction.len()).into_par_iter().step_by(BLOCK_SIZE).map(partial_sums);
        result.copy_from_slice(&sums.reduce_with(add).unwrap_or_default());
    });
    result
}

/// As [`sum_products`], if the op is a batch of large matrix products. It reorders `parallel`.
fn multiply_matrices<W: DoubleElement>(
    sources: &[Strided<W>],
    parallel: &mut Vec<usize>,
    reduction: &[usize],
    counts: &[usize],
) -> Option<Vec<W>> {
    let [_, _] = sources else { return None };
    let select_labels = |incidence: [bool; 2]| {
        let find_incidence = |label| [0, 1].map(|i| sources[i].stride(label) != 0);
        parallel.iter().copied().filter(|&label| find_incidence(label) == incidence).collect_vec()
    };
    let size = |labels: &[usize]| labels.iter().map(|&label| counts[label]).product::<usize>();
    let batch = select_labels([true, true]);
    let mut operands_by_size =
        [(0, select_labels([true, false])), (1, select_labels([false, true]))];
    // Tasks divide the rows, so they are the larger dimension.
    operands_by_size.sort_by_key(|(_, labels)| size(labels));
    let [(right, columns), (left, rows)] = operands_by_size;
    let (m, n, k) = (size(&rows), size(&columns), size(reduction));
    if n.min(k) < MIN_MATRIX_EXTENT {
        return None;
    }
    let gather = |source: usize, free: &[usize]| {
        sum_products(&sources[source..=source], &[&batch, free, reduction].concat(), &[], counts)
    };
    let (a, b) = (gather(left, &rows), gather(right, &columns));
    let mut c = vec![W::zero(); size(&batch) * m * n];
    let batches = c.par_chunks_mut(m * n).zip(a.par_chunks(m * k)).zip(b.par_chunks(n * k));
    batches.for_each(|((c, a), b)| {
        let b = ArrayView2::from_shape((n, k), b).expect("a whole matrix");
        let tasks = c.par_chunks_mut(MATRIX_ROWS_PER_TASK * n);
        tasks.zip(a.par_chunks(MATRIX_ROWS_PER_TASK * k)).for_each(|(c, a)| {
            let a = ArrayView2::from_shape((a.len() / k, k), a).expect("whole rows");
            let mut c = ArrayViewMut2::from_shape((a.nrows(), n), c).expect("whole rows");
            general_mat_mul(W::one(), &a, &b.t(), W::zero(), &mut c);
        });
    });
    *parallel = [batch, rows, columns].concat();
    Some(c)
}
