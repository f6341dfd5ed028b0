"""What `medmicn-short run` and plain papermill say after a mistake. `test_short_sweep.py` has a run that ends well."""

import json
import subprocess
import sys

import papermill
import pytest
from conftest import ROOT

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
    "run short_sweep --atribute sex": "Did you mean 'attribute'",
    "run short_sweep --min-auc 80": "min_auc = '80'",
    "run train_micn --n-scales 3": "Unknown parameter 'n_scales'",
    "scan labels.csv --task diagnosis --uncertain dorp": "Did you mean 'drop'",
    "audit phantom --cross-fit=perhaps": "cross_fit = 'perhaps'",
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


def test_a_prediction_imports_nothing_that_draws_or_tests(tmp_path):
    code = "import sys; from medmicn_short.api.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    model, image = (ROOT / "tests/stored" / name for name in ("model_8_discovered", "phantom_0.png"))
    printed = subprocess.check_output([sys.executable, "-c", code, "predict", model, image], cwd=tmp_path, text=True)
    assert "1 image was scored" in printed
    assert not {"matplotlib", "seaborn", "sklearn", "scipy.stats"} & {*printed.split()}


def test_plain_papermill_fails_on_a_misspelt_name_with_the_message_alone(tmp_path):
    report = ROOT / "nbs/short_sweep.ipynb"
    with pytest.raises(papermill.PapermillExecutionError) as failure:  # which makes the command exit with 1
        papermill.execute_notebook(report, tmp_path / "out.ipynb", {"atribute": "sex"}, cwd=tmp_path)
    (shown,) = failure.value.traceback
    assert shown.endswith("Unknown parameter 'atribute'. Did you mean 'attribute'?")
