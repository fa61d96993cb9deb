"""Each part of the package imports only those below it."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2] / "torchreparam"
# From the bottom up. Those in one set don't import each other.
LAYERS = [
    {"_runtime"},
    {"_ops"},
    {"_frame", "_self_check"},
    {"distributions"},
    {"nn", "_estimators", "_categorical", "_linear", "_gumbel_softmax"},
    {"__init__"},
    {"pyro", "__main__"},
]
HEIGHT = {part: height for height, parts in enumerate(LAYERS) for part in parts}


def imported_parts(path):
    folder = ".".join(path.parent.relative_to(ROOT.parent).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = ""
            if isinstance(node, ast.ImportFrom):
                prefix = resolve_name("." * node.level + (node.module or ""), folder) + "."
            for each in node.names:
                package, part, *_ = f"{prefix}{each.name}.".split(".")
                if package == ROOT.name:
                    yield part if part in HEIGHT else "__init__"


@pytest.mark.parametrize(
    "part", sorted({path.relative_to(ROOT).with_suffix("").parts[0] for path in ROOT.rglob("*.py")})
)
def test_a_part_imports_only_those_below_it(part):
    height = HEIGHT[part]
    for path in [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]:
        assert not {each for each in imported_parts(path) if HEIGHT[each] >= height} - {part}, path
