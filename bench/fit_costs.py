"""Fits one cost model's table of constants to the times from `einsmith bench --schedules`.

    cargo build --workspace --example evaluate_costs
    einsmith bench --list > cases.json
    einsmith bench --cases cases.json --schedules --json > times.jsonl
    python bench/fit_costs.py gpu-kernels cases.json times.jsonl

The formulas exist only in Rust: `evaluate_costs` estimates each measured schedule under trial
constants. A third of the cases are held out, and the table is rewritten only if they improve.
"""

import argparse
import json
import re
import subprocess
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

ROOT = Path(__file__).resolve().parent.parent
EVALUATOR = ROOT / "target/debug/examples/evaluate_costs"
MODELS = ("cpu", "cpu-heuristic", "gpu-kernels", "gpu-heuristic", "gpu-library")

# The variables are the logarithms of factors on the current constants.
MAX_LOG_FACTOR = np.log(4.0)
DIFFERENCE_STEP = 0.01
# The weights of a variable and of a case's common error, relative to errors within a case.
PRIOR_WEIGHT = 0.1
COMMON_ERROR_WEIGHT = 0.5
# A smaller decrease of the held-out regret is within the noise of the measurements.
MIN_REGRET_DECREASE = 0.01

Vector = NDArray[np.float64]
Table = dict[str, Any]


def flatten_constants(value: Any) -> Iterator[float]:
    """Yields the floats of a field or a list of fields. Integers and nested tables are fixed."""
    if isinstance(value, list):
        for item in value:
            yield from flatten_constants(item)
    elif isinstance(value, float):
        yield value


def replace_constants(value: Any, replacements: Iterator[float]) -> Any:
    if isinstance(value, list):
        return [replace_constants(item, replacements) for item in value]
    return float(next(replacements)) if isinstance(value, float) else value


class Model:
    """A running `evaluate_costs`, with its table and its measurements."""

    def __init__(self, evaluator: Path, name: str, cases: Path, measurements: Path) -> None:
        self.process = subprocess.Popen(
            [evaluator, name, cases, measurements],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        header = self.read_reply()
        self.table_name: str = header["table"]
        self.table: Table = header["constants"]
        self.constants = np.array([*flatten_constants([*self.table.values()])])
        samples = header["samples"]
        self.log_times: Vector = np.log([sample["us"] for sample in samples])
        indices: dict[tuple[str, str], list[int]] = {}
        for index, sample in enumerate(samples):
            indices.setdefault((sample["name"], sample["dtype"]), []).append(index)
        # Each case is a list of sample indices. The dtypes of one name are in the same set.
        self.training: list[list[int]] = []
        self.held_out: list[list[int]] = []
        for (case_name, _), case in indices.items():
            is_held_out = zlib.crc32(case_name.encode()) % 3 == 0
            (self.held_out if is_held_out else self.training).append(case)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.communicate()

    def read_reply(self) -> Any:
        assert self.process.stdout
        if line := self.process.stdout.readline():
            return json.loads(line)
        sys.exit(f"evaluate_costs exited with status {self.process.wait()}")

    def build_table(self, constants: Vector) -> Table:
        values = iter(constants)
        return {name: replace_constants(value, values) for name, value in self.table.items()}

    def estimate_log_times(self, constants: Vector) -> Vector:
        """Returns the log of each sample's estimate, or NaN where the model has none."""
        print(json.dumps(self.build_table(constants)), file=self.process.stdin, flush=True)
        return np.log(np.array(self.read_reply(), dtype=np.float64))


class Score(NamedTuple):
    # The mean over cases of ln(time of the sample with the lowest estimate / lowest time).
    regret: float
    # The root mean square of ln(estimate / time), with equal weight for each case.
    log_error: float


def compute_score(model: Model, constants: Vector, cases: list[list[int]]) -> Score:
    estimates, times = model.estimate_log_times(constants), model.log_times
    regrets = [times[case][estimates[case].argmin()] - times[case].min() for case in cases]
    errors = [np.mean((estimates[case] - times[case]) ** 2) for case in cases]
    return Score(float(np.mean(regrets)), float(np.sqrt(np.mean(errors))))


def fit_constants(model: Model, max_steps: int, prior_weight: float = PRIOR_WEIGHT) -> Vector:
    """Minimises the training cases' log errors. Returns constants with three significant digits.

    Regret is piecewise constant, so the objective is a surrogate: it favours a case's fast samples,
    and discounts the error that is common to them, which does not change the selection.
    """
    times = model.log_times
    weights = [np.exp(times[case].min() - times[case]) for case in model.training]

    def compute_residuals(variables: Vector) -> Vector:
        errors = np.nan_to_num(model.estimate_log_times(scale_constants(variables)) - times)
        residuals = [prior_weight * variables]
        for case, weight in zip(model.training, weights, strict=True):
            discount = (1 - COMMON_ERROR_WEIGHT) * np.average(errors[case], weights=weight)
            residuals.append((errors[case] - discount) * np.sqrt(weight / weight.sum()))
        return np.concatenate(residuals)

    def scale_constants(variables: Vector) -> Vector:
        constants = model.constants.copy()
        constants[active] *= np.exp(variables)
        return constants

    def compute_jacobian(variables: Vector) -> Vector:
        residuals, steps = compute_residuals(variables), DIFFERENCE_STEP * np.eye(len(variables))
        differences = [compute_residuals(variables + step) - residuals for step in steps]
        return np.column_stack(differences) / DIFFERENCE_STEP

    # A constant on which no training sample depends keeps its value.
    active = np.arange(len(model.constants))
    active = np.flatnonzero(compute_jacobian(np.zeros(len(active)))[len(active) :].any(axis=0))
    result = least_squares(
        compute_residuals,
        np.zeros(len(active)),
        compute_jacobian,
        bounds=(-MAX_LOG_FACTOR, MAX_LOG_FACTOR),
        method="dogbox",
        max_nfev=max_steps,
    )
    constants = scale_constants(result.x)
    constants[active] = [float(f"{value:.3g}") for value in constants[active]]
    return constants


def is_improvement(current: Score, fitted: Score) -> bool:
    has_lower_regret = fitted.regret <= current.regret - MIN_REGRET_DECREASE
    return has_lower_regret and fitted.log_error <= current.log_error


def format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.3g}") if value >= 1e5 else repr(value)


def rewrite_table(source: str, table_name: str, fields: Table) -> str:
    """Sets `fields` in the Rust constant `table_name`, and adds those that it inherits."""
    match = re.search(
        rf"const {table_name}: [^\n]*\{{\n(.*?)^\}};", source, re.DOTALL | re.MULTILINE
    )
    if not match:
        raise ValueError(f"the source defines no constant {table_name}")
    body = match[1]
    for name, value in fields.items():
        line = f"    {name}: {format_value(value)},\n"
        pattern = rf"^    {name}:(.*\n)(?:(?:     |    \]).*\n)*|^(?=    \.\.)"
        body, count = re.subn(pattern, line, body, count=1, flags=re.MULTILINE)
        if not count:
            raise ValueError(f"{table_name} has no field {name}")
    return source[: match.start(1)] + body + source[match.end(1) :]


def find_table_file(table_name: str) -> Path:
    command = ["git", "grep", "-lE", rf"const {table_name}: \w+ = \w+ \{{", "--", "*.rs"]
    (path,) = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return ROOT / path


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("cases", type=Path, help="the output of `einsmith bench --list`")
    parser.add_argument("measurements", type=Path, help="the output of `--schedules --json`")
    parser.add_argument("--evaluator", type=Path, default=EVALUATOR)
    parser.add_argument("--max-steps", type=int, default=12, help="the optimiser's step limit")
    parser.add_argument("--dry-run", action="store_true", help="do not rewrite the table")
    options = parser.parse_args()

    with Model(options.evaluator, options.model, options.cases, options.measurements) as model:
        if not model.training or not model.held_out:
            sys.exit("the measurements have too few cases for a training and a held-out set")
        constants = fit_constants(model, options.max_steps)
        table = model.build_table(constants)
        changes = {name: value for name, value in table.items() if value != model.table[name]}
        for name, value in changes.items():
            print(f"{name}: {format_value(model.table[name])} -> {format_value(value)}")
        for label, cases in (("training", model.training), ("held out", model.held_out)):
            current, fitted = (compute_score(model, c, cases) for c in (model.constants, constants))
            print(
                f"{label}, {len(cases)} cases, {sum(map(len, cases))} samples: "
                f"regret {np.expm1(current.regret):.1%} -> {np.expm1(fitted.regret):.1%}, "
                f"log error {current.log_error:.3f} -> {fitted.log_error:.3f}"
            )
    if not is_improvement(current, fitted):
        print(f"{model.table_name} is unchanged: the held-out cases do not improve")
    elif options.dry_run:
        print(f"{model.table_name} would be rewritten")
    else:
        path = find_table_file(model.table_name)
        path.write_text(rewrite_table(path.read_text(), model.table_name, changes))
        print(f"rewrote {model.table_name} in {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
