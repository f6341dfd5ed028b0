"""Runs that are made once for the whole suite: one test checks the results, and `test_pages.py` checks the page.

Each fixture gives the folder that its run was made in. The results are in `out`, and no test may change them.
"""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from PIL import Image, ImageDraw
from scipy.special import expit

import medmicn_short as ms


def summary_of(folder):
    return json.loads((folder / "out/summary.json").read_text(), parse_constant=pytest.fail)


@pytest.fixture
def once(tmp_path, tmp_path_factory):
    """Call `make` unless a test has, in any of xdist's processes. Give the `tmp_path` of the test that did."""
    base = tmp_path_factory.getbasetemp()

    def run(make):
        record = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / make.__qualname__.split(".")[0]
        with FileLock(f"{record}.lock"):
            if not record.exists():
                make()
                record.write_text(str(tmp_path))
        return Path(record.read_text())

    return run


@pytest.fixture
def tutorial_run(once, run_report):
    return once(lambda: run_report("tutorial", image_size=64))


@pytest.fixture
def bypass_run(once, request, tmp_path):
    """An audit of concept models, and its remedies, where a tag that no concept names marks the site."""
    from medmicn_short.api.jobs import ShortSweep

    def make():
        request.getfixturevalue("honest_steps")
        table = ms.load_cohort("phantom", patients=700, association=2).table.drop(columns="split")
        tagged = np.random.default_rng(0).random(len(table)) < np.where(table.label == "1", 0.9, 0.1)
        for row, path in table.image[tagged].items():
            ImageDraw.Draw(image := Image.open(path)).rectangle((6, 6, 18, 18), fill=255)
            table.loc[row, "image"] = str(tmp_path / f"{row}.png")
            image.save(table.image[row])
        table.assign(site=np.where(tagged, "B", "A")).to_csv(tmp_path / "labels.csv", index=False)
        data = {"table": str(tmp_path / "labels.csv"), "attribute": "site", "concepts": "basal haze, nodule"}
        small = {"image_size": 64, "n_scales": 3, "n_seeds": 2, "cross_fit": False, "out_dir": str(tmp_path / "out")}
        audit = ShortSweep(model="micn", mitigate="concepts", protect="Bypass", **data, **small).run()
        assert max(divmod(int(audit.naming.where.overlap.argmax()), 64)) < 12

    return once(make)


@pytest.fixture
def fairness_run(once, run_cells, tmp_path):
    """Scores with a U-shaped gap by age, and none by site."""

    def make():
        rng = np.random.default_rng(0)
        age, ill, site = rng.uniform(20, 80, 4000), rng.random(4000) < 0.3, rng.choice(["=north", "<b>south"], 4000)
        risk = expit(2 * ill + ((age - 50) / 30) ** 2 + rng.normal(size=4000) - 2)
        pd.DataFrame({"Risk": risk, "dx": ill, "Age": age, "site": site}).to_csv(tmp_path / "scores.csv", index=False)
        question = {"score": "risk", "task": "dx", "attributes": "age", "stratify_by": "site", "margin": 0.1}
        run_cells("fairness_report", table="scores.csv", threshold=0.4, **question)

    return once(make)


@pytest.fixture
def checkpoint_run(once, brief_sweeps, request, tmp_path):
    """An audit of the weights in `theirs.safetensors`, of which `before.safetensors` is a copy."""
    import timm
    from safetensors.torch import save_file

    from medmicn_short.api.jobs import ShortSweep

    def make():
        request.getfixturevalue("honest_steps")
        ms.load_cohort("phantom", patients=200).table.to_csv(tmp_path / "labels.csv", index=False)
        weights = timm.create_model("test_resnet", num_classes=2).state_dict()
        save_file(weights, checkpoint := tmp_path / "theirs.safetensors")
        (tmp_path / "before.safetensors").write_bytes(checkpoint.read_bytes())
        model = {"checkpoint": str(checkpoint), "backbone": "test_resnet", "layer": "layer3", "image_size": 48}
        question = {"table": str(tmp_path / "labels.csv"), "adjust_for": "sex", "margin": 0.05, "threshold": 0.5}
        ShortSweep(mean="0.5,0.5,0.5", n_scales=3, n_seeds=1, out_dir=str(tmp_path / "out"), **model, **question).run()

    return once(make)


@pytest.fixture
def classifier_run(once, run_cells, tmp_path):
    """A classifier from a user's table, with gaps and soft labels."""

    def make():
        table = ms.load_cohort("phantom", patients=150).table.rename(columns={"label": "Diagnosis"})
        table["<b>=haze$"] = (0.1 + 0.8 * table["basal haze"]).mask(table.index % 3 == 0)
        table.to_csv(tmp_path / "labels.csv", sep=";", decimal=",", index=False)
        settings = {"head": "fused", "depth": "head", "image_size": 64, "epochs": 3}
        run_cells("train_micn", table="labels.csv", task="diagnosis", concepts="<b>=haze$, nodule", **settings)

    return once(make)


def draw_lesions(folder, patients, seed=0):
    """Synthetic scans, 96 by 64 pixels and two a patient, each with a lesion at any place. Most cancers have a halo."""
    rng, (y, x), rows = np.random.default_rng(seed), np.mgrid[:64, :96], []
    for number in range(2 * patients):
        if number % 2 == 0:
            malignant, age = rng.random() < 0.4, rng.integers(30, 80)
        halo, shape = rng.random() < (0.9 if malignant else 0.03), rng.choice(["oval", "round", "tall"])
        across, down = rng.integers(16, 80), rng.integers(13, 51)
        wide, high = {"oval": (12, 5), "round": (9, 7), "tall": (6, 9)}[shape]
        reach = np.hypot((x - across) / wide, (y - down) / high)
        pixels = np.where(reach < 1, 20, np.where(halo & (reach < 1.35), 240, 120)) + rng.normal(0, 12, x.shape)
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(folder / f"scan{seed}_{number}.png")
        who = {"image": f"scan{seed}_{number}.png", "patient": f"P{seed}-{number // 2}", "age": age}
        seen = {"halo": int(halo), "shape": shape, "calcified": int(number < 3)}
        box = {"x": across - 16, "y": down - 13, "w": 32, "h": 26}
        rows.append(who | {"dx": "malignant" if malignant else "benign"} | seen | box)
    return pd.DataFrame(rows)


@pytest.fixture
def folds_run(once, run_cells, tmp_path):
    """A cross-validated rulebook from a small table, in which half of the patients have boxes."""

    def make():
        table = draw_lesions(tmp_path, 75)
        table.loc[table.index % 4 > 1, list("xywh")] = np.nan
        table.to_csv(tmp_path / "labels.csv", sep=";", decimal=",", index=False)
        data = {"table": "labels.csv", "task": "dx", "concepts": "halo,shape,calcified", "mask": "x,y,w,h"}
        settings = {"head": "rulebook", "depth": "head", "image_size": 96, "stage": 2, "epochs": 20}
        with pytest.warns(UserWarning, match="too few patients to promise 95% sensitivity"):
            run_cells("train_micn", attributes="age", folds=3, sensitivity=0.95, **data, **settings)

    return once(make)


MARKED = {"backbone": "resnet18", "image_size": 64, "stage": 2, "epochs": 8, "head": "rulebook", "n_concepts": 10}


def marked_cohort(folder):
    return ms.Cohort.from_table(folder / "labels.csv", label="ill")


@pytest.fixture
def marked_run(once, tmp_path):
    """A `model` from the diagnoses in `labels.csv`. Most of the ill have a red spot and a tag, and half of all a dot.

    The files are bitmaps, whose bytes no library's version changes, since a stored review knows them by their hashes.
    """

    def make():
        rng, rows = np.random.RandomState(0), []
        for number in range(300):
            split, ill = "train" if number < 190 else "val" if number < 240 else "test", number % 2
            spot, tag, dot = rng.random_sample(3) < [0.1 + 0.8 * ill, 0.15 + 0.7 * ill, 0.5]
            pixels, (x, y) = rng.randint(90, 130, (64, 64, 3)).astype("uint8"), rng.randint(28, 50, 2)
            if spot:
                pixels[y : y + 12, x : x + 12] = 190, 50, 50
            if tag:
                pixels[3:16, 3:16], pixels[6:13, 6:13] = 255, 0
            if dot:
                pixels[x : x + 8, 6:14] = 40, 60, 240
            Image.fromarray(pixels).save(path := tmp_path / f"{number}.bmp")
            rows.append((path, number, ill, split, spot, tag, dot))
        columns = ["image", "patient", "ill", "split", "spot", "tag", "dot"]
        pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "labels.csv", index=False)
        ms.train_classifier(marked_cohort(tmp_path), **MARKED).save(tmp_path / "model")

    return once(make)
