"""The explorer in a real JupyterLab, driven by headless Chromium."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

STORED = Path(__file__).parent / "stored"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook in `tmp_path`, on a server of its own."""
    folders = ["JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR"]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--LabApp.news_url=None"]
    options.append("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate")
    options.append("--LabApp.extension_manager=readonly")
    environment = os.environ | dict.fromkeys(folders, str(tmp_path / "jupyter"))
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment) as server:
        try:
            while not any((tmp_path / "jupyter").glob("jpserver-*-open.html")):
                assert server.poll() is None
                time.sleep(0.2)
            about = json.loads(next((tmp_path / "jupyter").glob("jpserver-*.json")).read_text())
            yield lambda name: f"{about['url']}lab/tree/{name}?token={about['token']}"
        finally:
            server.terminate()


@pytest.fixture
def page():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    root = hasattr(os, "geteuid") and os.geteuid() == 0  # where Chromium will not start in its sandbox
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet, chromium_sandbox=not root)
        expect.set_options(timeout=120_000)
        yield browser.new_page(viewport={"width": 1400, "height": 1100})


def test_flipping_a_concept_changes_the_card(lab, page, tmp_path):
    model, images = str(STORED / "model_1_rulebook_head"), sorted(map(str, STORED.glob("*.png")))
    cell = nbformat.v4.new_code_cell(f"import medmicn_short as ms\nms.explore(ms.load_model({model!r}), {images!r})")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=kernel), tmp_path / "explore.ipynb")

    page.goto(lab("explore.ipynb"))
    expect(page.get_by_text("(ipykernel) | Idle")).to_be_visible()
    prompt = page.locator(".jp-Notebook .jp-InputPrompt").first
    for _ in range(30):  # JupyterLab drops a click that comes before the kernel is connected
        if prompt.inner_text().strip("[ ]:\xa0"):
            break
        prompt.click()
        page.locator("jp-button[data-command='notebook:run-cell-and-select-next']").click()
        page.wait_for_timeout(2000)
    caption = page.locator(".widget-html em")
    expect(caption).to_contain_text("Predicted: no effusion")

    page.get_by_label("blunted costophrenic angle").click()
    expect(caption).to_contain_text("Predicted: effusion")
    expect(caption).not_to_contain_text("NOT blunted")
    page.screenshot(path=tmp_path / "explorer.png")
    page.get_by_role("button", name="Undo the flips").click()
    expect(caption).to_contain_text("Predicted: no effusion")
