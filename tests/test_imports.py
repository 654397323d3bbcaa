"""Imports point one way, as docs/architecture.md lists them."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "prefray"
LAYERS = [
    {"errors"},
    {"losses", "storage"},
    {"config"},
    {"data"},
    {"model"},
    {"backends", "online", "noise"},
    {"report"},
    {"roles"},
    {"cluster"},
    {"driver"},
    {"pipeline"},
    {"cli", "__init__"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports():
    """Each part of the package with each module that it imports."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield part, node.module.split(".")
            elif isinstance(node, ast.Import):
                yield from ((part, alias.name.split(".")) for alias in node.names)


def test_no_part_imports_one_beside_or_above_it():
    used = {(part, name[1]) for part, name in imports() if name[0] == "prefray" and name[1:]}
    assert {(a, b) for a, b in used if a != b and LEVEL[b] >= LEVEL[a]} == set()


def test_only_the_cluster_imports_ray():
    assert {part for part, name in imports() if name[0] == "ray"} == {"cluster"}
