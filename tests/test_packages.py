"""What docs/architecture.md says of the packages, besides the order of imports that `make lint` checks."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shardsmith
from shardsmith.trainers.registry import DIALECTS, TRAINERS

SOURCE = Path(shardsmith.__file__).parent
NAMES = {*TRAINERS, *DIALECTS, "megatron-deepspeed"}


def test_the_upper_packages_never_import_torch():
    code = """
import importlib, pkgutil, sys, shardsmith
with_torch = ("training", "checkpoint", "parallel", "plugins", "model", "devices", "__main__")
for top in pkgutil.iter_modules(shardsmith.__path__, "shardsmith."):
    if top.name.split(".")[1] not in with_torch:
        module = importlib.import_module(top.name)
        for found in pkgutil.walk_packages(getattr(module, "__path__", []), f"{top.name}."):
            importlib.import_module(found.name)
assert all(getattr(shardsmith, name) for name in shardsmith.__all__)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def comparisons_of_a_trainer(source):
    """Of its name as text, or of a config's `backend.kind` with anything."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.Match):
            names = {one.value for one in ast.walk(node) if isinstance(one, ast.Constant)}
            if names & NAMES or "backend.kind" in ast.unparse(node):
                yield ast.unparse(node)


def test_no_file_outside_trainers_compares_a_trainers_name():
    outside = [path for path in SOURCE.rglob("*.py") if path.relative_to(SOURCE).parts[0] != "trainers"]
    assert [(path.name, line) for path in outside for line in comparisons_of_a_trainer(path.read_text())] == []


@pytest.mark.parametrize("planted", ["kind in ('neox', 'x')", "config.backend.kind != OURS"])
def test_such_a_comparison_is_noticed(planted):
    assert list(comparisons_of_a_trainer(planted)) == [planted]


@pytest.mark.parametrize("kind", TRAINERS)
def test_no_trainer_says_whether_it_is_ours(kind):
    assert [name for name in dir(TRAINERS[kind]) if re.search(r"is_(ours|native|foreign)", name)] == []


def test_no_file_outside_trainers_names_a_trainers_class():
    """An `isinstance` would ask whether a trainer is ours in other words."""
    classes = {"ForeignTrainer", *(type(trainer).__name__ for trainer in TRAINERS.values())}
    uses = []
    for path in SOURCE.rglob("*.py"):
        if path.relative_to(SOURCE).parts[0] != "trainers":
            imported = {node.name for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.alias)}
            uses += [(path.name, name) for name in imported & classes]
    assert uses == []


@pytest.mark.parametrize("kind", TRAINERS)
def test_no_trainer_leaves_a_method_unimplemented(kind):
    methods = inspect.getmembers(TRAINERS[kind], inspect.ismethod)
    assert [name for name, method in methods if "NotImplementedError" in inspect.getsource(method)] == []
