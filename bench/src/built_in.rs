//! The lists that run when none is named: `applied.json`, and seeded ones.

use anyhow::Result;
use einsmith_core::internal::NetworkInternals;
use einsmith_core::{DType, Network};
use fastrand::Rng;
use itertools::Itertools;

use crate::case::{BaselineRecord, Case, CaseKind, List};
use crate::reference::Cost;

/// The GPU on which `cases/h100/` was measured.
pub const TIMED_DEVICE: &str = "H100 80GB HBM3";

const SEEDED_TYPES: [DType; 4] = [DType::F32, DType::F64, DType::Bf16, DType::C64];
const CASES_PER_LIST: usize = 12;

/// How large a case may be.
#[derive(Clone, Copy)]
pub struct Limits {
    elements: f64,
    multiply_adds: f64,
}

impl Limits {
    pub const GPU: Self = Self { elements: 2e8, multiply_adds: 1e11 };
    pub const CPU: Self = Self { elements: 4e6, multiply_adds: 2e8 };
    const SMALL: Self = Self { elements: 256.0, multiply_adds: 4096.0 };

    /// Reduces the largest extent until `network` is within the limits.
    fn shrink_network(self, mut network: Network) -> Result<Network> {
        loop {
            let cost = Cost::of(&network, &network.find_path());
            if cost.largest_tensor <= self.elements && cost.multiply_adds <= self.multiply_adds {
                return Ok(network);
            }
            let mut sizes = network.sizes().to_vec();
            sizes.iter_mut().max().into_iter().for_each(|longest| *longest = *longest * 3 / 4);
            network = Network::new(network.inputs(), network.output(), sizes)?;
        }
    }
}

pub fn parse_h100_times() -> Result<Vec<BaselineRecord>> {
    Ok(serde_json::from_str(include_str!("../cases/h100/applied.json"))?)
}

pub fn generate_lists(limits: Limits) -> Result<Vec<List>> {
    let seeded_limits = Limits { elements: limits.elements / 4.0, ..limits };
    Ok(vec![
        load_applied_list(limits)?,
        generate_list("gemm", seeded_limits, generate_gemm)?,
        generate_list("pair", seeded_limits, generate_pair)?,
        generate_list("permutation", seeded_limits, generate_permutation)?,
        generate_list("ring", seeded_limits, generate_ring)?,
        generate_list("small", Limits::SMALL, |rng| {
            [generate_gemm, generate_pair, generate_permutation, generate_ring][rng.usize(..4)](rng)
        })?,
    ])
}

fn load_applied_list(limits: Limits) -> Result<List> {
    let mut cases: Vec<Case> = serde_json::from_str(include_str!("../cases/applied.json"))?;
    for case in &mut cases {
        let reduced_network = limits.shrink_network(case.network()?)?;
        if let CaseKind::Einsum { shapes, .. } = &mut case.kind
            && !reduced_network.input_shapes().eq(shapes.iter().cloned())
        {
            *shapes = reduced_network.input_shapes().collect();
            // Times for the full size must not be matched with this case.
            case.name += "_reduced";
        }
    }
    Ok(List { name: "applied".into(), cases })
}

/// The labels of each input, those of the output, and the extents before they are reduced.
type NetworkSpec = (Vec<Vec<usize>>, Vec<usize>, Vec<usize>);

fn generate_list(
    list: &str,
    limits: Limits,
    generate: fn(&mut Rng) -> NetworkSpec,
) -> Result<List> {
    let mut rng = Rng::with_seed(list.len() as u64);
    let term = |labels: &[usize]| labels.iter().map(|&l| char::from(b'a' + l as u8)).join("");
    let case = |(index, dtype): (usize, &DType)| {
        let (inputs, output, sizes) = generate(&mut rng);
        let expr = format!("{}->{}", inputs.iter().map(|l| term(l)).join(","), term(&output));
        let shapes =
            limits.shrink_network(Network::new(inputs, output, sizes)?)?.input_shapes().collect();
        Ok(Case { name: format!("{list}_{index}"), ..Case::einsum(expr, shapes, *dtype) })
    };
    let cases =
        (0..CASES_PER_LIST).zip(SEEDED_TYPES.iter().cycle()).map(case).collect::<Result<_>>();
    Ok(List { name: list.into(), cases: cases? })
}

/// Extents from `min` to `max`, distributed log-uniformly.
fn generate_extents(rng: &mut Rng, count: usize, min: f64, max: f64) -> Vec<usize> {
    (0..count).map(|_| (min * (max / min).powf(rng.f64())) as usize).collect()
}

fn shuffle_labels(rng: &mut Rng, labels: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut labels = labels.into_iter().collect_vec();
    rng.shuffle(&mut labels);
    labels
}

/// A matrix product, with either operand transposed.
fn generate_gemm(rng: &mut Rng) -> NetworkSpec {
    let sizes = generate_extents(rng, 3, 32.0, 2048.0).iter().map(|extent| extent * 8).collect();
    (vec![shuffle_labels(rng, [0, 2]), shuffle_labels(rng, [1, 2])], vec![0, 1], sizes)
}

/// Two operands with several labels of each dimension kind, in any order.
fn generate_pair(rng: &mut Rng) -> NetworkSpec {
    let mut next = 0;
    let [batch, m, n, k] = [0..2, 1..4, 1..4, 1..3].map(|counts| {
        let first = next;
        next += rng.usize(counts);
        first..next
    });
    let [a, b, output] = [[&m, &k], [&k, &n], [&m, &n]]
        .map(|[x, y]| shuffle_labels(rng, batch.clone().chain(x.clone()).chain(y.clone())));
    (vec![a, b], output, generate_extents(rng, next, 6.0, 600.0))
}

fn generate_permutation(rng: &mut Rng) -> NetworkSpec {
    let rank = rng.usize(2..7);
    let mut output = shuffle_labels(rng, 0..rank);
    if output.is_sorted() {
        output.reverse();
    }
    let extent = 1e9f64.powf(1.0 / rank as f64);
    (vec![(0..rank).collect()], output, generate_extents(rng, rank, extent / 3.0, extent * 3.0))
}

/// A closed chain of three to five tensors, each with one open label.
fn generate_ring(rng: &mut Rng) -> NetworkSpec {
    let count = rng.usize(3..6);
    let inputs = (0..count).map(|i| shuffle_labels(rng, [i, (i + 1) % count, count + i])).collect();
    (inputs, shuffle_labels(rng, count..2 * count), generate_extents(rng, 2 * count, 8.0, 200.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cpu_gets_reduced_cases() {
        let reduced = |limits| {
            let cases = generate_lists(limits).unwrap().into_iter().flat_map(|list| list.cases);
            cases.filter(|case| case.name.ends_with("_reduced")).count()
        };
        assert_eq!((reduced(Limits::GPU), reduced(Limits::CPU)), (0, 40));
    }
}
