//! The results, as JSON lines or as a table.

use std::io::{self, Write};

use itertools::Itertools;
use serde::Serialize;

use crate::case::BaselineTimes;
use crate::measurement::{Kernel, Measurement};

const WORST_CASES: usize = 10;
/// With more distinct kernels than this, a row names only their families.
const MAX_DETAILED_KERNELS: usize = 3;

/// One case on one schedule.
#[derive(Serialize)]
pub struct Row<'a> {
    pub name: &'a str,
    pub device: &'a str,
    pub list: &'a str,
    pub dtype: &'a str,
    /// The forced schedule, if it is not selected by the device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<usize>,
    #[serde(flatten)]
    pub measurement: Option<Measurement>,
    #[serde(flatten)]
    pub baselines: BaselineTimes,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

impl Row<'_> {
    /// A time counts only if its result was correct.
    fn get_microseconds(&self) -> Option<f64> {
        self.measurement.as_ref().filter(|_| self.failure.is_none()).map(|measured| measured.us)
    }

    /// How many times faster than the best baseline, and than PyTorch.
    fn compute_speedups(&self) -> [Option<f64>; 2] {
        [self.baselines.best_us, self.baselines.torch_us]
            .map(|baseline| Some(baseline? / self.get_microseconds()?))
    }

    pub fn format_label(&self) -> String {
        match self.schedule {
            Some(schedule) => format!("{} #{schedule}", self.name),
            None => self.name.into(),
        }
    }
}

/// The widths of the columns.
pub struct Table {
    pub name_width: usize,
    pub has_baselines: bool,
}

impl Table {
    fn write_line(
        &self,
        out: &mut dyn Write,
        [name, dtype, us, best, torch, rest]: [&str; 6],
    ) -> io::Result<()> {
        let ratios =
            if self.has_baselines { format!(" {best:>8} {torch:>10}") } else { String::new() };
        let line = format!("{name:<0$} {dtype:<4} {us:>12}{ratios}  {rest}", self.name_width);
        writeln!(out, "{}", line.trim_end())
    }

    fn write_header(&self, out: &mut dyn Write, first: &str, rest: &str) -> io::Result<()> {
        writeln!(out)?;
        self.write_line(out, [first, "type", "µs", "× best", "× PyTorch", rest])
    }

    pub fn write_list_header(&self, out: &mut dyn Write, list: &str) -> io::Result<()> {
        self.write_header(out, list, "first ms    error  kernels")
    }

    pub fn write_row(&self, out: &mut dyn Write, row: &Row) -> io::Result<()> {
        let details = row.measurement.iter().map(|measured| {
            let Measurement { first_call_ms, error, kernels, .. } = measured;
            format!("{first_call_ms:8.2} {error:8.1e}  {}", describe_kernels(kernels))
        });
        let rest =
            details.chain(row.failure.iter().map(|cause| format!("FAILED: {cause}"))).join("  ");
        let [best, torch] = row.compute_speedups().map(format_number);
        self.write_line(
            out,
            [
                &row.format_label(),
                row.dtype,
                &format_number(row.get_microseconds()),
                &best,
                &torch,
                &rest,
            ],
        )
    }

    /// The geometric means and the worst cases, over the schedules that the device chose.
    pub fn write_summary(&self, out: &mut dyn Write, rows: &[Row]) -> io::Result<()> {
        let selected = rows.iter().filter(|row| row.schedule.is_none()).collect_vec();
        self.write_header(out, "geometric mean", "")?;
        let lists = selected.iter().map(|row| row.list).unique().collect_vec();
        for &list in &lists {
            let of_list = selected.iter().copied().filter(|row| row.list == list).collect_vec();
            self.write_means(out, list, "all", &of_list)?;
            let dtypes = of_list.iter().map(|row| row.dtype).unique().collect_vec();
            for &dtype in dtypes.iter().filter(|_| dtypes.len() > 1) {
                let of_type = of_list.iter().copied().filter(|row| row.dtype == dtype);
                self.write_means(out, "", dtype, &of_type.collect_vec())?;
            }
        }
        if lists.len() > 1 {
            self.write_means(out, "all lists", "all", &selected)?;
        }
        let compared = selected.iter().filter_map(|row| Some((row.compute_speedups()[0]?, row)));
        let worst = compared.sorted_by(|a, b| a.0.total_cmp(&b.0)).take(WORST_CASES).collect_vec();
        if !worst.is_empty() {
            self.write_list_header(out, "worst cases")?;
        }
        worst.into_iter().try_for_each(|(_, row)| self.write_row(out, row))
    }

    fn write_means(
        &self,
        out: &mut dyn Write,
        list: &str,
        dtype: &str,
        rows: &[&Row],
    ) -> io::Result<()> {
        let mean = |value: &dyn Fn(&Row) -> Option<f64>| {
            let logs = rows.iter().filter_map(|row| value(row)).map(f64::ln).collect_vec();
            format_number(
                (!logs.is_empty()).then(|| (logs.iter().sum::<f64>() / logs.len() as f64).exp()),
            )
        };
        let [best, torch] = [0, 1].map(|baseline| mean(&|row| row.compute_speedups()[baseline]));
        let passed = rows.iter().filter(|row| row.get_microseconds().is_some()).count();
        let count = format!("{passed} of {} cases", rows.len());
        self.write_line(
            out,
            [list, dtype, &mean(&|row| row.get_microseconds()), &best, &torch, &count],
        )
    }
}

fn format_number(value: Option<f64>) -> String {
    value.map_or("-".into(), |value| format!("{value:.2}"))
}

fn describe_kernels(kernels: &[Kernel]) -> String {
    if kernels.len() <= MAX_DETAILED_KERNELS {
        let times = |count| if count > 1 { format!("{count} × ") } else { String::new() };
        let named = kernels.iter().map(|k| format!("{}{}: {}", times(k.count), k.family, k.detail));
        return named.format("; ").to_string();
    }
    let launches = |family| kernels.iter().filter(move |k| k.family == family).map(|k| k.count);
    let counted = |family| format!("{} × {family}", launches(family).sum::<usize>());
    kernels.iter().map(|kernel| kernel.family).unique().map(counted).join("; ")
}
