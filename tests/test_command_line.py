"""What `medmicn-short run` and plain papermill say, when all is well and after a mistake."""

import json
import subprocess
import sys

import papermill
import pytest
from conftest import ROOT

from medmicn_short.api.cli import main

MISTAKES = {
    "run short_swep out.ipynb": "invalid choice",
    "run short_sweep out.ipynb -p atribute sex": "Did you mean 'attribute'",
    "run short_sweep out.ipynb -p n_seeds many": "n_seeds = 'many'",
    "run short_sweep out.ipynb -p n_scales 1": "n_scales = '1'",
    "run short_sweep out.ipynb -p depth ful": "Did you mean 'full'",
    "run short_sweep out.ipynb -p device gpu": "Choose from: auto, cpu",
    "run short_sweep out.ipynb -p epochs 3": "is for depth stage or full",
    "run short_sweep out.ipynb -p task efusion": "Did you mean 'effusion'",
    "run short_sweep out.ipynb -p attribute weight": "Choose from: age, sex",
    "run short_sweep out.ipynb -p dataset nih -p data_dir nowhere": "does not exist",
    "run short_sweep out.ipynb -p table lables.csv": "no table at lables.csv",
    "run short_sweep out.ipynb -p checkpoint best.pt": "no checkpoint at best.pt",
    "run short_sweep out.ipynb -p table labels.csv -p task diagnoses": "Did you mean 'diagnosis'",
    "run short_sweep out.html": "must end in .ipynb",
    "run train_micn out.ipynb -p head rulebok": "Did you mean 'rulebook'",
    "run train_micn out.ipynb -p table labels.csv -p task diagnosis -p concepts ulcer": "Unknown column",
    "run label_concepts out.ipynb -p examples marks.csv": "no examples at marks.csv",
    "run fairness_report out.ipynb -p table labels.csv -p task diagnosis -p attributes age": "'score'",
    "audit phantom -p n_seed 2": "Did you mean 'n_seeds'",
    "audit lables.csv": "no table at lables.csv",
}

TRY_EACH = """
import contextlib, io, json, sys
from medmicn_short.api.cli import main

def refusal(command):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            main(command.split())
        except SystemExit as stop:
            return stop.code, said.getvalue()

started = []
sys.addaudithook(lambda event, about: started.append(str(about)) if event == "subprocess.Popen" else None)
print(json.dumps([[refusal(command) for command in sys.argv[1:]], started, list(sys.modules)]))
"""


def test_a_mistake_is_refused_with_no_kernel_and_no_torch(tmp_path):
    (tmp_path / "labels.csv").write_text("image,diagnosis,age\na.png,1,40\n")
    printed = subprocess.check_output([sys.executable, "-c", TRY_EACH, *MISTAKES], cwd=tmp_path)
    refusals, started, imported = json.loads(printed)
    for (command, expected), (status, message) in zip(MISTAKES.items(), refusals, strict=True):
        assert status == 2 and expected in message and "Traceback" not in message, (command, message)
    assert not [command for command in started if "kernel" in command]
    assert not {"torch", "sklearn", "matplotlib", "papermill", "jupyter_client"} & {*imported}


@pytest.mark.usefixtures("brief_sweeps", "blank_figures")
def test_a_run_ends_with_its_verdict_and_its_page(run_cells, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(papermill, "execute_notebook", lambda path, _, given, **more: run_cells(path.stem, **given))
    small = "-p patients 150 -p image_size 32 -p n_scales 3 -p n_seeds 1 -p cross_fit false -p out_dir out"
    assert main(f"run short_sweep out.ipynb {small} --html".split()) == 0
    notice, headline, verdict, _, page = capsys.readouterr().out.splitlines()[-5:]
    assert notice.startswith("Synthetic data") and "age" in headline.lower()
    assert verdict == f"Verdict: {json.loads((tmp_path / 'out/summary.json').read_text())['verdict']}"
    assert page == "The page is out.html" and (tmp_path / "out.html").exists()


def test_plain_papermill_fails_on_a_misspelt_name_with_the_message_alone(tmp_path):
    released = ROOT / "tests/released/short_sweep.ipynb"
    with pytest.raises(papermill.PapermillExecutionError) as failure:  # which makes the command exit with 1
        papermill.execute_notebook(released, tmp_path / "out.ipynb", {"atribute": "sex"}, cwd=tmp_path)
    (shown,) = failure.value.traceback
    assert shown.endswith("Unknown parameter 'atribute'. Did you mean 'attribute'?")
