"""The command on a report's first screen runs on the user's data, and does what the report says."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import medmicn_short as ms
from medmicn_short.api import cli
from medmicn_short.api.jobs import JOBS
from medmicn_short.report.page import Command, flatten

pytestmark = pytest.mark.usefixtures("brief_sweeps", "blank_figures")
TABLE = "Dr O'Neil's $ward; 7.csv"


def next_command(report):
    (command,) = (block for block in flatten(report.sections[0].blocks) if isinstance(block, Command))
    return command.text


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Run a line as the command line reads it, but in this process, beside a table of the phantom. Give the report."""
    monkeypatch.chdir(tmp_path)
    ms.load_cohort("phantom", patients=200).table.rename(columns={"label": "my dx"}).to_csv(TABLE, index=False)
    reports = []
    monkeypatch.setattr(
        cli, "run_report", lambda name, _, given, __: reports.append(JOBS[name].from_notebook(given).run())
    )

    def run(line):
        program, *arguments = shlex.split(line)
        assert program == "medmicn-short" and cli.main(arguments) == 0
        return reports[-1]

    return run


def start(report, **options):
    given = {"table": TABLE, "task": "my dx", "where": "sex in ['F', 'M'] and age > 21", "image_size": 32} | options
    return shlex.join(
        ["medmicn-short", "run", report, "a.ipynb", *(w for k, v in given.items() for w in ("-p", k, str(v)))]
    )


def test_the_command_cures_an_inconclusive_sweep_and_a_shareable_page_hides_its_paths(shell):
    first = shell(start("short_sweep", n_scales=3, n_seeds=1, min_auc=0, out_dir="secret"))
    assert "models reach" in str(first.summary["reasons"])
    second = shell(next_command(first))
    assert "models reach" not in str(second.summary["reasons"])
    assert second.provenance["data_hash"] == first.provenance["data_hash"]
    assert json.loads(Path("secret/summary.json").read_text())["models"]["trained"] == 3
    page = first.to_html(shareable=True)
    assert "-p table YOUR_TABLE" in page and not any(word in page for word in ("Neil", "secret", "age &gt; 21"))


def test_labels_lead_to_a_classifier_and_that_to_its_audit(shell):
    labelling = shell(
        start("label_concepts", concepts="basal haze", n_examples=5, keep_flagged=True, seed=3, shareable=True)
    )
    trained = shell(next_command(labelling) + " -p depth head -p epochs 1 -p attributes sex")
    assert trained.cohort.automatic_concepts and "another split" not in str(trained.cohort.notes)
    audit = shell(next_command(trained) + " -p n_scales 3 -p n_seeds 1")
    assert audit.summary["access"] == "model" and audit.summary["attribute"]["name"] == "sex"


def test_python_calls_lead_from_reversed_scores_to_a_correction():
    rng = np.random.default_rng(0)
    label, features, patient = rng.random(1000) < 0.3, rng.normal(size=(1000, 4)), list(range(7000, 8000))
    attribute, right_way = pd.Series(50 + 12 * features[:, 1], name="age"), 2 * label + features[:, :2].sum(1)
    scores = -right_way
    names = {
        "ms": ms,
        "scores": scores,
        "label": label,
        "attribute": attribute,
        "features": features,
        "patient": patient,
    }
    audits = [ms.audit_scores(scores, label, attribute, patient)]
    turning, call = next_command(audits[-1]).splitlines()
    exec(turning, names)
    audits.append(eval(call, names))
    audits.append(eval(next_command(audits[-1]), names))  # it adds the features
    assert [audit.summary["verdict"] for audit in audits] == ["inconclusive", "shortcut", "shortcut"]
    assert "7001" not in str(audits[-1].provenance["call"]) + str(audits[-1].provenance["parameters"])
    corrected = eval(next_command(audits[-1]), names | {"audit": audits[-1]})
    assert abs(np.corrcoef(corrected[~label], attribute[~label])[0, 1]) < 0.2
