"""A named concept means what it says, and a map points at the lesion. The images are synthetic."""

from dataclasses import replace

import numpy as np
import pytest
from runs import draw_lesions

import medmicn_short as ms
from medmicn_short.explain.saliency import peak_inside

QUICK = {"depth": "head", "image_size": 48, "stage": 2}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Both classes have a lesion. A rumour follows the diagnosis four times in five, and is in no image."""
    folder, rng = tmp_path_factory.mktemp("lesions"), np.random.default_rng(0)
    table = draw_lesions(folder, 100)
    made_up = {"rumour": (table.dx == "malignant") ^ (rng.random(200) < 0.2), "coin": rng.random(200) < 0.5}
    table.assign(**made_up).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def cohort_of(table, *concepts, **options):
    return ms.Cohort.from_table(table, label="dx", concepts=list(concepts), **options)


def test_concepts_that_are_in_no_image_are_refused(table):
    for head in (None, "rulebook", "cbm", "dcr"):
        with pytest.raises(ms.InputError, match="No concept could be told.*rumour has an AUC.*discovered"):
            ms.train_classifier(cohort_of(table, "rumour", "coin"), head, **QUICK)


def test_only_a_concept_that_holds_may_decide(table, tmp_path):
    cohort = cohort_of(table, "halo", "rumour")
    evaluation = ms.evaluate_classifier(ms.train_classifier(cohort, "cbm", epochs=30, **QUICK), cohort)
    evaluation.model.save(tmp_path)
    model, paths = ms.load_model(tmp_path), cohort.table.image[:8]
    checks = model.concept_checks.set_index("concept")
    assert checks.passed.to_dict() == {"halo": True, "rumour": False} and checks.within.rumour
    assert model.predict(paths, {"rumour": 1}).equals(model.predict(paths, {"rumour": 0}))
    assert model.points.index.tolist() == ["halo"] and model.points.malignant.halo > model.points.benign.halo
    assert list((card := model.explain(paths[0], {"halo": 1})).concept_saliency) == ["halo"]
    assert [label.get_text() for label in card.plot.figure.axes[2].get_yticklabels()] == ["halo"]
    assert [row["passed"] for row in evaluation.summary["concept_checks"]] == [True, False]
    assert "rumour" in repr(evaluation) and "The table of points" in str(evaluation.sections)

    # The test patients' marks have no say.
    spoilt = cohort.table.assign(halo=cohort.table.halo.mask(cohort.table.split == "test", 1))
    again = ms.train_classifier(replace(cohort, table=spoilt), "cbm", epochs=1, **QUICK)
    np.testing.assert_allclose(again.concept_checks.auc, checks.auc)


@pytest.mark.parametrize(("head", "depth"), [("cbm", "stage"), ("dcr", "head"), ("fused", "head")])
def test_the_class_teaches_a_concept_only_in_the_published_head(table, head, depth, monkeypatch):
    monkeypatch.setattr("medmicn_short.training.trainer.kept_epoch", lambda history: len(history) - 1)
    cohort = cohort_of(table, "halo")
    few = cohort.table.assign(halo=cohort.table.halo.mask(cohort.table.index % 3 > 0))
    swapped = few.assign(label=few.label.map({"benign": "malignant", "malignant": "benign"}))
    settings = QUICK | {"depth": depth, "epochs": 2, "head_epochs": 1}
    models = [ms.train_classifier(replace(cohort, table=one), head, **settings) for one in (few, swapped)]
    first, second = (model.concept_scores(few.image[:16]) for model in models)
    assert np.allclose(first, second, rtol=0, atol=1e-6) == (head != "fused")


@pytest.mark.parametrize("head", ["rulebook", "cbm", "dcr", "fused", "blackbox"])
def test_every_heads_map_points_at_the_lesion_of_either_class(table, head):
    cohort = cohort_of(table, "halo", mask="x,y,w,h")
    model = ms.train_classifier(cohort, head, epochs=12, **QUICK)
    for label, rows in cohort.table.query("split == 'test'").groupby("label").image:
        cards = {
            path: model.explain(path, {"halo": label == "malignant"} if model.concepts else None) for path in rows[:5]
        }
        maps = [
            (heat, path) for path, card in cards.items() for heat in [card.saliency, *card.concept_saliency.values()]
        ]
        assert np.mean([peak_inside(heat, cohort.masks(path)["dx"]) for heat, path in maps]) >= 0.6, label
