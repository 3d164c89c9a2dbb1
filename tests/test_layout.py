"""The layers of the package, as BUILD_NOTES.md lists them."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "BUILD_NOTES.md").read_text(encoding="utf-8"), re.MULTILINE)


def test_a_folder_imports_only_from_those_above_it():
    assert {path.parent.name for path in ROOT.glob("jaxcov/*/__init__.py")} == set(FOLDERS)
    for place, folder in enumerate(FOLDERS):
        for path in (ROOT / "jaxcov" / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxcov."):
                    assert node.module.split(".")[1] in FOLDERS[: place + 1], f"{path} imports {node.module}"
