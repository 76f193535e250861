//! The ground state of the spin-½ Heisenberg chain, by two-site DMRG.
//!
//!     cargo run --release --example dmrg -- [SITES] [BOND DIMENSION] [SWEEPS]
//!
//! `dmrg.py` is the same program in PyTorch, and diagonalises short chains exactly.

use std::time::Instant;

use einsmith::linalg::{Truncation, eigh, svd};
use einsmith::ndarray::{Array2, Array4, array};
use einsmith::{Device, Result, Tensor, einsum, s};

/// The Lanczos vectors for each pair of sites. Later sweeps make up for so few.
const KRYLOV: usize = 6;
/// The fraction of the state's weight that a bond may drop.
const CUTOFF: f64 = 1e-15;

/// One site of the Hamiltonian, as left bond × right bond × bra × ket.
fn site_operator() -> Array4<f64> {
    let (one, z) = (Array2::eye(2), array![[0.5, 0.0], [0.0, -0.5]]);
    let (up, down) = (array![[0.0, 1.0], [0.0, 0.0]], array![[0.0, 0.0], [1.0, 0.0]]);
    let mut operator = Array4::zeros([5, 5, 2, 2]);
    let ends = [(0, 0, &one), (1, 0, &up), (2, 0, &down), (3, 0, &z), (4, 4, &one)];
    let starts = [(4, 1, &(0.5 * &down)), (4, 2, &(0.5 * &up)), (4, 3, &z)];
    for (left, right, matrix) in ends.into_iter().chain(starts) {
        operator.slice_mut(s![left, right, .., ..]).assign(matrix);
    }
    operator
}

/// The lowest eigenvalue of `apply` in the Krylov space of `start`, which has norm 1, and its vector.
fn lanczos(
    start: Tensor<f64>,
    apply: impl Fn(&Tensor<f64>) -> Result<Tensor<f64>>,
) -> Result<(f64, Tensor<f64>)> {
    let device = start.device().clone();
    let mut basis = device.zeros([KRYLOV, start.len()])?;
    let (mut projected, mut size) = (Array2::<f64>::zeros([KRYLOV; 2]), 0);
    let (mut next, mut norm) = (start.reshape([start.len()])?, 1.0);
    while size < KRYLOV && norm > 1e-7 {
        basis.slice_mut(s![size, ..])?.assign(einsum("i", [&next]).scale(1.0 / norm))?;
        next =
            apply(&basis.slice(s![size, ..])?.reshape(start.shape())?)?.reshape([start.len()])?;
        // One pass leaves too much once the state has converged. Rows of zeros keep the shapes fixed.
        for pass in 0..2 {
            let overlaps = einsum("ki,i->k", [&basis, &next]).eval()?;
            next.accumulate(1.0, einsum("ki,k->i", [&basis, &overlaps]).scale(-1.0))?;
            if pass == 0 {
                projected.row_mut(size).assign(&overlaps.to_ndarray()?);
            }
        }
        norm = einsum("i,i", [&next, &next]).eval()?.item()?.sqrt();
        size += 1;
    }
    let small = eigh(&einsmith::cpu().tensor(&projected.slice(s![..size, ..size]))?)?;
    let mut weights = small.vectors.slice(s![.., 0])?.to_vec()?;
    weights.resize(KRYLOV, 0.0);
    let lowest =
        einsum("ki,k->i", [&basis, &device.tensor_from_slice([KRYLOV], &weights)?]).eval()?;
    Ok((small.values.to_vec()?[0], lowest))
}

/// The energy and the largest bond dimension after each sweep forward and back.
fn dmrg(device: &Device, sites: usize, bond: usize, sweeps: usize) -> Result<Vec<(f64, usize)>> {
    let w = device.tensor(&site_operator())?;
    let unit = |len: usize, index: usize| {
        let values: Vec<_> = (0..len).map(|i| f64::from(i == index)).collect();
        device.tensor_from_slice([1, len, 1], &values)
    };
    // The state starts with alternating spins. Environment `i` holds the sites to one side of bond `i`.
    let mut state = (0..sites).map(|site| unit(2, site % 2)).collect::<Result<Vec<_>>>()?;
    let (mut left, mut right) = (vec![unit(5, 4)?; sites + 1], vec![unit(5, 0)?; sites + 1]);
    let extend_right =
        |r: &Tensor<f64>, b: &Tensor<f64>| einsum("bvd,asb,wvst,ctd->awc", [r, b, &w, b]).eval();
    for site in (2..sites).rev() {
        right[site] = extend_right(&right[site + 1], &state[site])?;
    }

    let mut energies = vec![(0.0, 0); sweeps];
    for (energy, max_bond) in &mut energies {
        let forward = (0..sites - 2).map(|site| (site, true));
        for (i, moves_right) in forward.chain((0..sites - 1).rev().map(|site| (site, false))) {
            let pair = einsum("asb,btc->astc", [&state[i], &state[i + 1]]).eval()?;
            let (a, c) = (pair.shape()[0], pair.shape()[3]);
            let (value, lowest) = lanczos(pair, |x| {
                einsum("awb,btuf,wvst,vxru,exf->asre", [&left[i], x, &w, &w, &right[i + 2]]).eval()
            })?;
            *energy = value;

            let factors = svd(
                &lowest.reshape([2 * a, 2 * c])?,
                Truncation::default().max_rank(bond).cutoff(CUTOFF),
            )?;
            let (u, vh) = (
                factors.u.reshape([a, 2, factors.s.len()])?,
                factors.vh.reshape([factors.s.len(), 2, c])?,
            );
            *max_bond = factors.s.len().max(*max_bond);
            let normalised = (1.0 - factors.discarded).sqrt().recip();
            if moves_right {
                left[i + 1] = einsum("awc,asb,wvst,ctd->bvd", [&left[i], &u, &w, &u]).eval()?;
                state[i + 1] = einsum("b,btc->btc", [&factors.s, &vh]).scale(normalised).eval()?;
                state[i] = u;
            } else {
                right[i + 1] = extend_right(&right[i + 2], &vh)?;
                state[i] = einsum("asb,b->asb", [&u, &factors.s]).scale(normalised).eval()?;
                state[i + 1] = vh;
            }
        }
    }
    Ok(energies)
}

fn main() -> anyhow::Result<()> {
    let argument =
        |index, default| std::env::args().nth(index).map_or(Ok(default), |text| text.parse());
    let (sites, bond, sweeps) = (argument(1, 100)?, argument(2, 256)?, argument(3, 5)?);
    anyhow::ensure!(sites >= 2 && bond >= 1, "it takes at least 2 sites and a bond dimension of 1");
    let device = einsmith::detect()?;
    let start = Instant::now();
    for (sweep, (energy, max_bond)) in dmrg(&device, sites, bond, sweeps)?.into_iter().enumerate() {
        println!("sweep {}: {energy:.10}, bond dimension {max_bond}", sweep + 1);
    }
    println!("{:.2} s on {device}", start.elapsed().as_secs_f64());
    Ok(())
}

#[test]
fn a_short_chain_has_the_exact_energy() -> Result<()> {
    // From `python examples/dmrg.py 12 --exact`.
    const EXACT: f64 = -5.142_090_632_840_5;
    let energies = dmrg(&einsmith::detect()?, 12, 64, 6)?;
    assert!((energies[5].0 - EXACT).abs() < 1e-10, "{energies:?}");
    Ok(())
}
