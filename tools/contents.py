"""Write the lists of library notebooks and benchmarks in nbs/index.ipynb, from each notebook's title and `>` line.

`make export` runs this. With `--check` it writes nothing, and fails if the index is stale.
"""

import json
import re
import sys
from graphlib import TopologicalSorter
from pathlib import Path

NBS = Path(__file__).resolve().parents[1] / "nbs"
INDEX = NBS / "index.ipynb"
OPENING = re.compile(r"# (?P<title>.+)\n+> (?P<summary>.+)")


def read_sources(notebook: Path) -> list[str]:
    return ["".join(cell["source"]) for cell in json.loads(notebook.read_bytes())["cells"]]


def reading_order(folder: str) -> list[Path]:
    """A folder's notebooks. Each comes after those that its exported code imports."""
    imports: dict[str, list[str]] = {}
    for notebook in sorted((NBS / folder).glob("*.ipynb")):
        code = "\n".join(source for source in read_sources(notebook) if source.startswith("#| export"))
        imports[notebook.stem] = re.findall(rf"^from medmicn_short\.{folder}\.(\w+) import", code, re.MULTILINE)
    return [NBS / folder / f"{name}.ipynb" for name in TopologicalSorter(imports).static_order()]


def table_row(notebook: Path) -> str:
    name = notebook.relative_to(NBS).as_posix()
    if not (opening := OPENING.match(read_sources(notebook)[0])):
        sys.exit(f"nbs/{name} must open with a `# Title` and a `>` line.")
    summary = re.sub(r"\[([^\]]+)\]\([^)]+\)", r"\1", opening["summary"]).replace("|", r"\|")
    return f"| [{opening['title']}]({name}) | {summary} |"


def index_text() -> str:
    """The index, with a new table at the end of each cell whose heading is a folder's name."""
    index = json.loads(INDEX.read_bytes())
    for cell in index["cells"]:
        prose = "".join(cell["source"]).partition("\n\n| ")[0]
        if heading := re.match(r"### `(\w+)`", prose):
            rows = ["| Notebook | What it is about |", "|---|---|", *map(table_row, reading_order(heading[1]))]
            cell["source"] = "\n".join([prose, "", *rows]).splitlines(keepends=True)
    return json.dumps(index, indent=1, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    if (text := index_text()) != INDEX.read_text("utf-8"):
        if "--check" in sys.argv:
            sys.exit("Run `make export`. nbs/index.ipynb is stale.")
        INDEX.write_text(text, "utf-8")
