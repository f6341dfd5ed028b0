"""Files that break tools of this kind."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import medmicn_short as ms

SAME_PICTURE = [
    *("grey16.png", "grey12_in_16.png", "rgba.png", "grey_alpha.png", "palette.png", "jpeg_named.png"),
    *("exif_rotated.jpg", "monochrome1.dcm", "monochrome2.dcm"),
]


def made_up_images(folder, names):
    for shade, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade).save(folder / name)


@pytest.mark.parametrize("name", SAME_PICTURE)
def test_the_same_picture(shared, name):
    reference = ms.read_image(shared / "inputs/images/reference.png")
    assert (ms.read_image(shared / "inputs/images" / name) - reference).abs().mean() < 0.03


@pytest.mark.parametrize("name", ["dead_link.jpg", "truncated.png"])
def test_a_damaged_image_is_named(shared, name):
    with pytest.raises(ms.InputError, match=name):
        ms.read_image(shared / "inputs/images" / name)


def test_kaggle_ages(shared, tmp_path):
    table = shutil.copy(shared / "inputs/tables/nih_kaggle_labels.csv", tmp_path)
    made_up_images(tmp_path, pd.read_csv(table)["Image Index"])
    cohort = ms.load_cohort("nih", tmp_path, "abnormal")
    np.testing.assert_array_equal(cohort.table.age, [58, 1.5, np.nan, np.nan])
    assert cohort.table[list(cohort.concepts)].iloc[0].sum() == 3
    assert sum(" age" in note for note in cohort.notes) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [("uncertain_labels.csv", "-1.*blank.*drop, negative or positive"), ("patient_in_two_splits.csv", "Patient 'a'")],
)
def test_tables_that_are_refused(shared, name, message):
    with pytest.raises(ms.InputError, match=message):
        ms.Cohort.from_table(shared / "inputs/tables" / name, label="effusion")


def test_only_the_deleted_image_is_missing(shared):
    with pytest.raises(ms.InputError, match="deleted.png' is missing") as refusal:
        ms.Cohort.from_table(shared / "inputs/tables/names_differ_from_disk.csv", label="effusion")
    assert str(refusal.value).count("row ") == 1
