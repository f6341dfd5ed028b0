"""The reports on a model that the user already has."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
from safetensors.torch import save_file
from scipy.special import expit

import medmicn_short as ms
from medmicn_short.api.jobs import FairnessReport, ShortSweep


def test_a_table_of_scores_with_a_u_shaped_gap(run_report, tmp_path):
    rng = np.random.default_rng(0)
    age, ill, site = rng.uniform(20, 80, 4000), rng.random(4000) < 0.3, rng.choice(["=north", "<b>south"], 4000)
    risk = expit(2 * ill + ((age - 50) / 30) ** 2 + rng.normal(size=4000) - 2)
    pd.DataFrame({"Risk": risk, "dx": ill, "Age": age, "site": site}).to_csv(tmp_path / "scores.csv", index=False)
    question = {"score": "risk", "task": "dx", "attributes": "age", "stratify_by": "site", "margin": 0.1}
    summary = run_report("fairness_report", table="scores.csv", threshold=0.4, **question)

    by_age, by_site = (summary["attributes"][name] for name in ("age", "site"))
    assert by_age["unfair"] and by_age["slopes"]["fpr"]["low"] < 1 < by_age["slopes"]["fpr"]["high"]
    assert (by_age["within_margin"], by_site["within_margin"], by_site["unfair"]) == (False, True, False)
    groups = pd.read_csv(tmp_path / "out/groups.csv")
    assert groups.sensitivity[0] == pytest.approx((risk >= 0.4)[ill].mean()) and "'=north" in set(groups.group)
    page = (tmp_path / "out/report.html").read_text()
    assert "cannot show a shortcut" in page and "one image per patient" in page and "<b>south" not in page
    assert page.count("<table") == len(list((tmp_path / "out/tables").glob("*.csv")))


def test_with_no_table_the_phantom_is_used(tmp_path):
    report = FairnessReport(patients=200, image_size=32, out_dir=str(tmp_path)).run()
    assert repr(report).startswith("Synthetic data") and list(report.summary) == ["age", "sex"]


def test_a_checkpoint_with_its_own_split(tmp_path):
    table = ms.load_cohort("phantom", patients=200).table
    table.to_csv(tmp_path / "labels.csv", index=False)
    save_file(
        timm.create_model("test_resnet", num_classes=2).state_dict(), checkpoint := tmp_path / "theirs.safetensors"
    )
    before = checkpoint.read_bytes()
    model = {"checkpoint": str(checkpoint), "backbone": "test_resnet", "layer": "layer3", "image_size": 48}
    question = {"table": str(tmp_path / "labels.csv"), "adjust_for": "sex", "margin": 0.05, "threshold": 0.5}
    audit = ShortSweep(mean="0.5,0.5,0.5", n_scales=3, n_seeds=1, out_dir=str(tmp_path), **model, **question).run()

    assert (audit.summary["access"], audit.summary["own_model"]["threshold"]) == ("model", 0.5)
    assert audit.summary["fairness"]["age"]["adjusted_for"] == ["sex"] and checkpoint.read_bytes() == before
    assert audit.subgroups.table.images[0] == (table.split == "test").sum() and audit.predictions.split.equals(
        table.split
    )
    assert "your model" in Path(tmp_path, "figures/unfairness_by_encoding.svg").read_text()


def test_the_audit_and_the_fairness_report_give_one_table():
    cohort = ms.load_cohort("phantom", patients=200)
    audit = ms.audit_cohort(cohort, image_size=32, n_scales=3, n_seeds=1, cross_fit=False)
    test = cohort.table.split == "test"
    scores, people = audit.predictions.score[test], cohort.table[test]
    threshold = expit(audit.evidence.baseline.threshold)
    report = ms.fairness_report(scores, people.label, people[["age", "sex"]], people.patient, threshold)
    pd.testing.assert_frame_equal(report.groups, audit.tables["groups"], atol=1e-5)
