"""Downloads, from a server on 127.0.0.1."""

import io
import zipfile

import pytest
from conftest import serve_as, tar_of

import medmicn_short as ms
from medmicn_short.api.cli import main


@pytest.fixture
def nih(server, monkeypatch, tmp_path):
    """Two parts of a made-up NIH on the server, and the command that fetches them."""
    rows = [f"{n}.png,{['Effusion', 'No Finding'][n % 2]},{n},{40 + n},F,PA" for n in range(20)]
    header = "Image Index,Finding Labels,Patient ID,Patient Age,Patient Sex,View Position"
    files = {"Data_Entry_2017_v2020.csv": "\n".join([header, *rows]).encode()}
    for part in (1, 2):
        files[f"images_00{part}.tar.gz"] = tar_of(
            {f"images/{n}.png": bytes([n]) for n in range(10 * part - 10, 10 * part)}
        )
    serve_as("nih", files, server, monkeypatch)
    return ["fetch", "nih", "--to", str(tmp_path / "nih")]


def test_parts_are_added_and_finished_ones_kept(nih, server, tmp_path):
    assert main([*nih, "--parts", "1"]) == 0 and len(ms.load_cohort("nih", tmp_path / "nih")) == 10
    (server.folder / "images_001.tar.gz").unlink()
    assert main([*nih, "--mirror", server.url]) == 0 and len(ms.load_cohort("nih", tmp_path / "nih")) == 20


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(path.read_bytes()[:-9]), lambda path: path.unlink()])
def test_a_damaged_or_missing_part_leaves_nothing_behind(nih, server, tmp_path, capsys, damage):
    damage(server.folder / "images_002.tar.gz")
    with pytest.raises(SystemExit):
        main(nih)
    assert "images_002.tar.gz could not be fetched" in capsys.readouterr().err
    assert sorted(path.name for path in (tmp_path / "nih").iterdir()) == ["Data_Entry_2017_v2020.csv", "images_001"]


def test_nothing_is_unpacked_outside_the_folder(server, monkeypatch, tmp_path):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("../../../escaped.txt", "x")
    files = {"a.zip": packed.getvalue(), "b.tar.gz": tar_of({"../../../escaped.txt": b"x"})}
    serve_as("wbcatt", files, server, monkeypatch)
    with pytest.raises(SystemExit):
        main(["fetch", "wbcatt", "--to", str(tmp_path / "data")])
    assert list(tmp_path.rglob("escaped.txt")) == [tmp_path / "data/a/escaped.txt"]
