"""Time other libraries on a list of cases, and print what `einsmith bench --against` reads.

    pip install numpy ml_dtypes opt_einsum    # and any of the baselines
    python bench/peers.py bench/cases/applied.json --device cuda > times.json

The baselines are torch, jax and cutensor (cuquantum-python, on PyTorch's tensors) on a GPU, and
numpy, torch, jax and tblis (pytblis) on the CPU. Each follows the cheapest path that opt_einsum
finds, or the case's own, and returns a row-major result. A time is the median wall time a call, of
calls made back to back and ended by a synchronize. A result that is wrong gets no time.

A case with variants (`einsmith bench --vary N --list`) gets the mean time of one call on each, from
the baselines that accept new shapes without planning. A convolution is timed on torch alone, with
TF32 off and cuDNN's own choice of algorithm.
"""

import argparse
import contextlib
import copy
import importlib.util
import json
import math
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import opt_einsum
from numpy.typing import NDArray

Array = NDArray[Any]

# Each type, and a relative error that rounding stays below but a wrong result does not.
DTYPES: dict[str, tuple[Any, float]] = {
    "f16": (np.float16, 0.05),
    "bf16": (ml_dtypes.bfloat16, 0.1),
    "f32": (np.float32, 1e-3),
    "f64": (np.float64, 1e-9),
    "c64": (np.complex64, 1e-3),
    "c128": (np.complex128, 1e-9),
    "i32": (np.int32, 0),
    "i64": (np.int64, 0),
}
COMMON_FIELDS = {"name", "dtype", "offset", "multiply_adds"}
FIELDS_BY_KIND = {
    "expr": {"expr", "shapes", "path", "variants"},
    "inputs": {"inputs", "output", "sizes", "path"},
    "op": {"op", "shapes", "pad", "stride", "dilation", "groups", "channels_last"},
}
POOL_LENGTH = 1_048_573  # a prime, so that a wrong stride does not read an equal value
MAX_OPTIMAL_OPERANDS = 8
CHECKED_OUTPUTS = 64
BATCHES = 10


def view_prefixes(operands: Sequence[Any], shapes: Sequence[Sequence[int]]) -> list[Any]:
    """Views of the first elements of NumPy's or PyTorch's operands, under other shapes."""
    return [a.reshape(-1)[: math.prod(s)].reshape(s) for a, s in zip(operands, shapes, strict=True)]


class Problem:
    """A case with its path, its operands on the host, and a corner of its expected result."""

    def __init__(self, case: dict[str, Any]) -> None:
        if "expr" in case:
            expr, shapes = case["expr"], [tuple(shape) for shape in case["shapes"]]
        else:
            terms = ["".join(map(opt_einsum.get_symbol, labels)) for labels in case["inputs"]]
            expr = ",".join(terms) + "->" + "".join(map(opt_einsum.get_symbol, case["output"]))
            shapes = [tuple(case["sizes"][label] for label in labels) for labels in case["inputs"]]
        search = "optimal" if len(shapes) <= MAX_OPTIMAL_OPERANDS else "auto-hq"
        case_path = [tuple(step) for step in case.get("path", []) if step != "einsum_path"]
        self.path, info = opt_einsum.contract_path(
            expr, *shapes, shapes=True, optimize=case_path or search
        )
        self.terms: list[str] = info.input_subscripts.split(",")
        self.output: str = info.output_subscript
        self.sizes: dict[str, int] = info.size_dict
        rename = opt_einsum.parser.convert_to_valid_einsum_chars
        self.steps = [(step[0], rename(step[2])) for step in info.contraction_list]
        self.dtype, self.tolerance = DTYPES[case["dtype"]]
        self.offset: int = case.get("offset", 0)
        self.operands = list(self.generate_operands(shapes))
        self.corner = self.select_corner()
        self.expected = self.evaluate_corner()

    def create_variant(self, shapes: Sequence[Sequence[int]]) -> "Problem":
        """The same expression and path, on the start of each operand."""
        other = copy.copy(self)
        other.operands = view_prefixes(self.operands, shapes)
        other.sizes = {}
        for term, shape in zip(self.terms, shapes):
            for label, extent in zip(term, shape):
                other.sizes[label] = max(extent, other.sizes.get(label, 0))
        other.corner = other.select_corner()
        other.expected = other.evaluate_corner()
        return other

    def generate_operands(self, shapes: list[tuple[int, ...]]) -> Iterator[Array]:
        """Normal values, scaled so that the result of many operands does not overflow."""
        rng = np.random.default_rng(1)
        incidence_counts = Counter(label for term in self.terms for label in set(term))
        kind = np.dtype(self.dtype).kind
        for term, shape in zip(self.terms, shapes):
            pool: Array = rng.standard_normal(min(math.prod(shape), POOL_LENGTH))
            if kind == "c":
                pool = (pool + 1j * rng.standard_normal(len(pool))) / math.sqrt(2)
            if len(shapes) > 2 and kind != "i":
                reduced_labels = set(term) - set(self.output)
                pool *= math.prod(
                    max(self.sizes[k], 1) ** (-0.5 / incidence_counts[k]) for k in reduced_labels
                )
            yield np.resize(pool.astype(self.dtype), shape)

    def select_corner(self) -> dict[str, slice]:
        counts = {label: self.sizes[label] for label in self.output}
        while math.prod(counts.values()) > CHECKED_OUTPUTS:
            counts[max(counts, key=counts.__getitem__)] //= 2
        return {label: slice(-count, None) for label, count in counts.items()}

    def get_corner_slices(self, term: str) -> tuple[slice, ...]:
        return tuple(self.corner.get(label, slice(None)) for label in term)

    def evaluate_corner(self) -> Array:
        double = np.complex128 if np.dtype(self.dtype).kind == "c" else np.float64
        corners = [
            a[self.get_corner_slices(term)].astype(double)
            for term, a in zip(self.terms, self.operands)
        ]
        return np.asarray(self.contract(partial(np.einsum, optimize=True), corners))

    def contract(self, einsum: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Follow the path, with one call of `einsum` for each step."""
        live = list(operands)
        for positions, notation in self.steps:
            live.append(einsum(notation, *[live.pop(position) for position in positions]))
        return live[0]


@dataclass
class Runner:
    """A problem as one baseline runs it."""

    contract: Callable[[Sequence[Any]], Any]
    operands: Sequence[Any]
    wait: Callable[[Any], object] = lambda result: None
    to_numpy: Callable[[Any], Array] = np.asarray

    def call(self) -> Any:
        return self.contract(self.operands)


def create_host_runner(problem: Problem, einsum: Callable[..., Any]) -> Runner:
    return Runner(
        lambda ops: np.asarray(problem.contract(einsum, ops), order="C"), problem.operands
    )


@contextlib.contextmanager
def open_numpy(problem: Problem, device: str) -> Iterator[Runner]:
    if problem.dtype is ml_dtypes.bfloat16:
        raise TypeError("NumPy has no bf16")
    yield create_host_runner(problem, partial(np.einsum, optimize=True))


@contextlib.contextmanager
def open_tblis(problem: Problem, device: str) -> Iterator[Runner]:
    import pytblis

    if problem.dtype not in (np.float32, np.float64, np.complex64, np.complex128):
        raise TypeError("TBLIS has only single and double precision")
    yield create_host_runner(problem, pytblis.einsum)


def upload_torch_operands(problem: Problem, device: str) -> list[Any]:
    import torch

    def upload_array(array: Array) -> Any:
        if problem.dtype is ml_dtypes.bfloat16:
            values = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            values = torch.from_numpy(array)
        buffer = torch.empty(problem.offset + array.size, dtype=values.dtype, device=device)
        return buffer[problem.offset :].view(array.shape).copy_(values)

    return [upload_array(array) for array in problem.operands]


def create_torch_runner(
    contract: Callable[[Sequence[Any]], Any], operands: list[Any], device: str
) -> Runner:
    import torch

    return Runner(
        contract,
        operands,
        wait=lambda result: device != "cpu" and torch.cuda.synchronize(),
        to_numpy=lambda result: result.to(torch.complex128).cpu().numpy(),
    )


@contextlib.contextmanager
def open_torch(problem: Problem, device: str) -> Iterator[Runner]:
    import torch

    torch.set_float32_matmul_precision("highest")
    operands = upload_torch_operands(problem, device)
    yield create_torch_runner(
        lambda ops: problem.contract(torch.einsum, ops).contiguous(), operands, device
    )


@contextlib.contextmanager
def open_cutensor(problem: Problem, device: str) -> Iterator[Runner]:
    from cuquantum.tensornet import Network

    pairs = zip(upload_torch_operands(problem, device), map(list, problem.terms))
    interleaved = [*(item for pair in pairs for item in pair), list(problem.output)]
    with Network(*interleaved, options={"blocking": "auto"}) as network:
        is_pairwise = all(len(step) == 2 for step in problem.path)
        network.contract_path({"path": problem.path} if is_pairwise else None)
        network.autotune(iterations=5)
        yield create_torch_runner(lambda _: network.contract().contiguous(), [], device)


@contextlib.contextmanager
def open_jax(problem: Problem, device: str) -> Iterator[Runner]:
    # By default JAX takes most of the GPU's memory, which the other baselines need.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    operands = jax.device_put(problem.operands, jax.devices("cpu" if device == "cpu" else "gpu")[0])
    contract = jax.jit(partial(problem.contract, partial(jax.numpy.einsum, precision="highest")))
    yield Runner(contract, operands, wait=jax.block_until_ready)


# Each baseline's module, the devices that it has, and how it is set up.
BASELINES = {
    "cutensor": ("cuquantum", ["cuda"], open_cutensor),
    "jax": ("jax", ["cpu", "cuda"], open_jax),
    "numpy": ("numpy", ["cpu"], open_numpy),
    "tblis": ("pytblis", ["cpu"], open_tblis),
    "torch": ("torch", ["cpu", "cuda"], open_torch),
}
# These plan or compile for each shape, so they get no case with variants.
PLANNING_BASELINES = {"cutensor", "jax"}


def check_result(problem: Problem, runner: Runner, result: Any) -> None:
    corner = runner.to_numpy(result[problem.get_corner_slices(problem.output)]).astype(
        np.complex128
    )
    difference, norm = np.linalg.norm(corner - problem.expected), np.linalg.norm(problem.expected)
    if not difference <= problem.tolerance * norm:
        raise ValueError(f"the result is wrong by {difference / norm:.1e}")


def measure_microseconds(runner: Runner, budget: float, once: bool) -> float:
    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            runner.call()
        runner.wait(runner.call())
        return (time.perf_counter() - start) / calls

    first = batch(1)
    if once and first > budget:
        return round(first * 1e6, 2)
    calls = max(1, int(budget / BATCHES / min(first, batch(1))))
    times: list[float] = []
    while len(times) < 3 or sum(times) * calls < budget:
        times.append(batch(calls))
    return round(statistics.median(times) * 1e6, 2)


def measure_variants(problem: Problem, runner: Runner, variants: list[list[list[int]]]) -> float:
    """Call each variant once, and check the first, the middle and the last."""
    views = [view_prefixes(runner.operands, shapes) for shapes in variants]
    results = dict.fromkeys([0, len(views) // 2, len(views) - 1])
    start = time.perf_counter()
    for index, operands in enumerate(views):
        if index in results:
            results[index] = runner.contract(operands)
        else:
            runner.contract(operands)
    runner.wait(results[len(views) - 1])
    seconds = time.perf_counter() - start
    for index, result in results.items():
        check_result(problem.create_variant(variants[index]), runner, result)
    return round(seconds / len(views) * 1e6, 2)


def measure_torch_workspace(runner: Runner) -> float:
    """The most that a call allocates besides its result. cuBLAS's workspace is not counted."""
    import torch

    torch.cuda.reset_peak_memory_stats()
    result = runner.call()
    workspace: int = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return workspace


def time_convolution(case: dict[str, Any], options: argparse.Namespace) -> dict[str, float]:
    import torch

    torch.backends.cudnn.allow_tf32 = False
    dtype, tolerance = DTYPES[case["dtype"]]
    kind = getattr(torch, np.dtype(dtype).name)
    x, w = (torch.randn(shape, dtype=kind, device=options.device) for shape in case["shapes"])
    if case.get("channels_last"):
        x, w = x.movedim(-1, 1), w.movedim(-1, 1)
    function = getattr(torch.nn.functional, case["op"])
    dilation, groups = case.get("dilation", [1]), case.get("groups", 1)
    convolve = partial(function, stride=case["stride"], padding=case["pad"], dilation=dilation)
    runner = create_torch_runner(
        lambda pair: convolve(*pair, groups=groups), [x, w], options.device
    )

    # The last channel of the last image, on the CPU. It reads the last group of input channels.
    double = torch.promote_types(kind, torch.float64)
    expected = convolve(x[-1:, -w.shape[1] :].cpu().to(double), w[-1:].cpu().to(double))
    error = (runner.call()[-1:, -1:].cpu() - expected).norm() / expected.norm()
    if not error <= tolerance:
        print(f"{case['name']}: no time for torch: it is wrong by {error:.1e}", file=sys.stderr)
        return {}
    return {"torch_us": measure_microseconds(runner, options.milliseconds / 1e3, options.once)}


def read_cases(path: Path) -> Iterator[dict[str, Any]]:
    """A convolution that names no type stands for one in f32 and one in bf16."""
    for case in json.loads(path.read_text(encoding="utf-8-sig")):
        kind = next((key for key in FIELDS_BY_KIND if key in case), None)
        if kind is None:
            sys.exit(f"{path}: case {case.get('name')!r} has no field `expr`, `inputs` or `op`")
        if unknown := case.keys() - COMMON_FIELDS - FIELDS_BY_KIND[kind]:
            sys.exit(f"{path}: case {case.get('name')!r}: unknown field `{min(unknown)}`")
        if kind == "op" and "dtype" not in case:
            yield from ({**case, "dtype": dtype} for dtype in ["f32", "bf16"])
        else:
            yield case


def time_case(
    case: dict[str, Any], baselines: list[str], options: argparse.Namespace
) -> dict[str, float]:
    if "op" in case:
        return time_convolution(case, options) if "torch" in baselines else {}
    problem, variants, times = Problem(case), case.get("variants"), {}
    workspace: dict[str, float] = {}
    for baseline in baselines:
        if variants and baseline in PLANNING_BASELINES:
            continue
        try:
            with BASELINES[baseline][2](problem, options.device) as runner:
                check_result(problem, runner, runner.call())
                if baseline == "torch" and options.device == "cuda":
                    workspace["torch_scratch_bytes"] = measure_torch_workspace(runner)
                if variants:
                    times[f"{baseline}_us"] = measure_variants(problem, runner, variants)
                else:
                    budget = options.milliseconds / 1e3
                    times[f"{baseline}_us"] = measure_microseconds(runner, budget, options.once)
        except Exception as error:  # noqa: BLE001 (each baseline rejects cases in its own way)
            print(f"{case['name']}: no time for {baseline}: {error}", file=sys.stderr)
    print(case["name"], times, file=sys.stderr)
    return {"best_us": min(times.values()), **times, **workspace} if times else {}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", type=Path, nargs="+", help="JSON lists of cases")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--peer", choices=BASELINES, action="append", help="default: all installed")
    parser.add_argument("--filter", action="append", help="text in a case's LIST/NAME/TYPE")
    parser.add_argument("--milliseconds", type=float, default=100, help="timing for each case")
    parser.add_argument("--once", action="store_true", help="time longer calls only once")
    options = parser.parse_args()

    available = [
        name
        for name, (module, devices, _) in BASELINES.items()
        if options.device in devices and importlib.util.find_spec(module)
    ]
    baselines = options.peer or available
    if not baselines or not set(baselines) <= set(available):
        parser.error(
            f"the baselines installed for {options.device} are: {', '.join(available) or 'none'}"
        )

    lines = []
    for path in options.cases:
        for case in read_cases(path):
            full_name = f"{path.stem}/{case['name']}/{case['dtype']}"
            if options.filter and not any(text in full_name for text in options.filter):
                continue
            if times := time_case(case, baselines, options):
                head = {"name": case["name"], "dtype": case["dtype"]}
                lines.append(json.dumps({**head, **times}))
    if not lines:
        sys.exit("no case was timed")
    print("[\n" + ",\n".join(lines) + "\n]")


if __name__ == "__main__":
    main()
