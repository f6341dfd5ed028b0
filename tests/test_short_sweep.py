"""The main job, run as users run it."""

import json

import pandas as pd
import pytest
from papermill import PapermillExecutionError


def test_phantom_is_the_default_and_is_called_synthetic(run_report, tmp_path):
    summary = run_report("short_sweep", task="effusion", patients=400, n_scales=9, n_seeds=2)
    assert summary["cohort"]["synthetic"] and summary["cohort"]["patients"] == 400
    assert summary["bounds"]["lower"] < summary["baseline"]["encoding_error"] < summary["bounds"]["upper"]
    models = pd.read_csv(tmp_path / "out/models.csv")
    assert len(models) == 18 and {"scale", "seed", "auc", "encoding_error", "unfairness", "kept"} <= set(models)
    assert len(list((tmp_path / "out/figures").glob("*.svg"))) == 6
    cells = json.loads((tmp_path / "out.ipynb").read_text())["cells"]
    first = next(output for cell in cells for output in cell.get("outputs", []))
    assert first["data"]["text/plain"][0].startswith("Synthetic data")


def test_biased_nih_has_a_shortcut(run_report, shared):
    summary = run_report("short_sweep", task="effusion", dataset="nih", data_dir=shared / "data/nih", resample="biased")
    assert (summary["verdict"], summary["unfair"], summary["cohort"]["synthetic"]) == ("shortcut", True, False)
    assert summary["cohort"]["attribute_gap"] == pytest.approx(11.2, abs=0.5)
    assert summary["models"]["trained"] == 125 and summary["rho"] < -0.3 and summary["baseline"]["auc"] > 0.72


def test_a_misspelt_parameter_stops_the_report(run_report):
    with pytest.raises(PapermillExecutionError, match="Did you mean 'attribute'"):
        run_report("short_sweep", atribute="sex")
