"""The site's builder, short of running Quarto."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def build_site(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "tools")
    return importlib.import_module("build_site")


def test_only_links_that_lead_nowhere_are_dead(build_site, tmp_path):
    (tmp_path / "manual").mkdir()
    (tmp_path / "index.html").write_text('<h1 id="start">Start</h1>')
    links = ["../", "../#start", "../index.html", "../#end", "./", "gone.html"]
    (tmp_path / "manual/page.html").write_text("".join(f'<a href="{link}">link</a>' for link in links))
    assert [line.split(": ")[1] for line in build_site.dead_links(tmp_path)] == ["../#end", "./", "gone.html"]


def test_an_example_does_not_link_to_its_temporary_page(build_site, tmp_path):
    source = Path("nbs/api/jobs.ipynb")
    link = r"href=\"results/report.html"
    assert link in (build_site.ROOT / source).read_text("utf-8")
    build_site.stage_page(source, tmp_path)
    assert link not in (tmp_path / source).read_text("utf-8")
