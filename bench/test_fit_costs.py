"""Tests of fit_costs.py. They need `cargo build --workspace --example evaluate_costs`."""

import json
import random
import tempfile
import unittest
from pathlib import Path

import numpy as np
from fit_costs import (
    EVALUATOR,
    Model,
    Score,
    compute_score,
    find_table_file,
    fit_constants,
    is_improvement,
    rewrite_table,
)

# For each model, the factors by which the synthetic measurements' constants differ from the table's.
PERTURBATIONS = {
    "cpu": {"per_block": 1.8, "lane_reduction": 0.6},
    "cpu-heuristic": {"outer_vector": 1.5, "per_op": 0.6},
    "gpu-kernels": {"launch_seconds": 1.5, "mma_float64": 0.7},
    "gpu-heuristic": {"math_factor": 1.5},
    "gpu-library": {"host_seconds": 1.5},
}


class FitCostsTest(unittest.TestCase):
    def start_model(self, name: str) -> Model:
        """Starts the model on seeded GEMMs, with placeholder times."""
        directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        rng, cases, lines = random.Random(1), [], []
        for index in range(24 if name == "cpu-heuristic" else 12):
            m, n, k = (int(2 ** rng.uniform(2, 7 if name.startswith("cpu") else 12)) for _ in "mnk")
            case = {"name": f"gemm_{index}", "dtype": "f64"}
            cases.append({**case, "expr": "mk,nk->mn", "shapes": [[m, k], [n, k]]})
            lines += [json.dumps({**case, "schedule": each, "us": 1.0}) for each in range(16)]
        paths = directory / "cases.json", directory / "times.jsonl"
        paths[0].write_text(json.dumps(cases))
        paths[1].write_text("\n".join(lines))
        model = self.enterContext(Model(EVALUATOR, name, *paths))
        self.assertEqual(len(model.log_times), len(cases if "heuristic" in name else lines))
        return model

    def test_recovers_perturbed_constants(self) -> None:
        for name, factors in PERTURBATIONS.items():
            with self.subTest(name):
                model = self.start_model(name)
                indices = model.build_table(np.arange(len(model.constants), dtype=np.float64))
                expected = model.constants.copy()
                for field, factor in factors.items():
                    expected[int(indices[field])] *= factor
                model.log_times = model.estimate_log_times(expected)

                actual = fit_constants(model, max_steps=8, prior_weight=1e-4)
                for field in factors:
                    index = int(indices[field])
                    self.assertAlmostEqual(actual[index] / expected[index], 1, delta=0.1, msg=field)
                before = compute_score(model, model.constants, model.held_out)
                after = compute_score(model, actual, model.held_out)
                self.assertLess(after.log_error, before.log_error / 5)

                # Each field of the real table can be rewritten.
                source = find_table_file(model.table_name).read_text()
                for field in (field for field in model.table if field != "heuristic"):
                    rewritten = rewrite_table(source, model.table_name, {field: 123.25})
                    self.assertEqual(rewritten.count(f"{field}: 123.25,\n"), 1)

    def test_rewrites_only_the_named_table(self) -> None:
        first = "const A: T = T {\n    x: 1.0,\n    y: [2.0],\n};\n"
        second = "const B: T = T {\n    y: [\n        3.0,\n    ],\n    ..A\n};\n"
        expected = "const B: T = T {\n    y: [4.5e12],\n    x: 0.5,\n    ..A\n};\n"
        actual = rewrite_table(first + second, "B", {"x": 0.5, "y": [4.5e12]})
        self.assertEqual(actual, first + expected)
        with self.assertRaisesRegex(ValueError, "A has no field z"):
            rewrite_table(first + second, "A", {"z": 1.0})

    def test_requires_lower_held_out_regret(self) -> None:
        current = Score(regret=0.05, log_error=0.3)
        self.assertTrue(is_improvement(current, Score(0.03, 0.3)))
        self.assertFalse(is_improvement(current, Score(0.049, 0.1)))
        self.assertFalse(is_improvement(current, Score(0.03, 0.4)))


if __name__ == "__main__":
    unittest.main()
