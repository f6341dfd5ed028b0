"""Seeded results that must not change by accident.

A change that is meant to move them goes in a commit of its own, which says why, and records them again with
`python tests/test_pinned.py`.
"""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import medmicn_short as ms

PINNED = Path(__file__).with_name("pinned.json")


def phantom():
    return ms.load_cohort("phantom", task="effusion", patients=300, association=2)


def audit():
    result = ms.audit_cohort(phantom(), image_size=64, n_scales=5, n_seeds=2, cross_fit=False, device="cpu")
    auc = result.models.auc[result.models.kept]  # a model that its scale has wrecked magnifies any rounding
    return {"auc": auc, "scores": result.predictions.score[:20], "kept": result.models.kept}


def classifier():
    cohort = phantom()
    model = ms.train_classifier(cohort, "fused", depth="head", image_size=64, epochs=2, device="cpu")
    images = cohort.table.image[:10].tolist()
    return {"probabilities": model.predict(images)["1"], "concepts": model.concept_scores(images).mean()}


def labelling():
    cohort = phantom()
    result = ms.label_concepts(cohort, examples=ms.draw_examples(cohort, 10, 0), image_size=64, device="cpu")
    return {"scores": result.scores.select_dtypes("number")[:3]}


JOBS = [audit, classifier, labelling]
TOLERANCE = {audit: 0.015, classifier: 0.002, labelling: 0.002}  # AVX2 and AVX-512 differ by 0.006, 0.0001 and 0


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
