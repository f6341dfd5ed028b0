"""Many audits from one command. This is also the run of `short_sweep` through papermill."""

import json

import pandas as pd

from medmicn_short.api.cli import main


def test_a_batch_goes_on_past_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = "-p patients 200 -p image_size 32 -p n_scales 5 -p n_seeds 2 -p cross_fit false"
    assert main(f"audit phantom --attribute weight age {small} --out-dir all".split()) == 1
    printed = capsys.readouterr().out
    assert "1 failed" in printed and "phantom (synthetic)" in printed

    failed, finished = pd.read_csv("all/index.csv").itertuples()
    assert failed.verdict == "failed" and "Choose from: age, sex" in failed.error
    assert len(pd.read_csv(f"all/{finished.folder}/models.csv")) == 10
    cells = json.loads((tmp_path / "all" / finished.folder / "out.ipynb").read_text())["cells"]
    first = next(output for cell in cells for output in cell.get("outputs", []))
    assert first["data"]["text/plain"][0].startswith("Synthetic data")
