"""Whole jobs on a pretend GPU, which computes on the CPU but refuses what a real one would.

It shows that tensors are where they must be. It says nothing of a real GPU's kernels or speed.
"""

from dataclasses import dataclass

import numpy as np
import pytest
import timm
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode, is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import medmicn_short as ms
from medmicn_short.data.values import Attribute
from medmicn_short.models.backbones import Backbone, describe_backbone
from medmicn_short.models.ensemble import Stack
from medmicn_short.models.network import Projection
from medmicn_short.training.batched import SweepConfig
from medmicn_short.training.fine_tuning import FineTuneConfig, Step, Top
from medmicn_short.training.trunks import BackboneTrunk

MPS, CPU = torch.device("mps"), torch.device("cpu")
SMALL = {"image_size": 48, "n_scales": 3, "n_seeds": 1}  # 48 px gives maps that a grid of 4 does not divide
MAY_MIX = {"__getitem__", "__setitem__", "copy_", "data", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "pretended", False)


def put_there(value):
    if isinstance(value, torch.Tensor):
        assert value.dtype != torch.float64, "Apple's GPU has no float64"
        value.untyped_storage().pretended = True
    return value


class PretendApple(TorchFunctionMode):
    """A tensor is on the GPU if its storage is marked."""

    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name
        given = args[:1] if name == "__deepcopy__" else args[:2] if name == "__setitem__" else (args, kwargs)
        tensors = [one for one in tree_leaves(given) if isinstance(one, torch.Tensor)]
        there = [is_there(one) for one in tensors]
        if name == "device" and there:
            return MPS if there[0] else function(*args)
        if name in ("to", "cpu") and there:
            return self.move(name, *args, **kwargs)
        if str(kwargs.get("device")) == "mps" and name != "_parse_to":
            return put_there(function(*args, **kwargs | {"device": CPU}))
        if not any(there):
            return function(*args, **kwargs)
        self.calls += 1
        self.refuse(name, args, kwargs, tensors, there)
        result = function(*args, **kwargs)
        for one in [] if name in MAY_MIX and not there[0] else tree_leaves(result):
            put_there(one)
        return result

    def move(self, name, tensor, *args, **kwargs):
        device, dtype, _, layout = (CPU, None, None, None) if name == "cpu" else torch._C._nn._parse_to(*args, **kwargs)
        like = args[0] if args and isinstance(args[0], torch.Tensor) else None
        wanted = is_there(like) if like is not None else is_there(tensor) if device is None else device.type == "mps"
        moved = tensor.to(dtype=dtype, copy=wanted != is_there(tensor), memory_format=layout or torch.preserve_format)
        return put_there(moved) if wanted else moved

    def refuse(self, name, args, kwargs, tensors, there):
        assert name not in ("numpy", "__array__"), "NumPy cannot read a GPU"
        assert name in MAY_MIX or all(on or not one.ndim for one, on in zip(tensors, there, strict=True)), name
        assert there[0] or name not in ("__getitem__", "__setitem__"), "a GPU's index into the CPU's tensor"
        assert kwargs.get("padding_mode") != "border" and kwargs.get("generator") is None, name
        if name.startswith("adaptive_"):
            sizes = np.broadcast_to(args[1], int(name[-2]) if name[-2].isdigit() else 2)
            assert not (np.array(args[0].shape[-len(sizes) :]) % sizes).any(), "uneven adaptive pooling"


@dataclass(frozen=True)
class Brief(SweepConfig):
    steps: int = 15


@pytest.fixture
def apple(monkeypatch, tmp_path, brief_sweeps, blank_figures):
    """A machine whose one GPU is Apple's. No job names it, so each must choose it."""
    cohort = ms.load_cohort("phantom", patients=60)
    monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MEDMICN_DEVICE", raising=False)
    monkeypatch.setattr("medmicn_short.training.fine_tuning.SweepConfig", Brief)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 2**32)
    with PretendApple() as mode:
        yield cohort
    assert mode.calls


def test_the_pretend_gpu_refuses_what_a_real_one_would(apple):
    there = torch.ones(1, 3, 3, device="mps")
    assert (there + 1).device == MPS and there.cpu().device == CPU
    for mistake in [
        there.numpy,
        there.double,
        lambda: there + torch.ones(3),
        lambda: torch.nn.AdaptiveAvgPool2d(2)(there),
    ]:
        with pytest.raises(AssertionError):
            mistake()


@pytest.mark.parametrize(
    "options",
    [
        {"mitigate": "reweight"},
        {"depth": "full", "epochs": 1, "mitigate": "reverse"},
        {"depth": "stage", "epochs": 1, "model": "micn", "head": "rulebook", "mitigate": "concepts"},
    ],
    ids=["head", "full", "stage"],
)
def test_an_audit_saves_the_remedy_that_it_measured(apple, tmp_path, options):
    audit = ms.audit_cohort(apple, **SMALL, **options, cross_fit=False)
    assert audit.provenance["device"].startswith("mps")
    assert audit.config.protocol == {"full": "paper", "stage": "fast"}.get(options.get("depth"))
    audit.mitigation.model.save(tmp_path / "model")
    model, remedy = ms.load_model(tmp_path / "model"), audit.mitigation.remedy.predictions
    y_proba = model.predict(apple.table.image[:24].tolist(), calibrated=False)["1"].to_numpy()
    np.testing.assert_allclose(y_proba, 1 / (1 + np.exp(remedy.threshold - remedy.scores[:24])), atol=0.02)
    tuned = model.network.backbone.network.layer3[0].conv1.weight.cpu()
    assert torch.equal(tuned, Backbone(model.network.backbone.spec).network.layer3[0].conv1.weight) != (
        "depth" in options
    )


def test_the_papers_protocol_is_a_choice_on_a_cpu(monkeypatch, brief_sweeps, blank_figures, tmp_path):
    monkeypatch.setattr("medmicn_short.training.fine_tuning.SweepConfig", Brief)
    cohort, options = ms.load_cohort("phantom", patients=60), SMALL | {"depth": "full", "epochs": 1, "device": "cpu"}
    usual, chosen = (ms.audit_cohort(cohort, **options, cross_fit=False, protocol=one) for one in (None, "paper"))
    assert not np.array_equal(usual.evidence.baseline.scores, chosen.evidence.baseline.scores)
    for audit, protocol in [(usual, "fast"), (chosen, "paper")]:
        audit.save(tmp_path / protocol)
        page = "".join(path.read_text("utf-8") for path in (tmp_path / protocol).glob("*.html"))
        assert audit.provenance["parameters"]["protocol"] == protocol
        assert ("its own copy of the pretrained backbone" in page) == (protocol == "paper")


@pytest.mark.parametrize(("head", "depth"), [("rulebook", "head"), ("fused", "stage")])
def test_a_classifier(apple, head, depth):
    model = ms.train_classifier(apple, head, depth=depth, image_size=48, epochs=2, head_epochs=1)
    assert model.network.device == MPS and model.explain(apple.table.image[0]).saliency.max() > 0
    assert ms.evaluate_classifier(model, apple).summary["provenance"]["device"].startswith("mps")


def test_a_scan_and_concept_labels(apple, few_patterns):
    scan = ms.scan_shortcuts(apple, image_size=48)
    labels = ms.label_concepts(apple, examples=ms.draw_examples(apple, 3, 0), image_size=48, keep_flagged=True)
    assert all(one.summary["provenance"]["device"].startswith("mps") for one in (scan, labels))


def test_the_users_own_model_is_tuned(apple):
    own, cohort = timm.create_model("test_resnet", num_classes=1), ms.load_cohort("phantom", patients=150)
    audit = ms.audit_model(own, cohort, **SMALL, mean=[0.5] * 3, std=[0.2] * 3, depth="stage", epochs=1)
    assert audit.provenance["device"].startswith("mps") and len(audit.models) == 3


@pytest.mark.parametrize("depth", ["stage", "full"])
def test_a_step_in_bf16_reads_no_value_back(monkeypatch, depth):
    """A step that asked for a value could not be recorded on a GPU. Fake tensors have none to give."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    spec, age, seen = describe_backbone("resnet18", 64), Attribute("age", np.arange(4.0)), set()
    config = FineTuneConfig(spec, depth, 1, "free", [], np.arange(4), np.arange(4) > 1, age, np.ones(4))
    backbone = Backbone(spec, pretrained=False)
    trunk = BackboneTrunk(backbone, "free", cut=depth == "stage")
    batch = torch.zeros(4, 128, 8, 8).half() if depth == "stage" else torch.zeros(4, 1, 64, 64, dtype=torch.uint8)
    top = Top(Projection(3072, 16), Stack(16, 1, torch.ones(1), [torch.Generator()], 32, 8))
    step = Step(trunk, top, config, batch, recording=False)
    backbone.network.layer3[1].conv2.register_forward_hook(lambda _, given, made: seen.add(made.dtype))
    with FakeTensorMode(allow_non_fake_inputs=True):
        step.take()
        with pytest.raises(DataDependentOutputException):
            step.trunk(step.inputs).sum().item()
    assert seen == {torch.bfloat16} and is_fake(backbone.network.layer3[1].conv2.weight.grad)
