"""Seeded results that must not change by accident.

A change that is meant to move them goes in a commit of its own, which says why, and records them again with
`python tests/test_pinned.py`.
"""

import json
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import medmicn_short as ms
from medmicn_short.short import sweep

PINNED = Path(__file__).with_name("pinned.json")


def phantom():
    return ms.load_cohort("phantom", task="effusion", patients=300, association=2)


def leading_svd(*arguments):
    """Four principal components. The later ones nearly tie, so rounding turns them into each other."""
    left, singular, right = signed_svd(*arguments)
    return left[:, :4], singular[:4], right[:, :4]


def audit():
    """Training is brief, because each step magnifies rounding: after 400, it is as large as a real change."""
    brief = partial(sweep.SweepConfig, steps=30)
    with patch.object(sweep, "SweepConfig", brief), patch("torch.svd_lowrank", leading_svd):
        result = ms.audit_cohort(phantom(), image_size=64, n_scales=5, n_seeds=2, cross_fit=False, device="cpu")
    return {"auc": result.models.auc, "scores": result.predictions.score[:20], "kept": result.models.kept}


def classifier():
    cohort = phantom()
    model = ms.train_classifier(cohort, "fused", depth="head", image_size=64, epochs=2, device="cpu")
    images = cohort.table.image[:10].tolist()
    return {
        "probabilities": model.predict(images, calibrated=False)["1"],
        "concepts": model.concept_scores(images).mean(),
    }


def labelling():
    cohort = phantom()
    result = ms.label_concepts(cohort, examples=ms.draw_examples(cohort, 10, 0), image_size=64, device="cpu")
    return {"scores": result.scores.select_dtypes("number")[:3]}


JOBS = [audit, classifier, labelling]
# Rounding moves these by 0.0005 at most. A learning rate that is 10% higher moves the audit's by 0.03.
TOLERANCE = {audit: 0.005, classifier: 0.002, labelling: 0.002}


def signed_svd(*arguments, svd=torch.svd_lowrank):
    """A principal component's sign is arbitrary, and depends on the CPU. Here its sum of cubes is made positive."""
    left, singular, right = svd(*arguments)
    signs = right.pow(3).sum(0).sign()
    return left * signs, singular, right * signs


def run(job):
    """In float32, which every CPU has."""
    with patch("torch.cpu._is_avx512_bf16_supported", return_value=False), patch("torch.svd_lowrank", signed_svd):
        return {name: np.ravel(values).astype(float).round(5).tolist() for name, values in job().items()}


@pytest.mark.parametrize("job", JOBS)
def test_a_seeded_result_is_as_it_was_recorded(job):
    found, pinned = run(job), json.loads(PINNED.read_text())[job.__name__]
    for name, values in pinned.items():
        np.testing.assert_allclose(found[name], values, atol=TOLERANCE[job], err_msg=name)


if __name__ == "__main__":
    lines = [f'"{job.__name__}": {json.dumps(run(job))}' for job in JOBS]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
