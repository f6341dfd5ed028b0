"""What the tests share: the real data, where it is at hand, ways to run a report, a browser, and servers on 127.0.0.1.

A new kernel or process spends seconds on importing torch. So each report runs once through papermill, and other tests
run its cells in their own process. For the same reason the package is imported inside the fixtures: the process that
deals the tests out to xdist's workers reads this file too.
"""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import nbformat
import papermill
import pytest
from playwright.sync_api import expect, sync_playwright

pytest_plugins = ["runs"]
ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session", autouse=True)
def own_key(tmp_path_factory):
    """The key of the patients' hashes is not the developer's. All of xdist's processes share one."""
    os.environ.setdefault("MEDMICN_KEY_FILE", str(tmp_path_factory.getbasetemp().parent / "key"))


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
def run_cells(tmp_path, monkeypatch):
    """As `run_report`, in this process."""
    monkeypatch.chdir(tmp_path)

    def run(name, folder=ROOT / "nbs", **parameters):
        notebook = nbformat.read(folder / f"{name}.ipynb", 4)
        names = {"__name__": "__main__"}
        for cell in [cell for cell in notebook.cells if cell.cell_type == "code"]:
            exec(cell.source, names)
            if "parameters" in cell.metadata.get("tags", []):
                names |= {"out_dir": "out"} | parameters
        return json.loads((tmp_path / "out" / "summary.json").read_text(), parse_constant=pytest.fail)

    return run


@pytest.fixture
def brief_sweeps(monkeypatch):
    """A few training steps and bootstrap draws, for tests that do not depend on what a sweep learns."""
    from medmicn_short.short import sweep
    from medmicn_short.training import batched

    monkeypatch.setattr(sweep, "DRAWS", 20)
    config = sweep.SweepConfig(steps=15)
    monkeypatch.setattr(sweep, "SweepConfig", lambda: config)
    monkeypatch.setattr(batched, "CONCEPT_SWEEP_CONFIG", replace(batched.CONCEPT_SWEEP_CONFIG, steps=30))


@pytest.fixture
def few_patterns(monkeypatch):
    """A scan keeps only its most clumped patterns, since each costs a test."""
    from medmicn_short.scan import patterns

    monkeypatch.setattr(patterns, "QUOTAS", dict.fromkeys(patterns.QUOTAS, 3))


@pytest.fixture(autouse=True)
def phone_figures_only_for_a_browser(request, monkeypatch):
    """A page holds each wide figure twice. Only the tests whose page a browser opens need the form for a phone."""
    from medmicn_short.report.page import Plot

    if not any(name == "browser" or name.endswith("_run") for name in request.fixturenames):
        render = Plot.render
        monkeypatch.setattr(Plot, "render", lambda self, kind: b"" if kind == "phone" else render(self, kind))


@pytest.fixture
def blank_figures(monkeypatch):
    """Figures are still built, but not turned into PNG and SVG. For tests whose figures another test renders."""
    monkeypatch.setattr("medmicn_short.report.page.Plot.render", lambda plot, kind: plot.figure and b"")


@pytest.fixture
def honest_steps(monkeypatch):
    """Afterwards, checks that the test's one report took every step that it announced, and filled each bar once."""
    from medmicn_short.core import progress

    done, shares, reach, end_step = [], {}, progress._Step.reach, progress._Run.end_step

    def record(step, share):
        shares.setdefault(step.title, []).append(round(share, 9))
        reach(step, share)

    def record_end(run, ending):
        if run.keep and run.step and ending == "done":
            done.append((run.step.title, run.titles))
        end_step(run, ending)

    monkeypatch.setattr(progress._Run, "end_step", record_end)
    monkeypatch.setattr(progress._Step, "reach", record)
    yield
    assert [title for title, _ in done] == done[0][1]
    long = [title for title, _ in done if title.startswith(("Training", "Fitting", "Writing"))]
    assert {*long} <= {*shares}
    for title, seen in shares.items():
        assert seen == sorted(seen) and (seen[0], seen[-1]) == (0, 1), title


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
    from medmicn_short.data.datasets import DOWNLOADS, Remote

    remotes = []
    for part, (file, content) in enumerate(files.items()):
        (server.folder / file).write_bytes(content)
        remotes.append(Remote(file, f"{server.url}/{file}", hashlib.sha256(content).hexdigest(), part or None))
    monkeypatch.setitem(DOWNLOADS, name, remotes)


def tar_of(members):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def says(content, **more):
    return 200, {"choices": [{"finish_reason": "stop", "message": {"role": "assistant", "content": content, **more}}]}


GOOD = says(json.dumps({"findings": ["basal haze", "nodule"]}))


class Mock(BaseHTTPRequestHandler):
    """Gives the server's `replies` in turn, and then the last one for ever."""

    def do_POST(self):
        requests, replies = self.server.requests, self.server.replies
        requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.authorization = self.headers["Authorization"]
        status, body = replies[min(len(requests), len(replies)) - 1]
        if status is None:  # says nothing until the client hangs up
            self.rfile.read()
            return
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())


@pytest.fixture
def mock():
    """A language model's server."""
    with HTTPServer(("127.0.0.1", 0), Mock) as server:
        server.requests, server.replies, server.url = [], [GOOD], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium. Playwright holds this thread's event loop, which Dask needs too, so it lasts one module."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    root = hasattr(os, "geteuid") and os.geteuid() == 0  # where Chromium will not start in its sandbox
    with sync_playwright() as playwright:
        expect.set_options(timeout=120_000)
        yield playwright.chromium.launch(executable_path=program, args=quiet, chromium_sandbox=not root)


@pytest.fixture(scope="session")
def lab_server(tmp_path_factory):
    """A JupyterLab on 127.0.0.1: its `url`, its `token`, and the `folder` that it serves."""
    folder, state = tmp_path_factory.mktemp("lab"), tmp_path_factory.mktemp("jupyter")
    folders = ["JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR"]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--LabApp.news_url=None"]
    options.append("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate")
    options.append("--LabApp.extension_manager=readonly")
    (settings := state / "@jupyterlab/apputils-extension").mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')  # its question hides a corner
    environment = os.environ | dict.fromkeys(folders, str(state))
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=environment) as process:
        try:
            while not any(state.glob("jpserver-*-open.html")):
                assert process.poll() is None
                time.sleep(0.2)
            about = json.loads(next(state.glob("jpserver-*.json")).read_text())
            yield SimpleNamespace(url=about["url"], token=about["token"], folder=folder)
        finally:
            process.terminate()


class Lab:
    """A JupyterLab window of 1280 x 800, as `page`. Its notebooks and their kernels are in `folder`."""

    def __init__(self, server, page):
        self.server, self.page, self.folder = server, page, server.folder

    def open(self, name, cells):
        """Write a notebook of `cells`, which are nbformat's or code, and open it alone with a new kernel."""
        cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.folder / name)
        self.show(name)

    def show(self, name):
        """Open a notebook that is already in `folder`."""
        self.page.goto(f"{self.server.url}lab/tree/{name}?reset&token={self.server.token}")
        expect(self.page.get_by_text("(ipykernel) | Idle")).to_be_visible()

    def run_cell(self, number):
        """Start the cell at this position, from 0. It may still be running on return."""
        prompt = self.page.locator(f".jp-Notebook .jp-Cell[data-windowed-list-index='{number}'] .jp-InputPrompt")
        before = prompt.inner_text()
        for _ in range(30):  # JupyterLab drops a click that comes before the kernel is connected
            prompt.click()
            self.page.locator("jp-button[data-command='notebook:run-cell-and-select-next']").click()
            self.page.wait_for_timeout(500)
            if prompt.inner_text() != before:
                return
        pytest.fail(f"cell {number} did not start")

    def stop_kernels(self):
        """End every kernel."""
        address, headers = f"{self.server.url}api/sessions", {"Authorization": f"token {self.server.token}"}
        for session in self.page.request.get(address, headers=headers).json():
            self.page.request.delete(f"{address}/{session['id']}", headers=headers)


@pytest.fixture
def lab(browser, lab_server):
    """A `Lab` on the session's server."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        yield (window := Lab(lab_server, context.new_page()))
        window.stop_kernels()
