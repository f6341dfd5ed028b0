"""Build the site into `_docs/`: `make docs`.

nbdev-docs renders one folder of notebooks. So the manual and the notebooks are copied to a temporary nbdev project,
laid out as in the repository, where their relative links hold. No notebook is run: pages show the committed outputs.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote, urlsplit

from api_reference import api_page
from contents import read_sources

ROOT = Path(__file__).resolve().parents[1]
INDEX = Path("nbs/index.ipynb")
LINK = re.compile(r"\]\((?P<path>[\w./-]+)(?P<anchor>#[^)\s]*)?\)")
# Quarto loads these from the network wherever a notebook shows a table. Only widgets need them, and no page has one.
WIDGET_SCRIPTS = re.compile(r"<script[^>]*(?:(?:jquery|require)\.min\.js[^>]*>|>define\('jquery'.*?)</script>")

# The repository's files that have another place on the site.
PLACES = {
    INDEX: Path("index.ipynb"),
    Path("README.md"): Path("overview.md"),
    Path("LICENSE"): Path("LICENSE.txt"),
    Path("tools/screenshot.py"): Path("tools/screenshot.py.txt"),  # nbdev-docs leaves Python files out
}

# The skipped processors would run the notebooks' code to list its signatures, and link names to other sites.
PROJECT = """
[project]
name = "medmicn_short"

[tool.nbdev]
nbs_path = "pages"
custom_sidebar = true
skip_procs = "add_show_docs,exec_show_docs,add_links"
"""


def relink(text: str, source: Path, stage: Path) -> str:
    """The markdown of `source`, with its links led to their places on the site. Pictures and files are copied there."""

    def replace(link: re.Match[str]) -> str:
        target = Path(os.path.normpath(source.parent / link["path"]))
        place = PLACES.get(target, target)
        if (ROOT / target).is_dir():
            place = stage_folder(target, stage)
        elif (ROOT / target).is_file() and target.suffix not in (".md", ".ipynb"):
            (stage / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / target, stage / place)
        path = Path(os.path.relpath(place, PLACES.get(source, source).parent))
        return f"]({path.as_posix()}{link['anchor'] or ''})"

    return LINK.sub(replace, text)


def write_markdown(place: Path, text: str) -> None:
    """Write a page, with its first heading as the title that Quarto expects."""
    heading, _, body = text.partition("\n")
    place.parent.mkdir(parents=True, exist_ok=True)
    place.write_text(f"---\ntitle: {json.dumps(heading.removeprefix('# '))}\n---\n{body}", "utf-8")


def stage_folder(folder: Path, stage: Path) -> Path:
    """Write a page that lists the files of `folder`, as a repository browser would, and return its place."""
    place = folder / "index.md"
    files = [f"- [{file.name}]({file.name})" for file in sorted((ROOT / folder).glob("[!.]*.*"))]
    write_markdown(stage / place, relink("\n".join([f"# {folder.as_posix()}", "", *files]), place, stage))
    return place


def stage_page(source: Path, stage: Path) -> None:
    """Copy a page of the manual or a notebook to its place under `stage`."""
    place = stage / PLACES.get(source, source)
    place.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix == ".md":
        write_markdown(place, relink((ROOT / source).read_text("utf-8"), source, stage))
        return
    notebook = json.loads((ROOT / source).read_bytes())
    # Reports and benchmarks may have been run on patients' data since they were committed.
    private = source.parent.name in ("nbs", "benchmarks") and source != INDEX
    for cell in notebook["cells"]:
        if cell["cell_type"] == "markdown":
            cell["source"] = relink("".join(cell["source"]), source, stage)
        elif cell["cell_type"] == "code":
            # nbdev hides a cell that is marked for export, but here the code is part of the text.
            cell["source"] = re.sub(r"^#\| ?export\w*\n", "", "".join(cell["source"]), flags=re.MULTILINE)
            cell["outputs"] = [] if private else cell["outputs"]
            for shown in (output.get("data", {}) for output in cell["outputs"]):
                # An example's link to a page that it wrote leads nowhere on the site, so its plain text is shown.
                if re.search('<a href="[^#]', "".join(shown.get("text/html", []))):
                    del shown["text/html"]
    # nbdev takes the title and the `>` line from the first cell, and drops the rest of that cell.
    first = notebook["cells"][0]
    _, title, prose = re.split(r"(# .*(?:\n+> .*)?)", first["source"], maxsplit=1)
    notebook["cells"][:1] = [first | {"id": "title", "source": title}, first | {"source": prose}]
    place.write_text(json.dumps(notebook), "utf-8")


def linked_pages(text: str, source: Path) -> list[Path]:
    """The files that the markdown of `source` links to, in order."""
    return [Path(os.path.normpath(source.parent / link["path"])) for link in LINK.finditer(text)]


def make_sidebar(pages: list[Path]) -> list[dict[str, Any] | str]:
    """Every page once, in the order of the tables in the README and the index."""
    tables = [line for source in read_sources(ROOT / INDEX) for line in source.splitlines() if line.startswith("|")]
    manual = (ROOT / "README.md").read_text("utf-8").partition("## Manual")[2]
    order = [*linked_pages(manual, Path("README.md")), *linked_pages("\n".join(tables), INDEX), *pages]
    folders: dict[str, list[str]] = {}
    for page in sorted(set(pages) - set(PLACES), key=order.index):
        folders.setdefault(page.parent.as_posix(), []).append(page.as_posix())

    def section(title: str, folder: str) -> dict[str, Any]:
        return {"section": title, "contents": folders.pop(folder, [])}

    benchmarks = section("Benchmark notebooks", "nbs/benchmarks")
    return [
        {"text": "Start here", "href": "index.ipynb"},
        {"text": "Overview", "href": "overview.md"},
        section("Chapters", "nbs/chapters"),
        section("Tutorial and reports", "nbs"),
        section("Manual", "docs"),
        section("Data cards", "data_cards"),
        "api.md",
        {"section": "The library", "contents": [section(Path(folder).name, folder) for folder in list(folders)]},
        benchmarks,
    ]


def stage_site(stage: Path, pages: list[Path]) -> None:
    """Write all that Quarto reads to `stage`."""
    for page in pages:
        stage_page(page, stage)
    write_markdown(stage / "api.md", api_page())
    (stage / "sidebar.yml").write_text(json.dumps({"website": {"sidebar": {"contents": make_sidebar(pages)}}}))
    for name in ("_quarto.yml", "styles.css"):
        shutil.copyfile(ROOT / "docs/site" / name, stage / name)


class Page(HTMLParser):
    """The addresses that a page refers to, and the anchors that it offers."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.addresses: set[str] = set()
        self.anchors = {""}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.addresses |= {value for name, value in attrs if name in ("href", "src") and value}
        self.anchors |= {value for name, value in attrs if name == "id" and value}


def dead_links(site: Path) -> list[str]:
    """Each link within the built `site` whose file or anchor is missing, or that leads to a page's source."""
    pages, dead = {path.resolve(): Page(path) for path in site.rglob("*.html")}, []
    for path, page in pages.items():
        for address in sorted(page.addresses):
            if (url := urlsplit(address)).scheme or url.netloc:
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            target = target / "index.html" if target.is_dir() else target
            found = target.is_file() and target.suffix not in (".md", ".ipynb")
            if not found or (target in pages and unquote(url.fragment) not in pages[target].anchors):
                dead.append(f"{path.relative_to(site.resolve())}: {address}")
    return dead


def find_pages() -> list[Path]:
    """The manual and the notebooks."""
    patterns = ["README.md", "docs/*.md", "data_cards/*.md", "nbs/*.ipynb", "nbs/[a-z]*/*.ipynb"]
    return [path.relative_to(ROOT) for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def build(pages: list[Path], site: Path) -> None:
    """Render `pages` into the folder `site`, in the place of what it held."""
    with TemporaryDirectory() as folder:
        Path(folder, "pyproject.toml").write_text(PROJECT)
        stage_site(Path(folder, "pages"), pages)
        # With more workers, Quarto reads the whole project again for each page.
        subprocess.run(["nbdev-docs", "--n-workers", "1"], cwd=folder, check=True)
        shutil.rmtree(site, ignore_errors=True)
        shutil.move(Path(folder, "_docs"), site)
    for page in site.rglob("*.html"):
        page.write_text(WIDGET_SCRIPTS.sub("", page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    if not shutil.which("quarto"):  # nbdev-docs would install it, as root
        sys.exit("The site needs Quarto. Install it, or micromamba or conda so that `make docs` can fetch it.")
    print("Building the site. This takes some minutes.", flush=True)
    build(find_pages(), ROOT / "_docs")
    if dead := dead_links(ROOT / "_docs"):
        sys.exit("\n".join(["These links are dead:", *dead]))
    print("To read the site: python -m http.server --bind 127.0.0.1 --directory _docs")
