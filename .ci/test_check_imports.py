"""Tests of check_imports.py on synthetic crates."""

import tempfile
import unittest
from pathlib import Path
from typing import Any

from check_imports import check_dependencies, check_directories, find_module_cycles


class CheckImportsTest(unittest.TestCase):
    def setUp(self) -> None:
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def find_cycles(self, **sources: str) -> list[str]:
        for name, source in sources.items():
            (self.root / f"{name}.rs").write_text(source)
        cycles = find_module_cycles("x", self.root / "lib.rs")
        return [cycle.replace(f"{self.root}/", "") for cycle in cycles]

    def create_package(self, directory: str, dependency: str, kind: str | None) -> dict[str, Any]:
        manifest = self.root / directory / "Cargo.toml"
        manifest.parent.mkdir(exist_ok=True)
        manifest.write_text(f"[dependencies]\n{dependency}.workspace = true\n")
        dependencies = [{"name": dependency, "kind": kind}]
        return {"name": directory, "manifest_path": manifest, "dependencies": dependencies}

    def test_reports_sibling_cycle_through_reexport_and_descendant(self) -> None:
        cycles = self.find_cycles(
            lib="mod a; mod b; pub use a::A as Renamed;",
            a="pub struct A;\nmod inner {\n fn f() { super::super::b::g() } }",
            b="use crate::{Renamed, b::{self}};\npub fn g() {}",
        )
        expected = (
            "import cycle: x::a -> x::b -> x::a\n"
            "    a.rs:3: uses super::super::b::g, defined in b\n"
            "    b.rs:1: uses crate::Renamed, defined in a"
        )
        self.assertEqual(cycles, [expected])

    def test_reports_cycle_with_ancestor_only_if_it_uses_the_child(self) -> None:
        child = "use super::*; pub fn g(_: Root) {}"
        for reexport in ("pub use a::g;", "pub(crate) use a::*;"):
            parent = f"mod a; {reexport} pub struct Root;"
            self.assertEqual(self.find_cycles(lib=parent, a=child), [])
            self.assertEqual(len(self.find_cycles(lib=parent + "fn f() { g(Root) }", a=child)), 1)

    def test_ignores_tests_comments_and_literals(self) -> None:
        exempt = """
            /// [`crate::a::A`]
            pub fn g() { /* crate::a::A */ ('"', "crate::a::A", r#"" crate::a::A"#); }
            #[cfg(test)] fn h<T, U>(_: crate::a::A) {}
            #[cfg(all(test, unix))] mod tests { use crate::a::A; }
        """
        sources = {"lib": "mod a; mod b;", "a": "use crate::b::g; pub struct A;"}
        self.assertEqual(self.find_cycles(**sources, b=exempt), [])
        self.assertEqual(len(self.find_cycles(**sources, b=exempt + "use crate::a::A;")), 1)

    def test_reports_crate_cycle_of_normal_dependencies(self) -> None:
        for kind, expected_count in ((None, 1), ("dev", 0)):
            packages = [self.create_package("a", "b", None), self.create_package("b", "a", kind)]
            self.assertEqual(len(check_dependencies(packages, self.root)), expected_count)

    def test_reports_compiler_dependency_of_kernels(self) -> None:
        packages = [self.create_package(d, "einsmith-compiler", None) for d in ("core", "kernels")]
        (error,) = check_dependencies(packages, self.root)
        self.assertIn("kernels/Cargo.toml:2", error)

    def test_reports_unknown_directory(self) -> None:
        files = ["README.md", ".ci/run", "src/lib.rs", "benches/a.rs"]
        (error,) = check_directories([*map(Path, files)])
        self.assertIn("benches/", error)


if __name__ == "__main__":
    unittest.main()
