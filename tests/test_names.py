"""A class's name tells a reader which class it is, wherever in the package it appears."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in sorted(ROOT.glob("jaxcov/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert "Model" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
