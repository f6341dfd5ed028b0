"""A new user's files and machine."""

import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from PIL import Image
from pydicom.data import get_testdata_file

import medmicn_short as ms
from medmicn_short.api.cli import main
from medmicn_short.training.features import cached_rows


def test_a_folder_of_dicoms_gives_a_shareable_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table, data = ms.load_cohort("phantom", patients=120).table, pydicom.dcmread(get_testdata_file("MR_small.dcm"))
    data.WindowCenter, data.WindowWidth, data.PatientName = 128, 256, "Secret^Name"
    for row in table.itertuples():
        data.update({"PatientAge": f"{row.age:03.0f}Y", "PatientSex": row.sex, "PatientID": f"Secret{row.patient}"})
        data.PixelData = np.asarray(Image.open(row.image).resize((64, 64)), "int16").tobytes()
        (folder := tmp_path / "scans" / ["Normal", "$wet$ <b>"][int(row.label)]).mkdir(parents=True, exist_ok=True)
        data.save_as(folder / f"folio{row.Index}.dcm")
    data.save_as(folder.with_name("Normal" if row.label == "1" else "$wet$ <b>") / "folio_again.dcm")

    options = "-p table scans -p from_header age,sex,patient -p attributes age,sex -p head blackbox -p depth head"
    small = "-p image_size 32 -p epochs 1 --html --shareable"
    assert main(["run", "train_micn", "out.ipynb", *options.split(), *small.split()]) == 0
    page, results = (tmp_path / "out.html").read_text(), tmp_path / "results/train_micn"
    for words in [
        "Checked before training",
        "2 images are identical",
        "images are left out",
        "sex: F",
        "$wet$ &lt;b&gt;",
    ]:
        assert words in page
    assert not any(
        word in text
        for word in ["folio", "Secret"]
        for text in map(words_of, [page, (tmp_path / "out.ipynb").read_text()])
    )
    assert "<script" not in page and "://" not in words_of(page) and not list(results.glob("figures/card*"))
    predictions = (results / "predictions.csv").read_text()
    assert "Secret" not in predictions and pd.read_csv(results / "predictions.csv").patient.nunique() == 120


def words_of(text):
    """`text` without its embedded pictures, in which any letters can turn up."""
    return " ".join(word for word in text.split() if len(word) < 1000)


def test_missing_and_unreadable_files_are_named_at_once(tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "good.png")
    (tmp_path / "broken.png").write_text("not found")
    table = pd.DataFrame({"image": ["good.png", "gone.png", "broken.png"], "label": [0, 1, 1]})
    with pytest.raises(ms.InputError, match="gone.png' is missing.*broken.png cannot be read"):
        ms.Cohort.from_table(table, root=tmp_path)


def test_the_command_is_installed():
    assert "audit" in subprocess.check_output([Path(sys.executable).with_name("medmicn-short"), "--help"], text=True)


def test_importing_and_help_load_nothing_heavy():
    code = "import sys, medmicn_short.api.cli as cli; cli._parser(); print({'torch', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.fixture
def through_cache(tmp_path):
    """A function that reads 40 numbered files through one cache, in shards of a given size."""
    paths = [str(tmp_path / str(number)) for number in range(40)]
    for number, path in enumerate(paths):
        np.savetxt(path, [number])

    def compute(names):
        return torch.tensor([np.loadtxt(name).item() for name in names])[:, None].expand(-1, 500)

    return lambda shard: cached_rows(paths, tmp_path / "cache", 500, compute, shard, "")[:, -1].tolist()


def test_runs_can_share_a_cache(through_cache):
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(through_cache, [1, 2, 3, 5]), through_cache(4)] == [list(range(40))] * 5


def test_a_full_disk_leaves_the_cache_whole(through_cache, tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        with pytest.raises(ms.InputError, match="could not be written"):
            through_cache(20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list((tmp_path / "cache").iterdir()) and through_cache(20) == list(range(40))
