"""What a scan measures, on real images and awkward files."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance

import medmicn_short as ms
from medmicn_short.data.extra_tables import with_test_table
from medmicn_short.models.backbones import Backbone, describe_backbone
from medmicn_short.scan.candidates import gather_candidates
from medmicn_short.scan.checks import cheating_baselines, find_duplicates


def gather(cohort):
    return gather_candidates(cohort, Backbone(describe_backbone("resnet18", 32, scaling=cohort.scaling)))


def test_covid_ct_has_two_contradictory_duplicates_and_can_be_cheated_on(shared):
    cohort = ms.load_cohort("covid_ct", shared / "data/covid_ct")
    found = find_duplicates(cohort, candidates := gather(cohort)).query("labels_differ")
    assert [(cohort.written[row.image], cohort.written[row.other_image]) for row in found.itertuples()] == [
        ("kjr-21-e24-p5-29.png", "71%0.jpg"),
        ("kjr-21-e24-p5-31.png", "71%1.jpg"),
    ]
    assert found.dropped.all() and found.across_splits.all()
    assert (cheating_baselines(cohort, candidates).auc > 0.6).all()


def test_altered_copies_of_chest_x_rays_are_found_and_strangers_are_not(shared, tmp_path):
    originals = sorted((shared / "data/nih").rglob("*_000.jpg"))[:400]
    changes = [
        lambda image: image,
        lambda image: image.resize((90, 70)),
        lambda image: image.resize((300, 300)).convert("RGB"),
        lambda image: ImageEnhance.Brightness(image).enhance(1.1),
    ]
    copies = [tmp_path / f"{index}.jpg" for index in range(20)]
    for index, copy in enumerate(copies):
        changes[index % 4](Image.open(originals[index])).save(copy, quality=60)
    table = pd.DataFrame(
        {"image": originals + copies, "label": [0, 1] * 210, "split": ["train"] * 200 + ["test"] * 220}
    )
    found = find_duplicates(cohort := ms.Cohort.from_table(table), gather(cohort))
    expected = zip(cohort.table.image[:20], cohort.table.image[400:], strict=True)
    assert set(zip(found.image, found.other_image, strict=True)) == set(expected)


@pytest.mark.filterwarnings("ignore::medmicn_short.data.images.PixelWarning")
def test_every_readable_kind_of_file_is_described(shared):
    names = {path.name for path in (shared / "inputs/images").iterdir()} - {"dead_link.jpg", "truncated.png"}
    table = pd.DataFrame({"image": sorted(names), "label": np.arange(len(names)) % 2})
    candidates = gather(ms.Cohort.from_table(table, root=shared / "inputs/images"))
    values = candidates.values.set_axis(table.image)
    assert values["file format"]["jpeg_named.png"] == "JPEG"
    assert values["bit depth"][["grey16.png", "reference.png"]].tolist() == [16, 8]
    assert values["colour mode"]["monochrome1.dcm"] == "MONOCHROME1"
    assert values[[name for name, source in candidates.sources.items() if source == "image"]].notna().all(axis=None)


def test_unnamed_columns_follow_their_images_through_filters_and_a_test_table(tmp_path):
    for index, path in enumerate(ms.load_cohort("phantom", patients=40).table.image[:40]):
        shutil.copy(path, tmp_path / f"{index}.png")
    table = pd.DataFrame({"image": [f"{index}.png" for index in range(40)], "label": [0, 1] * 20})
    table["dose"] = np.arange(40) * 1.5
    table[:30].to_csv(tmp_path / "first.csv", index=False)
    table[30:].to_csv(tmp_path / "second.csv", index=False)
    cohort = with_test_table(ms.Cohort.from_table(tmp_path / "first.csv", where="dose > 5"), tmp_path / "second.csv")
    cohort = cohort.keep(cohort.table.index % 3 > 0, "")
    expected = [1.5 * int(name.removesuffix(".png")) for name in cohort.names()]
    assert gather(cohort).values.dose.tolist() == expected
