"""Rules that hold for the whole tree."""

import ast
import inspect

import pytest
from support.jobs import ROOT

import megatron_plugin
import te_backend

DOWNWARDS = ("stats", "layers", "fp8", "parallel", "attention", "offload", "ops")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    paths = list((ROOT / "te_backend").glob("*/*.py"))
    assert {path.parent.name for path in paths} == {*DOWNWARDS}
    for path in paths:
        allowed = DOWNWARDS[DOWNWARDS.index(path.parent.name) :]
        for package, *rest in (name.split(".") for name in imports_of(path)):
            assert not package.startswith("megatron"), path
            assert package != "te_backend" or rest[0] in allowed, (path, rest)


@pytest.mark.parametrize("package", [te_backend, megatron_plugin], ids=lambda p: p.__name__)
def test_every_public_class_and_function_has_a_docstring_of_its_own(package):
    found = [getattr(package, name) for name in package.__all__ if name != "hybrid_stack_spec"]
    assert all(inspect.isclass(one) or inspect.isfunction(one) for one in found)
    assert not [one for one in found if not one.__doc__]
