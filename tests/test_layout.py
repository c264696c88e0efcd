"""Each folder imports only the folders below it, and no framework but its own."""

import ast
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "blocksparse"


def ours(*names):
    return {f"blocksparse.{name}" for name in names}


EVERYWHERE = {*sys.stdlib_module_names, "numpy", *ours("lut", "_extras")}
ALLOWED = {
    "core": {"ml_dtypes"},
    "graph": {"scipy"},
    "pruning": {"scipy", "rich", "matplotlib", *ours("graph")},  # the report is a table and a plot
    "torch": {"torch", *ours("core", "graph", "pruning", "_settings", "_sparsify")},
    "onnx": {
        *("onnx", "onnx_ir", "onnxruntime", "onnxscript", "google"),
        *ours("core", "graph", "pruning", "_settings", "_sparsify"),
    },
    "jax": {"jax", "wrapt", *ours("core")},
    "tensorflow": {"tensorflow", "wrapt", *ours("core")},
}


def imported(source, package):
    """The packages and the folders of ours that a module imports anywhere, also within functions."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [own.name for own in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{own.name}" for own in node.names]
    return {".".join(name.split(".")[: 2 if name.startswith("blocksparse.") else 1]) for name in names}


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_what_it_may(folder):
    allowed, files = EVERYWHERE | ALLOWED[folder] | ours(folder), list((PACKAGE / folder).rglob("*.py"))
    assert files
    for file in files:
        package = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
        assert not imported(file.read_text(), package) - allowed, file


def test_every_form_of_import_is_seen():
    source = "import a.b\nfrom .. import keras\nfrom . import x\ndef f():\n  from ..jax.y import z\n  from c.d import e"
    assert imported(source, "blocksparse.core") == {"a", "c", *ours("keras", "core", "jax")}
