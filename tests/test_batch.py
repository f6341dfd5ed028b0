"""Many audits from one command. This is also the run of `short_sweep` through papermill."""

import json
import os
import re

import pandas as pd

from medmicn_short.api.cli import main


def test_a_batch_goes_on_past_a_failure(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    (tmp_path / "unwanted").mkdir()
    for name in ("open_clip", "transformers", "openai"):  # an audit needs none, and each takes seconds to import
        (tmp_path / "unwanted" / f"{name}.py").write_text(f"raise RuntimeError('{name} was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "unwanted"), prepend=os.pathsep)
    small = "-p patients 200 -p image_size 32 -p n_scales 5 -p n_seeds 2 -p cross_fit false"
    assert main(f"audit phantom --attribute weight age {small} --out-dir all".split()) == 1
    printed, progress = capfd.readouterr()
    assert "1 failed" in printed and "phantom (synthetic)" in printed

    failed, finished = pd.read_csv("all/index.csv").itertuples()
    assert failed.verdict == "failed" and "Choose from: age, sex" in failed.error
    assert finished.verdict != "failed", finished.error
    assert len(pd.read_csv(f"all/{finished.folder}/models.csv")) == 10
    cells = json.loads((tmp_path / "all" / finished.folder / "out.ipynb").read_text())["cells"]
    first = next(output for cell in cells for output in cell.get("outputs", []))
    assert first["text"][0].startswith("Synthetic data")

    ended = re.findall(r"^(\d) of 7  .*: (done|stopped)", progress, re.M)
    assert ended == [("1", "stopped"), *((number, "done") for number in "1234567")]
    assert "Audit 2 of 2" in progress and printed.endswith("report.html\n")
    assert not re.search(r"TCP|Executing|Traceback|\r", progress)
