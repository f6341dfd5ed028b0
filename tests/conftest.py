"""What the tests share: the real data, where it is at hand, and a way to run a report."""

import hashlib
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import papermill
import pytest

from medmicn_short.data.download import DOWNLOADS, Remote

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and awkward inputs beside the repository."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture
def run_report(tmp_path):
    """Run a report through papermill in an empty folder; give its summary. Its files are in `tmp_path / "out"`."""

    def run(name, **parameters):
        values = {key: str(value) if isinstance(value, Path) else value for key, value in parameters.items()}
        notebook = ROOT / "nbs" / f"{name}.ipynb"
        papermill.execute_notebook(
            notebook, tmp_path / "out.ipynb", {"out_dir": "out"} | values, cwd=tmp_path, progress_bar=False
        )
        return json.loads((tmp_path / "out" / "summary.json").read_text(), parse_constant=pytest.fail)

    return run


@pytest.fixture
def server(tmp_path):
    """A web server on 127.0.0.1: its `url`, and the `folder` that it serves."""
    (folder := tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{http.server_port}", folder=folder)
        http.shutdown()


def serve_as(name, files, server, monkeypatch):
    """Make `files` the download of a data set. Those after the first are its parts."""
    remotes = []
    for part, (file, content) in enumerate(files.items()):
        (server.folder / file).write_bytes(content)
        remotes.append(Remote(file, f"{server.url}/{file}", hashlib.sha256(content).hexdigest(), part or None))
    monkeypatch.setitem(DOWNLOADS, name, remotes)
