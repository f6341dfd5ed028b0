"""The loaders, on their publishers' real files."""

import shutil

import pandas as pd
import pytest
from PIL import Image

import medmicn_short as ms


@pytest.mark.parametrize(
    ("name", "folder", "test_images", "positive", "concepts"),
    [
        ("covid_ct", "covid_ct", 203, "COVID", 0),
        ("chest_xray", "chest_xray_pneumonia", 624, "PNEUMONIA", 0),
        ("wbcatt", "wbcatt", 3099, "Neutrophil", 24),
    ],
)
def test_the_official_test_split(shared, name, folder, test_images, positive, concepts):
    cohort = ms.load_cohort(name, shared / "data" / folder)
    assert (cohort.table.split == "test").sum() == test_images
    assert (cohort.classes[-1], len(cohort.concepts)) == (positive, concepts)
    assert cohort.table.groupby("patient").split.nunique().max() == 1


def test_no_patient_with_a_box_is_trained_on(shared):
    cohort = ms.load_cohort("nih", shared / "data/nih", "effusion", boxes=shared / "data/nih_boxes")
    boxed = cohort.table[cohort.table.image.map(lambda path: "effusion" in cohort.masks(path))]
    assert len(boxed) == 153
    assert set(cohort.table.split[cohort.table.patient.isin(boxed.patient)]) == {"test"}


def made_up_images(folder, names):
    for extra, name in enumerate(names):
        Image.new("RGB", (8, 8 + extra)).save(folder / name)


@pytest.mark.parametrize("name", ["ddi_metadata.csv", "ddi_metadata_other_header.csv"])
def test_ddi_under_either_header(shared, tmp_path, name):
    names = pd.read_csv(shutil.copy(shared / "inputs/tables" / name, tmp_path)).DDI_file
    made_up_images(tmp_path, names)
    table = ms.load_cohort("ddi", tmp_path).table
    assert (len(table), (table.label == "malignant").sum()) == (len(names), 1)

    shutil.copy(shared / "inputs/tables/skincon_annotations.csv", tmp_path)
    cohort = ms.load_cohort("ddi", tmp_path)
    assert len(cohort.concepts) == 48 and set(names) - set(cohort.names()) == {names[2]}


def test_part_of_fitzpatrick17k(shared, tmp_path):
    rows = pd.read_csv(shutil.copy(shared / "data/fitzpatrick17k/fitzpatrick17k.csv", tmp_path))[:200]
    made_up_images(tmp_path, rows.md5hash + ".jpg")
    cohort = ms.load_cohort("fitzpatrick17k", tmp_path)
    assert (cohort.table.label == "malignant").tolist() == (rows.three_partition_label == "malignant").tolist()
    assert cohort.table.skin_tone.isna().sum() == (rows.fitzpatrick_scale == -1).sum() > 0
    assert "16,377 of the 16,577" in cohort.notes[0]
