"""Many audits from one command. This is also the run of `short_sweep` through papermill."""

import json
import os
import re

import pandas as pd
import pytest

from medmicn_short.api.cli import main
from medmicn_short.api.jobs import ShortSweep

SMALL = "-p patients 200 -p image_size 32 -p n_scales 5 -p n_seeds 2 -p cross_fit false"


def test_a_batch_goes_on_past_a_failure(tmp_path, monkeypatch, capfd, blank_figures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    assert main(f"audit phantom --attribute weight age {SMALL} --out-dir all".split()) == 1
    printed, progress = capfd.readouterr()
    assert "1 failed" in printed and "phantom (synthetic)" in printed

    failed, finished = pd.read_csv("all/index.csv").itertuples()
    assert failed.verdict == "failed" and "Choose from: age, sex" in failed.error
    assert finished.verdict != "failed", finished.error
    assert len(pd.read_csv(f"all/{finished.folder}/models.csv")) == 10 and not list(tmp_path.rglob("*.ipynb"))

    ended = re.findall(r"^(\d) of 7  .*: (done|stopped)", progress, re.M)
    assert ended == [("1", "stopped"), *((number, "done") for number in "1234567")]
    assert "Audit 2 of 2" in progress and printed.endswith("report.html\n") and "Traceback" not in progress


@pytest.mark.parametrize("shareable", [False, True])
def test_an_unforeseen_error_stops_one_audit_and_its_traceback_is_kept(tmp_path, monkeypatch, shareable):
    def load(job):
        raise MemoryError("smith.png")

    monkeypatch.setattr(ShortSweep, "load", load)
    out = tmp_path / "all"
    assert main([*f"audit phantom --attribute age sex --shareable {shareable} --out-dir".split(), str(out)]) == 1
    assert pd.read_csv(out / "index.csv").error.str.contains("error.txt").tolist() == [True, True]
    told = [path for path in tmp_path.rglob("*.*") if path.is_file() and "smith.png" in path.read_text("utf-8")]
    assert [path.parents[1].name for path in told] == ["all.private" if shareable else "all"] * 2


def test_a_batch_keeps_notebooks_if_asked(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    (tmp_path / "unwanted").mkdir()
    for name in ("open_clip", "transformers", "openai"):  # an audit needs none, and each takes seconds to import
        (tmp_path / "unwanted" / f"{name}.py").write_text(f"raise RuntimeError('{name} was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "unwanted"), prepend=os.pathsep)
    assert main(f"audit phantom --notebooks {SMALL} --out-dir all".split()) == 0
    (notebook,) = tmp_path.glob("all/*/out.ipynb")
    first = next(output for cell in json.loads(notebook.read_text())["cells"] for output in cell.get("outputs", []))
    assert first["text"][0].startswith("Synthetic data")
    progress = capfd.readouterr().err
    assert "7 of 7" in progress and not re.search(r"TCP|Executing|Traceback|\r", progress)
