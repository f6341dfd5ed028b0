"""Downloads, from a server on 127.0.0.1."""

import hashlib
import io
import random
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from conftest import serve_as, tar_of

import medmicn_short as ms
from medmicn_short.api.cli import main
from medmicn_short.data import datasets as download

CONTENT = random.Random(0).randbytes(5500)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))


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


class Flaky(BaseHTTPRequestHandler):
    """Is busy at first, and then hangs up after every 1,000 bytes. Its first `server.whole` replies ignore `Range`."""

    def do_GET(self):
        asked = self.server.asked
        asked.append(int(self.headers.get("Range", "bytes=0-")[6:-1]))
        start = asked[-1] * (len(asked) > self.server.whole)
        if len(asked) == 1 or start >= self.server.down_at:
            return self.send_error(503)
        if start >= len(CONTENT):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(CONTENT) - start)
        self.end_headers()
        return self.wfile.write(CONTENT[start : start + 1000])


@pytest.fixture
def flaky(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Flaky) as http:
        http.asked, http.whole, http.down_at = [], 0, 10**6
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        remote = download.Remote("a.csv", f"http://127.0.0.1:{http.server_port}/a", hashlib.sha256(CONTENT).hexdigest())
        monkeypatch.setitem(download.DOWNLOADS, "wbcatt", [remote])
        monkeypatch.setattr(download, "RETRIES", 3)
        yield http
        http.shutdown()


def fetched(folder):
    return [path.read_bytes() for path in download.fetch("wbcatt", folder).iterdir()]


def test_a_download_goes_on_where_it_stopped(flaky, tmp_path):
    flaky.down_at = 2000
    with pytest.raises(ms.InputError, match="503.*goes on where it stopped"):
        fetched(tmp_path)
    flaky.down_at = 10**6
    assert fetched(tmp_path) == [CONTENT]
    assert flaky.asked == [0, 0, 1000, 2000, 2000, 2000, 2000, 3000, 4000, 5000]


def test_a_server_may_ignore_the_range(flaky, tmp_path):
    flaky.whole = 3
    assert fetched(tmp_path) == [CONTENT]


@pytest.mark.parametrize("kept", [b"damaged", CONTENT, CONTENT * 2], ids=["damaged", "whole", "too long"])
def test_what_was_kept_is_checked(flaky, tmp_path, kept):
    (tmp_path / ".a.csv.partial").write_bytes(kept)
    assert fetched(tmp_path) == [CONTENT]
