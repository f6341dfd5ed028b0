"""What an earlier release stored still opens. Files in tests/stored are never regenerated; new formats add new ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import medmicn_short as ms
from medmicn_short.api.cli import main
from medmicn_short.training.saving import seen_patients

STORED = Path(__file__).parent / "stored"
PER_IMAGE = ["model_1_fused_full", "model_1_rulebook_head", "model_2_audited_rulebook"]


def answers(model, pattern):
    paths = sorted(STORED.glob(pattern))
    return model.predict(paths).join(model.concept_scores(paths))


@pytest.mark.parametrize("name", [*PER_IMAGE, "model_3_twelve_bits"])
@pytest.mark.parametrize(("pattern", "table"), [("phantom_*.png", "expected.csv"), ("deep_*", "expected_deep.csv")])
def test_a_saved_model_predicts_as_it_did(name, pattern, table):
    model, then = ms.load_model(STORED / name), pd.read_csv(STORED / name / table)
    now = answers(model, pattern)
    assert list(now) == list(then) and len(model.rules)
    assert model.scaling.per_image == (model.origin.patients is None) == (name in PER_IMAGE)
    np.testing.assert_allclose(now, then, atol=2e-3)


def test_an_old_model_keeps_its_scaling_when_saved_again_and_that_matters(tmp_path):
    then = pd.read_csv(STORED / PER_IMAGE[0] / "expected_deep.csv")
    ms.load_model(STORED / PER_IMAGE[0]).save(tmp_path)
    np.testing.assert_allclose(answers(ms.load_model(tmp_path), "deep_*"), then, atol=2e-3)
    assert (answers(ms.load_model(tmp_path, bit_depth=12), "deep_*") - then).abs().max(axis=1).min() > 0.02


def test_a_saved_model_still_knows_its_patients():
    model, paths = ms.load_model(STORED / "model_3_twelve_bits"), [str(path) for path in STORED.glob("phantom_*.png")]
    table = pd.DataFrame({"image": paths, "label": "0", "patient": ["MRN-1", "mrn-2", "stranger"], "split": "test"})
    cohort = ms.Cohort(table, "ward", "effusion", ("0", "1"))
    assert seen_patients(model.origin.patients, cohort).tolist() == [True, True, False]
    assert not seen_patients(model.forget_identifiers().origin.patients, cohort).any()


def test_a_new_model_records_its_training_under_the_stored_keys():
    cohort = ms.load_cohort("phantom", patients=60)
    model = ms.train_classifier(cohort, "blackbox", depth="head", image_size=32, epochs=1)
    assert set(model.origin.plan) >= set(ms.load_model(STORED / PER_IMAGE[0]).origin.plan)


def test_a_model_with_a_card_predicts_as_it_did():
    model, then = ms.load_model(STORED / "model_4_with_card"), pd.read_csv(STORED / "model_4_with_card/expected.csv")
    np.testing.assert_allclose(answers(model, "phantom_*.png"), then, atol=2e-3)
    assert model.origin.training.data.splits["train"].patients == 120


def test_a_spatial_model_with_a_threshold_answers_as_it_did():
    model, then = ms.load_model(STORED / "model_5_spatial"), pd.read_csv(STORED / "model_5_spatial/expected.csv")
    now = model.predict_table(paths := sorted(STORED.glob("phantom_*.png"))).join(model.concept_scores(paths))
    np.testing.assert_allclose(model.predict(paths, calibrated=False), then[["p_0", "p_1"]], atol=2e-3)
    then = then.assign(p_0=then.risk_0, p_1=then.risk_1).drop(columns=["risk_0", "risk_1", "likeliest"])
    np.testing.assert_allclose(now[list(then)].astype(float), then.astype(float), atol=2e-3)
    assert model.operating_point.target == 0.9 and model.network.design.exclusive and model.origin.masks
    assert model.rule_evidence.recurrence.notna().all() and model.origin.results[0].folds == 3


def test_a_model_with_keyed_patients_answers_as_it_did_and_knows_them_under_its_key(monkeypatch):
    model, then = ms.load_model(STORED / "model_6_keyed"), pd.read_csv(STORED / "model_6_keyed/expected.csv")
    now = model.predict_table(paths := sorted(map(str, STORED.glob("phantom_*.png"))))
    np.testing.assert_allclose(now[list(then)].astype(float), then.astype(float), atol=2e-3)
    assert model.threshold == model.operating_point.threshold < 0.5 and not model.origin.patients.checkable
    monkeypatch.setenv("MEDMICN_KEY_FILE", str(STORED / "model_6_example_key.txt"))
    table = pd.DataFrame({"image": paths, "label": "0", "patient": ["MRN-1", "mrn-2", "stranger"], "split": "test"})
    cohort = ms.Cohort(table, "ward", "effusion", ("0", "1"))
    assert seen_patients(model.origin.patients, cohort).tolist() == [True, True, False]


def test_a_model_tuned_under_a_fitted_head_predicts_as_it_did():
    model, then = ms.load_model(STORED / "model_7_tuned"), pd.read_csv(STORED / "model_7_tuned/expected.csv")
    np.testing.assert_allclose(model.predict(sorted(STORED.glob("phantom_*.png"))), then, atol=2e-3)


def test_models_of_discovered_concepts_and_of_outlines_answer_as_they_did():
    found, outlined = models = [ms.load_model(STORED / name) for name in ("model_8_discovered", "model_8_outlined")]
    for model, name in zip(models, ["discovered", "outlined"], strict=True):
        now, then = answers(model, "phantom_*.png"), pd.read_csv(STORED / f"model_8_{name}/expected.csv")
        pd.testing.assert_frame_equal(now, then, atol=5e-3)
    assert found.renamed({"concept 1": "fog"}).concepts[0] == "fog" and found.network.design.struck == ("tag",)
    assert outlined.network.design.guided and outlined.concept_checks.passed.any()


def test_only_a_model_that_learnt_from_drafts_reads_a_large_jpeg_as_one(tmp_path):
    Image.open(large := STORED / "scan_2/phantom_0.jpg").save(copy := tmp_path / "copy.png")
    old, new = (ms.load_model(STORED / name) for name in ("model_7_tuned", "model_9_drafts"))
    assert old.predict(large).equals(old.predict(copy)) and not new.predict(large).equals(new.predict(copy))
    then = pd.read_csv(STORED / "model_9_drafts/expected.csv")
    np.testing.assert_allclose(new.predict(sorted(STORED.glob("scan_2/*.jpg"))), then, atol=2e-3)


def test_an_old_model_scores_new_images_and_says_what_it_lacks(tmp_path, capsys):
    old, paths = STORED / "model_4_with_card", sorted(map(str, STORED.glob("phantom_*.png")))
    assert main(["predict", str(old), *paths, "--out", str(tmp_path / "scores.csv")]) == 0
    written, then = pd.read_csv(tmp_path / "scores.csv"), pd.read_csv(old / "expected.csv")
    np.testing.assert_allclose(written.p_1, then["1"], atol=2e-3)
    assert list(written) == ["image", "predicted", "p_0", "p_1"] and "cannot flag" in capsys.readouterr().out
    with pytest.raises(ms.InputError, match="no calibration"):
        ms.load_model(old).with_threshold(0.95)


@pytest.mark.parametrize("name", ["scan_1", "scan_2"])
def test_a_saved_scan_measures_its_findings_as_it_did(name):
    then, paths = pd.read_csv(STORED / name / "expected.csv"), sorted(STORED.glob(f"{name}/*.jpg"))
    cohort = ms.Cohort.from_table(pd.DataFrame({"image": paths, "label": [0, 1] * 3}))
    now = ms.with_findings(cohort, STORED / name, list(then)).table[list(then)]
    np.testing.assert_allclose(now, then, atol=0.25)  # standard deviations; processors round features differently
