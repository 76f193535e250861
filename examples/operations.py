"""Time the operations of operations.rs in eager PyTorch, and print each one's time and checksum.

python examples/operations.py cuda > times.json
cargo run --release --example operations -- times.json
"""

import json
import math
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional, grad

SIDES = [15, 2001]
ROUND_SECONDS = 0.005
ROUNDS = 5


def operations(n: int, device: str, path: Path) -> dict[str, Callable[[], Any]]:
    def tensor(shape: list[int], seed: int) -> Any:
        counts = (torch.arange(math.prod(shape)) + seed) ** 2 % 1_000_003 * 7919 % 10_007
        return (counts.float() / 10_007 - 0.5).reshape(shape).to(device)

    def assign() -> Any:
        target[1:, 1:] = x[1:, 1:]
        return target

    def save() -> Any:
        np.save(path, x.cpu().numpy())
        return x

    x, y, z, target = (tensor([n, n], seed) for seed in [1, 2, 3, 2])
    host, turned, row, corner = x.cpu(), y.T, y[0], x[0, 0]
    indices = torch.arange(n, device=device) * 7 % n
    batch, channels, width = 1 + n // 128, 4 + n // 32, 15 + n // 50
    image = tensor([batch, channels, width, width], 1)
    w, each = tensor([channels, channels, 3, 3], 2), tensor([channels, 1, 3, 3], 3)
    a = tensor([12 + n // 4] * 2, 1).double()
    return {
        "view": lambda: x[1:, ::2].T,
        "from the host": lambda: host.to(device, copy=True),
        "to the host": lambda: x.to("cpu", copy=True),
        "item": corner.item,
        "zeros": lambda: torch.zeros(n, n, device=device),
        "full": lambda: torch.full([n, n], 2.0, device=device),
        "eye": lambda: torch.eye(n, device=device),
        "arange": lambda: torch.arange(n * n, device=device),
        "random uniform": lambda: torch.rand(n, n, device=device),
        "random normal": lambda: torch.randn(n, n, device=device),
        "transpose": x.T.contiguous,
        "concatenate": lambda: torch.cat([x, y], 1),
        "gather rows": lambda: x.index_select(0, indices),
        "gather columns": lambda: x.index_select(1, indices),
        "assign to a slice": assign,
        "save": save,
        "load": lambda: torch.from_numpy(np.load(path)).to(device),
        "add": lambda: x + y,
        "add a transpose": lambda: x + turned,
        "cast": x.bfloat16,
        "exp": x.exp,
        "sin": x.sin,
        "select": lambda: torch.where(x < 0, y, x),
        "norm": lambda: torch.linalg.vector_norm(x),
        "sum of rows": lambda: x.sum(1),
        "max of columns": lambda: x.amax(0),
        "argmax": lambda: x.argmax(1),
        "softmax": lambda: x.softmax(1),
        "layer norm": lambda: functional.layer_norm(x, [n]),
        "matmul": lambda: x @ y,
        "matrix times vector": lambda: x @ row,
        "accumulate": lambda: z.addmm_(x, y, beta=0.5),
        "convolution": lambda: functional.conv2d(image, w, padding=1),
        "depthwise": lambda: functional.conv2d(image, each, padding=1, groups=channels),
        "input gradient": lambda: grad.conv2d_input(image.shape, w, image, padding=1),
        "weight gradient": lambda: grad.conv2d_weight(image, w.shape, image, padding=1),
        "max pooling": lambda: functional.max_pool2d(image, 3, 2, 1),
        "mean pooling": lambda: functional.avg_pool2d(image, 2),
        "qr": lambda: torch.linalg.qr(a).R,
        "svd": lambda: torch.linalg.svd(a, full_matrices=False).S,
        "eigh": lambda: torch.linalg.eigh(a).eigenvalues,
    }


def measure(call: Callable[[], Any], device: str) -> tuple[float, float]:
    """The microseconds of a call in the best of several rounds, and the first call's checksum."""

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device != "cpu":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    values = torch.as_tensor(call()).cpu().double().abs().flatten()
    checksum = (values * (torch.arange(len(values)) % 7 + 1)).sum().item()
    least = seconds(3)
    for _ in range(ROUNDS):
        least = min(least, seconds(math.ceil(ROUND_SECONDS / least)))
    return least * 1e6, checksum


def main() -> None:
    device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as directory:
        times = {
            f"{name} {side}": measure(call, device)
            for side in SIDES
            for name, call in operations(side, device, Path(directory, "x.npy")).items()
        }
    print(json.dumps(times))


if __name__ == "__main__":
    main()
