//! Lists of contractions, and the baselines' times for them.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use einsmith_core::testing::PlanOptionsTesting;
use einsmith_core::{DType, Device, Element, Network, Plan, PlanOptions};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::convolution::ConvolutionCase;

/// A contraction of row-major operands: an einsum string with shapes, a network or a convolution.
#[derive(Clone, Debug, Serialize)]
pub struct Case {
    /// The name in reports.
    pub name: String,
    /// Empty for a convolution that names no type.
    pub(crate) dtype: String,
    #[serde(flatten)]
    pub(crate) kind: CaseKind,
    /// The order of contraction, as `np.einsum_path` or opt_einsum writes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) path: Option<Vec<Vec<usize>>>,
    /// How many elements after an aligned address each operand starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) offset: Option<u8>,
    /// Other shapes for an einsum's operands. If there are any, each is timed once instead.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) variants: Vec<Vec<Vec<usize>>>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub(crate) enum CaseKind {
    Einsum { expr: String, shapes: Vec<Vec<usize>> },
    Network { inputs: Vec<Vec<usize>>, output: Vec<usize>, sizes: Vec<usize> },
    Convolution(ConvolutionCase),
}

impl Case {
    /// Reads a JSON list of cases. An unknown or malformed field is an error.
    pub fn read_list(path: &Path) -> Result<Vec<Self>> {
        let mut cases = Vec::new();
        for case in read_json::<Vec<Self>>(path)? {
            match case.dtype.is_empty() {
                true => cases.extend(
                    ConvolutionCase::DTYPES
                        .map(|dtype| Self { dtype: dtype.to_string(), ..case.clone() }),
                ),
                false => cases.push(case),
            }
        }
        Ok(cases)
    }

    /// An einsum of operands with these shapes, named by its notation.
    pub fn einsum(expr: String, shapes: Vec<Vec<usize>>, dtype: DType) -> Self {
        let (name, dtype) = (expr.clone(), dtype.to_string());
        Self {
            name,
            dtype,
            kind: CaseKind::Einsum { expr, shapes },
            path: None,
            offset: None,
            variants: Vec::new(),
        }
    }

    /// The element type.
    pub fn dtype(&self) -> einsmith_core::Result<DType> {
        self.dtype.parse()
    }

    /// What is contracted.
    pub fn network(&self) -> einsmith_core::Result<Network> {
        match &self.kind {
            CaseKind::Einsum { expr, shapes } => Network::parse(expr, shapes),
            CaseKind::Network { inputs, output, sizes } => Network::new(inputs, output, sizes),
            CaseKind::Convolution(convolution) => convolution.network(),
        }
    }

    /// The order of contraction that the case specifies, if any.
    pub fn path(&self) -> Option<&[Vec<usize>]> {
        self.path.as_deref()
    }

    /// A plan that follows the case's path, on the fastest schedule or on a forced one.
    pub fn plan<T: Element>(
        &self,
        device: &Device,
        schedule: Option<usize>,
    ) -> einsmith_core::Result<Plan<T>> {
        let mut options = PlanOptions::default();
        if let Some(path) = self.path() {
            options = options.path(path);
        }
        if let Some(schedule) = schedule {
            options = options.force_schedule(schedule);
        }
        self.network()?.plan(device, options)
    }
}

/// Cases that are summarised together.
pub(crate) struct List {
    pub name: String,
    pub cases: Vec<Case>,
}

impl List {
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { name, cases: Case::read_list(path)? })
    }
}

/// Other libraries' times for one case, in microseconds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct BaselineTimes {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub torch_us: Option<f64>,
}

#[derive(Deserialize)]
pub(crate) struct BaselineRecord {
    name: String,
    dtype: Option<String>,
    #[serde(flatten)]
    times: BaselineTimes,
}

/// The baselines' times, by the name and the type of their case.
#[derive(Default)]
pub(crate) struct Baselines(HashMap<(String, Option<String>), BaselineTimes>);

impl Baselines {
    /// Adds `records`. Where a case is timed twice, the faster time for each column stays.
    pub fn add(&mut self, records: Vec<BaselineRecord>) -> Result<()> {
        for BaselineRecord { name, dtype, times } in records {
            if times.best_us.is_none() && times.torch_us.is_none() {
                bail!("{name} has neither best_us nor torch_us");
            }
            let min = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(f64::min);
            let stored = self.0.entry((name, dtype)).or_default();
            stored.torch_us = min(stored.torch_us, times.torch_us);
            stored.best_us = min(min(stored.best_us, times.best_us), stored.torch_us);
        }
        Ok(())
    }

    pub fn get_times(&self, case: &Case) -> BaselineTimes {
        let keys = [Some(case.dtype.clone()), None].map(|dtype| (case.name.clone(), dtype));
        keys.iter().find_map(|key| self.0.get(key)).copied().unwrap_or_default()
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || -> Result<T> {
        let text = fs::read_to_string(path)?;
        // Windows tools start UTF-8 with a byte order mark.
        Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
    };
    read().with_context(|| path.display().to_string())
}
