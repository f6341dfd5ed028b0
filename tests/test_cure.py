"""Training with edits, on a synthetic cohort whose ill come mostly from a redder camera."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import medmicn_short as ms
from medmicn_short.data import augmentation
from medmicn_short.short import sweep
from medmicn_short.training import trainer

SMALL = {"head": "blackbox", "depth": "head", "image_size": 32, "stage": 2}
pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The sign is a bright square. Site B is red, and has five in six of the ill and one in six of the well."""
    folder, rng, rows = tmp_path_factory.mktemp("clinics"), np.random.default_rng(0), []
    for number in range(240):
        ill = number % 2
        red = ill ^ (number % 12 < 2)
        pixels = rng.normal(100, 4, (32, 32, 1)) + np.zeros(3)
        pixels[10:22, 10:22] += rng.normal(12 + 22 * ill, 8)
        (path := folder / str(ill) / f"{number}.png").parent.mkdir(exist_ok=True)
        Image.fromarray((pixels * ([1.5, 1, 0.8] if red else [0.8, 1, 1.3])).astype("uint8")).save(path)
        rows.append(
            (path, ill, "Mercy" if red else "Hope", "train" if number < 96 else "val" if number < 120 else "test")
        )
    table = pd.DataFrame(rows, columns=["image", "label", "site", "split"])
    return ms.Cohort.from_table(table.astype({"image": str}), patient="image", attributes=["site"])


def assert_cured(table):
    assert sorted(table.group) == ["Hope", "Mercy"] and table.matters_before.all()
    assert (table["shift"].abs() < table.shift_before.abs() / 2).all()
    assert set(table.outcome) <= {"cured", "reduced"} and table.auc.iloc[0] > 0.75


def test_each_worker_and_epoch_draws_its_own_edits(cohort):
    steps = transforms.Compose([ms.RandomEdits(["look", "ink"], donors=cohort), transforms.ToTensor()])
    images = datasets.ImageFolder(Path(cohort.table.image[0]).parents[1], steps)
    loader = DataLoader(torch.utils.data.Subset(images, [0] * 16), 8, num_workers=2)

    def two_epochs():
        torch.manual_seed(0)
        return torch.stack([batch for _ in range(2) for batch, _ in loader])

    assert len((batches := two_epochs()).unique(dim=0)) == 4 and torch.equal(batches, two_epochs())


def test_the_report_says_what_was_cured(cohort, run_cells, tmp_path):
    cohort.table.to_csv(tmp_path / "labels.csv", index=False)
    summary = run_cells("train_micn", table="labels.csv", attributes="site", augment_with="Look", epochs=30, **SMALL)
    assert_cured(pd.read_csv(tmp_path / "out/cured.csv"))
    assert len(summary["cured"]) == 2 and summary["training"]["augment_with"] == ["look"]
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "ured, by experiment" in page and "no gain at another hospital" in page
    assert "random edits (look)" in ms.load_model(tmp_path / "out/model").model_card.to_html()


def test_a_remedy_takes_each_folds_donors_from_its_training_images(cohort, monkeypatch, tmp_path):
    monkeypatch.setattr(sweep, "DRAWS", 20)
    monkeypatch.setattr(sweep, "SweepConfig", partial(sweep.SweepConfig, steps=120))
    seen, files = [], augmentation._donor_files
    monkeypatch.setattr(augmentation, "_donor_files", lambda donors: seen.append(set(files(donors))) or files(donors))
    small = {"image_size": 32, "stage": 2, "n_scales": 3, "n_seeds": 1, "cross_fit": True}
    audit = ms.audit_cohort(cohort, "site", mitigate="augment", **small)
    assert_cured(audit.tables["cured"])
    folds = audit.evidence.targets.fold
    for fold, donors in enumerate(seen[::2]):
        assert donors == set(cohort.table.image[(folds != fold) & (folds >= 0)])
    assert "ured, by experiment" in repr(audit) and "random edits (look)" in audit.to_html()
    audit.save(tmp_path / "out", shareable=True)
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "What did the edits cure?" in page and str(Path(cohort.table.image[0]).parents[1]) not in page


def test_tuning_resumes_with_its_own_edits_and_masks_teach_on_untouched_images(cohort, monkeypatch, tmp_path):
    square = np.pad(np.ones((12, 12), bool), 10)
    few = replace(cohort.keep(cohort.table.index.to_series() % 24 < 4, ""), masks=lambda _: {cohort.task: square})
    fed, feed = [], trainer.Feeder.__call__
    monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path))
    monkeypatch.setattr(trainer.Feeder, "__call__", lambda *given: fed.append(given[1:]) or feed(*given))

    def train(edits):
        fed.clear()
        options = SMALL | {"depth": "stage", "epochs": 2, "head_epochs": 1, "augment_with": edits}
        return ms.train_classifier(few, **options).origin.history

    history, untouched = train("crop"), (few.table.split != "test").sum()
    steps = [given for given in fed if len(given) == 2]
    assert len(steps) == 3  # the ridge regression that starts the maps, and a step in each epoch
    assert all(torch.equal(rows < untouched, masks.flatten(1).any(1).bool()) for rows, masks in steps)
    assert train("crop") == history and not fed
    assert train("blur") != history


def test_a_cross_validation_with_no_site_is_tried_on_tone_and_colour(cohort):
    few = replace(cohort.keep(cohort.table.index.to_series() % 24 < 4, ""), attributes=())
    folds = ms.cross_validate(few, folds=2, epochs=1, augment_with="look", **SMALL)
    assert folds.tables["cured"].edit.tolist() == ["darker", "lighter", "warmer", "cooler"]
    assert "Did the edits help?" in repr(folds)
    with pytest.raises(ms.InputError, match="`before` without it"):
        ms.evaluate_classifier(folds.model, few, before=folds.model)


@pytest.mark.parametrize("call", [ms.train_classifier, ms.cross_validate])
def test_a_misspelt_edit_is_refused(cohort, call):
    with pytest.raises(ms.InputError, match="Did you mean 'ruler'"):
        call(cohort, augment_with="rular", **SMALL)
