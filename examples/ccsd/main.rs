//! The MP2 and CCSD correlation energies of water, from integrals that PySCF saved.
//!
//! The argument is a file from `ccsd.py`, which also times the same program in PyTorch. Without one,
//! the basis is 6-31G. The equations are those for closed shells with the singles folded into the
//! integrals: Helgaker, Jørgensen and Olsen, *Molecular Electronic-Structure Theory*, section 13.7.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use einsmith::files::Archive;
use einsmith::ndarray::Array2;
use einsmith::{Device, einsum, s};

type Tensor = einsmith::Tensor<f64>;

const SMALL_BASIS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/ccsd/water-6-31g.npz");

/// A converged Hartree-Fock calculation. `ijkl` are occupied orbitals, `abcd` virtual ones, and
/// `pqrs` basis functions.
struct Molecule {
    core: Tensor,
    repulsion: Tensor,
    occupied: Tensor,
    unoccupied: Tensor,
    /// The energy that exciting from `i` to `a` takes.
    gaps: Tensor,
    /// PySCF's MP2 and CCSD energies.
    expected: Vec<f64>,
}

impl Molecule {
    fn load(path: &Path, device: &Device) -> Result<Self> {
        let mut file = Archive::open(path)?;
        let o = file.tensor::<i64>("occupied", device)?.item()? as usize;
        let mut read = |name| file.tensor::<f64>(name, device);
        let (orbitals, energies) = (read("orbitals")?, read("energies")?);
        // PySCF stores one triangle of each symmetric pair of indices, and of pairs.
        let triangle = |n: usize| {
            let index = |(p, q): (usize, usize)| (p.max(q) * (p.max(q) + 1) / 2 + p.min(q)) as i64;
            device.tensor(&Array2::from_shape_fn([n, n], index))
        };
        let (n, pairs) = (energies.len(), triangle(energies.len())?);
        let by_pairs = read("repulsion")?.gather(0, &triangle(n * (n + 1) / 2)?)?;
        Ok(Self {
            core: read("core")?,
            repulsion: by_pairs.gather(1, &pairs)?.gather(0, &pairs)?,
            occupied: orbitals.slice(s![.., ..o])?,
            unoccupied: orbitals.slice(s![.., o..])?,
            gaps: (&energies.slice(s![o..])? - &energies.slice(s![..o])?.reshape([o, 1])?)
                .eval()?,
            expected: read("correlation")?.to_vec()?,
        })
    }

    /// The MP2 and CCSD energies, and the number of iterations.
    fn correlation(&self) -> Result<([f64; 2], usize)> {
        let Self { repulsion, occupied, unoccupied, gaps, .. } = self;
        let ovov = transform(repulsion, [occupied, unoccupied, occupied, unoccupied])?;
        let l_ovov = (2.0 * &ovov - &ovov.permute([0, 3, 2, 1])?).eval()?;
        let row_gaps = gaps.reshape([gaps.shape(), &[1, 1]].concat())?;
        let mut t1 = gaps.device().zeros(gaps.shape())?;
        let mut t2 = (-&ovov / (&row_gaps + gaps)).eval()?;
        let energy = |t1: &Tensor, t2: &Tensor| {
            let doubles = einsum("iajb,iajb", [t2, &l_ovov]);
            (doubles + einsum("ia,jb,iajb", [t1, t1, &l_ovov])).eval()?.item()
        };
        let mp2 = energy(&t1, &t2)?;
        for iteration in 1..=100 {
            let [r1, r2] = self.residuals(&t1, &t2, &ovov, &l_ovov)?;
            t1.accumulate(1.0, -&r1 / gaps)?;
            t2.accumulate(1.0, -&r2 / (&row_gaps + gaps))?;
            if (r1.norm(..) + r2.norm(..)).eval()?.item()? < 1e-8 {
                return Ok(([mp2, energy(&t1, &t2)?], iteration));
            }
        }
        bail!("CCSD has not converged")
    }

    fn residuals(
        &self,
        t1: &Tensor,
        t2: &Tensor,
        ovov: &Tensor,
        l_ovov: &Tensor,
    ) -> Result<[Tensor; 2]> {
        // The singles change the virtual orbitals on the left of an integral, and the occupied on its right.
        let (g, o, v) = (&self.repulsion, &self.occupied, &self.unoccupied);
        let left = &(v - einsum("pi,ia->pa", [o, t1])).eval()?;
        let right = &(o + einsum("pa,ia->pi", [v, t1])).eval()?;
        // All but two of the blocks that are needed have an occupied orbital on the left.
        let half = einsum("pqrs,rk->pqks", [g, o]).eval()?;
        let block =
            |[p, q, s]: [&Tensor; 3]| einsum("pqks,pw,qx,sz->wxkz", [&half, p, q, s]).eval();
        let (oooo, ooov) = (block([o, right, right])?, block([o, right, v])?);
        let (voov, vvoo) = (block([left, right, v])?, block([left, v, right])?);
        let vvov = block([left, v, v])?;
        let coulomb = einsum("pqks,sk->pq", [&half, right]);
        let fock = (&self.core + 2.0 * coulomb - einsum("pskq,sk->pq", [&half, right])).eval()?;
        let u = (2.0 * t2 - &t2.permute([2, 1, 0, 3])?).eval()?;

        let r1 = einsum("kcid,adkc->ia", [&u, &vvov]) - einsum("kalc,kilc->ia", [&u, &ooov])
            + einsum("iakc,pq,pk,qc->ia", [&u, &fock, o, v])
            + einsum("pq,pa,qi->ia", [&fock, left, right]);

        // The integrals over four virtual orbitals are never formed.
        let pairs = einsum("qi,sj->iqjs", [right, right]) + einsum("icjd,qc,sd->iqjs", [t2, v, v]);
        let mut r2 = einsum("pqrs,iqjs,pa,rb->iajb", [g, &pairs.eval()?, left, left]).eval()?;
        let holes = (&oooo + einsum("icjd,kcld->kilj", [t2, ovov])).eval()?;
        r2.accumulate(1.0, einsum("kalb,kilj->iajb", [t2, &holes]))?;

        let exchange = (&vvoo - 0.5 * einsum("laid,kdlc->acki", [t2, ovov])).eval()?;
        let exchange_term = einsum("kbjc,acki->iajb", [t2, &exchange]).eval()?;
        let l_voov = vvoo.permute([0, 3, 2, 1])?;
        let ring =
            (2.0 * &voov - &l_voov + 0.5 * einsum("iald,ldkc->aikc", [&u, l_ovov])).eval()?;
        let f_vv = einsum("pq,pb,qc->bc", [&fock, left, v]) - einsum("kbld,ldkc->bc", [&u, ovov]);
        let f_oo = einsum("pq,pk,qj->kj", [&fock, o, right]) + einsum("lcjd,kdlc->kj", [&u, ovov]);
        let one_side = (0.5 * (einsum("jbkc,aikc->iajb", [&u, &ring]) - &exchange_term)
            - &exchange_term.permute([2, 1, 0, 3])?
            + einsum("iajc,bc->iajb", [t2, &f_vv.eval()?])
            - einsum("iakb,kj->iajb", [t2, &f_oo.eval()?]))
        .eval()?;
        r2.accumulate(1.0, &one_side + &one_side.permute([2, 3, 0, 1])?)?;
        Ok([r1.eval()?, r2])
    }
}

fn transform(repulsion: &Tensor, [p, q, r, s]: [&Tensor; 4]) -> einsmith::Result<Tensor> {
    einsum("pqrs,pw,qx,ry,sz->wxyz", [repulsion, p, q, r, s]).eval()
}

/// Prints the energies and the time, and fails unless they are PySCF's to 1e-8 hartree.
fn check(molecule: &Molecule) -> Result<()> {
    let start = Instant::now();
    let (energies @ [mp2, ccsd], iterations) = molecule.correlation()?;
    let milliseconds = start.elapsed().as_secs_f64() * 1e3;
    println!("MP2 {mp2:.10}, CCSD {ccsd:.10}: {iterations} iterations in {milliseconds:.1} ms");
    let expected = &molecule.expected;
    let agrees = expected.len() == 2 && (0..2).all(|i| (energies[i] - expected[i]).abs() < 1e-8);
    ensure!(agrees, "PySCF finds {expected:?}");
    Ok(())
}

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).map_or(SMALL_BASIS.into(), PathBuf::from);
    let device = einsmith::detect()?;
    let molecule = Molecule::load(&path, &device)?;
    println!("{} basis functions, on {device}", molecule.core.shape()[0]);
    // The first run plans each contraction, and on a GPU starts to compile.
    for _ in 0..5 {
        check(&molecule)?;
        device.finish_compiling();
    }
    Ok(())
}

#[test]
fn energies_agree_with_pyscf() -> Result<()> {
    check(&Molecule::load(Path::new(SMALL_BASIS), &einsmith::detect()?)?)
}
