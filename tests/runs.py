"""Runs that are made once for the whole suite: one test checks the results, and `test_pages.py` checks the page.

Each fixture gives the folder that its run was made in. The results are in `out`, and no test may change them.
"""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
from filelock import FileLock
from safetensors.torch import save_file
from scipy.special import expit

import medmicn_short as ms
from medmicn_short.api.jobs import ShortSweep


def summary_of(folder):
    return json.loads((folder / "out/summary.json").read_text(), parse_constant=pytest.fail)


@pytest.fixture
def once(tmp_path, tmp_path_factory):
    """Call `make` unless a test has, in any of xdist's processes. Give the `tmp_path` of the test that did."""
    base = tmp_path_factory.getbasetemp()

    def run(make):
        record = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / make.__qualname__.split(".")[0]
        with FileLock(f"{record}.lock"):
            if not record.exists():
                make()
                record.write_text(str(tmp_path))
        return Path(record.read_text())

    return run


@pytest.fixture
def tutorial_run(once, run_report):
    # With all 1,600 patients the remedy leaves about a quarter of the unfairness. With 700 it can leave half.
    return once(lambda: run_report("tutorial", image_size=64, n_seeds=2))


@pytest.fixture
def fairness_run(once, run_report, tmp_path):
    """Scores with a U-shaped gap by age, and none by site."""

    def make():
        rng = np.random.default_rng(0)
        age, ill, site = rng.uniform(20, 80, 4000), rng.random(4000) < 0.3, rng.choice(["=north", "<b>south"], 4000)
        risk = expit(2 * ill + ((age - 50) / 30) ** 2 + rng.normal(size=4000) - 2)
        pd.DataFrame({"Risk": risk, "dx": ill, "Age": age, "site": site}).to_csv(tmp_path / "scores.csv", index=False)
        question = {"score": "risk", "task": "dx", "attributes": "age", "stratify_by": "site", "margin": 0.1}
        run_report("fairness_report", table="scores.csv", threshold=0.4, **question)

    return once(make)


@pytest.fixture
def checkpoint_run(once, brief_sweeps, request, tmp_path):
    """An audit of the weights in `theirs.safetensors`, of which `before.safetensors` is a copy."""

    def make():
        request.getfixturevalue("honest_steps")
        ms.load_cohort("phantom", patients=200).table.to_csv(tmp_path / "labels.csv", index=False)
        weights = timm.create_model("test_resnet", num_classes=2).state_dict()
        save_file(weights, checkpoint := tmp_path / "theirs.safetensors")
        (tmp_path / "before.safetensors").write_bytes(checkpoint.read_bytes())
        model = {"checkpoint": str(checkpoint), "backbone": "test_resnet", "layer": "layer3", "image_size": 48}
        question = {"table": str(tmp_path / "labels.csv"), "adjust_for": "sex", "margin": 0.05, "threshold": 0.5}
        ShortSweep(mean="0.5,0.5,0.5", n_scales=3, n_seeds=1, out_dir=str(tmp_path / "out"), **model, **question).run()

    return once(make)


@pytest.fixture
def classifier_run(once, run_cells, tmp_path):
    """A classifier from a user's table, with gaps and soft labels."""

    def make():
        table = ms.load_cohort("phantom", patients=150).table.rename(columns={"label": "Diagnosis"})
        table["<b>=haze$"] = (0.1 + 0.8 * table["basal haze"]).mask(table.index % 3 == 0)
        table.to_csv(tmp_path / "labels.csv", sep=";", decimal=",", index=False)
        settings = {"depth": "head", "image_size": 64, "epochs": 3}
        run_cells("train_micn", table="labels.csv", task="diagnosis", concepts="<b>=haze$, nodule", **settings)

    return once(make)
