"""No trained model, threshold or remedy depends on the labels of the patients that it is tested on."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import medmicn_short as ms
from medmicn_short.data.extra_tables import with_only_concepts

BLACK_BOX = {"mitigate": "reverse", "fairness_limit": 0.02}
CONCEPTS = {"model": "micn", "head": "rulebook", "mitigate": "concepts"}


@pytest.fixture(autouse=True)
def brief_audits(brief_sweeps, monkeypatch):
    """A leak shows after a few steps as well as after many, and intervals and maps play no part."""
    monkeypatch.setattr("medmicn_short.short.carriers._AVERAGED", 2)
    monkeypatch.setattr("medmicn_short.api.audit._CARDS", 0)


def audits(options, fold=None):
    """An audit, another with the labels of its test patients (or of one fold's) shuffled, and their rows."""
    cohort = replace(ms.load_cohort("phantom", patients=300, association=4), masks=None)
    cohort = with_only_concepts(cohort, ["blunted costophrenic angle", "basal haze", "aortic calcification"])
    options = options | {"image_size": 32, "n_scales": 3, "n_seeds": 1, "cross_fit": fold is not None}
    before = ms.audit_cohort(cohort, **options)
    targets, table = before.evidence.targets, cohort.table.copy()
    rows = targets.split == "test" if fold is None else targets.fold == fold
    for column in ["label", *cohort.concepts]:
        table.loc[rows, column] = np.random.default_rng(0).permutation(table[column][rows])
    after = ms.audit_cohort(replace(cohort, table=table), **options)
    assert (after.evidence.targets.label != targets.label).sum() > 20
    return before, after, rows


def deciders(audit):
    first_seed = [audit.naming.baseline] if audit.naming else []
    return [audit.evidence.baseline, audit.mitigation.remedy.predictions, *first_seed]


@pytest.mark.parametrize(("options", "fold"), [(BLACK_BOX, None), (CONCEPTS, None), ({"mitigate": "auto"}, 0)])
def test_changing_test_labels_changes_no_model_threshold_or_remedy(options, fold):
    before, after, rows = audits(options, fold)
    for one, other in zip(deciders(before), deciders(after), strict=True):
        assert one.threshold == other.threshold
        np.testing.assert_array_equal(one.scores[rows], other.scores[rows])
    pd.testing.assert_frame_equal(before.mitigation.remedy.candidates, after.mitigation.remedy.candidates)
    for part in ["mitigation", "naming"] if before.naming else ["mitigation"]:
        one, other = (getattr(audit, part).model for audit in (before, after))
        torch.testing.assert_close(one.network.state_dict(), other.network.state_dict(), rtol=0, atol=0)
        assert one.origin.plan == other.origin.plan
    if before.naming:
        assert before.naming.carriers.nominees == after.naming.carriers.nominees != ((),)


def test_a_later_fold_owes_nothing_to_the_labels_that_it_tests(monkeypatch):
    # Patients are dealt to folds by their labels. Here they must stay where they were.
    monkeypatch.setattr("medmicn_short.metrics.predictions.deal_patients", lambda patient, *_: patient % 2)
    before, after, rows = audits(CONCEPTS | {"head": "fused"}, fold=1)
    for one, other in zip(deciders(before), deciders(after), strict=True):
        np.testing.assert_array_equal(one.scores[rows], other.scores[rows])
        np.testing.assert_array_equal(one.y_pred[rows], other.y_pred[rows])
        assert one.threshold != other.threshold  # it is the first fold's, which did train on those patients
    assert before.naming.carriers.nominees[1] == after.naming.carriers.nominees[1] != ()
    assert before.mitigation.remedy.fold_choices[1] == after.mitigation.remedy.fold_choices[1]
