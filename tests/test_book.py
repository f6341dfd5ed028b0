"""The chapters, as a user's copy and as part of the book."""

import ast
import re
from pathlib import Path

import nbformat
import pytest

from medmicn_short.api.cli import main

ROOT = Path(__file__).resolve().parents[1]
CHAPTERS = sorted(ROOT.glob("nbs/chapters/*.ipynb"))


def cells(notebook, kind):
    return [cell for cell in nbformat.read(notebook, 4).cells if cell.cell_type == kind]


def linked_files(notebook):
    text = "\n".join(cell.source for cell in cells(notebook, "markdown"))
    return [(notebook.parent / link).resolve() for link in re.findall(r"\]\((?!https?:)([^)#]+)", text)]


def test_copies_keep_their_outputs_and_have_no_dead_link(tmp_path):
    assert main(["notebooks", str(tmp_path)]) == 0
    for chapter in CHAPTERS:
        assert cells(tmp_path / "chapters" / chapter.name, "code") == cells(chapter, "code")
    links = [path for copy in tmp_path.rglob("*.ipynb") for path in linked_files(copy)]
    assert {path.name for path in links} >= {"tutorial.ipynb", *(chapter.name for chapter in CHAPTERS)}
    assert [path for path in links if not path.is_file()] == []


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)
def test_a_chapter_shows_a_picture_and_needs_only_what_users_have(chapter):
    code = cells(chapter, "code")
    assert any("image/png" in output.get("data", {}) for cell in code for output in cell.outputs)
    nodes = [node for cell in code for node in ast.walk(ast.parse(cell.source))]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    libraries = {name.split(".")[0] for name in modules - {"medmicn_short"}}
    assert libraries <= {"matplotlib", "numpy", "pandas", "scipy", "seaborn", "sklearn", "torch"}
