"""Every report ends with a paragraph that says what really ran, and every saved model has a card."""

import re
import shutil
from dataclasses import replace
from html import unescape
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import medmicn_short as ms
from medmicn_short.data.extra_tables import with_only_concepts
from medmicn_short.metrics.fairness import adjust_verdicts
from medmicn_short.report.runs import Index
from medmicn_short.short import carriers as attribution

pytestmark = pytest.mark.usefixtures("brief_sweeps", "blank_figures")
STORED = Path(__file__).parent / "stored"
SMALL = {"n_scales": 3, "n_seeds": 1}
QUICK = {"depth": "head", "image_size": 32, "epochs": 2}


def methods(report):
    """The paragraph, and the first authors in its list of references. Each citation must be in that list."""
    section = report.sections[-1]
    assert (section.title, section.folded) == ("Methods, for a paper", True)
    paragraph, listed = section.blocks[0], section.blocks[1] if isinstance(section.blocks[1], list) else []
    years = re.findall(r"(?:et al\.|Hochberg), \d{4}", paragraph)
    assert set(years) == {re.search(r"(?:et al\.|Hochberg), \d{4}", work)[0] for work in listed}
    assert f"medmicn_short {version('medmicn_short')}" in paragraph and not re.search(r"`|\bnan\b|None", paragraph)
    return paragraph, {work.split()[0] for work in listed}


def card_text(folder):
    return unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", (folder / "model_card.html").read_text(), flags=re.S))


@pytest.fixture(scope="module")
def cohort():
    phantom = replace(ms.load_cohort("phantom", patients=200, association=2), masks=None)
    return with_only_concepts(phantom, ["blunted costophrenic angle", "basal haze", "aortic calcification"])


@pytest.fixture(scope="module")
def arrays():
    rng = np.random.default_rng(0)
    age, ill = pd.Series(rng.integers(4, 8, 400) * 10 + rng.integers(2, size=400), name="age"), rng.random(400) < 0.4
    features = np.c_[ill, age / 10, np.zeros(400)] + rng.normal(size=(400, 3))
    return {"features": features, "label": ill, "attribute": age, "patient": np.arange(400) // 2}


def test_each_option_of_a_sweep_changes_the_paragraph(arrays):
    usual, cited = methods(ms.shortcut_test(**arrays, **SMALL))
    assert cited == {"Brown"} and "400 images of 200 patients" in usual
    options = {"n_scales": 5, "n_seeds": 2, "cross_fit": False, "seed": 7, "min_auc": 0.1, "margin": 0.2}
    changed, _ = methods(ms.shortcut_test(**arrays, **options, attribute_kind="categorical"))
    for before, after in {
        "3 scales": "5 scales",
        "1 seed, that gave 3 models": "2 seeds, that gave 10 models",
        "cross-fitted in 3 folds": "without cross-fitting",
        "random seed 0": "random seed 7",
        "separation": "equalised-odds gap",
        "taken as continuous": "taken as categorical",
    }.items():
        assert before in usual and before not in changed and after in changed and after not in usual
    assert all(words in changed and words not in usual for words in ["at least 0.10", "20 percentage points"])
    assert "inconclusive, and gave no p-value: only" in usual


def test_the_paragraph_names_the_test_that_gave_the_verdict(arrays):
    scores = arrays["features"][:, 0]
    alone, cited = methods(ms.audit_scores(scores, arrays["label"], arrays["attribute"], threshold=0.3))
    assert not cited and "lean test" in alone and "scores alone" in alone and "0.3 or more" in alone
    assert "a patient of its own" in alone and "probe" not in alone and "sweep" not in alone
    both, cited = methods(ms.shortcut_test(**arrays, **SMALL, scores=scores))
    assert cited == {"Brown"} and both.index("verdict came from the lean test") < both.index("no say in that verdict")


def test_a_fairness_report_and_a_batch_have_their_paragraphs(arrays):
    attributes = pd.DataFrame({"age": arrays["attribute"], "site": np.arange(400) // 200})
    report = ms.fairness_report(arrays["features"][:, 0], arrays["label"], attributes, threshold=0.7, adjust_for="site")
    paragraph, cited = methods(report)
    assert not cited and "0.7 or more" in paragraph and "adjusted for site" in paragraph and "split" not in paragraph
    runs = [{"dataset": "nih=images", "attribute": "age", "verdict": "shortcut", "p_value": 0.01, "rho": -0.8}]
    runs.append({"dataset": "wbcatt", "attribute": "sex", "verdict": "failed"})
    assert methods(Index(adjust_verdicts(runs)))[1] == {"Benjamini", "Brown", "Wang"}


def test_labelling_from_examples_cites_no_prompting(cohort):
    paragraph, cited = methods(ms.label_concepts(cohort, examples=ms.draw_examples(cohort, 5), image_size=32))
    assert not cited and "no person checked" in paragraph and "resnet18" in paragraph and "32 × 32" in paragraph


@pytest.mark.parametrize(
    ("options", "said", "cites"),
    [
        ({"mitigate": "reweight", "resample": "biased"}, ["weighting the training", "subsampled"], {"Brown"}),
        ({"mitigate": "concepts", "model": "micn", "cross_fit": False}, ["Shapley"], {"Brown", "Hu", "Sundararajan"}),
    ],
)
def test_an_audits_model_has_a_card_with_its_own_figures(cohort, tmp_path, monkeypatch, options, said, cites):
    monkeypatch.setattr(attribution, "_AVERAGED", 2)
    monkeypatch.setattr("medmicn_short.api.audit._CARDS", 0)
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: False)  # rounding would reorder close scores
    audit = ms.audit_cohort(cohort, image_size=32, **SMALL, **options)
    paragraph, cited = methods(audit)
    assert cited == cites and all(words in paragraph for words in [*said, "resnet18", "32 × 32", "synthetic"])
    audit.save_extras(tmp_path)
    model, test = ms.load_model(tmp_path / "model"), audit.predictions.query("split == 'test'")
    scores = model.predict(cohort.table.image[cohort.names().isin(test.image)])["1"]
    assert model.origin.results[0].groups[0]["auc"] == pytest.approx(roc_auc_score(test.label == "1", scores), abs=2e-3)
    text = card_text(tmp_path / "model")
    assert (
        "The remedy was for age alone" in text and f"of {test.patient.nunique()} patients" in text and "sex: " in text
    )
    assert ("thinned on purpose" in text) == ("resample" in options)
    if audit.naming:
        assert "nothing was done to stop it" in card_text(tmp_path / "baseline_model")


def test_a_classifiers_paragraph_and_card_follow_it_to_another_cohort(cohort, tmp_path):
    names = cohort.table.assign(
        patient="MRN-" + cohort.table.patient, site=np.where(cohort.table.sex == "F", "<b>", "x")
    )
    names.assign(label=names.label.map({"0": "well", "1": "<script>ill"})).to_csv(table := tmp_path / "ward_7.csv")
    own = ms.Cohort.from_table(table, attributes=["site"], concepts=cohort.concepts, positive="<script>ill")
    model = ms.train_classifier(own, "rulebook", **QUICK)
    assert "no test has been recorded" in repr(model.model_card)
    report = ms.evaluate_classifier(model, own)
    paragraph, cited = methods(report)
    assert cited == {"Hu", "Sundararajan", "Adebayo"} and "ward_7" not in paragraph
    assert f"for {len(model.origin.history)} epochs" in paragraph

    report.model.save(tmp_path / "first")
    page, text = (tmp_path / "first/model_card.html").read_text(), card_text(tmp_path / "first")
    assert not re.search(rf"MRN|ward_7|\.png|{tmp_path.name}|<script>ill|<b>", page)
    assert "research use only" in text and "<script>ill" in text and "site: " in text and "unknown" not in text
    ms.load_model(tmp_path / "first").save(tmp_path / "second")
    assert (tmp_path / "second/model_card.html").read_text() == page

    everyone = replace(own, table=own.table.assign(split="test"), sources=("chest_xray",))
    later = ms.evaluate_classifier(ms.load_model(tmp_path / "second"), everyone)
    paragraph, cited = methods(later)
    assert "Kermany" in cited and "trained earlier" in paragraph and "140 may have been used to train" in paragraph
    assert len(later.model.origin.results) == 2 and "trained on 140 of them" in repr(later.model.model_card)


@pytest.mark.parametrize("name", ["model_1_fused_full", "model_2_audited_rulebook", "model_3_twelve_bits"])
def test_an_old_model_is_saved_with_a_card_that_says_what_is_unknown(name, tmp_path):
    ms.load_model(STORED / name).save(tmp_path)
    text = card_text(tmp_path)
    assert "training data are unknown" in text and "no test has been recorded" in text and "test_resnet" in text


def test_a_stored_model_keeps_the_figures_of_its_card(tmp_path):
    ms.load_model(STORED / "model_4_with_card").save(tmp_path)
    figures = [re.findall(r"\d+ \(\d+\sto\s\d+\)", card_text(one)) for one in (STORED / "model_4_with_card", tmp_path)]
    assert figures[0] == figures[1] and len(figures[0]) > 3


def test_a_card_is_set_aside_with_its_model(tmp_path):
    class WithModel(Index):
        def save_extras(self, folder):
            shutil.copytree(STORED / "model_4_with_card", folder / "model", ignore=shutil.ignore_patterns("*.csv"))

    WithModel(adjust_verdicts([])).save(tmp_path)
    Index(adjust_verdicts([])).save(tmp_path)
    kept = {path.name for path in tmp_path.glob("set_aside/*/model/*")}
    assert kept == {"model.json", "model.safetensors", "model_card.html"} and not (tmp_path / "model").exists()
