//! Each step's measured time, with its modelled time and the device's lower bound.

use std::collections::HashMap;
use std::fmt;

use einsmith_core::internal::PlanInternals;
use einsmith_core::{DType, Device, Element, Network, Plan, PlanOptions, Result, StepProfile};
use itertools::Itertools;
use serde::Serialize;

use crate::inputs::Inputs;

/// The copy that sets the bandwidth is too large for any cache.
const COPIED_BYTES: usize = 256 << 20;

/// The product that sets the rate of arithmetic grows through these extents, until it takes this long.
const EXTENTS: [usize; 6] = [256, 512, 1024, 2048, 4096, 8192];
const LONG_PRODUCT_SECONDS: f64 = 2e-3;

/// Profiles plans of one device on random operands.
#[derive(Default)]
pub struct Profiler {
    inputs: Inputs,
    rates: HashMap<DType, Rates>,
}

/// What a device reaches in a second, on a large copy and on a large matrix product.
#[derive(Clone, Copy, Debug, Serialize)]
struct Rates {
    bytes_per_second: f64,
    multiply_adds_per_second: f64,
}

/// The steps of one plan. It prints as a table.
#[derive(Debug, Serialize)]
pub struct Profile {
    #[serde(flatten)]
    rates: Rates,
    steps: Vec<Row>,
}

#[derive(Debug, Serialize)]
struct Row {
    description: String,
    families: Vec<&'static str>,
    modelled_us: f64,
    measured_us: f64,
    floor_us: f64,
}

impl Profiler {
    /// Times each step of `plan`, which is for `device`.
    pub fn profile<T: Element>(&mut self, device: &Device, plan: &Plan<T>) -> Result<Profile> {
        let rates = self.measure_rates::<T>(device)?;
        let row = |step: StepProfile| Row {
            families: step.kernels.iter().map(|kernel| kernel.family).collect(),
            modelled_us: step.modelled_seconds * 1e6,
            measured_us: step.measured_seconds * 1e6,
            floor_us: f64::max(
                step.bytes_moved / rates.bytes_per_second,
                step.multiply_adds / rates.multiply_adds_per_second,
            ) * 1e6,
            description: step.description,
        };
        Ok(Profile {
            rates,
            steps: self.profile_steps(device, plan)?.into_iter().map(row).collect(),
        })
    }

    fn profile_steps<T: Element>(
        &mut self,
        device: &Device,
        plan: &Plan<T>,
    ) -> Result<Vec<StepProfile>> {
        plan.profile(&self.inputs.generate_operands::<T>(device, plan.network(), 0)?.tensors)
    }

    fn measure_rates<T: Element>(&mut self, device: &Device) -> Result<Rates> {
        if let Some(&rates) = self.rates.get(&T::DTYPE) {
            return Ok(rates);
        }
        let mut measure = |network: Network| -> Result<_> {
            let plan = network.plan::<T>(device, PlanOptions::default())?;
            let steps = self.profile_steps(device, &plan)?;
            Ok((steps.iter().map(|step| step.measured_seconds).sum::<f64>(), plan))
        };
        let (seconds, copy) = measure(Network::parse("i", [[COPIED_BYTES / size_of::<T>()]])?)?;
        let mut rates =
            Rates { bytes_per_second: copy.bytes_moved() / seconds, multiply_adds_per_second: 0.0 };
        for extent in EXTENTS {
            let (seconds, product) = measure(Network::parse("ik,jk", [[extent; 2]; 2])?)?;
            let rate = product.multiply_adds() / seconds;
            rates.multiply_adds_per_second = rates.multiply_adds_per_second.max(rate);
            if seconds > LONG_PRODUCT_SECONDS {
                break;
            }
        }
        self.rates.insert(T::DTYPE, rates);
        Ok(rates)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Rates { bytes_per_second: bytes, multiply_adds_per_second: rate } = self.rates;
        writeln!(f, "floor at       {bytes:.2e} bytes and {rate:.2e} multiply-adds a second\n")?;
        write!(f, " step  modelled µs  measured µs     floor µs   × floor")?;
        let mut line = |name: &str, [modelled, measured, floor]: [f64; 3], rest: &str| {
            let times = format!("{modelled:12.2} {measured:12.2} {floor:12.2}");
            write!(f, "\n{name:>5} {times} {:9.1}{rest}", measured / floor)
        };
        let times = |row: &Row| [row.modelled_us, row.measured_us, row.floor_us];
        for (index, row) in self.steps.iter().enumerate() {
            let rest = format!("  {}: {}", row.description, row.families.iter().format(" + "));
            line(&index.to_string(), times(row), &rest)?;
        }
        let total = |column: usize| self.steps.iter().map(|row| times(row)[column]).sum();
        if self.steps.len() > 1 { line("all", [0, 1, 2].map(total), "") } else { Ok(()) }
    }
}
