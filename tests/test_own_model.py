"""The reports on a model that the user already has."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from PIL import Image, ImageDraw
from runs import summary_of
from sklearn.linear_model import RidgeClassifier
from torch import nn

import medmicn_short as ms
from medmicn_short.api.jobs import FairnessReport
from medmicn_short.models.adapters import Normalised


def test_a_table_of_scores_with_a_u_shaped_gap(fairness_run):
    summary, scores = summary_of(fairness_run), pd.read_csv(fairness_run / "scores.csv")
    risk, ill = scores.Risk, scores.dx
    by_age, by_site = (summary["attributes"][name] for name in ("age", "site"))
    assert by_age["unfair"] and by_age["slopes"]["fpr"]["low"] < 1 < by_age["slopes"]["fpr"]["high"]
    assert (by_age["within_margin"], by_site["within_margin"], by_site["unfair"]) == (False, True, False)
    groups = pd.read_csv(fairness_run / "out/groups.csv")
    assert groups.sensitivity[0] == pytest.approx((risk >= 0.4)[ill].mean()) and "'=north" in set(groups.group)
    page = (fairness_run / "out/report.html").read_text()
    assert "cannot show a shortcut" in page and "one image per patient" in page and "<b>south" not in page
    assert page.count("<table") == len(list((fairness_run / "out/tables").glob("*.csv")))


@pytest.mark.usefixtures("brief_sweeps", "blank_figures")
def test_with_no_table_the_phantom_is_used(tmp_path):
    report = FairnessReport(patients=200, image_size=32, out_dir=str(tmp_path)).run()
    assert repr(report).startswith("Synthetic data") and list(report.summary) == ["age", "sex"]


def test_a_checkpoint_with_its_own_split(checkpoint_run):
    summary, out = summary_of(checkpoint_run), checkpoint_run / "out"
    assert (summary["access"], summary["own_model"]["threshold"]) == ("model", 0.5)
    assert summary["fairness"]["age"]["adjusted_for"] == ["sex"]
    assert (checkpoint_run / "theirs.safetensors").read_bytes() == (checkpoint_run / "before.safetensors").read_bytes()
    split = pd.read_csv(checkpoint_run / "labels.csv").split
    assert pd.read_csv(out / "groups.csv").images[0] == (split == "test").sum()
    assert pd.read_csv(out / "predictions.csv").split.equals(split)
    assert "your model" in (out / "figures/unfairness_by_encoding.svg").read_text(encoding="utf-8")


@pytest.mark.usefixtures("brief_sweeps")
def test_the_audit_and_the_fairness_report_give_one_table():
    cohort = ms.load_cohort("phantom", patients=200)
    audit = ms.audit_cohort(cohort, image_size=32, n_scales=3, n_seeds=1, cross_fit=False)
    test = cohort.table.split == "test"
    scores, people = audit.predictions.score[test], cohort.table[test]
    threshold = audit.predictions.score[audit.predictions.predicted == "1"].min()
    report = ms.fairness_report(scores, people.label, people[["age", "sex"]], people.patient, threshold)
    pd.testing.assert_frame_equal(report.groups, audit.tables["groups"], atol=1e-5)


HOW, SMALL = {"image_size": 24, "mean": [0.0], "std": [1.0]}, {"n_scales": 3, "n_seeds": 1, "cross_fit": False}


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """A test set where site B draws a tag and has no more disease, and two models that differ in the last layer."""
    folder, table = tmp_path_factory.mktemp("tagged"), ms.load_cohort("phantom", patients=700, association=2).table
    rng, ill, train = np.random.default_rng(0), table.label == "1", table.patient.astype(int) < 400
    draws = {"fair": rng.random(len(table)) < 0.5, "cheat": rng.random(len(table)) < np.where(ill, 0.85, 0.15)}
    for row, path in table.image.items():
        ImageDraw.Draw(image := Image.open(path)).rectangle((6, 6, 20, 20), fill=255)
        image.save(folder / f"secret_{row}.png")
    with_tag, models = table.index.map(lambda row: str(folder / f"secret_{row}.png")), {}
    for name, tag in draws.items():
        pixels = Normalised(24, [0.0], [1.0])(np.where(tag, with_tag, table.image)[train].tolist()).flatten(1)
        fit = RidgeClassifier(0.1).fit(pixels, ill[train])
        models[name] = nn.Sequential(nn.Flatten(), nn.Linear(24 * 24, 1))
        models[name][1].load_state_dict(
            {"weight": torch.tensor(fit.coef_).view(1, -1), "bias": torch.tensor(fit.intercept_)}
        )
    test = table.assign(image=np.where(draws["fair"], with_tag, table.image), site=np.where(draws["fair"], "B", "A"))
    test[~train].drop(columns="split").to_csv(folder / "test_set.csv", index=False)
    return folder / "test_set.csv", models


@pytest.mark.usefixtures("brief_sweeps")
def test_two_last_layers_get_different_verdicts_and_the_cheat_is_corrected(tagged, tmp_path):
    cohort = ms.Cohort.from_table(tagged[0], attributes=["site"])
    fair, cheat = (ms.audit_model(model, cohort, "site", **HOW, **SMALL) for model in tagged[1].values())
    assert (fair.summary["verdict"], cheat.summary["verdict"]) == ("no_evidence", "shortcut")
    assert cheat.summary["lean_group"] == "B" and cheat.summary["lean_interval"][0] > 1
    assert fair.summary["sweep"] == cheat.summary["sweep"] and "taken as held out" in repr(cheat)
    assert set(cheat.predictions.split) == {"test"} and cheat.summary["cohort"]["test_patients"] == 300

    cheat.save(tmp_path, shareable=True)
    assert not [path for path in tmp_path.rglob("*.*") if path.is_file() and b"secret" in path.read_bytes()]
    corrected = ms.predict_corrected(tmp_path, tagged[1]["cheat"], cohort.table.image, **HOW)["1"]
    again = ms.audit_scores(corrected, cohort.table.label, cohort.table.site, cohort.table.patient).summary
    assert again["verdict"] == "no_evidence" and again["auc"] > cheat.summary["auc"]


def test_a_function_is_audited_from_its_scores_and_test_labels_move_no_threshold(tagged):
    cohort = ms.Cohort.from_table(tagged[0], attributes=["site"])
    shuffled = replace(cohort, table=cohort.table.assign(label=cohort.table.label[::-1].to_numpy()))
    audit, spoilt = (ms.audit_model(tagged[1]["cheat"].forward, one, "site", **HOW) for one in (cohort, shuffled))
    assert [audit.summary[key] for key in ("verdict", "sweep", "correction")] == ["shortcut", None, None]
    assert "cannot prove" in repr(audit) and audit.predictions.predicted.equals(spoilt.predictions.predicted)


@pytest.mark.usefixtures("brief_sweeps")
def test_a_model_of_ours_is_never_tested_on_its_training_patients(tagged):
    cohort = ms.Cohort.from_table(tagged[0], attributes=["site"], where="age > 60")
    model = ms.train_classifier(cohort, "blackbox", depth="head", image_size=32, epochs=1)
    assert ms.audit_model(model, cohort, "site", **SMALL).predictions.split.equals(cohort.table.split)
    with pytest.raises(ms.InputError, match="trained or validated on"):
        ms.audit_model(model, ms.Cohort.from_table(pd.read_csv(tagged[0]), attributes=["site"]), "site")


def test_a_stored_correction_corrects_as_it_did():
    then = pd.read_csv(ROOT / "tests/stored/correction_1/expected.csv")
    now = ms.load_correction(ROOT / "tests/stored/correction_1").correct(then.score, then.filter(like="feature"))
    np.testing.assert_allclose(now, then.corrected, atol=1e-5)
