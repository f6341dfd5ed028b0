"""A model has one probability and one answer for an image, wherever they are shown, and gives away no patient."""

import copy
import hmac
import json
import re
import stat
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import medmicn_short as ms
from medmicn_short.api.cli import main
from medmicn_short.training.features import extract_features

QUICK = {"depth": "head", "image_size": 32, "epochs": 6}
SIGNS = ["spot", "streak"]
pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(autouse=True)
def unshuffled(monkeypatch):
    """Shuffling a model's weights is most of the cost of evaluating it, and no test here reads the outcome."""
    monkeypatch.setattr("medmicn_short.explain.evaluation.randomised_similarity", lambda *_: 0.0)


def hospital(folder, patients, seed, first_number):
    """A table with no split. Either of two plain signs makes the disease likely, and it is rare otherwise."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(1 * (rng.random((patients, 2)) < 0.3), columns=SIGNS)
    table["label"] = 1 * (rng.random(patients) < np.where(table.any(axis=1), 0.7, 0.04))
    table["image"] = [str(folder / f"{seed}_{row}.png") for row in table.index]
    for row in table.itertuples():
        pixels = rng.integers(100, 140, (32, 32), dtype="uint8")
        pixels[4:14, 4:14] += np.uint8(110 * row.spot)
        pixels[22:28] -= np.uint8(95 * row.streak)
        Image.fromarray(pixels).save(row.image)
    return table.assign(patient=first_number + table.index, sex=rng.choice(["F", "M"], patients))


def cohort_of(table, **options):
    return ms.Cohort.from_table(table, attributes=["sex"], concepts=SIGNS, **options)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return hospital(tmp_path_factory.mktemp("ours"), 400, 0, 50_000_000)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return hospital(tmp_path_factory.mktemp("theirs"), 60, 1, 60_000_000)


@pytest.fixture(scope="module")
def model(ours):
    return ms.train_classifier(cohort_of(ours), "rulebook", **QUICK | {"epochs": 20})


def assert_one_answer(report, model):
    """The first screen, the model card and the tables all give the figures of `predictions`, at the threshold."""
    written = report.predictions.query("split == 'test'")
    called, ill = written.predicted == "1", written.label == "1"
    assert called.equals(written.p_1 >= model.threshold) and not written.filter(like="risk").shape[1]
    everyone, rates = report.tables["groups"].query("attribute == 'all'"), (called[ill].mean(), 1 - called[~ill].mean())
    assert (everyone.sensitivity.item(), everyone.specificity.item()) == pytest.approx(rates)
    assert report.summary["test"]["accuracy"] == pytest.approx((called == ill).mean())
    assert re.search(f"sensitivity is {rates[0]:.0%}.*specificity is {rates[1]:.0%}", str(report.sections[0]), re.S)
    on_card = report.model.origin.results[-1].groups[0]
    assert (on_card["sensitivity"], on_card["specificity"]) == pytest.approx(rates)
    assert "present threshold" not in repr(report.model.model_card)


@pytest.mark.filterwarnings("ignore:There are too few")
def test_every_table_card_and_widget_answers_at_the_stored_threshold(model, ours):
    cohort, strict = cohort_of(ours), model.with_threshold(specificity=0.97)
    report, paths = ms.evaluate_classifier(strict, cohort), cohort.table.image
    written, raw = report.predictions, model.predict(paths, calibrated=False)
    assert_one_answer(report, strict)
    np.testing.assert_allclose(strict.predict(paths)["1"], written.p_1, atol=1e-3)
    assert abs(written.p_1.mean() - ours.label.mean()) < 0.1 and (raw["1"] - written.p_1).abs().max() > 0.05
    assert (strict.predict_table(paths).predicted == written.predicted).mean() > 0.99
    assert (model.predict_table(paths).predicted == raw.idxmax(axis=1)).all()
    assert report.tables["interventions"].random[0] == pytest.approx(report.summary["test"]["accuracy"])

    moved = written[(written.predicted != raw.idxmax(axis=1)) & ~written.unfamiliar].sort_values("p_1").iloc[0]
    card = strict.explain(moved.image)
    assert card.predicted == "0" and repr(card).startswith(f"Predicted: no condition ({card.probabilities['0']:.0%})")
    assert card.probabilities["1"] == pytest.approx(moved.p_1, abs=1e-3)
    assert card.rule in model.rules.query("`class` == '0'").rule.tolist()
    test = written.query("split == 'test'")
    assert ms.explore(strict, cohort).table.error.sum() == (test.predicted != test.label).sum()
    assert "present threshold" in repr(report.model.with_threshold().model_card)


@pytest.mark.filterwarnings("ignore:There are too few")
def test_a_cross_validation_has_one_threshold(ours):
    cv = ms.cross_validate(cohort_of(ours[:150]), "blackbox", 2, sensitivity=0.9, **QUICK)
    assert_one_answer(cv, cv.model)
    assert cv.model.operating_point.sensitivity[0] == pytest.approx(cv.tables["groups"].sensitivity[0])
    held = cv.predictions.query("fold == 1")
    np.testing.assert_allclose(cv.fold_models[1].predict(held.image)["1"], held.p_1, atol=1e-3)


@pytest.mark.usefixtures("brief_sweeps")
@pytest.mark.parametrize("cross_fit", [False, True])
def test_a_saved_remedy_has_the_figures_threshold_and_risks_of_its_page(ours, tmp_path, monkeypatch, cross_fit):
    monkeypatch.setattr("medmicn_short.api.audit.extract_features", partial(extract_features, precise=True))  # no bf16
    cohort, small = cohort_of(ours), {"image_size": 32, "n_scales": 3, "n_seeds": 2, "cross_fit": cross_fit}
    audit = ms.audit_cohort(cohort, "sex", mitigate="auto", **small)
    audit.save(tmp_path)
    told = json.loads((tmp_path / "summary.json").read_text())["mitigation"]
    test, ill = pd.read_csv(tmp_path / "predictions.csv").split == "test", cohort.table.label == "1"
    for when, folder in {"before": "baseline_model", "after": "model"}.items():
        loaded, shown = ms.load_model(tmp_path / folder), told["saved"][when]
        table = loaded.predict_table(cohort.table.image)
        called = table.predicted == "1"
        for rows, rate in [(test & ill, shown["sensitivity"]), (test & ~ill, 1 - shown["specificity"])]:
            assert abs(called[rows].sum() - rate * rows.sum()) < 1.5  # rounding may move an image at the threshold
        assert roc_auc_score(ill[test], table.p_1[test]) == pytest.approx(shown["auc"], abs=0.005)
    assert ((told["after"], told["balanced"]["after"]) == (shown, told["saved"]["balanced"]["after"])) != cross_fit
    assert loaded.threshold == told["saved"]["threshold"] and called.equals(table.p_1 >= loaded.threshold)
    assert loaded.origin.plan["mitigate"] == told["chosen"] == told["folds"][0]["method"] != told["method"]
    (page,) = (str(section) for section in audit.sections if section.title == "Which model was saved?")
    assert f"trained by {told['chosen']}" in page and f"a risk of {loaded.threshold:.3g}" in page
    assert ("first fold" in page) == ("three models" in str(audit.sections[0])) == cross_fit
    assert abs(table.p_1.mean() - ours.label.mean()) < 0.1 > abs(audit.predictions.p_1.mean() - ours.label.mean())
    assert_one_answer(ms.evaluate_classifier(loaded, cohort), loaded)


def test_because_names_only_a_rule_that_makes_the_difference(model, ours):
    model, path = copy.deepcopy(model), ours.image[0]
    model.network.head.set_signs(torch.tensor([[[-1, -1], [0, 0], [0, 0]], [[1, 0], [0, 1], [0, 0]]]))  # either sign
    assert ", because spot." in repr(model.explain(path, {"spot": 1, "streak": 0}))
    both = repr(model.explain(path, {"spot": 1, "streak": 1}))
    assert "because" not in both and "No one rule decides it" in both


def test_a_card_of_a_strange_image_leads_with_that(model, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32), dtype="uint8")).save(tmp_path / "noise.png")
    assert repr(model.explain(tmp_path / "noise.png")).startswith("Unfamiliar")


def scored(model, cohort):
    report = ms.evaluate_classifier(model, cohort)
    return set(report.predictions.query("split == 'test'").image), str(report.sections[0])


def test_every_patient_is_scored_but_those_that_the_model_learnt_from(model, ours, theirs):
    images, screen = scored(model, cohort_of(theirs))
    assert images == set(theirs.image) and "flatter" not in screen and "not scored" not in screen
    images, screen = scored(model, cohort_of(theirs.assign(patient=ours.patient)))
    assert images == set(theirs.image) and "may flatter" in screen

    unseen = set(cohort_of(ours).table.query("split == 'test'").image) & set(ours.image[:60])
    images, screen = scored(model, cohort_of(pd.concat([ours[:60], theirs], ignore_index=True), seed=1))
    assert images == unseen | set(theirs.image) and f"{60 - len(unseen)} of the 120 images were not scored" in screen


def test_agreement_with_automatic_labels_is_called_that(model, theirs):
    report = ms.evaluate_classifier(model, replace(cohort_of(theirs), automatic_concepts=True))
    page = " ".join(map(str, report.sections))
    assert "Concept AUC" not in page and "Agreement with automatic labels (AUC)" in page
    assert set(report.tables["concepts"].measure) == {"agreement with automatic labels"}


def test_a_saved_model_cannot_be_searched_for_a_patient(model, ours, theirs, tmp_path, monkeypatch):
    model.save(tmp_path / "model")
    record = json.loads((tmp_path / "model/model.json").read_bytes())["origin"]["patients"]
    for salt in (record["images_digest"], record["key_check"]):
        guesses = {hmac.digest(salt.encode(), b"%d" % number, "sha256")[:8].hex() for number in ours.patient}
        assert record["identifiers"] and not guesses & set(record["identifiers"])

    monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path / "emptied"))
    alike, loaded = cohort_of(theirs.assign(patient=ours.patient)), ms.load_model(tmp_path / "model")
    assert "may flatter" in scored(loaded, alike)[1]
    monkeypatch.setenv("MEDMICN_KEY_FILE", str(key := tmp_path / "a stranger/key"))
    report = ms.evaluate_classifier(loaded, alike)
    assert "could not be checked" in str(report.sections[0]) and "may flatter" not in str(report.sections[0])
    assert "could not be checked" in repr(report.model.model_card)

    ms.load_model(Path(__file__).parent / "stored/model_3_twelve_bits").save(tmp_path / "old")
    assert ms.load_model(tmp_path / "old").origin.patients.key_check and stat.S_IMODE(key.stat().st_mode) == 0o600


def test_predict_overwrites_nothing_and_mixes_no_cards(model, theirs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model")
    Path("cards").mkdir()
    Path("scores.csv").write_text("mine")
    Path("cards/notes.txt").write_text("mine")
    for images in (theirs.image[:2], theirs.image[2:3]):
        assert main(["predict", "model", *images, "--cards"]) == 0
    (row,) = pd.read_csv("scores.csv").itertuples()
    assert {path.name for path in Path("cards").iterdir()} == {"notes.txt", row.card}
    assert theirs.image[2] in Path("cards", row.card).read_text()

    mine, first = sorted(Path("set_aside").glob("*/scores.csv"), key=lambda path: path.stat().st_size)
    assert mine.read_text() == "mine"
    assert [old.image in (first.parent / old.card).read_text() for old in pd.read_csv(first).itertuples()] == [True] * 2
