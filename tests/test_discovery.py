"""A table of images and diagnoses gives an ordinary classifier, whose concepts are detectors of places. Synthetic."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw
from sklearn.metrics import roc_auc_score

import medmicn_short as ms
from medmicn_short.api.cli import main

QUICK = {"backbone": "resnet18", "image_size": 64, "stage": 2, "epochs": 10, "n_concepts": 6}


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    """The ill have a red spot. A white tag is on 85% of them and 15% of the well, but in the test split on half."""
    folder, rng, rows = tmp_path_factory.mktemp("drawn"), np.random.default_rng(0), []
    for number in range(360):
        split, ill = "train" if number < 220 else "val" if number < 280 else "test", number % 2
        tagged = rng.random() < (0.5 if split == "test" else 0.15 + 0.7 * ill)
        picture, (x, y) = Image.fromarray(rng.integers(90, 130, (64, 64, 3), "uint8")), rng.integers(30, 54, 2)
        if ill and rng.random() < 0.9:
            ImageDraw.Draw(picture).circle((x, y), 6, "#C03030")
        if tagged:
            ImageDraw.Draw(picture).rectangle((3, 3, 15, 15), "black", "white", 3)
        picture.save(path := folder / f"{number}.png")
        rows.append((str(path), ill, split, ["no", "yes"][int(tagged)], x, y))
    return pd.DataFrame(rows, columns=["image", "ill", "split", "tag", "x", "y"])


@pytest.fixture(scope="module")
def cohort(drawn):
    return ms.Cohort.from_table(drawn[["image", "ill", "split", "tag"]], label="ill", attributes=["tag"])


@pytest.fixture(scope="module")
def model(cohort):
    return ms.train_classifier(cohort, sensitivity=0.8, **QUICK)


def best_match(model, drawn, there):
    test = drawn.split == "test"
    aucs = model.concept_scores(drawn.image[test]).apply(lambda scores: roc_auc_score(there[test], scores))
    assert aucs.max() > 0.85
    return aucs[aucs > aucs.max() - 0.03].index[0]


def test_a_concept_is_a_place_and_its_score_is_its_map(model, drawn):
    ill, spot = drawn.query("split == 'test' and ill == 1"), best_match(model, drawn, drawn.ill)
    maps, scores = model.concept_maps(ill.image), model.concept_scores(ill.image)
    np.testing.assert_allclose(torch.tensor(maps).flatten(2).topk(4).values.mean(2).sigmoid(), scores, atol=2e-3)
    rows, columns = np.divmod(maps[:, model.concepts.index(spot)].reshape(len(ill), -1).argmax(1), 8)
    assert (np.hypot(8 * columns + 4 - ill.x, 8 * rows + 4 - ill.y) < 16).mean() > 0.7
    assert model.network.design.head in ("rulebook", "cbm") and model.discovered.recurrence.max() == 1
    assert not model.network.typical_image.any()


def test_a_struck_shortcut_is_gone_and_nothing_else_changes(model, cohort, drawn):
    tag, test = best_match(model, drawn, drawn.tag == "yes"), drawn[drawn.split == "test"]
    before = model.predict(test.image)
    cured = model.without([tag], cohort)
    risk = cured.predict(test.image)["1"]
    assert abs(risk[test.ill == 0].groupby(test.tag).mean().diff().iloc[1]) < 0.1 < roc_auc_score(test.ill, risk) - 0.75
    pd.testing.assert_frame_equal(model.predict(test.image), before)
    kept = model.concept_scores(test.image).drop(columns=tag)
    pd.testing.assert_frame_equal(cured.concept_scores(test.image), kept, atol=1e-5)
    assert cured.operating_point.target == 0.8

    with pytest.raises(ms.InputError, match="no concept is left"):
        model.without(model.concepts, cohort)
    with pytest.raises(ms.InputError, match="that it was trained on"):
        model.without(tag, cohort.keep(cohort.table.index > 0, ""))


def test_names_last_through_striking_saving_and_the_page(model, cohort, drawn, tmp_path):
    tag, spot = best_match(model, drawn, drawn.tag == "yes"), best_match(model, drawn, drawn.ill)
    model.renamed({tag: "<b>label", spot: "tag"}).without(tag, cohort).save(tmp_path)  # one is named after a column
    loaded, paths = ms.load_model(tmp_path), drawn.image[-3:].tolist()
    np.testing.assert_allclose(loaded.concept_scores(paths).tag, model.concept_scores(paths)[spot], atol=1e-5)
    assert loaded.network.design.struck == ("<b>label",) and loaded.rules.rule.str.contains("tag").any()
    assert main(["predict", str(tmp_path), *paths, "--out", str(tmp_path / "scores.csv")]) == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "scores.csv").p_1, loaded.predict(paths)["1"], atol=1e-3)
    assert "may be a shortcut" in repr(ms.explore(loaded, cohort).explanation)

    evaluation = ms.evaluate_classifier(loaded, cohort)
    page, shared = evaluation.to_html(), evaluation.to_html(shareable=True)
    assert "Struck out: &lt;b&gt;label" in page and page.count("is strongest, and its place") == len(loaded.concepts)
    assert "is strongest, and its place" not in shared and set(cohort.table.split[evaluation.galleries.row]) <= {
        "train",
        "val",
    }
    for name in ["concept 99", "TAG", "", "[a]"]:
        with pytest.raises(ms.InputError, match="name"):
            loaded.renamed({tag: name})


@pytest.mark.parametrize("head", ["cbm", "fused"])
def test_every_head_stands_on_the_same_concepts(model, cohort, drawn, head):
    other, test = ms.train_classifier(cohort, head, **QUICK), drawn[drawn.split == "test"]
    pd.testing.assert_frame_equal(other.concept_scores(test.image[:4]), model.concept_scores(test.image[:4]))
    assert roc_auc_score(test.ill, other.predict(test.image)["1"]) > 0.75
    assert other.explain(test.image.iloc[1]).saliency.max() > 0.5


def test_cross_validation_matches_the_folds_concepts_to_the_final_ones(cohort, drawn, blank_figures):
    cv = ms.cross_validate(cohort, folds=2, **QUICK | {"epochs": 6, "n_concepts": 3})
    assert (
        cv.summary["test"]["auc"] > 0.85 and cv.rules.recurrence.notna().all() and "may be a shortcut" in cv.to_html()
    )
    final = cv.model.concept_scores(drawn.image[-60:])
    for fold in cv.fold_models:
        alike = fold.concept_scores(drawn.image[-60:]).corrwith(final).dropna()
        assert len(alike) and alike.min() > 0.5
    assert len(cv.model.without("concept 1", cohort).concepts) == len(cv.model.concepts) - 1


def test_masks_teach_the_concepts_where_to_look(cohort, drawn):
    spots = drawn.set_index("image")

    def masks(path):
        rows, columns = np.mgrid[:64, :64]
        return {"ill": np.hypot(columns - spots.x[path], rows - spots.y[path]) < 10} if spots.ill[path] else {}

    taught = ms.train_classifier(replace(cohort, masks=masks), "cbm", **QUICK)
    assert taught.origin.masks == {"ill": 110} and taught.origin.pointing[0]["pointing"] > 0.7


def test_it_can_be_audited(model, cohort, brief_sweeps):
    assert ms.audit_model(model, cohort, "tag", n_scales=3, n_seeds=1).check


def test_options_that_would_do_nothing_are_refused(cohort):
    with pytest.raises(ms.InputError, match="frozen backbone, so depth"):
        ms.train_classifier(cohort, depth="full")
    box = ms.train_classifier(replace(cohort, attributes=()), "blackbox", depth="head", image_size=32, epochs=1)
    with pytest.raises(ms.InputError, match="not discovered"):
        box.without("concept 1", cohort)
