"""Each report takes the steps that it announces, and a step's bar fills once."""

from pathlib import Path

import pytest

from medmicn_short.api.jobs import FairnessReport, LabelConcepts, ShortSweep, TrainMicn
from medmicn_short.core import progress

MODEL = str(Path(__file__).parent / "stored" / "model_1_rulebook_head")
SWEEP = {"n_scales": 3, "n_seeds": 1}
JOBS = {
    "remedy": (ShortSweep, SWEEP | {"model": "micn", "mitigate": "concepts", "cross_fit": True}),
    "own model": (ShortSweep, SWEEP | {"checkpoint": MODEL, "image_size": None}),
    "classifier": (TrainMicn, {"depth": "head", "epochs": 2}),
    "labels": (LabelConcepts, {"concepts": "basal haze", "n_examples": 5}),
    "fairness": (FairnessReport, {}),
}
COUNTED = {"Training the sweep", "Testing the sweep", "Fitting the remedy", "Training the classifier"}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.usefixtures("brief_sweeps", "blank_figures")
def test_the_steps_are_those_announced(name, tmp_path, monkeypatch):
    shown, shares, reach = [], {}, progress._Step.reach
    monkeypatch.setattr(progress, "_screen", lambda keep: shown.append)
    monkeypatch.setattr(
        progress._Step,
        "reach",
        lambda step, share: shares.setdefault(step.status.title, []).append(share) or reach(step, share),
    )
    kind, parameters = JOBS[name]
    job = kind.from_notebook({"patients": 150, "image_size": 32, "seed": 1, "out_dir": tmp_path} | parameters)
    job.read()
    job.run()

    done = [(status.number, status.count, status.title) for status in shown if status.ending == "done"]
    assert done == [(number, len(job.steps), title) for number, title in enumerate(job.steps, 1)]
    assert COUNTED & {*job.steps} <= {*shares}
    for title, seen in shares.items():
        assert [round(share, 9) for share in seen] == sorted(round(share, 9) for share in seen), title
        assert (seen[0], seen[-1]) == (0, pytest.approx(1)), title
