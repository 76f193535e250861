//! A program whose kernels are loaded: the backend's executables, and the slice loops between them.

use std::ops::Range;
use std::sync::Arc;

use einsmith_ir::Result;
use einsmith_ir::program::{
    Address, Bindings, BufferSlice, Instruction, Operation, SliceDimension, SliceLoop,
};
use smallvec::SmallVec;

use super::select::{SelectedOp, SelectedProgram};
use crate::backend::{Backend, Executable, Step};

/// Is called after each iteration of an innermost slice loop.
pub(crate) type SliceObserver<'a> = &'a mut dyn FnMut() -> Result<()>;

pub(crate) struct LinkedProgram {
    segments: SmallVec<Segment, 1>,
    pub workspace_bytes: usize,
    /// Whether a launch needs [`Bindings::zero`].
    pub reads_zero: bool,
}

enum Segment {
    /// Consecutive instructions that the backend runs.
    Linked(Arc<[Step]>, Box<dyn Executable>),
    Loop(LinkedLoop),
}

pub(crate) struct LinkedLoop {
    instruction: Box<Instruction>,
    slice_loop: Arc<SliceLoop>,
    bodies: Vec<LinkedProgram>,
}

impl LinkedProgram {
    /// Compiles and loads the kernels of `selected`, whose buffers are assigned.
    pub(super) fn new(backend: &dyn Backend, selected: SelectedProgram) -> Result<Self> {
        let SelectedProgram { program, ops, .. } = selected;
        let mut linked = Self {
            segments: SmallVec::new(),
            workspace_bytes: program.workspace_bytes,
            reads_zero: false,
        };
        let mut steps = Vec::with_capacity(ops.len());
        for (instruction, op) in program.instructions.into_iter().zip(ops) {
            let reads_zero = |(index, &operand)| {
                operand == BufferSlice::Zero && instruction.op.describe_operand(index).is_some()
            };
            linked.reads_zero |= instruction.operands.iter().enumerate().any(reads_zero);
            match (op, instruction.op.clone()) {
                (SelectedOp::Device(op), _) => steps.push((instruction, op)),
                (SelectedOp::Loop(bodies), Operation::Loop(slice_loop)) => {
                    linked.append_steps(backend, std::mem::take(&mut steps))?;
                    let bodies = bodies
                        .into_iter()
                        .map(|body| Self::new(backend, body))
                        .collect::<Result<Vec<_>>>()?;
                    linked.reads_zero |= bodies.iter().any(|body| body.reads_zero);
                    linked.segments.push(Segment::Loop(LinkedLoop {
                        instruction: instruction.into(),
                        slice_loop,
                        bodies,
                    }));
                }
                (SelectedOp::Loop(_), _) => unreachable!("only a loop has bodies"),
            }
        }
        linked.append_steps(backend, steps)?;
        Ok(linked)
    }

    fn append_steps(&mut self, backend: &dyn Backend, steps: Vec<Step>) -> Result<()> {
        if !steps.is_empty() {
            let steps = Arc::<[Step]>::from(steps);
            self.segments.push(Segment::Linked(steps.clone(), backend.link_program(steps)?));
        }
        Ok(())
    }

    /// Enqueues every instruction.
    ///
    /// # Safety
    /// As for [`Executable::launch`].
    #[inline]
    pub unsafe fn launch(
        &self,
        bindings: &Bindings<'_>,
        observer: SliceObserver<'_>,
    ) -> Result<()> {
        // SAFETY: the caller guarantees the bindings for each segment.
        self.segments.iter().try_for_each(|segment| unsafe { segment.launch(bindings, observer) })
    }

    /// Enqueues the instructions before the last, which is a loop, and returns that loop.
    ///
    /// # Safety
    /// As for [`Executable::launch`].
    pub unsafe fn launch_prologue(&self, bindings: &Bindings<'_>) -> Result<Option<&LinkedLoop>> {
        let Some((Segment::Loop(last), prologue)) = self.segments.split_last() else {
            return Ok(None);
        };
        for segment in prologue {
            // SAFETY: the caller guarantees the bindings for each segment.
            unsafe { segment.launch(bindings, &mut || Ok(()))? };
        }
        Ok(Some(last))
    }

    /// The iterations of all innermost loops, which is 0 if nothing is sliced.
    pub fn count_slices(&self) -> u64 {
        let loops = self.segments.iter().filter_map(|segment| match segment {
            Segment::Linked(..) => None,
            Segment::Loop(each) => Some(each.list_bodies()),
        });
        loops.flatten().map(|(body, count)| count * body.count_slices().max(1)).sum()
    }

    /// The sum of `measure` over every op that a launch runs.
    pub fn sum_over_ops(&self, measure: &dyn Fn(&Operation) -> f64) -> f64 {
        self.segments.iter().fold(0.0, |sum, segment| match segment {
            Segment::Linked(steps, _) => {
                steps.iter().fold(sum, |sum, step| sum + measure(&step.0.op))
            }
            Segment::Loop(each) => each
                .list_bodies()
                .fold(sum, |sum, (body, count)| sum + count as f64 * body.sum_over_ops(measure)),
        })
    }

    /// The steps in order, with the first slice in place of each loop. Each has whether it is in a loop.
    pub fn list_steps(&self) -> Vec<(&Step, bool)> {
        let mut all_steps = Vec::new();
        for segment in &self.segments {
            match segment {
                Segment::Linked(steps, _) => {
                    all_steps.extend(steps.iter().map(|step| (step, false)))
                }
                Segment::Loop(each) => all_steps
                    .extend(each.bodies[0].list_steps().into_iter().map(|step| (step.0, true))),
            }
        }
        all_steps
    }

    /// Calls `visit` for each of [`Self::list_steps`], with its bindings in a launch on `bindings`.
    pub fn visit_steps(
        &self,
        bindings: &Bindings<'_>,
        visit: &mut dyn FnMut(&Step, &Bindings<'_>) -> Result<()>,
    ) -> Result<()> {
        self.segments.iter().try_for_each(|segment| match segment {
            Segment::Linked(steps, _) => steps.iter().try_for_each(|step| visit(step, bindings)),
            Segment::Loop(each) => each.visit_slices(0..1, bindings, &mut |body, bindings| {
                body.visit_steps(bindings, visit)
            }),
        })
    }

    /// An estimate of the host memory that this program occupies, without its shared kernels.
    pub fn host_bytes(&self) -> usize {
        let count_bytes = |(instruction, op): &Step| {
            size_of::<Step>()
                + op.host_bytes()
                + instruction.op.as_fused().map_or(0, |op| op.host_bytes())
        };
        let segments = self.segments.iter().map(|segment| match segment {
            Segment::Linked(steps, _) => steps.iter().map(count_bytes).sum::<usize>(),
            Segment::Loop(each) => each.bodies.iter().map(Self::host_bytes).sum(),
        });
        segments.sum()
    }
}

impl Segment {
    /// # Safety
    /// As for [`Executable::launch`].
    #[inline]
    unsafe fn launch(&self, bindings: &Bindings<'_>, observer: SliceObserver<'_>) -> Result<()> {
        // SAFETY: the caller's precondition is the same.
        unsafe {
            match self {
                Self::Linked(_, executable) => executable.launch(bindings),
                Self::Loop(each) => each.launch_slices(0..each.slice_count(), bindings, observer),
            }
        }
    }
}

impl LinkedLoop {
    pub fn slice_count(&self) -> u64 {
        self.slice_loop.slice_count()
    }

    /// Each body, with the number of slices that run it.
    fn list_bodies(&self) -> impl Iterator<Item = (&LinkedProgram, u64)> {
        let count_slices = |index| SliceDimension::count_slices(&self.slice_loop.dimensions, index);
        self.bodies.iter().enumerate().map(move |(index, body)| (body, count_slices(index)))
    }

    /// Enqueues these slices, which are below [`Self::slice_count`].
    ///
    /// # Safety
    /// As for [`Executable::launch`] of the program that contains the loop, whose earlier
    /// instructions are enqueued.
    pub unsafe fn launch_slices(
        &self,
        slices: Range<u64>,
        bindings: &Bindings<'_>,
        observer: SliceObserver<'_>,
    ) -> Result<()> {
        let is_innermost = self.bodies[0].count_slices() == 0;
        self.visit_slices(slices, bindings, &mut |body, bindings| {
            // SAFETY: each address is a block of one of the loop's operands, with the layout and the
            // alignment that the body was compiled for, and the loop's workspace holds any body's.
            unsafe { body.launch(bindings, observer)? };
            if is_innermost { observer() } else { Ok(()) }
        })
    }

    fn visit_slices(
        &self,
        mut slices: Range<u64>,
        bindings: &Bindings<'_>,
        visit: &mut dyn FnMut(&LinkedProgram, &Bindings<'_>) -> Result<()>,
    ) -> Result<()> {
        let Instruction { operands, workspace, .. } = &*self.instruction;
        let origins: Vec<Address> =
            operands.iter().map(|&operand| bindings.get_address(operand)).collect();
        let (mut addresses, workspace) = (origins.clone(), bindings.workspace + workspace.start);
        slices.try_for_each(|slice| {
            addresses.copy_from_slice(&origins);
            let body =
                SliceDimension::locate_slice(&self.slice_loop.dimensions, slice, &mut addresses);
            let (parameters, output) = addresses.split_at(self.slice_loop.input_count);
            visit(
                &self.bodies[body],
                &Bindings { parameters, output: output[0], workspace, ..*bindings },
            )
        })
    }
}
