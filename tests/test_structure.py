"""The layout of the repository: which folder may import which, what a notebook must hold, and where links lead.

Files are only read. Each test lists all that it finds.
"""

import ast
import json
import re
from collections import Counter
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "medmicn_short"
NOTEBOOKS = sorted([*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/[a-z]*/*.ipynb")])
LIBRARY = [notebook for notebook in NOTEBOOKS if notebook.parent.name not in ("nbs", "chapters", "benchmarks")]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("data_cards/*.md"))]

# A folder may import those before it.
FOLDERS = [
    "core",
    "data",
    "metrics",
    "models",
    "training",
    "concepts",
    "explain",
    "short",
    "audit",
    "scan",
    "report",
    "api",
]


def name(path):
    return path.relative_to(ROOT).as_posix()


@cache
def cells(notebook, kind):
    every = json.loads(notebook.read_bytes())["cells"]
    return [cell | {"source": "".join(cell["source"])} for cell in every if cell["cell_type"] == kind]


@cache
def markdown(path):
    """The text of a page or a notebook, without its blocks of code."""
    parts = [path.read_text("utf-8")] if path.suffix == ".md" else [cell["source"] for cell in cells(path, "markdown")]
    return re.sub(r"^```.*?^```", "", "\n\n".join(parts), flags=re.S | re.M)


def links(path):
    """The file and the anchor of each relative link."""
    found = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", markdown(path)))
    return [((path.parent / file).resolve() if file else path, anchor) for file, anchor in found]


@cache
def nodes(module):
    return list(ast.walk(ast.parse(module.read_bytes())))


def imports(module):
    """The full name of all that a module imports, inside functions too."""
    package = ".".join(module.parent.relative_to(ROOT).parts)
    for node in nodes(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    assert {module.parent.name for module in PACKAGE.glob("*/*.py")} == set(FOLDERS)
    assert {module.name for module in PACKAGE.glob("*.py")} == {"__init__.py", "_modidx.py"}
    wrong = [
        f"{name(module)}: {imported}"
        for rank, folder in enumerate(FOLDERS)
        for module in (PACKAGE / folder).glob("*.py")
        for imported in imports(module)
        if imported.startswith("medmicn_short.")
        and imported.split(".")[1] in FOLDERS[rank + 1 :]
        or (folder != "api" and re.fullmatch(r"medmicn_short(\.\w+)?", imported))
    ]
    assert not wrong


def test_code_that_computes_does_not_draw():
    drawing = [
        f"{name(module)}: {imported}"
        for module in PACKAGE.glob("*/*.py")
        for imported in imports(module)
        if module.parent.name not in ("report", "api") and imported.startswith(("matplotlib", "seaborn"))
    ]
    assert not drawing


def test_the_package_never_calls_locals():
    calls = [
        f"{name(module)}:{node.lineno}"
        for module in PACKAGE.rglob("*.py")
        for node in nodes(module)
        if isinstance(node, ast.Call) and not node.args and getattr(node.func, "id", "") in ("locals", "vars")
    ]
    assert not calls


def test_library_notebooks_and_chapters_have_a_title_prose_and_an_output():
    lacking = []
    for notebook in [*LIBRARY, *ROOT.glob("nbs/chapters/*.ipynb")]:
        prose = re.sub(r"^[#>].*", "", markdown(notebook), flags=re.M)
        visible = [cell for cell in cells(notebook, "code") if not re.match(r"#\| ?hide", cell["source"])]
        outputs = {output["output_type"] for cell in visible for output in cell["outputs"]}
        has = {
            "a title and a `>` line": re.match(r"# .+\n+> .+", markdown(notebook)),
            "40 words of prose": len(prose.split()) >= 40,
            "a stored output, and no error": outputs and "error" not in outputs,
        }
        lacking += [f"{name(notebook)} needs {what}" for what, there in has.items() if not there]
    assert not lacking


def test_no_notebook_or_page_holds_a_path_of_someones_machine():
    private = r"(?<![\w.~+/-])/(?:home|Users|root|tmp|work|var/folders)/[\w.-]+|site-packages/"
    files = [*NOTEBOOKS, *PAGES, ROOT / "Makefile"]
    texts = {name(file): file.read_text("utf-8").replace("\\n", "\n") for file in files}
    assert not {file: paths for file, text in texts.items() if (paths := re.findall(private, text))}


def test_links_lead_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", markdown(path), re.M)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    dead = [
        f"{name(path)}: {target.name}#{anchor}"
        for path in [*PAGES, *NOTEBOOKS]
        for target, anchor in links(path)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not dead


def test_the_index_leads_to_every_notebook():
    index = ROOT / "nbs/index.ipynb"
    linked = {index, *(target for target, _ in links(index))}
    assert not [name(path) for path in NOTEBOOKS if path not in linked], "Run `make export`."


def test_no_sentence_is_multiplied_by_a_condition():
    """Words that depend on something belong in a template, or in a plain `if`."""
    multiplied = [
        f"{name(module)}:{node.lineno}"
        for module in PACKAGE.glob("*/*.py")
        for node in nodes(module)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
        if isinstance(node.left, ast.JoinedStr | ast.List) or isinstance(getattr(node.left, "value", None), str)
        if isinstance(node.right, ast.Compare | ast.UnaryOp | ast.BoolOp) or ast.unparse(node.right).startswith("bool(")
    ]
    assert not multiplied


def test_no_two_functions_are_offered_to_templates_under_one_name():
    offered = Counter(
        node.name
        for module in PACKAGE.glob("*/*.py")
        for node in nodes(module)
        if isinstance(node, ast.FunctionDef) and "in_templates" in map(ast.unparse, node.decorator_list)
    )
    assert offered and max(offered.values()) == 1, offered.most_common(3)
