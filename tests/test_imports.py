"""Imports point one way, as docs/architecture.md lists them."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "prefray"
LAYERS = [
    {"errors"},
    {"losses", "storage", "console"},
    {"config"},
    {"data"},
    {"model"},
    {"backends", "rollout", "noise"},
    {"workers", "cluster"},
    {"spec"},
    {"rundir"},
    {"report"},
    {"driver"},
    {"api"},
    {"commands", "__init__"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported(folder):
    """Each file of a folder with each dotted name that it imports, split at the dots."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    yield path.relative_to(folder), start + alias.name.split(".")


def imports():
    """Each part of the package with each name that it imports."""
    return [(path.parts[0].removesuffix(".py"), name) for path, name in imported(PACKAGE)]


def importers(folder, package):
    return {str(path) for path, name in imported(folder) if name[0] == package}


def test_no_part_imports_one_beside_or_above_it():
    used = {(part, name[1]) for part, name in imports() if name[0] == "prefray" and name[1:]}
    assert {(a, b) for a, b in used if a != b and LEVEL[b] >= LEVEL[a]} == set()


def test_only_the_cluster_imports_ray():
    assert {part for part, name in imports() if name[0] == "ray"} == {"cluster"}


def test_one_file_touches_rays_private_modules():
    private = re.compile(r"\bray(\.\w+)*\._|from ray\S* import .*\b_")
    found = {path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())}
    assert found == {"ray_internals.py"}


def test_the_product_mocks_nothing():
    assert importers(PACKAGE, "unittest") == set()


def test_no_benchmark_imports_a_test():
    assert importers(ROOT / "benchmarks", "tests") == set()


def test_no_test_imports_a_benchmark():
    assert importers(ROOT / "tests", "benchmarks") == set()


def test_each_class_says_what_it_is_for_and_has_a_name_of_its_own():
    classes = [
        node
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    ]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
    assert len({node.name for node in classes}) == len(classes)
