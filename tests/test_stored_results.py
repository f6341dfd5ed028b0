"""Results, concept sets and automatic labels that an earlier release stored. They are never regenerated."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import medmicn_short as ms
from medmicn_short.api.jobs import ShortSweep
from medmicn_short.data.extra_tables import with_concept_labels
from medmicn_short.report.page import Section
from medmicn_short.report.result import Result

STORED = Path(__file__).parent / "stored"
AUDIT = STORED / "results_1_audit"


def keys_of(value, path=()):
    """The path to every key of nested JSON."""
    items = value.items() if isinstance(value, dict) else []
    return {path}.union(*(keys_of(item, (*path, key)) for key, item in items))


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_concept_set_opens_whole():
    concepts = ms.load_concept_set(STORED / "concept_set_1.json")
    assert json.loads((STORED / "concept_set_1.json").read_text()).items() <= concepts.model_dump().items()
    assert concepts.names == ["basal haze", "blunted angle", "clear lungs"]


def test_automatic_labels_open_whole_and_are_known_to_be_automatic():
    path = STORED / "automatic_labels_1/concept_labels.csv"
    cohort, then = with_concept_labels(ms.load_cohort("phantom", patients=60), path), pd.read_csv(path, index_col=0)
    assert cohort.automatic_concepts and cohort.concepts == ("basal haze", "enlarged heart")
    assert (cohort.table[list(then)].to_numpy() == then.loc[cohort.names()].to_numpy()).all()
    assert "Labelled from" in cohort.notes[-1]  # and no warning of another split


@pytest.mark.usefixtures("brief_sweeps", "blank_figures")
def test_results_keep_every_key_and_column(tmp_path):
    ShortSweep(patients=200, image_size=32, n_scales=3, n_seeds=1, cross_fit=False, out_dir=str(tmp_path)).run()
    then, now = (json.loads((folder / "summary.json").read_text()) for folder in (AUDIT, tmp_path))
    assert then["format_version"] == now["format_version"] and not keys_of(then) - keys_of(now)
    for path in AUDIT.glob("*.csv"):
        assert set(pd.read_csv(path)) <= set(pd.read_csv(tmp_path / path.name))


class Later(Result):
    sections, summary, tables = (Section("Later", []),), {}, {}  # noqa: RUF012


@pytest.mark.parametrize("shareable", [False, True])
def test_a_folder_without_a_manifest_is_set_aside_whole(tmp_path, shareable):
    out = shutil.copytree(AUDIT, tmp_path / "out")
    shutil.copytree(STORED / "model_1_fused_full", out / "model", ignore=shutil.ignore_patterns("expected_*"))
    before, mine = files_in(out), ["out.ipynb", "labels.csv", "figures/mine.png"]
    for name in mine:
        (out / name).write_text("mine")
    Later().save(out, shareable)

    left = {name for name in files_in(out) if not name.startswith((".medmicn/", "set_aside/"))}
    assert left == {*mine, "report.html", "summary.json"}
    (aside,) = tmp_path.glob(f"out{'.private' * shareable}/set_aside/*")
    assert files_in(aside) == before
    assert len(ms.load_model(aside / "model").rules) and len(ms.compare_runs(aside, AUDIT).differences)
