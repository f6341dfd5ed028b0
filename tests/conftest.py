"""What the tests share: the real data, where it is at hand, and a way to run a report."""

import json
from pathlib import Path

import papermill
import pytest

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
