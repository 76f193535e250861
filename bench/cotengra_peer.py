"""Runs cotengra on einsmith's networks: its path search, or a circuit on einsmith's sliced path."""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import cotengra


def convert_network(case: dict[str, Any], sizes: list[int]) -> tuple[Any, Any, dict[str, int]]:
    """The inputs, output and sizes of a network, with letters for labels."""

    def convert_labels(labels: list[int]) -> tuple[str, ...]:
        return tuple(cotengra.get_symbol(label) for label in labels)

    inputs = [convert_labels(labels) for labels in case["inputs"]]
    return (
        inputs,
        convert_labels(case["output"]),
        dict(zip(convert_labels(list(range(len(sizes)))), sizes, strict=True)),
    )


def search_paths(options: argparse.Namespace) -> None:
    """Prints the cheapest path that the hyper-optimiser finds for each case."""
    for case in json.loads(options.file.read_text()):
        if options.filter not in case["name"]:
            continue
        optimiser = cotengra.HyperOptimizer(
            methods=["greedy", "kahypar"],
            minimize="flops",
            reconf_opts={},
            max_time=options.seconds,
            max_repeats=1_000_000,
            parallel=options.processes if options.processes > 1 else False,
        )
        start = time.perf_counter()
        cost = optimiser.search(*convert_network(case, case["sizes"])).contraction_cost()
        line = {"name": case["name"], "multiply_adds": cost, "log10": round(math.log10(cost), 3)}
        print(json.dumps(line | {"seconds": time.perf_counter() - start}), flush=True)


def time_circuit(options: argparse.Namespace) -> None:
    """Times PyTorch on what the example `circuit` exported, and checks its amplitudes."""
    import torch

    def create_tensor(components: list[list[float]], rank: int) -> Any:
        values = torch.view_as_complex(torch.tensor(components, dtype=torch.float32))
        return values.reshape([2] * rank).to(options.device)

    case = json.loads(options.file.read_text())
    sizes = [2] * (1 + max(label for labels in case["inputs"] for label in labels))
    tree = cotengra.ContractionTree.from_path(*convert_network(case, sizes), path=case["path"])
    for label, _ in case["slices"]:
        tree.remove_ind_(cotengra.get_symbol(label))
    pairs = zip(case["arrays"], case["inputs"], strict=True)
    arrays = [create_tensor(components, len(labels)) for components, labels in pairs]
    expected = create_tensor(case["amplitudes"], len(case["output"])).cpu()

    tree.contract_slice(arrays, 0).cpu()
    start = time.perf_counter()
    result = tree.contract(arrays).cpu()
    seconds = time.perf_counter() - start
    error = float(torch.linalg.vector_norm(result - expected) / torch.linalg.vector_norm(expected))
    print(json.dumps({"seconds": seconds, "slices": tree.nslices, "difference": error}))
    if not error < 1e-3:
        raise SystemExit("the amplitudes differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    search_parser = commands.add_parser("search", help=search_paths.__doc__)
    search_parser.add_argument("--seconds", type=float, default=10)
    search_parser.add_argument("--processes", type=int, default=2)
    search_parser.add_argument("--filter", default="")
    circuit_parser = commands.add_parser("circuit", help=time_circuit.__doc__)
    circuit_parser.add_argument("--device", default="cuda")
    for command, run in [(search_parser, search_paths), (circuit_parser, time_circuit)]:
        command.add_argument("file", type=Path)
        command.set_defaults(run=run)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
