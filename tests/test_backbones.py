"""The paper's backbones each learn and give saliency. Their weights are random here, so nothing is downloaded."""

import numpy as np
import pytest
import torch

import medmicn_short as ms
from medmicn_short.model.backbone import Backbone, describe_backbone


@pytest.mark.parametrize(
    ("name", "size"), [("resnet50", 64), ("vgg19", 32), ("densenet169", 64), ("vit_small_patch14_dinov2", 56)]
)
def test_a_training_step_and_saliency(name, size, tmp_path, monkeypatch):
    monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path))
    torch.manual_seed(0)
    cohort = ms.load_cohort("phantom", patients=14)
    backbone = Backbone(describe_backbone(name, size), pretrained=False)
    first = next(weight for weight in backbone.parameters() if weight.ndim == 4)
    before = first.detach().clone()
    model = ms.train_classifier(cohort, "fused", depth="full", backbone=backbone, epochs=1)
    assert not torch.allclose(first, before, rtol=1e-3), "more than weight decay must reach the first layer"

    card = model.explain(cohort.table.image[0])
    assert card.saliency.shape == card.image.shape[1:]
    assert np.isfinite(card.saliency).all() and card.saliency.std() > 0
    assert " AND ".join(card.concept_saliency) == card.rule
