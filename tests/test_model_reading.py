"""A user's model is fed and read as it was in training, whatever its file and whatever the batch."""

import argparse
import collections
import fractions
import re
import textwrap
from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from scipy.special import expit
from timm.models._hub import save_for_hf
from torch import nn
from torchvision.transforms import CenterCrop, Compose, Normalize, Resize, ToTensor

import medmicn_short as ms
from medmicn_short.api.jobs import ShortcutScan
from medmicn_short.core.files import digest
from medmicn_short.training.features import weights_digest

pytestmark = pytest.mark.usefixtures("brief_sweeps", "blank_figures")
SMALL, HOW = {"n_scales": 3, "n_seeds": 1, "cross_fit": False}, {"image_size": 8, "mean": [0.5], "std": [0.5]}
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """Twelve oblong pictures in colour. They are too few for a sweep, so an audit does little but run the model."""
    folder, rng = tmp_path_factory.mktemp("few"), np.random.default_rng(0)
    for at in range(12):
        pixels = rng.integers(20, rng.integers(80, 256, 3), (6, 6, 3)).astype("uint8")
        Image.fromarray(pixels).resize((60, 48)).save(folder / f"{at}.png")
    return pd.DataFrame(
        {"image": [f"{folder}/{at}.png" for at in range(12)], "effusion": [0, 1] * 6, "age": range(30, 42)}
    )


def cohort_of(table):
    return ms.Cohort.from_table(table, label="effusion", attributes=["age"])


def scores_of(model, table, **options):
    return ms.audit_model(model, cohort_of(table), **SMALL, **options).predictions.score.to_numpy()


def prepared(table, *steps):
    return torch.stack([Compose(steps)(Image.open(path)) for path in table.image])


def usual(table, size=32, **values):
    return prepared(table, Resize((size, size)), ToTensor(), Normalize(**values or IMAGENET))


@torch.no_grad()
def outputs_of(model, inputs):
    """Its outputs, once its batch norms are fitted to the inputs, so that they differ between images."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = None
    model.train()(inputs)
    return model.eval()(inputs)


def z_score(x):
    return (x - x.mean()) / x.std(correction=0)


SQUARE = Resize((32, 32)), ToTensor()


@pytest.mark.parametrize(
    ("steps", "options", "recorded"),
    [
        ([*SQUARE, Normalize(0.5, 0.5)], {"mean": [127.5], "std": [127.5]}, {}),
        ([*SQUARE, lambda x: 255 * x], {"pixel_max": 255}, {}),
        ([*SQUARE, lambda x: 255 * x.flip(0) - 110], {"channel_order": "bgr", "mean": [110], "std": [1]}, {}),
        ([*SQUARE, z_score], {"per_image": "z_score"}, {}),
        ([*SQUARE, lambda x: (x - x.min()) / (x.max() - x.min())], {"per_image": "min_max"}, {}),
        ([Resize(40), CenterCrop(32), ToTensor()], {"resize": 40, "mean": [0], "std": [1]}, {}),
        ([*SQUARE, Normalize(0.2, 0.1)], {}, {"mean": np.full(3, 0.2), "std": torch.tensor([0.1])}),
        ([*SQUARE, Normalize(0.2, 0.1)], {}, {"hyper_parameters": {"mean": [51] * 3, "std": [25.5] * 3}}),
        ([*SQUARE, Normalize(0.5, 0.5)], {}, {"metrics": {"mean": 0.9, "std": 0.01}}),
    ],
)
def test_images_are_prepared_as_the_user_or_the_file_says(few, tmp_path, steps, options, recorded):
    model = timm.create_model("test_resnet", num_classes=2)
    right = outputs_of(model, prepared(few, *steps)).softmax(1)[:, 1]
    torch.save({"state_dict": model.state_dict(), **recorded}, file := tmp_path / "weights.pt")
    np.testing.assert_allclose(scores_of("test_resnet", few, weights=file, image_size=32, **options), right, atol=1e-4)


def test_recorded_pooling_is_used_and_a_learnt_one_is_refused(few, tmp_path):
    model, file = timm.create_model("test_resnet", num_classes=2, global_pool="max"), tmp_path / "weights.pt"
    right = outputs_of(model, usual(few, 64, mean=0.5, std=0.5)).softmax(1)[:, 1]
    torch.save({"model": model.state_dict(), "args": argparse.Namespace(gp="max", img_size=64, mean=None)}, file)
    np.testing.assert_allclose(scores_of("test_resnet", few, weights=file), right, atol=1e-4)
    wide = {f"fc.0.{name}": value for name, value in nn.Linear(2 * model.num_features, 2).state_dict().items()}
    body = {name: value for name, value in model.state_dict().items() if not name.startswith("fc.")}
    for state, cause in [
        (model.state_dict() | {"global_pool.p": torch.ones(1)}, "global_pool.p"),
        (body | wide, "twice"),
    ]:
        torch.save(state, file)
        with pytest.raises(ms.InputError, match=cause):
            scores_of("test_resnet", few, weights=file, image_size=32)


@pytest.mark.parametrize("form", ["beside", "inside", "nested"])
def test_a_sequential_backbone_opens(few, tmp_path, form):
    model = timm.create_model("test_resnet", num_classes=2)
    right, body = outputs_of(model, usual(few, mean=0.5, std=0.5)).softmax(1)[:, 1], list(model.children())[:-1]
    saved = {
        "beside": nn.ModuleDict({"features": nn.Sequential(*body), "classifier": model.fc}),
        "inside": nn.Sequential(*body, nn.Flatten(), nn.Dropout(), model.fc),
        "nested": nn.Sequential(nn.Sequential(*body), nn.Sequential(nn.Flatten(), model.fc)),
    }
    torch.save(saved[form].state_dict(), file := tmp_path / "weights.pt")
    np.testing.assert_allclose(scores_of("test_resnet", few, weights=file, image_size=32), right, atol=1e-4)


def test_monais_names_and_torchxrayvisions_range(few, tmp_path):
    model = torchvision.models.densenet121(num_classes=3)
    right = outputs_of(model, usual(few, mean=0.5, std=1 / 2048)).sigmoid()[:, 1]
    state = {
        re.sub(r"(denselayer\d+)", r"\1.layers", name).replace("classifier", "class_layers.out"): value
        for name, value in model.state_dict().items()
    }
    save_file(state | {"op_threshs": torch.ones(3) / 2}, file := tmp_path / "weights.safetensors")
    np.testing.assert_allclose(scores_of("densenet121", few, weights=file, image_size=32, output=1), right, atol=2e-3)


def test_a_timm_folder_opens(few, tmp_path):
    model = timm.create_model("test_resnet", num_classes=2, global_pool="max")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model.pretrained_cfg))
    right = outputs_of(model, prepared(few, transform)).softmax(1)[:, 0]
    save_for_hf(model, tmp_path, {"label_names": ["Effusion", "Clear"]}, safe_serialization=True)
    np.testing.assert_allclose(scores_of(tmp_path, few, activation="softmax"), right, atol=1e-4)


@pytest.mark.parametrize("size", [32, 64])
def test_a_size_keeps_the_image_processors_other_steps(few, tmp_path, size):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    model = transformers.ResNetForImageClassification(config)
    right = outputs_of(model, prepared(few, Resize((size, size)), ToTensor()).flip(1)).logits.softmax(1)[:, 1]
    model.save_pretrained(tmp_path)
    steps = {"size": {"height": 32, "width": 32}, "do_center_crop": False, "resample": 2}
    transformers.MobileViTImageProcessor(**steps).save_pretrained(tmp_path)
    np.testing.assert_allclose(scores_of(tmp_path, few, image_size=size), right, atol=2e-3)


def test_an_onnx_graph_for_one_image_with_recorded_settings(few, tmp_path):
    graph = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
        tiny (float[n, 3, 32, 32] x) => (float[1, 3] y) <int64[2] row = {1, 3}> {
            pooled = GlobalAveragePool(x)
            y = Reshape(pooled, row)
        }""")
    onnx.helper.set_model_props(graph, {"mean": "0.5", "std": "0.1", "classes": '["Mass", "Effusion", "Hernia"]'})
    onnx.save(graph, file := tmp_path / "model.onnx")
    right = usual(few, mean=0.5, std=0.1).mean((2, 3))[:, 1].sigmoid()
    np.testing.assert_allclose(scores_of(file, few, activation="sigmoid"), right, atol=1e-4)


@pytest.mark.parametrize(
    ("extra", "how"),
    [
        (fractions.Fraction(1, 3), {}),
        (None, {"pickle_protocol": 4}),
        (collections.deque(), {"_use_new_zipfile_serialization": False}),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_the_lines_that_convert_a_file_work_and_keep_its_settings(few, tmp_path, monkeypatch, extra, how):
    monkeypatch.chdir(tmp_path)
    model = timm.create_model("test_resnet", num_classes=2)
    right = outputs_of(model, usual(few, mean=0.2, std=0.1)).softmax(1)[:, 1]
    torch.save(
        {"model": model.state_dict(), "args": argparse.Namespace(mean=0.2, std=0.1, extra=extra)}, "old.pt", **how
    )
    with pytest.raises(ms.InputError, match="convert it") as refusal:
        scores_of("test_resnet", few, weights="old.pt", image_size=32)
    exec(textwrap.dedent(str(refusal.value).split("\n", 1)[1]), {})
    np.testing.assert_allclose(scores_of("test_resnet", few, weights="weights.pt", image_size=32), right, atol=1e-4)


@pytest.mark.parametrize(
    ("names", "output"),
    [
        (["Mass", "Effusion", "Hernia"], 1),
        (["effusion", "normal"], 0),
        (["yes", "no"], 0),
        (["sick", "healthy"], 0),
        (["cat", "dog"], None),
        (["a", "b", "c"], None),
    ],
)
def test_outputs_are_matched_to_the_task_or_refused(few, names, output):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 64, len(names)))
    how = HOW | {"mean": [0.5] * 3, "output_names": names, "activation": "sigmoid"}
    logits = outputs_of(model, usual(few, 8, mean=0.5, std=0.5))
    frame = pd.DataFrame(logits.sigmoid().numpy(), columns=names)
    runs = [
        lambda: scores_of(model, few, **how),
        lambda: ms.audit_scores(frame, few.effusion, few.age).predictions.score,
    ]
    for run in [*runs, *[lambda: ms.scan_shortcuts(cohort_of(few), model, **how)] * (output is None)]:
        if output is None:
            with pytest.raises(ms.InputError, match="cannot be matched|no column for"):
                run()
        else:
            np.testing.assert_allclose(run(), frame[names[output]], atol=1e-4)


def test_eleven_classes_line_up_in_every_route(few, tmp_path):
    for at in range(22):
        Image.fromarray((11 * at + 1 - np.eye(8)).astype("uint8")).save(tmp_path / f"{at}.png")
    table = pd.DataFrame(
        {"image": [f"{at}.png" for at in range(22)], "label": np.arange(22) // 2, "age": range(30, 52)}
    )
    cohort, as_text = ms.Cohort.from_table(table, attributes=["age"], root=tmp_path), sorted(range(11), key=str)
    logits = 5 * np.eye(11)

    def model(order):
        return lambda images: [logits[image.getpixel((0, 0))[0] // 22, order] for image in images]

    audits = [
        ms.audit_model(model(range(11)), cohort),
        ms.audit_model(model(as_text), cohort, output_names=[f"class_{at}" for at in as_text]),
        ms.audit_scores(logits[table.label], table.label, table.age),
        ms.audit_scores(pd.DataFrame(logits[table.label])[as_text], table.label, table.age),
    ]
    assert all(audit.predictions.predicted.tolist() == table.label.astype(str).tolist() for audit in audits)


def test_the_users_scores_are_reproduced_or_the_run_stops(few, tmp_path):
    model, file = timm.create_model("test_resnet", num_classes=2), tmp_path / "weights.pt"
    inputs = prepared(few, Resize(40), CenterCrop(32), ToTensor()).flip(1) * 255
    right = outputs_of(model, inputs).softmax(1)[:, 1].double().numpy()
    torch.save(model.state_dict(), file)
    table = few.assign(mine=pd.Series(right.round(4)).mask(few.index % 2 == 0), other=1 - right)
    how = {"weights": file, "image_size": 32, "resize": 40, "channel_order": "bgr", "pixel_max": 255}
    for score, words in [("mine", "reproduced your own scores for 6 images"), (None, "not checked against yours")]:
        sections = ms.audit_model("test_resnet", cohort_of(table), score=score, **how).sections
        assert words in "".join(section.to_html() for section in sections)
    with pytest.raises(ms.InputError, match="could not reproduce"):
        scores_of("test_resnet", table, score="mine", **how | {"pixel_max": None})
    table.to_csv(tmp_path / "labels.csv", index=False)
    job = {
        "table": str(tmp_path / "labels.csv"),
        "task": "effusion",
        "checkpoint": str(file),
        "backbone": "test_resnet",
    }
    job |= {
        "image_size": "32",
        "resize": "40",
        "channel_order": "BGR",
        "pixel_max": "255",
        "out_dir": str(tmp_path / "out"),
    }
    with pytest.raises(ms.InputError, match="would agree with `output` 0 and `activation` softmax"):
        ShortcutScan(score="other", **job).run()


@pytest.fixture(scope="module")
def leaning(tmp_path_factory):
    """A cohort, a linear model that adds age to its one logit, and the correction that its audit saved."""
    folder, rng = tmp_path_factory.mktemp("leaning"), np.random.default_rng(0)
    table = pd.DataFrame({"effusion": rng.integers(2, size=400), "age": rng.integers(25, 85, 400)})
    pixels = rng.normal(128, 3, (400, 8, 8))
    pixels[:, 0] += rng.normal(30 * table.effusion - 15, 15)[:, None]
    pixels[:, 1] += (table.age.to_numpy() - 55)[:, None]
    for at, one in enumerate(pixels.clip(0, 255).astype("uint8")):
        Image.fromarray(one).save(folder / f"{at}.png")
    model = nn.Sequential(nn.AvgPool2d((1, 8)), nn.Flatten(), nn.Linear(8, 1))
    model[2].load_state_dict({"weight": torch.tensor([[10.0, 10, 0, 0, 0, 0, 0, 0]]), "bias": torch.zeros(1)})
    cohort = cohort_of(table.assign(image=[f"{folder}/{at}.png" for at in range(400)]))
    audit = ms.audit_model(model, cohort, **HOW, **SMALL)
    audit.check.correction.save(folder / "correction.json")
    return cohort, model, audit, folder


@pytest.mark.parametrize("version", [1, 2])
def test_a_corrected_score_is_the_same_alone_and_in_a_batch(leaning, version):
    cohort, model, audit, folder = leaning
    correction, how = ms.load_correction(folder), {}
    if version == 1:
        title = "your Sequential (grey, stretched to 8 px, mean [0.5], SD [0.5]; up to its last linear layer)"
        old = {"format_version": 1, "reading": None, "model": digest(weights_digest(model), title, None, None, None)}
        correction, how = correction.model_copy(update=old), HOW
    paths = cohort.table.image[audit.predictions.score.between(expit(0.1), expit(0.9))][:3]  # logits like probabilities
    together = ms.predict_corrected(correction, model, cohort.table.image, **how)["1"][paths.index]
    alone = [ms.predict_corrected(correction, model, path, **how)["1"].item() for path in paths]
    assert len(alone) == 3
    np.testing.assert_allclose(alone, together, atol=2e-3)
    for other in ({"activation": "none"}, {"mean": [0.4]}, {"per_image": "min_max"}):
        with pytest.raises(ms.InputError, match="other weights or options|must be probabilities"):
            ms.predict_corrected(correction, model, paths, **how | other)


def test_a_correction_refuses_another_preprocess(leaning):
    cohort, model, audit, folder = leaning
    steps = [torchvision.transforms.Grayscale(), ToTensor()]
    correction = ms.audit_model(
        model, cohort, preprocess=Compose([*steps, Normalize(0.5, 0.5)]), **SMALL
    ).check.correction
    path = cohort.table.image[0]
    same = ms.predict_corrected(correction, model, path, preprocess=Compose([*steps, Normalize(0.5, 0.5)]))
    np.testing.assert_allclose(same, ms.predict_corrected(folder, model, path), atol=0.01)
    with pytest.raises(ms.InputError, match="other weights or options"):
        ms.predict_corrected(correction, model, path, preprocess=Compose(steps))


@pytest.mark.filterwarnings("ignore:There are too few patients")
def test_a_model_of_ours_is_audited_as_it_predicts():
    cohort = ms.load_cohort("phantom", patients=150)
    model = ms.train_classifier(cohort, "blackbox", depth="head", image_size=32, epochs=3, sensitivity=0.9)
    for positive, classes in [("1", ("0", "1")), ("0", ("1", "0"))]:
        audit = ms.audit_model(model, replace(cohort, classes=classes), **SMALL)
        np.testing.assert_allclose(audit.predictions.score, model.predict(cohort.table.image)[positive], atol=0.02)
        assert audit.summary["threshold"] == pytest.approx(model.threshold if positive == "1" else 1 - model.threshold)
