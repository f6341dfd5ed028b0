"""What cannot work is refused before any image is decoded, with the choices or the remedy."""

import pandas as pd
import pytest

import medmicn_short as ms
from medmicn_short.api.jobs import ShortSweep


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"task": "efusion"}, "Choose from: effusion, atelectasis, abnormal"),
        ({"attribute": "weight"}, "Choose from: age, sex"),
        ({"dataset": "nih", "data_dir": "nowhere"}, "does not exist.*data_dir"),
        ({"dataset": "nih"}, "No folder is set"),
        ({"resample": "skewed", "patients": 40}, "Choose from: none, biased, balanced"),
        ({"backbone": "resnet19", "patients": 40}, "Try resnet"),
        ({"n_seeds": "many"}, "n_seeds"),
    ],
)
def test_bad_parameters(parameters, message, tmp_path):
    with pytest.raises(ms.InputError, match=message):
        ShortSweep.from_notebook(parameters).run()
    assert not (tmp_path / "cache/features").exists()


def test_one_class(tmp_path):
    names = [f"{index}.png" for index in range(12)]
    for name in names:
        (tmp_path / name).touch()
    pd.DataFrame({"image": names, "patient": names, "age": range(12), "dx": "no"}).to_csv("labels.csv", index=False)
    with pytest.raises(ms.InputError, match="same label.*Choose another task"):
        ShortSweep(table="labels.csv", task="dx").run()
