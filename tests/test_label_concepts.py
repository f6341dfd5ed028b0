"""From class labels to a trained concept model, by prompts and by examples."""

import os
from dataclasses import replace

import pandas as pd
import pytest

import medmicn_short as ms
from medmicn_short.api.jobs import LabelConcepts, TrainMicn
from medmicn_short.api.sources import cohort_for
from medmicn_short.concepts.phantom_clip import train_phantom_clip


@pytest.mark.usefixtures("blank_figures")
def test_prompts_to_labels_to_a_classifier(tmp_path):
    vlm, cohort = train_phantom_clip(tmp_path / "clip", steps=120), ms.load_cohort("phantom", patients=300)
    extras = ["pleural effusion", "Basal hazes", "a shadow that " + "goes on and " * 5 + "on"]
    (tmp_path / "set.txt").write_text("\n".join([*cohort.concepts, *extras]))
    files = {"concept_set": str(tmp_path / "set.txt"), "out_dir": str(tmp_path / "out")}
    summary = LabelConcepts(patients=300, vlm=vlm, keep_flagged=True, **files).run().summary

    concepts = pd.DataFrame(summary["concepts"]).set_index("concept")
    # So brief a training learns the three large signs of fluid (AUC near 0.9), and the rest only in part (near 0.7).
    assert concepts.auc.count() == 9 and concepts.auc[:3].mean() > 0.7 and concepts.auc.mean() > 0.6
    assert not concepts.flagged[:9].all()
    assert [reason.split()[1] for reason in concepts.reason[extras]] == ["like", "near-duplicate", "than"]
    scores, labels = (pd.read_csv(tmp_path / f"out/concept_{name}.csv") for name in ("scores", "labels"))
    assert list(scores) == ["image", *concepts.index] and list(labels) == ["image", *concepts.index[concepts.kept]]
    assert labels.image.tolist() == cohort.names().tolist()

    labelled = cohort_for(TrainMicn(patients=300, concept_labels=str(tmp_path / "out/concept_labels.csv")))
    model = ms.train_classifier(labelled, "rulebook", depth="head", image_size=64, epochs=8)
    evaluation = ms.evaluate_classifier(model, replace(labelled, masks=None))
    assert evaluation.summary["model"]["automatic_concepts"] and evaluation.summary["test"]["auc"] > 0.65
    assert "labels are automatic" in repr(evaluation)
    model.save(tmp_path / "model")
    assert "automatic" in repr(ms.load_model(tmp_path / "model").explain(cohort.table.image[0]))


def test_a_model_that_knows_nothing_is_caught(tmp_path):
    vlm = train_phantom_clip(tmp_path, steps=0)
    labelling = ms.label_concepts(ms.load_cohort("phantom", patients=120), vlm=vlm, negated="chest X-ray without {}")
    assert labelling.concepts.flagged.sum() >= 5 and not labelling.concepts.query("flagged").kept.any()


def test_the_pooling_is_chosen_on_validation_images_alone(tmp_path):
    cohort, vlm = ms.load_cohort("phantom", patients=120), train_phantom_clip(tmp_path, steps=0)
    chosen = ms.label_concepts(cohort, vlm=vlm)
    tried, test = chosen.source["tried"], cohort.table.split == "test"
    assert set(chosen.concepts.pooling) == {max(tried, key=tried.get)}
    assert ms.label_concepts(cohort.keep(~test, ""), vlm=vlm).source["tried"] == pytest.approx(tried)
    other = ms.label_concepts(cohort, vlm=vlm, pooling=min(tried, key=tried.get))
    assert not other.source["tried"] and (other.concepts.pooling != chosen.concepts.pooling).all()


def test_examples_from_another_cohort():
    marks = ms.draw_examples(ms.load_cohort("phantom", seed=1, patients=200), 25).query("concept == 'basal haze'")
    labelling = ms.label_concepts(ms.load_cohort("phantom", patients=200), examples=marks, image_size=64)
    assert "50 of them from outside" in labelling.summary["method"]
    assert labelling.concepts.auc[0] > 0.8 and labelling.concepts.f1[0] > 0.5


def test_examples_on_real_cells(shared):
    cohort = ms.load_cohort("wbcatt", shared / "data/wbcatt")
    cohort = cohort.keep(cohort.table.index % 16 == 0, "")
    marks = ms.draw_examples(cohort).query("concept.str.startswith('cell_')")
    concepts = ms.label_concepts(cohort, examples=marks, image_size=64).concepts
    assert concepts.kept.all() and concepts.within_class_auc.min() > 0.65


@pytest.mark.skipif(not os.environ.get("MEDMICN_TEST_BIOMEDCLIP"), reason="opt-in: it downloads BiomedCLIP")
def test_biomedclip(shared):
    cohort = ms.load_cohort("chest_xray", shared / "data/chest_xray_pneumonia")
    concepts = ms.label_concepts(cohort.keep(cohort.table.index % 20 == 0, "")).concepts.set_index("concept")
    assert concepts.evidence["lobar consolidation"] > 0.6
