"""A review names, strikes out and teaches concepts. Its file makes the same model again, or is refused. Synthetic."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from runs import MARKED, marked_cohort, summary_of
from sklearn.metrics import roc_auc_score

import medmicn_short as ms
from medmicn_short.api.cli import main
from medmicn_short.api.jobs import TrainMicn

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def table(marked_run):
    return pd.read_csv(marked_run / "labels.csv")


@pytest.fixture
def cohort(marked_run):
    return marked_cohort(marked_run)


@pytest.fixture
def model(marked_run):
    return ms.load_model(marked_run / "model")


@pytest.fixture
def review(model, cohort, tmp_path):
    return ms.review(model, cohort, tmp_path / "review.json")


def aucs(model, table, column):
    test = table[table.split == "test"]
    return model.concept_scores(test.image).apply(lambda scores: roc_auc_score(test[column], scores))


def teach(review, name, marks, pages):
    review.teach(name)
    asked = []
    for _ in range(pages):
        for path in review.to_mark(name):
            review.mark(name, path, marks[path])
            asked.append(path)
    return asked


def test_steps_are_saved_resumed_and_undone(review, model, cohort, table):
    tag, spot, paths = aucs(model, table, "tag").idxmax(), aucs(model, table, "spot").idxmax(), table.image[-8:]
    assert not review.file.exists()
    review.name(spot, "<b>red  spot")
    review.strike(tag)
    review.strike(tag)
    expected = model.renamed({spot: "<b>red spot"}).without(tag, cohort)
    pd.testing.assert_frame_equal(review.model.predict(paths), expected.predict(paths), atol=1e-3)

    again = ms.review(review.model, cohort, review.file)  # of the reviewed model, as on the next day
    assert again.model.concepts == expected.concepts
    again.undo()
    again.undo()
    pd.testing.assert_frame_equal(again.model.predict(paths), model.predict(paths), atol=1e-3)
    assert again.model.concepts == model.concepts
    with pytest.raises(ms.InputError, match="changed from elsewhere"):
        review.name(spot, "late")
    assert json.loads(review.file.read_text())["steps"] == []


def test_a_refused_step_is_not_kept(review, model):
    review.name("concept 1", "spot")
    saved = review.file.read_bytes()
    for name in ["Spot", "concept 1", "taught 1", "[a]"]:
        with pytest.raises(ms.InputError, match="name"):
            review.name("concept 2", name)
    with pytest.raises(ms.InputError, match="name"):
        review.teach(" ")
    assert review.file.read_bytes() == saved and review.model.concepts[1] == "concept 2"


def test_a_taught_concept_is_used_only_if_its_random_marks_bear_it_out(review, table):
    rows, noise = table.set_index("image"), np.random.default_rng(0).random(len(table)) < 0.5
    asked = teach(review, "dot", rows["dot"], 6)
    teach(review, "nothing", dict(zip(rows.index, noise, strict=True)), 2)
    checks = review.model.concept_checks.set_index("concept")
    assert checks.passed.to_dict() == {"dot": True, "nothing": False} and checks.marks.tolist() == [30, 10]
    assert checks.within["dot"] and aucs(review.model, table, "dot")["dot"] > 0.9
    assert "nothing" not in review.model.concepts and "sees nothing" in repr(review.model)
    assert "test" not in set(rows.split[asked]) and ".bmp" not in review.file.read_text()
    with pytest.raises(ms.InputError, match="not on the present page"):
        review.mark("dot", rows.index[-1], True)


def test_a_run_with_another_seed_names_and_strikes_the_same_things(review, model, table, marked_run, blank_figures):
    tag, spot = aucs(model, table, "tag").idxmax(), aucs(model, table, "spot").idxmax()
    review.name(spot, "=<b>spot")
    review.name(tag, "tag")
    review.strike("tag")
    text = review.file.read_text()  # in the new run the numbers may mean anything, so here they are exchanged
    review.file.write_text(text.replace(tag, "?").replace(spot, tag).replace("?", spot))
    out, saved = review.file.parent / "out", review.file.read_bytes()
    options = MARKED | {"table": marked_run / "labels.csv", "task": "ill", "seed": 1, "out_dir": out}
    words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    assert main(["run", "train_micn", *words, "--review", str(review.file)]) == 0

    reviewed, paths = ms.load_model(out / "model"), table.image[-20:]
    np.testing.assert_allclose(reviewed.concept_scores(paths)["=<b>spot"], model.concept_scores(paths)[spot], atol=1e-4)
    assert reviewed.network.design.struck == ("tag",) and review.file.read_bytes() == saved
    assert "'=<b>spot" in (out / "concepts.csv").read_text() and "<b>spot" not in (out / "report.html").read_text()
    with pytest.raises(ms.InputError, match="`folds` tests every patient"):
        TrainMicn(review=str(review.file), folds=2)


def test_a_file_that_does_not_fit_is_refused_and_left_alone(review, model, cohort, tmp_path):
    review.strike("concept 1")
    good = json.loads(review.file.read_text())
    unlike = np.random.default_rng(0).normal(size=len(good["detectors"]["concept 1"]))
    for words, content in {
        "nothing like 1 concept": good | {"detectors": {"concept 1": [0.0] * len(unlike)}},
        "wrong length": good | {"detectors": {"concept 1": [1.0]}},
        "no detector for concept 1": good | {"detectors": {}},
        "image_size 96": good | {"backbone": good["backbone"] | {"image_size": 96}},
        "newer release": {"format_version": 99},
        "not a review": {"format_version": 1, "findings": {}},
    }.items():
        review.file.write_text(json.dumps(content))
        with pytest.raises(ms.InputError, match=words):
            ms.review(model, cohort, review.file)
        assert json.loads(review.file.read_text()) == content

    review.file.write_text(json.dumps(good))
    turned = replace(
        cohort, table=cohort.table.assign(split=cohort.table.split.replace({"val": "test", "test": "val"}))
    )
    with pytest.raises(ms.InputError, match="that it was trained on"):
        ms.review(model, turned, tmp_path / "other.json")
    with pytest.raises(ms.InputError, match="of this cohort's test patients"):
        ms.review(ms.train_classifier(turned, **MARKED | {"epochs": 1}), turned, review.file)
    with pytest.raises(ms.InputError, match="not discovered"):
        ms.review(ms.load_model(STORED / "model_7_tuned"), cohort, tmp_path / "other.json")


def test_a_stored_review_still_applies(model, cohort, table, tmp_path):
    reviewed = ms.review(model, cohort, shutil.copy(STORED / "review_1.json", tmp_path)).model
    assert reviewed.network.design.struck == ("tag",) and reviewed.concept_checks.marks.tolist() == [30]
    assert aucs(reviewed, table, "spot")["red spot"] > 0.9 and aucs(reviewed, table, "dot")["blue dot"] > 0.9


def test_the_tutorial_strikes_out_the_planted_mark(tutorial_run):
    assert ms.load_model(tutorial_run / "out/model").network.design.struck
    cells = json.loads((tutorial_run / "out.ipynb").read_text())["cells"]
    shown = {"".join(cell["source"]): [one.get("data", {}) for one in cell.get("outputs", [])] for cell in cells}
    explorer, review, audit = (
        next(outputs[-1] for source, outputs in shown.items() if call in source and outputs)
        for call in ("ms.explore(", "ms.review(", "ms.audit_model(model")
    )
    assert "Shortcut found" in "".join(audit["text/plain"]) and summary_of(tutorial_run)["lean"] < 1.2
    assert "image/png" in explorer and "A still of the review" in "".join(review["text/html"])
    assert not any("widget" in kind for kind in [*explorer, *review])
