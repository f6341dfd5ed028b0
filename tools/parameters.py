"""Write each report's parameters cell, and the parameter tables of docs/reference.md, from the reports' configs.

`make export` runs this. With `--check` it writes nothing, and fails if a file is stale.
"""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic.fields import FieldInfo

from medmicn_short.api.jobs import JOBS, Job
from medmicn_short.core.options import GROUPS

ROOT = Path(__file__).resolve().parents[1]
TABLES = re.compile(r"(?<=<!-- Written by `make export`, from here\. -->\n).*(?=<!-- To here\. -->)", re.DOTALL)


def listed(job: type[Job]) -> dict[str, FieldInfo]:
    """A report's parameters, by group. Within a group, those that the report itself declares come first."""
    fields = [(name, field) for name, field in job.model_fields.items() if name not in job.unlisted]
    order, own = list(GROUPS.values()), job.__annotations__
    return dict(sorted(fields, key=lambda item: (order.index(str(item[1].title)), item[0] not in own)))


def literal(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def parameters_cell(job: type[Job]) -> str:
    """The source of the cell: each parameter under its group, with its description's first sentence."""
    fields = listed(job)
    groups = {"Set these first": list(job.first)}
    for name, field in fields.items():
        if name not in job.first:
            groups.setdefault(str(field.title), []).append(name)

    def line(name: str) -> str:
        comment = re.split(r"(?<=\.) ", str(fields[name].description))[0].replace("`", "")
        return f"{name} = {literal(fields[name].default)}  # {comment}"

    opening = f"from medmicn_short.api.jobs import {job.__name__}\n\n"
    opening += f"_cell = {job.__name__}.open_cell(globals())  # Keep this line."
    blocks = ["\n".join([f"# {title}", *map(line, names)]) for title, names in groups.items()]
    return "\n\n".join([opening, *blocks, "_cell = _cell.close()  # Keep this line last."])


def table(title: str, fields: Mapping[str, FieldInfo]) -> str:
    rows = [f"### {title}", "", "| Parameter | Default | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        default = "" if field.default is None else f"`{literal(field.default)}`"
        rows.append(f"| `{name}` | {default} | {field.description}".replace(" `|`", " `\\|`") + " |")
    return "\n".join(rows) + "\n\n"


def reference_tables() -> str:
    """One table of what all reports take, and one for each report of what it adds or changes."""
    common = listed(Job)
    tables = [table("Every report", {name: field for name, field in common.items() if name != "out_dir"})]
    for report, job in JOBS.items():
        own = {name: field for name, field in listed(job).items() if repr(field) != repr(common.get(name))}
        tables.append(table(f"`{report}`", own))
    return "\n" + "".join(tables)


def files() -> Iterator[tuple[Path, str]]:
    """Each file, and the text that it should have."""
    for report, job in JOBS.items():
        notebook = json.loads((path := ROOT / "nbs" / f"{report}.ipynb").read_bytes())
        (cell,) = [cell for cell in notebook["cells"] if "parameters" in cell["metadata"].get("tags", [])]
        cell["source"] = parameters_cell(job).splitlines(keepends=True)
        yield path, json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
    before, after = TABLES.split((path := ROOT / "docs" / "reference.md").read_text("utf-8"))
    yield path, before + reference_tables() + after


if __name__ == "__main__":
    stale = {path: text for path, text in files() if path.read_text("utf-8") != text}
    if stale and "--check" in sys.argv:
        sys.exit(f"Run `make export`. These are stale: {', '.join(path.name for path in stale)}")
    for path, text in stale.items():
        path.write_text(text, "utf-8")
