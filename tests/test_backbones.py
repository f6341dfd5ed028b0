"""The paper's backbones, and those of Hugging Face, learn and give saliency. Their weights are random here."""

import json
import shutil

import numpy as np
import pytest
import torch

import medmicn_short as ms
from medmicn_short.explain.saliency import Target, saliency_maps
from medmicn_short.models.backbones import Backbone, describe_backbone
from medmicn_short.training.features import weights_digest


@pytest.mark.parametrize(
    ("name", "size"), [("resnet50", 32), ("vgg19", 32), ("densenet169", 32), ("vit_small_patch14_dinov2", 42)]
)
def test_a_training_step_and_saliency(name, size, tmp_path, monkeypatch):
    monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path))
    torch.manual_seed(0)
    cohort = ms.load_cohort("phantom", patients=14)
    backbone = Backbone(describe_backbone(name, size), pretrained=False)
    first = next(weight for weight in backbone.parameters() if weight.ndim == 4)
    gradients = []
    first.register_hook(gradients.append)
    model = ms.train_classifier(cohort, "fused", depth="full", backbone=backbone, epochs=2, head_epochs=1)
    assert gradients and all(one.isfinite().all() and one.any() for one in gradients), "the first layer must learn"

    card = model.explain(cohort.table.image[0])
    assert card.saliency.shape == card.image.shape[1:]
    assert np.isfinite(card.saliency).all() and card.saliency.std() > 0
    assert " AND ".join(card.concept_saliency) == card.rule


TINY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 8,
    "image_size": 48,
}
HUB_CONFIGS = {
    "vit": TINY,
    "resnet": {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "num_channels": 1},
}


def hub_folder(kind, folder):
    """A tiny classifier with random weights, saved as users save theirs."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **HUB_CONFIGS[kind])
    (model := transformers.AutoModelForImageClassification.from_config(config)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_mean": 0.4, "image_std": 0.2}')
    return model.eval()


@pytest.mark.parametrize("kind", HUB_CONFIGS)
def test_a_hugging_face_folder_trains_explains_and_is_not_needed_afterwards(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path))
    original, images = hub_folder(kind, folder := tmp_path / kind), torch.rand(2, 1, 48, 48)
    spec = describe_backbone(folder, 48)
    inputs = ((images - 0.4) / 0.2).expand(-1, original.config.num_channels, -1, -1)
    theirs, ours = original(inputs, output_hidden_states=True).hidden_states[spec.stage], Backbone(spec)(images)
    assert torch.allclose(ours if kind == "resnet" else ours.flatten(2).mT, theirs[:, -36:], atol=1e-4)

    cohort = ms.load_cohort("phantom", patients=14)
    model = ms.train_classifier(cohort, "blackbox", backbone=str(folder), image_size=32, epochs=2, head_epochs=1)
    model.save(tmp_path / "saved")
    shutil.rmtree(folder)
    loaded, paths = ms.load_model(tmp_path / "saved"), cohort.table.image[:3]
    np.testing.assert_allclose(loaded.predict(paths), model.predict(paths), atol=1e-5)
    square = loaded.network.backbone.read(paths[:1])
    assert any(saliency_maps(loaded.network, square, Target(index)).std() > 0 for index in range(2))


def test_a_hugging_face_backbone_that_cannot_serve_is_refused(tmp_path):
    hub_folder("vit", tmp_path)
    with pytest.raises(ms.InputError, match="multiple of 8"):
        describe_backbone(tmp_path, 36)
    assert weights_digest(Backbone(describe_backbone(tmp_path))) == weights_digest(
        Backbone(describe_backbone(tmp_path))
    )
    config = json.loads((tmp_path / "config.json").read_text())
    for changes, message in [
        ({"num_hidden_layers": 3}, "no weights for"),
        ({"model_type": "vit_mae"}, "shuffles its patches"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}, "own code is never run"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        with pytest.raises(ms.InputError, match=message):
            Backbone(describe_backbone(tmp_path))
