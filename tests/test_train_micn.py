"""Training a classifier as users do, and what they can do with the saved model."""

import math
import os
import subprocess
import sys

import numpy as np
import pandas as pd
from runs import summary_of

import medmicn_short as ms

OFFLINE = """
import sys
import medmicn_short as ms
from medmicn_short.models.backbones import Backbone, describe_backbone

print(*ms.load_model("out/model").predict_table(sys.argv[1:]).predicted)
Backbone(describe_backbone("resnet18"))
"""


def by_the_printed_rules(model, scores):
    """What a reader of the report would work out by hand."""

    def strength(rule, row):
        words = [(part.startswith("NOT "), part.removeprefix("NOT ")) for part in rule.split(" AND ")]
        return math.prod(1 - row[name] if negated else row[name] for negated, name in words)

    rules = model.rules.groupby("class").rule.agg(list)
    return [
        max(model.tie_order, key=lambda name, row=row: sum(strength(rule, row) for rule in rules[name]))
        for row in scores.to_dict("records")
    ]


def test_rulebook_on_wbcatt(shared, tmp_path):
    cohort = ms.load_cohort("wbcatt", shared / "data/wbcatt")
    cohort = cohort.keep(cohort.table.index % 5 == 0, "")
    trained = ms.train_classifier(cohort, "rulebook", depth="head", image_size=48, epochs=12)
    evaluation = ms.evaluate_classifier(trained, cohort)
    summary = evaluation.summary
    assert summary["test"]["accuracy"] > 0.85 and summary["alignment"]["follows_swap"] > 0.9
    assert summary["explanations_drive_prediction"] and not summary["cohort"]["synthetic"]

    trained.save(tmp_path)
    model, written, paths = ms.load_model(tmp_path), evaluation.predictions, cohort.table.image[::7]
    scores = model.concept_scores(paths)
    assert by_the_printed_rules(model, scores) == model.predict(paths, calibrated=False).idxmax(axis=1).tolist()
    assert model.predict(paths).idxmax(axis=1).tolist() == written.predicted[paths.index].tolist()
    assert model.rules.rule.str.count(" AND ").max() < 5

    # Random yes/no concepts make ties, and cases in which no rule holds.
    coins = pd.DataFrame(np.random.default_rng(0).integers(2, size=scores.shape), columns=scores.columns)
    probabilities = model.predict(paths, concepts=coins, calibrated=False)
    assert (probabilities.max(axis=1) < 0.21).any() and probabilities.max(axis=1).between(0.45, 0.5).any()
    assert by_the_printed_rules(model, coins) == probabilities.idxmax(axis=1).tolist()


def test_own_table_with_gaps_and_soft_labels(classifier_run):
    summary = summary_of(classifier_run)
    assert summary["model"]["concepts"] == ["<b>=haze$", "nodule"] and not summary["explanations_drive_prediction"]
    page = (classifier_run / "out/report.html").read_text()
    assert "do not drive the prediction" in page and "<b>" not in page
    written = pd.read_csv(classifier_run / "out/predictions.csv", dtype=str)
    assert list(written)[:5] == ["image", "patient", "split", "label", "predicted"]

    # On a machine with no network and no caches, the model predicts, and a new backbone says what to download.
    bare = {"HF_HUB_OFFLINE": "1", "HF_HOME": "hub", "HF_HUB_CACHE": "hub", "MEDMICN_CACHE": "new"}
    command = [sys.executable, "-c", OFFLINE, *written.image]
    done = subprocess.run(command, cwd=classifier_run, env=os.environ | bare, capture_output=True, text=True)
    assert done.stdout.split() == written.predicted.tolist(), done.stderr
    assert "hf download timm/resnet18.a1_in1k" in done.stderr
