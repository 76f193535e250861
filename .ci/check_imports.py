#!/usr/bin/env python3
"""Checks the import structure of the checkout in the working directory.

- The normal dependencies between workspace crates have no cycle.
- For each module, the graph of its own code and its children has no cycle. A child includes all
  its descendants, and a reference is an edge to the module that defines the item. `mod`
  declarations, re-exports, `#[cfg(test)]` code and comments are not references.
- No crate under `backends/` or `kernels/` depends directly on the compiler.
- Every top-level directory is in `SOURCE_DIRECTORIES`.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

SOURCE_DIRECTORIES = {
    "src", "core", "kernels", "backends", "bench", "tests", "cli", "examples", "docs",
}  # fmt: skip
COMPILER_CRATE = "einsmith-compiler"
DIRECTORIES_WITHOUT_COMPILER = {"backends", "kernels"}

ITEM_KEYWORDS = {"struct", "enum", "union", "trait", "type", "fn", "const", "static"}
OPENING_BRACKETS, CLOSING_BRACKETS = {"(", "[", "{"}, {")", "]", "}"}
TOKEN_PATTERN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)
    |(?P<literal>[bc]?r(?P<hashes>\#*)".*?"(?P=hashes)|"(?:\\.|[^"\\])*"|'(?:\\.[^']*|[^'\\])')
    |\w+|::|\.\.|\S""",
    re.VERBOSE | re.DOTALL,
)
TEST_ATTRIBUTE_PATTERN = re.compile(r"#\[cfg\((all\(([^()]*,)?)?(doc)?test[,)]")

Segments = tuple[str, ...]
# For each source and target node, the location of the first reference.
Graph = dict[str, dict[str, str]]


class Token(NamedTuple):
    text: str
    line: int


@dataclass(eq=False)
class Module:
    path: Segments
    file: Path
    parent: "Module | None"
    children: dict[str, "Module"] = field(default_factory=dict)
    # The defining module of each item. It is another module only for an exported macro.
    items: dict[str, "Module"] = field(default_factory=dict)
    imports: dict[str, Segments] = field(default_factory=dict)
    glob_imports: list[Segments] = field(default_factory=list)
    references: list[tuple[Segments, int]] = field(default_factory=list)

    def get_root(self) -> "Module":
        return self.parent.get_root() if self.parent else self


class Resolution(NamedTuple):
    """An item that `module` defines or, if `is_module`, the module itself."""

    module: Module
    is_module: bool


def read_tokens(file: Path) -> list[Token]:
    """Returns the tokens of `file` without comments. Each string or character literal is `"`."""
    source, tokens, line, offset = file.read_text(), [], 1, 0
    for match in TOKEN_PATTERN.finditer(source):
        line += source.count("\n", offset, match.start())
        offset = match.start()
        if not match["comment"]:
            tokens.append(Token('"' if match["literal"] else match[0], line))
    return tokens


def skip_group(texts: list[str], index: int) -> int:
    """Returns the index after the token or the bracketed group that starts at `index`."""
    depth = 0
    while True:
        depth += (texts[index] in OPENING_BRACKETS) - (texts[index] in CLOSING_BRACKETS)
        index += 1
        if depth == 0:
            return index


def skip_item(texts: list[str], index: int) -> int:
    """Returns the index after the item, statement or field that starts at `index`."""
    terminators = {";", ","}
    while index < len(texts) and texts[index] not in CLOSING_BRACKETS:
        text, index = texts[index], skip_group(texts, index)
        if text in terminators or text == "{":
            break
        if text in ITEM_KEYWORDS or text in ("impl", "let"):
            terminators = {";"}
    return index


def expand_use_tree(texts: deque[str], prefix: Segments = ()) -> Iterator[tuple[str, Segments]]:
    """Consumes one use tree, and yields each name that it binds (`*` for a glob) with its path."""
    while texts[0] not in (",", "}", ";", "as"):
        text = texts.popleft()
        if text == "{":
            while texts[0] != "}":
                yield from expand_use_tree(texts, prefix)
                if texts[0] == ",":
                    texts.popleft()
            texts.popleft()
            return
        if text == "*":
            yield text, prefix
            return
        if text not in ("::", "$") and not (text == "self" and prefix):
            prefix += (text,)
    name = prefix[-1]
    if texts[0] == "as":
        texts.popleft()
        name = texts.popleft()
    yield name, prefix


def parse_module(module: Module, tokens: list[Token], directory: Path) -> None:
    """Fills `module` from `tokens`. The files of its children are in `directory`."""
    texts = [token.text for token in tokens]
    index, depth, is_macro_exported = 0, 0, False
    while index < len(texts):
        text, line, end = texts[index], tokens[index].line, index + 1
        previous = texts[index - 1] if index else ""
        following = texts[end] if end < len(texts) else ""
        if text == "#" and following == "[":
            end = skip_group(texts, end)
            attribute = "".join(texts[index:end])
            is_macro_exported |= attribute == "#[macro_export]"
            if TEST_ATTRIBUTE_PATTERN.match(attribute):
                end = skip_item(texts, end)
        elif text == "mod" and following.isidentifier():
            child = Module((*module.path, following), module.file, module)
            module.children[following] = child
            end = skip_group(texts, index + 2)
            if texts[index + 2] == "{":
                child_tokens = tokens[index + 3 : end - 1]
            else:
                child.file = directory / f"{following}.rs"
                if not child.file.exists():
                    child.file = directory / following / "mod.rs"
                child_tokens = read_tokens(child.file)
            parse_module(child, child_tokens, directory / following)
        elif text == "use" and following != "<":
            end = texts.index(";", index) + 1
            for name, path in expand_use_tree(deque(texts[index + 1 : end])):
                if name == "*":
                    module.glob_imports.append(path)
                    continue
                module.imports.setdefault(name, path)
                if previous not in ("pub", ")"):
                    module.references.append((path, line))
        elif text == "macro_rules":
            owner = module.get_root() if is_macro_exported else module
            owner.items[texts[index + 2]] = module.items[texts[index + 2]] = module
            is_macro_exported = False
        elif text in ITEM_KEYWORDS:
            if depth == 0 and previous not in ("'", "*"):
                module.items[following] = module
            if text == "fn" and following.isidentifier():
                end += 1
        elif text.isidentifier() and previous not in (".", "::") and following != ":":
            while texts[end : end + 1] == ["::"] and texts[end + 1].isidentifier():
                end += 2
            module.references.append((tuple(texts[index:end:2]), line))
        else:
            depth += (text in OPENING_BRACKETS) - (text in CLOSING_BRACKETS)
        index = end


def resolve_name(
    module: Module, name: str, expects_module: bool, visited: frozenset[tuple[Module, str]]
) -> Resolution | None:
    """Resolves `name` in the scope of `module`. `visited` holds the imports being resolved."""
    special = {"crate": module.get_root(), "self": module, "super": module.parent}
    child = special.get(name) or module.children.get(name)
    if child and expects_module:
        return Resolution(child, True)
    if name in module.items:
        return Resolution(module.items[name], False)
    if (module, name) not in visited:
        visited |= {(module, name)}
        if name in module.imports:
            return resolve_path(module, module.imports[name], visited)
        for path in module.glob_imports:
            source = resolve_path(module, path, visited) if path[0] != name else None
            if source is None or not source.is_module:
                continue
            if resolution := resolve_name(source.module, name, expects_module, visited):
                return resolution
    return Resolution(child, True) if child else None


def resolve_path(
    module: Module, path: Segments, visited: frozenset[tuple[Module, str]] = frozenset()
) -> Resolution | None:
    """Resolves `path` through re-exports. Returns None for a local or external name."""
    for index, name in enumerate(path):
        resolution = resolve_name(module, name, index + 1 < len(path), visited)
        if resolution is None and index > 0 and name not in module.imports:
            # A macro invocation in `module` defines the item.
            return Resolution(module, False)
        if resolution is None or not resolution.is_module:
            return resolution
        module = resolution.module
    return Resolution(module, True)


def iterate_modules(module: Module) -> Iterator[Module]:
    yield module
    for child in module.children.values():
        yield from iterate_modules(child)


def find_cycles(graph: Graph) -> list[str]:
    """Describes cycles of `graph`, shortest first, until every node on a cycle is covered."""
    cycles: list[list[str]] = []
    for source, targets in graph.items():
        for target in targets:
            paths, visited = deque([[target]]), {target}
            while paths and paths[0][-1] != source:
                path = paths.popleft()
                successors = sorted(graph.get(path[-1], {}).keys() - visited)
                visited.update(successors)
                paths.extend([*path, node] for node in successors)
            if paths:
                cycles.append([source, *paths[0]])
    descriptions: list[str] = []
    covered: set[str] = set()
    for cycle in sorted(cycles, key=len):
        if not covered.issuperset(cycle):
            covered.update(cycle)
            locations = [graph[source][target] for source, target in pairwise(cycle)]
            descriptions.append("\n    ".join([f"import cycle: {' -> '.join(cycle)}", *locations]))
    return descriptions


def find_module_cycles(crate_name: str, root_file: Path) -> list[str]:
    root = Module((crate_name,), root_file, None)
    parse_module(root, read_tokens(root_file), root_file.parent)
    graphs: dict[Segments, Graph] = defaultdict(lambda: defaultdict(dict))
    for module in iterate_modules(root):
        for path, line in module.references:
            resolution = resolve_path(module, path)
            if resolution is None or resolution.is_module or resolution.module is module:
                continue
            source, target, depth = module.path, resolution.module.path, 1
            while source[: depth + 1] == target[: depth + 1]:
                depth += 1
            edges = graphs[source[:depth]]["::".join(source[: depth + 1])]
            location = f"{module.file}:{line}: uses {'::'.join(path)}, defined in {target[-1]}"
            edges.setdefault("::".join(target[: depth + 1]), location)
    return [cycle for graph in graphs.values() for cycle in find_cycles(graph)]


def check_dependencies(packages: list[dict[str, Any]], root: Path) -> list[str]:
    """Checks the dependencies of `packages`, which have the format of `cargo metadata`."""
    errors: list[str] = []
    graph: Graph = defaultdict(dict)
    for package in packages:
        manifest = Path(package["manifest_path"]).relative_to(root)
        lines = list(enumerate((root / manifest).read_text().splitlines(), 1))
        for dependency in package["dependencies"]:
            name = dependency["name"]
            line = next((n for n, text in lines if re.match(rf"{name}[ .=]", text)), 1)
            location = f"{manifest}:{line}: depends on {name}"
            if dependency["kind"] is None:
                graph[package["name"]][name] = location
            if name == COMPILER_CRATE and manifest.parts[0] in DIRECTORIES_WITHOUT_COMPILER:
                errors.append(f"{location}, which no crate in {manifest.parts[0]}/ may do")
    return errors + find_cycles(graph)


def check_directories(files: list[Path]) -> list[str]:
    directories = {file.parts[0] for file in files if len(file.parts) > 1}
    return [
        f"{name}/: top-level directory is not one of {', '.join(sorted(SOURCE_DIRECTORIES))}"
        for name in sorted(directories - SOURCE_DIRECTORIES)
        if not name.startswith(".")
    ]


def main() -> int:
    root = Path.cwd()
    command = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    packages = json.loads(subprocess.check_output(command))["packages"]
    files = subprocess.check_output(["git", "ls-files", "-z"], text=True).split("\0")
    errors = check_dependencies(packages, root) + check_directories([*map(Path, files)])
    for target in (target for package in packages for target in package["targets"]):
        if target["kind"] != ["test"]:
            errors += find_module_cycles(target["name"], Path(target["src_path"]).relative_to(root))
    print(*errors, f"{len(packages)} crates checked, {len(errors)} errors", sep="\n")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
