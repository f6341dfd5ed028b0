"""An audit accuses no true sign, finds a lean in a good model, and offers only what does no harm. All is synthetic."""

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from scipy.special import expit, ndtri, softmax

import medmicn_short as ms

pytestmark = pytest.mark.usefixtures("blank_figures")


def patients(seed, auc=0.88, count=2000):
    """Who is ill, a standard age, and features whose first is the sign; and what turns that into log odds."""
    rng, clarity = np.random.default_rng(seed), 2**0.5 * ndtri(auc)
    ill, old, x = rng.random(count) < 0.3, rng.normal(size=count), rng.normal(size=(count, 8))
    x[:, 0] += clarity * ill
    return ill, old, x, clarity


def years(old):
    return pd.Series(55 + 10 * old, name="age")


@pytest.fixture(scope="module")
def leaning():
    """The logits and features of a model that adds age to the sign, and its audit."""
    ill, old, x, clarity = patients(0)
    x[:, 1] += 3 * old
    logits = clarity * x[:, 0] + 0.3 * x[:, 1] - 2
    return logits, x, lambda scores, features: ms.audit_scores(scores, ill, years(old), features=features)


def test_a_true_sign_that_grows_with_age_is_no_shortcut_and_is_not_corrected():
    audits = []
    for seed in range(5):
        ill, old, x, _ = patients(seed, 0.94)
        x[:, 0] += old
        audits.append(ms.audit_scores(expit(x[:, 0] - 1), ill, years(old), features=x))
    assert sum(audit.summary["verdict"] == "shortcut" for audit in audits) <= 1
    assert "true sign" in repr(audits[-1]) and audits[-1].summary["lean"] > 0
    with pytest.raises(ms.InputError, match="no correction"):
        audits[-1].correct(expit(x[:, 0] - 1), x)


def test_a_correction_needs_a_shortcut_and_must_cost_little(tmp_path):
    ill, old, x, _ = patients(0, 0.94)
    fair = ms.audit_scores(x[:, 0], ill, years(old), features=x)
    x[:, :2] += np.outer(old, [1.5, 0.3])  # age shows dimly beside the sign, so taking it out takes out the sign
    costly = ms.audit_scores(x[:, 0], ill, years(old), features=x)
    assert costly.summary["verdict"] == "shortcut" and costly.summary["correction"] is None
    for audit, why in [(fair, "no shortcut"), (costly, "balanced AUC from .* plain AUC from")]:
        with pytest.raises(ms.InputError, match=why):
            audit.correct(x[:, 0], x)
    costly.save(tmp_path)
    assert not (tmp_path / "correction.json").exists() and ".correct(" not in repr(costly)


def test_an_offered_correction_shows_the_plain_auc_and_the_caution(leaning):
    logits, x, run = leaning
    plain = (audit := run(logits, x)).summary["correction"]["auc"]
    screen = " ".join(repr(audit).split())
    assert f"from {plain['before']:.3f} to {plain['after']:.3f}" in screen and "true sign" in screen


@pytest.mark.parametrize("among", ["ill", "well"])
def test_a_mark_that_one_class_lacks_is_tested_in_the_other(among):
    ill, old, x, clarity = patients(0)
    drain = pd.Series((ill == (among == "ill")) & (old < 0.25), name="drain")
    found, fair = (ms.audit_scores(clarity * x[:, 0] + lean * drain, ill, drain, margin=0.3) for lean in (4, 0))
    assert found.summary["verdict"] == "shortcut" and found.summary["lean"] == pytest.approx(4, abs=1.2)
    assert fair.summary["verdict"] == "no_evidence" and not fair.summary["within_margin"]
    assert f"Only the {among}" in " ".join(repr(found).split())


@pytest.mark.parametrize("auc", [0.88, 0.97, 0.99])
def test_a_tag_is_found_and_measured_however_good_the_model(auc):
    found = []
    for seed in range(10):
        ill, old, x, clarity = patients(seed, auc)
        found.append(ms.audit_scores(clarity * x[:, 0] + 1.5 * (old > 0), ill, old > 0).summary)
    assert sum(one["verdict"] == "shortcut" for one in found) >= 8
    assert sum(one["lean_interval"][0] < 1.5 < one["lean_interval"][1] for one in found) >= 6
    assert np.mean([one["lean"] for one in found]) == pytest.approx(1.5, abs=0.3)


@pytest.mark.parametrize("rows", [slice(None), slice(1)])
def test_a_correction_refuses_another_kind_of_score_and_another_order_of_features(leaning, rows):
    logits, x, run = leaning
    order = np.argsort(logits)[100:]  # the first is far from where a logit and its probability are alike
    corrections = run(logits, x).correction, run(expit(logits), x).correction
    logits, x = logits[order][rows], x[order][rows]
    for correction, right, wrong in zip(corrections, (logits, expit(logits)), (expit(logits), logits), strict=True):
        with pytest.raises(ms.InputError, match="Give the kind"):
            correction.correct(wrong, x)
        with pytest.raises(ms.InputError, match="same order"):
            correction.correct(right, x[:, ::-1])


def test_reordered_features_are_refused_though_they_hardly_foretell_the_score():
    ill, old, x, clarity = patients(0)
    logits, features = clarity * x[:, 0] + 0.7 * old, x[:, 1:] + np.outer(old, 3 * np.eye(7)[0])
    correction = ms.audit_scores(logits, ill, years(old), features=features).correction
    assert len(correction.correct(logits[old > 1], features[old > 1])) == (old > 1).sum()
    with pytest.raises(ms.InputError, match="same order"):
        correction.correct(logits, features[:, ::-1])


def test_an_image_is_corrected_alike_alone_and_in_a_batch(leaning):
    logits, x, run = leaning
    columns = np.c_[np.full(len(x), 0.2), logits + 0.2]
    for scores in (logits, columns):
        correction = run(scores, x).correction
        together = correction.correct(scores, x)
        for row in np.flatnonzero((logits > 0) & (logits < 0.5))[:20]:  # these could be probabilities
            assert correction.correct(scores[[row]], x[[row]]) == pytest.approx(together[row], abs=1e-5)
    with pytest.raises(ms.InputError, match="a logit for each class"):
        correction.correct(softmax(columns, 1), x)


def test_named_features_are_matched_by_name(leaning):
    logits, x, run = leaning
    named = pd.DataFrame(x).add_prefix("unit ")
    correction = run(logits, named).correction
    np.testing.assert_allclose(correction.correct(logits, named.iloc[:, ::-1]), correction.correct(logits, x))
    with pytest.raises(ms.InputError, match="unit 0"):
        correction.correct(logits, named.add_suffix(" again"))


def test_a_stored_correction_of_format_2_corrects_as_it_did():
    then = pd.read_csv(ROOT / "tests/stored/correction_2/expected.csv")
    correction, features = ms.load_correction(ROOT / "tests/stored/correction_2"), then.filter(like="feature")
    np.testing.assert_allclose(correction.correct(then.score, features.iloc[:, ::-1]), then.corrected, atol=1e-5)
    with pytest.raises(ms.InputError, match="Give the kind"):
        correction.correct(expit(then.score), features)


@pytest.mark.usefixtures("brief_sweeps")
def test_a_sweep_asks_for_no_merging_of_two_large_groups():
    ill, old, x, _ = patients(0, count=400)
    drain = pd.Series(np.where(ill & (old < 0.25), "in", "none"), name="drain")
    screen = " ".join(repr(ms.shortcut_test(x, ill, drain, n_scales=3, n_seeds=1)).split())
    assert "Merge" not in screen and "well and whose drain is not none" in screen
