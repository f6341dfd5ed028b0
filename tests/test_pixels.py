"""A pixel's brightness does not depend on the rest of its image, from the file to the saved model."""

import numpy as np
import pydicom
import pytest
import tifffile
import torch
from PIL import Image

import medmicn_short as ms
from medmicn_short.data.pixels import PixelScaling, choose_scaling
from medmicn_short.models.backbones import Backbone, describe_backbone
from medmicn_short.training.features import extract_features

RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32)


def dicom(path, values, bits, **tags):
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    data.set_pixel_data(values, "MONOCHROME2", bits)
    data.update(tags)
    data.save_as(path, enforce_file_format=True)


WRITERS = {  # the type of the values, and a way to save them
    "png": ("uint16", lambda path, values: Image.fromarray(values).save(path, "PNG")),
    "colour tiff": (
        "uint16",
        lambda path, values: tifffile.imwrite(path, np.dstack([values, values // 2, values]), photometric="rgb"),
    ),
    "signed tiff": ("int16", tifffile.imwrite),
    "float tiff": ("float64", tifffile.imwrite),
    "dicom, 16 bits": ("uint16", lambda path, values: dicom(path, values, 16)),
    "dicom, 14 bits": ("uint16", lambda path, values: dicom(path, values, 14)),
    "dicom, signed": ("int16", lambda path, values: dicom(path, values, 16)),
    "dicom, rescaled": ("uint16", lambda path, values: dicom(path, values, 16, RescaleSlope=0.01, RescaleIntercept=-2)),
    "ct": ("int16", lambda path, values: dicom(path, values, 16, Modality="CT")),
    "window": ("uint16", lambda path, values: dicom(path, values, 16, WindowCenter=2000, WindowWidth=9000)),
}


@pytest.mark.filterwarnings("ignore:An image")
@pytest.mark.parametrize("kind", WRITERS)
def test_bright_pixels_change_no_other_pixel(kind, tmp_path):
    (dtype, write), paths = WRITERS[kind], [tmp_path / name for name in ("plain", "marker", "metal")]
    for path, corner in zip(paths, [[5, 6], [16000, 16000], [15000, 16000]], strict=True):
        values = (1000 * RAMP).astype(dtype)
        values[0, :2] = corner
        write(path, values)
    scaling, notes = choose_scaling(paths)
    plain, *bright = (ms.read_image(path, scaling=scaling)[:, 1:] for path in paths)
    assert notes and plain.std() > 0.01 and all(torch.equal(plain, image) for image in bright)
    assert torch.equal(*(ms.read_image(path)[:, 1:] for path in paths[:2])), "nor does a marker outside a cohort"


@pytest.mark.filterwarnings("ignore:An image")
@pytest.mark.parametrize("case", ["empty_rescale", "no_preamble", "pixel_padding", "voi_lut_8_bit"])
def test_awkward_dicom_files_are_ramps(case, shared):
    row = ms.read_image(shared / "inputs/cases" / case / "scan.dcm")[0, 16, ::4]
    np.testing.assert_allclose(row, np.arange(0, 32, 4) / 31, atol=0.01)


def test_a_model_keeps_the_depth_of_its_cohort(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path))
    for number in range(12):
        (folder := tmp_path / "scans" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((RAMP * (900 + 200 * number)).astype("uint16")).save(folder / f"{number}.png")
    cohort, backbone = ms.Cohort.from_table(tmp_path / "scans"), Backbone(describe_backbone("resnet18", 32, 1), False)
    trained = ms.train_classifier(cohort, "blackbox", depth="head", backbone=backbone, epochs=1)
    trained.save(tmp_path / "model")
    model, dark = ms.load_model(tmp_path / "model"), str(tmp_path / "scans/0/0.png")
    assert model.scaling == cohort.scaling == PixelScaling(bit_depth=12)
    assert model.explain(dark).image.max() == pytest.approx(900 / 4095)

    other = ms.load_model(tmp_path / "model", bit_depth=10)
    assert not model.predict(dark).equals(other.predict(dark))
    assert not torch.equal(*(extract_features([dark], one.network.backbone) for one in (model, other))), "the cache"
