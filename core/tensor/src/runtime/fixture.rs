//! Running one op on synthetic operands, to check a candidate and to time it.

use einsmith_ir::contraction::MAX_ALIGNMENT;
use einsmith_ir::program::{Address, Bindings, OperandInfo, Operation};
use einsmith_ir::workspace::WORKSPACE_ALIGNMENT;
use einsmith_ir::{C64, DType, Error, Result, Scalar};
use itertools::Itertools;

use super::device::{Buffer, Device};
use super::samples::{self, ALPHA, BETA, PERIOD, Pattern, Sample, decode, encode};
use super::select::{SelectedOp, SelectedProgram};
use super::timing::{count_repeats, measure_seconds};
use crate::backend::Step;

/// The operands of an op on the device, and some elements of its result on the host.
pub(super) struct BenchmarkFixture<'a> {
    device: &'a Device,
    /// The memory of each operand, and the address of its element zero. The output is the last.
    operands: Vec<(Buffer, Address)>,
    output_dtype: DType,
    samples: Vec<Sample>,
}

impl<'a> BenchmarkFixture<'a> {
    /// One contraction is evaluated on the host. Any other op must match its `reference` program.
    pub fn new(
        device: &'a Device,
        op: &Operation,
        reference: Option<&SelectedProgram>,
    ) -> Result<Self> {
        let infos =
            (0..=op.output_index()).filter_map(|index| op.describe_operand(index)).collect_vec();
        let patterns =
            infos.iter().zip(0..).map(|(info, seed)| Pattern::new(info, seed)).collect_vec();
        let operands = infos
            .iter()
            .zip(&patterns)
            .map(|(info, pattern)| upload_pattern(device, info, pattern));
        let (output, output_pattern) = (&infos[infos.len() - 1], &patterns[infos.len() - 1]);
        let contraction = op.as_fused().and_then(|op| op.match_contraction());
        let samples = match &contraction {
            Some(contraction) => samples::evaluate_samples(contraction, &patterns),
            None => samples::select_samples(&output.axes, output_pattern),
        };
        let mut fixture =
            Self { device, operands: operands.try_collect()?, output_dtype: output.dtype, samples };
        if let (None, Some(reference), Some(store)) = (contraction, reference, op.store()) {
            let values = fixture.compute_samples(reference)?;
            samples::set_expected_values(
                &mut fixture.samples,
                &values,
                output.dtype,
                store.precision,
            );
        }
        Ok(fixture)
    }

    /// The duration of `candidate`. It is an error if its result is wrong.
    pub fn measure_candidate(&self, candidate: &SelectedProgram) -> Result<f64> {
        self.check_candidate(candidate)?;
        let repeat_count = count_repeats(candidate.estimate_seconds());
        // SAFETY: the bindings are made for the steps, and stay valid over any number of launches.
        self.with_bindings(candidate, |steps, bindings| unsafe {
            measure_seconds(self.device.backend(), steps, repeat_count, bindings)
        })
    }

    fn check_candidate(&self, candidate: &SelectedProgram) -> Result<()> {
        let dtype = self.output_dtype;
        for (sample, actual) in self.samples.iter().zip(self.compute_samples(candidate)?) {
            let expected = sample.expected;
            // A long chain of stages may overflow on synthetic operands.
            let is_rounded =
                actual == decode(encode(expected, dtype), dtype) || !expected.is_finite();
            if !(is_rounded || (actual - expected).norm() <= sample.tolerance) {
                return Err(Error::Device(format!("it gives {actual} instead of {expected}")));
            }
        }
        Ok(())
    }

    /// What `candidate` writes at each sample.
    fn compute_samples(&self, candidate: &SelectedProgram) -> Result<Vec<C64>> {
        let (dtype, backend) = (self.output_dtype, self.device.backend());
        let output = self.operands[self.operands.len() - 1].1;
        let get_address = |sample: &Sample| offset_address(output, sample.offset, dtype);
        // An earlier candidate's correct result must not hide a missing write.
        for sample in &self.samples {
            // SAFETY: a sample is an element of the output.
            unsafe {
                backend.upload(
                    &encode(sample.previous, dtype).0[..dtype.bytes()],
                    get_address(sample),
                )?
            };
        }
        // SAFETY: the bindings are made for the steps.
        self.with_bindings(candidate, |steps, bindings| unsafe {
            backend.link_program(steps.into())?.launch(bindings)
        })?;
        let download = |sample| {
            let mut actual = Scalar::ZERO;
            // SAFETY: a sample is an element of the output.
            unsafe { backend.download(get_address(sample), &mut actual.0[..dtype.bytes()])? };
            Ok(decode(actual, dtype))
        };
        self.samples.iter().map(download).collect()
    }

    /// Calls `run` with the steps of `candidate`, and with bindings that are valid for them.
    fn with_bindings<T>(
        &self,
        candidate: &SelectedProgram,
        run: impl FnOnce(&[Step], &Bindings<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut assigned = candidate.clone();
        assigned.assign_buffers()?;
        let workspace = Buffer::uninitialised(self.device, assigned.program.workspace_bytes)?;
        let addresses = self.operands.iter().map(|operand| operand.1).collect_vec();
        let (parameters, output) = addresses.split_at(addresses.len() - 1);
        let scalars =
            &[ALPHA, BETA].map(|factor| encode(factor.into(), self.output_dtype.accumulator()));
        let zero = self.device.get_zero_address()?;
        run(
            &list_steps(assigned),
            &Bindings {
                parameters,
                scalars,
                output: output[0],
                workspace: workspace.address,
                zero,
            },
        )
    }
}

/// The steps of a program that has no loop.
pub(super) fn list_steps(selected: SelectedProgram) -> Vec<Step> {
    let steps = selected.program.instructions.into_iter().zip(selected.ops);
    let steps = steps.filter_map(|(instruction, op)| match op {
        SelectedOp::Device(op) => Some((instruction, op)),
        SelectedOp::Loop(_) => None,
    });
    steps.collect()
}

/// Returns memory that is filled with `pattern`, and the address of element zero.
fn upload_pattern(
    device: &Device,
    info: &OperandInfo,
    pattern: &Pattern,
) -> Result<(Buffer, Address)> {
    let (range, element_bytes) = (info.offset_range(), info.dtype.bytes());
    // Element zero has the minimum alignment that the op allows.
    let start = (range.start.unsigned_abs() * element_bytes).next_multiple_of(WORKSPACE_ALIGNMENT)
        + info.alignment % MAX_ALIGNMENT;
    let buffer = Buffer::uninitialised(device, start + range.end as usize * element_bytes)?;
    let address = buffer.address + start;
    for offset in range.clone().step_by(PERIOD) {
        let bytes = &pattern.bytes[..(offset..range.end).len().min(PERIOD) * element_bytes];
        // SAFETY: the buffer holds every element within the range.
        unsafe { device.backend().upload(bytes, offset_address(address, offset, info.dtype))? };
    }
    Ok((buffer, address))
}

fn offset_address(address: Address, offset: isize, dtype: DType) -> Address {
    address.wrapping_add_signed(offset * dtype.bytes() as isize)
}
