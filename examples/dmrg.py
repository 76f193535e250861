"""The program of dmrg.rs in PyTorch, and exact diagonalisation for short chains.

pip install torch scipy
python examples/dmrg.py [SITES] [BOND DIMENSION] [SWEEPS] [--exact]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

KRYLOV = 6
CUTOFF = 1e-15
ONE, Z, UP = np.eye(2), np.diag([0.5, -0.5]), np.array([[0.0, 1.0], [0.0, 0.0]])


def exact(sites: int) -> float:
    from scipy import sparse

    bond = np.kron(Z, Z) + (np.kron(UP, UP.T) + np.kron(UP.T, UP)) / 2
    terms = (
        sparse.kron(sparse.kron(sparse.eye(2**i), bond), sparse.eye(2 ** (sites - i - 2)))
        for i in range(sites - 1)
    )
    return float(sparse.linalg.eigsh(sum(terms), k=1, which="SA")[0][0])


def lanczos(start: Any, apply: Callable[[Any], Any]) -> tuple[float, Any]:
    basis, projected = start.new_zeros(KRYLOV, start.numel()), np.zeros((KRYLOV, KRYLOV))
    following, norm, size = start.flatten(), 1.0, 0
    while size < KRYLOV and norm > 1e-7:
        torch.div(following, norm, out=basis[size])
        following = apply(basis[size].view(start.shape)).flatten()
        overlaps = basis @ following
        following.addmv_(basis.T, overlaps, alpha=-1)
        following.addmv_(basis.T, basis @ following, alpha=-1)
        projected[size] = overlaps.cpu().numpy()
        norm, size = following.norm().item(), size + 1
    values, vectors = np.linalg.eigh(projected[:size, :size])
    return float(values[0]), start.new_tensor(vectors[:, 0]) @ basis[:size]


def apply_pair(left: Any, w: Any, right: Any, x: Any) -> Any:
    """One product at a time, in the cheapest order, which spares a search on each call."""
    x = torch.einsum("awb,btuf->awtuf", left, x)
    x = torch.einsum("awtuf,wvst->asvuf", x, w)
    x = torch.einsum("asvuf,vxru->asrxf", x, w)
    return torch.einsum("asrxf,exf->asre", x, right)


def extend(environment: Any, w: Any, site: Any) -> Any:
    x = torch.einsum("awc,ctd->awtd", environment, site)
    x = torch.einsum("awtd,wvst->asvd", x, w)
    return torch.einsum("asvd,asb->bvd", x, site)


def dmrg(device: str, sites: int, bond: int, sweeps: int) -> None:
    operator = np.zeros((5, 5, 2, 2))
    operator[:4, 0], operator[4, 1:] = [ONE, UP, UP.T, Z], [UP.T / 2, UP / 2, Z, ONE]
    w = torch.tensor(operator, device=device)

    def unit(length: int, at: int) -> Any:
        return w.new_tensor(np.eye(length)[at]).view(1, length, 1)

    def extend_right(environment: Any, site: Any) -> Any:
        return extend(environment, w.transpose(0, 1), site.transpose(0, 2))

    state = [unit(2, site % 2) for site in range(sites)]
    left, right = [unit(5, 4)] * (sites + 1), [unit(5, 0)] * (sites + 1)
    for site in range(sites - 1, 1, -1):
        right[site] = extend_right(right[site + 1], state[site])

    there = [(i, True) for i in range(sites - 2)]
    back = [(i, False) for i in reversed(range(sites - 1))]
    for sweep in range(sweeps):
        for i, moves_right in there + back:
            pair = torch.einsum("asb,btc->astc", state[i], state[i + 1])
            a, c = pair.shape[0], pair.shape[3]
            energy, lowest = lanczos(pair, partial(apply_pair, left[i], w, right[i + 2]))
            u, s, vh = torch.linalg.svd(lowest.view(2 * a, 2 * c), full_matrices=False)
            rank = min(bond, int((s.square().flip(0).cumsum(0) > CUTOFF).sum()))
            u, s, vh = u[:, :rank].reshape(a, 2, -1), s[:rank], vh[:rank].reshape(-1, 2, c)
            s = s / s.norm()
            if moves_right:
                left[i + 1] = extend(left[i], w, u)
                state[i], state[i + 1] = u, s[:, None, None] * vh
            else:
                right[i + 1] = extend_right(right[i + 2], vh)
                state[i], state[i + 1] = u * s, vh
        max_bond = max(site.shape[0] for site in state)
        print(f"sweep {sweep + 1}: {energy:.10f}, bond dimension {max_bond}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("sites", 100), ("bond", 256), ("sweeps", 5)]:
        parser.add_argument(name, type=int, nargs="?", default=default)
    parser.add_argument("--exact", action="store_true", help="diagonalise, up to about 20 sites")
    options = parser.parse_args()
    if options.exact:
        print(f"{exact(options.sites):.13f}")
        return
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.zeros(1, device=device)
    start = time.perf_counter()
    dmrg(device, options.sites, options.bond, options.sweeps)
    print(f"{time.perf_counter() - start:.2f} s on {device}")


if __name__ == "__main__":
    main()
