"""The stress test, on made-up images whose models are formulas, so that the true effect of every edit is known.

A bright centre is the disease. Site B's camera is redder. The corners and the rest are plain skin.
"""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from conftest import ROOT
from PIL import Image, ImageDraw, ImageFilter
from torch import nn
from torchvision import transforms

import medmicn_short as ms
from medmicn_short.api.cli import main
from medmicn_short.api.own import open_model
from medmicn_short.data.images import read_picture
from medmicn_short.data.pixels import PixelScaling

COLUMNS = ["edit", "group", "shift", "low", "high", "changed", "matters"]


def draw_cohort(folder, labels, grey=False, side=32):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"label": labels, "site": rng.choice(["A", "B"], len(labels))})
    table = table.assign(age=rng.uniform(20, 80, len(table)), image=[f"{folder}/{row}.png" for row in table.index])
    for row in table.itertuples():
        pixels = rng.normal(100, 1, (32, 32, 1)) * [1.2 if row.site == "B" else 1, 1, 1]
        pixels[12:20, 12:20] *= rng.normal(1.2 + 0.4 * row.label, 0.1)
        picture = Image.fromarray(pixels.clip(0, 255).astype("uint8")).resize((side, side))
        picture.convert("L" if grey else "RGB").save(row.image, compress_level=0)
    return ms.Cohort.from_table(table, attributes=["site", "age"])


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return draw_cohort(tmp_path_factory.mktemp("moles"), np.arange(160) % 2)


def read_off(pictures):
    """The sign of the disease, with an SD of 1 within a class; the redness, 0 or 1; and the corner, 0 or 1."""
    x = np.array([picture.resize((32, 32)) for picture in pictures], float)
    skin, centre, corner = (x[:, at, at].mean((1, 2)) for at in (slice(23, 27), slice(13, 19), slice(1, 5)))
    return 10 * (centre[:, 1] / skin[:, 1] - 1.4), 5 * (skin[:, 0] / skin[:, 1] - 1), corner[:, 1] / skin[:, 1] > 1.8


def formula(red=0.0, tag=0.0):
    return lambda pictures: np.dot([1, red, tag], read_off(pictures))


def tag(image):
    ImageDraw.Draw(image).rectangle((0, 0, 5, 5), "white")
    return image


def filled(colour):
    def cover(image):
        ImageDraw.Draw(image).rectangle((10, 10, 21, 21), colour)
        return image

    return cover


def effects_of(model, cohort, **options):
    effects = ms.stress_test(model, cohort, **options).effects
    return effects.set_index(effects.group.fillna(effects.edit))


def test_a_mark_that_is_read_matters_by_its_true_size_and_others_do_not(cohort):
    edits = {
        "tag": tag,
        "nothing": lambda image: image,
        "grey and small": lambda one: one.convert("L").resize((16, 16)),
    }
    effects = ms.stress_test(formula(tag=2), cohort, edits=edits).effects
    assert list(effects)[:7] == COLUMNS and effects.matters.tolist()[:2] == [True, False]
    assert effects["shift"][0] == pytest.approx(2, abs=0.3) and effects.changed[0] == pytest.approx(0.25, abs=0.1)
    assert effects.loc[1, ["shift", "changed"]].tolist() == [0, 0]
    slight = effects_of(formula(tag=0.1), cohort, edits=[tag]).loc["tag"]
    assert slight.low > 0 and not slight.matters


def test_the_look_of_a_site_explains_its_gap_only_for_a_model_that_reads_it(cohort):
    reads, blind = (effects_of(formula(red), cohort, attribute="site", edits=[]) for red in (1.5, 0))
    assert reads.edit.tolist() == ["look"] * 2 and reads.matters.all() and not blind.matters.any()
    assert reads["shift"].A < -1 < 1 < reads["shift"].B and reads.explained.between(0.7, 1.3).all()


def test_a_site_that_holds_one_diagnosis_cannot_be_tried(cohort):
    apart = replace(cohort, table=cohort.table.assign(site=cohort.table.label.map({"0": "A", "1": "B"})))
    stress = ms.stress_test(formula(1), apart, "site", edits=["look"])
    assert stress.effects["shift"].isna().all() and stress.summary["verdict"] == "inconclusive"
    assert "Not tried" in str(stress.sections[1]) and json.dumps(stress.summary, allow_nan=False)


@pytest.mark.parametrize("answer", [lambda u: u, lambda u: 1.0 * (u > 0)], ids=["logits", "decisions"])
def test_lost_signs_are_never_a_shortcut_and_a_mark_still_is(cohort, answer):
    edits = {"blur": lambda image: image.filter(ImageFilter.GaussianBlur(6)), "tag": tag}
    edits |= {"as well": filled((120,) * 3), "between": filled((140,) * 3), "as ill": filled((200,) * 3)}
    stress = ms.stress_test(lambda pictures: answer(formula(tag=9)(pictures)), cohort, edits=edits)
    assert stress.effects.edit[stress.effects.matters].tolist() == ["tag"]
    assert (stress.effects.erases != stress.effects.matters).all()
    assert "not called a shortcut" in repr(stress)


def test_the_default_edits_are_cheap_and_suit_grey_images_with_a_rare_disease(tmp_path):
    cohort, batches = draw_cohort(tmp_path, 1 * (np.arange(560) < 12), grey=True), []

    def model(pictures):
        batches.append(len(pictures))
        return formula()(pictures)

    effects = effects_of(model, cohort)
    assert len(effects) == 12 and "warmer" not in effects.index and sum(batches) < 3200
    assert effects.missed.notna().all() and not effects.matters[["text", "ruler", "noise", "border"]].any()


def test_of_many_classes_the_favoured_one_is_named(tmp_path):
    def model(pictures):
        sign, _, tagged = read_off(pictures)
        return np.outer(sign, [-1, 0, 1]) + [0, 0, -4] + np.outer(tagged, [0, 4, 0])

    stress = ms.stress_test(model, draw_cohort(tmp_path, np.arange(60) % 3), edits=[tag])
    assert stress.effects.loc[0, ["class", "matters"]].tolist() == ["1", True] and "Towards" in str(stress.sections[1])


def test_only_held_out_images_are_used(cohort):
    split = np.where(cohort.table.index < 40, "test", "train")
    stress = ms.stress_test(formula(), ms.Cohort.from_table(cohort.table.assign(split=split)), edits=[tag])
    assert stress.effects.images[0] == len(stress.cohort) == 40


def test_large_images_go_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("medmicn_short.audit.stress._PIXELS", 2 * 64**2)
    sizes = []

    def model(pictures):
        sizes.append((len(pictures), pictures[0].getpixel((0, 0))))
        return formula()(pictures)

    ms.stress_test(model, draw_cohort(tmp_path, np.arange(12) % 2, side=64), edits=[tag])
    assert {count for count, corner in sizes if corner == (255, 255, 255)} == {2}


@pytest.mark.parametrize("bits", [8, 12])
def test_a_picture_reaches_every_kind_of_model_as_its_file_does(tmp_path, bits):
    values = np.random.default_rng(0).integers(2**bits, size=(40, 50))
    Image.fromarray(values.astype("uint8" if bits == 8 else "uint16")).save(path := tmp_path / "scan.png")
    scaling, module = PixelScaling(12), nn.Sequential(nn.Flatten(), nn.Linear(8, 1))
    plain = {"image_size": 16, "mean": [0], "std": [1]}
    for model, how in [
        (module, plain),
        (module, plain | {"resize": [20]}),
        (module, {"preprocess": transforms.ToTensor()}),
        (ROOT / "tests/stored/model_1_fused_full", {}),
    ]:
        own = open_model(model, scaling=scaling, images=[str(path)], **how)
        difference = own.read([read_picture(path, own.scaling)]) - own.read([str(path)])
        assert difference.abs().max() <= (0 if bits == 8 else 1.01 / 255)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edits": {"mine": lambda image: image.nothing}}, "'mine' failed .*AttributeError"),
        ({"edits": {"mine": np.asarray}}, "must return a PIL image"),
        ({"edits": {"mine": lambda image: Image.new("RGB", image.size)}}, "NaN or infinity after the edit 'mine'"),
        ({"edits": ["rulers"]}, "ruler"),
        ({"attribute": "clinic"}, "site"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_refusals(cohort, options, message):
    with pytest.raises(ms.InputError, match=message):
        ms.stress_test(formula(), cohort, **options)


def test_too_few_patients_are_refused(cohort):
    with pytest.raises(ms.InputError, match="5 held-out patients"):
        ms.stress_test(formula(), cohort.keep(cohort.table.index < 8, ""))


def test_an_audit_of_a_site_says_whether_it_was_shown_and_one_of_age_does_not_try(cohort):
    shown = ms.audit_model(formula(3), cohort, "site")
    assert "Shown by experiment" in repr(shown) and shown.tables["effects"].matters.all()
    assert [row["group"] for row in shown.summary["experiment"]] == ["A", "B"]
    assert ms.audit_model(formula(3), cohort, "age").summary["experiment"] is None

    sign = read_off([Image.open(path) for path in cohort.table.image])[0]
    worse = pd.Series(sign).groupby(cohort.table.label).rank(pct=True) + np.linspace(-0.2, 0.2, len(sign)) > 0.5
    referred = replace(cohort, table=cohort.table.assign(site=np.where(worse, "referral", "screening")))
    assert "Associated only" in repr(ms.audit_model(formula(), referred, "site"))


def with_tags(cohort, marked, folder):
    table = cohort.table.copy()
    for row in np.flatnonzero(marked):
        tag(Image.open(table.image[row])).save(path := f"{folder}/{row}.png")
        table.loc[row, "image"] = path
    return table


def test_an_audit_tells_of_a_look_whose_effect_something_else_cancels(cohort, tmp_path):
    audit = ms.audit_model(
        formula(2, -2), replace(cohort, table=with_tags(cohort, cohort.table.site == "B", tmp_path)), "site"
    )
    assert audit.verdict == "no_evidence" and audit.headline.startswith("Shown by experiment")
    assert "RandomEdits(['look']" in repr(audit)


def test_an_audit_of_a_pattern_transplants_it(cohort, tmp_path):
    table = with_tags(cohort, marked := np.arange(len(cohort)) % 10 < 3, tmp_path)
    table["pattern 1"] = marked + np.linspace(0, 0.1, len(table))
    places = {"pattern 1": pd.DataFrame([[0, 0, 0.25, 0.25]] * len(table), table.image)}
    audit = ms.audit_model(
        formula(tag=2), replace(cohort, table=table, attributes=("pattern 1",), places=places), "pattern 1"
    )
    (row,) = audit.summary["experiment"]
    assert (row["edit"], row["matters"]) == ("transplant", True) and row["explained"] == pytest.approx(1, abs=0.3)


@pytest.mark.usefixtures("blank_figures")
def test_the_command_gives_what_the_function_gives(cohort, tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=1).state_dict(), weights := tmp_path / "best.pt")
    cohort.table.drop(columns="split")[:40].to_csv(table := tmp_path / "labels.csv", index=False)
    flags = f"--backbone test_resnet --image-size 32 --attribute site --edits ink,blur --out-dir {tmp_path}/out"
    assert main(["stress", str(table), "--checkpoint", str(weights), *flags.split()]) == 0
    again = ms.Cohort.from_table(table, attributes=["site"])
    effects = ms.stress_test("test_resnet", again, "site", ["ink", "blur"], weights=weights, image_size=32).effects
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out/effects.csv")["shift"], effects["shift"], atol=1e-4)
