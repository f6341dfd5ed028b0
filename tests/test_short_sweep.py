"""The main job, run as users run it. `test_batch.py` runs it through papermill."""

import json
from pathlib import Path

import pandas as pd
import pytest

import medmicn_short as ms
from medmicn_short.api.cli import main
from medmicn_short.api.jobs import ShortSweep


@pytest.mark.usefixtures("blank_figures", "honest_steps")
def test_phantom_is_the_default_and_is_called_synthetic(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = "--patients 400 --image-size 64 -p n_scales 9 -p n_seeds 2 --out-dir out"
    assert main(f"run short_sweep --task effusion {small} --html page.html".split()) == 0
    assert Path("page.html").read_bytes() == Path("out/report.html").read_bytes() and not any(tmp_path.rglob("*.ipynb"))
    summary = json.loads((tmp_path / "out/summary.json").read_text(), parse_constant=pytest.fail)
    notice, headline, verdict, _, page = capsys.readouterr().out.splitlines()[-5:]
    assert notice.startswith("Synthetic data") and "age" in headline.lower()
    assert (verdict, page) == (f"Verdict: {summary['verdict']}", "The page is page.html")
    assert summary["cohort"]["synthetic"] and summary["cohort"]["patients"] == 400
    assert summary["bounds"]["lower"] < summary["baseline"]["encoding_error"] < summary["bounds"]["upper"]
    models = pd.read_csv(tmp_path / "out/models.csv")
    assert len(models) == 18 and {"scale", "seed", "auc", "encoding_error", "unfairness", "kept"} <= set(models)
    assert len(list((tmp_path / "out/figures").glob("*.svg"))) == 8
    assert {"age", "sex", "age × sex"} < set(pd.read_csv(tmp_path / "out/groups.csv").attribute)


@pytest.mark.usefixtures("blank_figures")
def test_biased_nih_has_a_shortcut_that_can_be_mitigated(shared, tmp_path):
    nih = {"task": "effusion", "dataset": "nih", "data_dir": str(shared / "data/nih"), "image_size": 64}
    small = {"n_scales": 9, "n_seeds": 2, "out_dir": str(tmp_path / "out")}
    summary = ShortSweep(resample="biased", mitigate="reweight", **small, **nih).run().summary
    assert (summary["verdict"], summary["unfair"], summary["cohort"]["synthetic"]) == ("shortcut", True, False)
    assert summary["cohort"]["attribute_gap"] == pytest.approx(11.2, abs=0.5)
    assert summary["models"]["trained"] == 18 and summary["rho"] < -0.3 and summary["baseline"]["auc"] > 0.72
    assert summary["mitigation"]["after"]["unfairness"] < summary["mitigation"]["before"]["unfairness"]
    assert ms.load_model(tmp_path / "out/model").classes == ("0", "1")


@pytest.mark.usefixtures("brief_sweeps")
def test_another_site_with_three_groups_and_gaps(tmp_path):
    for seed, name in enumerate(["ours", "theirs"]):
        table = ms.load_cohort("phantom", seed=seed, patients=200).table.drop(columns="split")
        band = pd.cut(table.age, [0, 45, 60, 120], labels=["young", "middle", "old"]).mask(table.index % 20 == 0)
        table.assign(patient=name + table.patient, band=band).to_csv(tmp_path / f"{name}.csv", index=False)
    tables = {"table": str(tmp_path / "ours.csv"), "test_table": str(tmp_path / "theirs.csv")}
    audit = ShortSweep(attribute="band", image_size=64, n_scales=5, n_seeds=2, out_dir=str(tmp_path), **tables).run()
    assert set(audit.predictions.query("split == 'test'").image) == set(table.image[band.notna()])
    assert audit.summary["attribute"]["groups"] == ["middle", "old", "young"]
    assert any("no usable band" in note for note in audit.summary["cohort"]["notes"])


def test_a_misspelt_parameter_stops_the_report(run_cells):
    with pytest.raises(ms.InputError, match="Did you mean 'attribute'"):
        run_cells("short_sweep", atribute="sex")
