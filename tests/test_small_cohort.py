"""A small cohort with boxes, from its cross-validation to new patients. The images are synthetic."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from runs import draw_lesions, summary_of
from sklearn.metrics import roc_auc_score

import medmicn_short as ms
from medmicn_short.api.classifier import UnfamiliarWarning
from medmicn_short.api.cli import main


def cohort_of(folder, **options):
    return ms.Cohort.from_table(folder / "labels.csv", label="dx", concepts=["halo", "shape"], **options)


def test_every_patient_is_tested_once_beside_the_baselines(folds_run):
    summary, written = summary_of(folds_run), pd.read_csv(folds_run / "out/predictions.csv")
    assert len(written) == written.image.nunique() == 150 and written.groupby("patient").fold.nunique().max() == 1
    models, ill = summary["models"], written.label == "malignant"
    assert models["rulebook"]["auc"] == pytest.approx(roc_auc_score(ill, written.p_malignant))
    plain = pd.read_csv(folds_run / "out/baselines.csv")
    assert models["attributes"]["auc"] == pytest.approx(roc_auc_score(ill, plain["attributes: p_malignant"]))
    assert min(models[name]["auc"] for name in ("rulebook", "frozen_features", "true_concepts")) > 0.8
    assert models["attributes"]["auc_difference_interval"][0] > 0
    groups = pd.read_csv(folds_run / "out/groups.csv")
    assert groups.query("attribute == 'all'").patients.item() == groups.query("attribute == 'age'").patients.sum() == 75


def test_the_rules_recur_and_respect_the_concepts(folds_run):
    model, summary = ms.load_model(folds_run / "out/model"), summary_of(folds_run)
    rule = model.rule_evidence.set_index("rule").loc["halo"]
    assert (rule["class"], rule.recurrence, rule.weak) == ("malignant", 1, False) and rule.support > 30
    assert summary["model"]["set_aside"] == ["calcified"] and "calcified" in summary["training"]["notes"][0]
    paths = sorted(folds_run.glob("scan*.png"))[:8]
    np.testing.assert_allclose(model.concept_scores(paths).filter(like="shape").sum(axis=1), 1, atol=1e-5)
    assert model.predict(paths, {"calcified": 1}).equals(model.predict(paths))


def test_boxes_teach_the_maps_and_a_card_says_when_they_did_not(folds_run):
    (taught,) = summary_of(folds_run)["pointing"]
    assert taught["images"] == 76 and taught["pointing"] > 0.7 and taught["beats_fixed_point"]
    assert taught["random_point"] == pytest.approx(32 * 26 / 96 / 64, abs=0.01) and taught["fixed_point"] < 0.4
    image = folds_run / "scan0_0.png"
    card = repr(ms.load_model(folds_run / "out/model").explain(image))
    assert "fixed point" not in card and "taught by the class's masks" in card

    # Where every mask is the same corner, a fixed point cannot be beaten.
    corner = np.zeros((8, 8), bool)
    corner[:2, :2] = True
    cohort = replace(cohort_of(folds_run), masks=lambda path: {"dx": corner})
    for spatial in (None, False):
        model = ms.train_classifier(cohort, "fused", depth="head", image_size=32, epochs=2, spatial=spatial)
        assert "did not beat a fixed point" in repr(model.explain(image))


def test_a_tuned_spatial_model_is_repeatable_and_can_be_audited(folds_run, monkeypatch, tmp_path):
    cohort, answers = cohort_of(folds_run, mask={"halo": "x,y,w,h"}, attributes=["age"]), []
    settings = {"depth": "stage", "image_size": 32, "stage": 2, "epochs": 2, "head_epochs": 1, "augment": "strong"}
    settings["select_by"] = "auc"
    for cache in "ab":
        monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path / cache))
        answers.append((cv := ms.cross_validate(cohort, "fused", 2, **settings)).predictions)
    assert answers[0].equals(answers[1]) and list(cv.model.origin.masks) == ["halo"]
    first, second = (model.network.backbone.network.layer2[0].conv1.weight for model in cv.fold_models)
    assert not first.equal(second)

    draw_lesions(tmp_path, 60, seed=1).assign(split="test").to_csv(tmp_path / "labels.csv", index=False)
    audit = ms.audit_model(cv.model, cohort_of(tmp_path, attributes=["age"]), "age")
    assert audit.summary["verdict"] in ("no_evidence", "inconclusive")


def test_predict_takes_files_a_folder_or_a_table(folds_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (ward := tmp_path / "ward").mkdir()
    new, saved = draw_lesions(ward, 20, seed=2), str(folds_run / "out/model")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 96), dtype="uint8")).save("noise.png")
    new.rename(columns={"image": "File"}).to_csv(ward / "new.csv", sep=";", index=False)

    assert main(["predict", saved, "ward/new.csv", "noise.png", "--image", "file"]) == 0
    scores, said, model = pd.read_csv("scores.csv"), capsys.readouterr().out, ms.load_model(saved)
    assert scores.image.tolist() == [*new.image, "noise.png"]
    assert scores.unfamiliar.iloc[-1] and scores.unfamiliar[:-1].mean() < 0.15
    assert "noise.png" in said and "too few patients to promise 95% sensitivity" in said
    paths = [ward / name for name in new.image]
    np.testing.assert_allclose(scores.p_malignant[:-1], model.predict(paths).malignant, atol=1e-4)
    assert (scores.predicted == "malignant").equals(scores.p_malignant >= model.threshold)
    with pytest.warns(UnfamiliarWarning):
        model.predict("noise.png")

    assert main(["predict", saved, "ward", "--out", "strict.csv", "--specificity", "0.95"]) == 0
    assert "new.csv" in capsys.readouterr().out
    assert (pd.read_csv("strict.csv").predicted == "malignant").sum() < (scores.predicted[:-1] == "malignant").sum()
    for wrong in (["ward/new.csv", "--out", "ward/new.csv"], ["gone.png"], ["ward", "--sensitivity", "95"]):
        with pytest.raises(SystemExit, match="2"):
            main(["predict", saved, *wrong])


def test_a_cross_validation_can_be_compared(folds_run, tmp_path):
    comparison = ms.compare_runs(folds_run / "out", shutil.copytree(folds_run / "out", tmp_path / "copy"))
    assert comparison.summary["paired_images"] == 150 and (comparison.differences.difference == 0).all()
