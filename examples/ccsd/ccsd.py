"""Saves water's integrals and energies from PySCF, or times the ccsd example's program in PyTorch.

save BASIS FILE.npz
time FILE.npz          (with opt_einsum installed, so that PyTorch orders its contractions)
"""

import sys
import time

import numpy as np
import torch
from torch import Tensor, einsum

WATER = "O 0 0 0; H 0 -0.757 0.587; H 0 0.757 0.587"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def save(basis: str, path: str) -> None:
    from pyscf import cc, gto, mp, scf

    molecule = gto.M(atom=WATER, basis=basis, verbose=0)
    field = scf.RHF(molecule).run(conv_tol=1e-13, conv_tol_grad=1e-10, max_cycle=200)
    coupled = cc.CCSD(field).run(conv_tol=1e-12, conv_tol_normt=1e-9, max_cycle=200)
    assert field.converged and coupled.converged
    np.savez_compressed(
        path,
        occupied=molecule.nelectron // 2,
        orbitals=field.mo_coeff,
        energies=field.mo_energy,
        core=field.get_hcore(),
        repulsion=molecule.intor("int2e", aosym="s8"),
        correlation=[mp.MP2(field).run().e_corr, coupled.e_corr],
    )


def triangle(n: int) -> Tensor:
    p = torch.arange(n, device=DEVICE)
    high, low = torch.maximum(p[:, None], p), torch.minimum(p[:, None], p)
    return high * (high + 1) // 2 + low


class Molecule:
    """See main.rs, which this follows line by line."""

    def __init__(self, path: str) -> None:
        file = {name: torch.tensor(array, device=DEVICE) for name, array in np.load(path).items()}
        o, n = int(file["occupied"]), len(file["energies"])
        self.core = file["core"]
        self.repulsion = file["repulsion"][triangle(n * (n + 1) // 2)][:, triangle(n)][triangle(n)]
        self.occupied, self.unoccupied = file["orbitals"][:, :o], file["orbitals"][:, o:]
        self.gaps = file["energies"][o:] - file["energies"][:o, None]
        self.expected = file["correlation"].tolist()

    def correlation(self) -> tuple[list[float], int]:
        o, v, gaps = self.occupied, self.unoccupied, self.gaps
        ovov = einsum("pqrs,pw,qx,ry,sz->wxyz", self.repulsion, o, v, o, v)
        l_ovov = 2 * ovov - ovov.permute(0, 3, 2, 1)
        pair_gaps = gaps[:, :, None, None] + gaps
        t1, t2 = torch.zeros_like(gaps), -ovov / pair_gaps

        def energy() -> float:
            return float(einsum("iajb,iajb", t2, l_ovov) + einsum("ia,jb,iajb", t1, t1, l_ovov))

        mp2 = energy()
        for iteration in range(1, 101):
            r1, r2 = self.residuals(t1, t2, ovov, l_ovov)
            t1 -= r1 / gaps
            t2 -= r2 / pair_gaps
            if r1.norm() + r2.norm() < 1e-8:
                return [mp2, energy()], iteration
        raise RuntimeError("CCSD has not converged")

    def residuals(self, t1: Tensor, t2: Tensor, ovov: Tensor, l_ovov: Tensor) -> list[Tensor]:
        g, o, v = self.repulsion, self.occupied, self.unoccupied
        left, right = v - einsum("pi,ia->pa", o, t1), o + einsum("pa,ia->pi", v, t1)
        half = einsum("pqrs,rk->pqks", g, o)

        def block(p: Tensor, q: Tensor, s: Tensor) -> Tensor:
            return einsum("pqks,pw,qx,sz->wxkz", half, p, q, s)

        oooo, ooov = block(o, right, right), block(o, right, v)
        voov, vvoo, vvov = block(left, right, v), block(left, v, right), block(left, v, v)
        coulomb = einsum("pqks,sk->pq", half, right)
        fock = self.core + 2 * coulomb - einsum("pskq,sk->pq", half, right)
        u = 2 * t2 - t2.permute(2, 1, 0, 3)

        r1 = einsum("kcid,adkc->ia", u, vvov) - einsum("kalc,kilc->ia", u, ooov)
        r1 += einsum("iakc,pq,pk,qc->ia", u, fock, o, v) + einsum("pq,pa,qi->ia", fock, left, right)

        pairs = einsum("qi,sj->iqjs", right, right) + einsum("icjd,qc,sd->iqjs", t2, v, v)
        r2 = einsum("pqrs,iqjs,pa,rb->iajb", g, pairs, left, left)
        r2 += einsum("kalb,kilj->iajb", t2, oooo + einsum("icjd,kcld->kilj", t2, ovov))

        crossed = einsum("kbjc,acki->iajb", t2, vvoo - 0.5 * einsum("laid,kdlc->acki", t2, ovov))
        ring = 2 * voov - vvoo.permute(0, 3, 2, 1) + 0.5 * einsum("iald,ldkc->aikc", u, l_ovov)
        f_vv = einsum("pq,pb,qc->bc", fock, left, v) - einsum("kbld,ldkc->bc", u, ovov)
        f_oo = einsum("pq,pk,qj->kj", fock, o, right) + einsum("lcjd,kdlc->kj", u, ovov)
        one_side = (
            0.5 * (einsum("jbkc,aikc->iajb", u, ring) - crossed)
            - crossed.permute(2, 1, 0, 3)
            + einsum("iajc,bc->iajb", t2, f_vv)
            - einsum("iakb,kj->iajb", t2, f_oo)
        )
        return [r1, r2 + one_side + one_side.permute(2, 3, 0, 1)]


def measure(path: str) -> None:
    assert torch.backends.opt_einsum.is_available(), "install opt_einsum"
    molecule = Molecule(path)
    print(f"{len(molecule.core)} basis functions, PyTorch on {DEVICE}")
    for _ in range(5):
        start = time.perf_counter()
        (mp2, ccsd), iterations = molecule.correlation()
        milliseconds = (time.perf_counter() - start) * 1e3
        print(f"MP2 {mp2:.10f}, CCSD {ccsd:.10f}: {iterations} iterations in {milliseconds:.1f} ms")
        np.testing.assert_allclose([mp2, ccsd], molecule.expected, rtol=0, atol=1e-8)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["save", basis, path]:
            save(basis, path)
        case ["time", path]:
            measure(path)
        case _:
            sys.exit(__doc__)
