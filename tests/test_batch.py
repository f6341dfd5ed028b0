"""Many audits from one command."""

import subprocess
import sys
from pathlib import Path

import pandas as pd


def test_a_batch_goes_on_past_a_failure(tmp_path):
    small = "-p patients 200 -p image_size 32 -p n_scales 5 -p n_seeds 2 -p cross_fit false".split()  # noqa: SIM905
    command = [Path(sys.executable).with_name("medmicn-short"), "audit", "phantom", "--attribute", "weight", "age"]
    done = subprocess.run([*command, *small, "--out-dir", "all"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "1 failed" in done.stdout and "phantom (synthetic)" in done.stdout

    failed, finished = pd.read_csv(tmp_path / "all/index.csv").itertuples()
    assert failed.verdict == "failed" and "Choose from: age, sex" in failed.error
    assert len(pd.read_csv(tmp_path / "all" / finished.folder / "models.csv")) == 10
