"""Nothing is lost and nothing is leaked: second runs, shareable output and the cache. All data are synthetic."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import unquote

import nbformat
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

import medmicn_short as ms
from medmicn_short.api.cli import main

SMALL = {"depth": "head", "head": "cbm", "image_size": 32, "epochs": 2}


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != "lock"]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def found_in(folder, words):
    """Each file under `folder` that holds one of `words`, also within its embedded figures."""
    found = {}
    for name, content in files_in(folder).items():
        text = unquote(content.decode(errors="ignore"))
        text += "".join(base64.b64decode(one).decode() for one in re.findall(r"svg\+xml;base64,([\w+/=]+)", text))
        if hits := [word for word in words if re.search(rf"(?<![\w.]){word}(?!\w)", text)]:
            found[name] = hits
    return found


@pytest.fixture(scope="module")
def clinic():
    """Thirty patients with twenty images each. The model misses the disease in half of them."""
    rng, who = np.random.default_rng(0), np.arange(600) // 20
    table = pd.DataFrame({"label": np.arange(600) % 2, "patient": who, "sex": np.where(who % 2, "F", "M")})
    table["score"] = np.clip(0.2 + 0.6 * table.label * (who < 15) + rng.normal(0, 0.1, 600), 0.01, 0.99)
    return table.assign(country=np.where(who == 29, "Tuvalu", np.where(who < 15, "Chile", "Kenya")))


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize("shareable", [False, True])
def test_an_earlier_run_is_set_aside_whole_and_still_opens(tmp_path, clinic, shareable):
    def audit(scores):
        ms.audit_scores(scores, clinic.label, clinic.sex, clinic.patient).save(tmp_path / "out", shareable)

    audit(clinic.score)
    (tmp_path / "out/leans.csv").write_text("edited")
    before = files_in(tmp_path / "out")
    audit(clinic.score**2)
    (aside,) = (path for path in tmp_path.glob("*/set_aside/*") if path.suffix != ".private")
    assert files_in(aside) == before
    assert len(ms.compare_runs(aside, tmp_path / "out", same_images=True).differences)
    assert (aside.parents[1].name, aside.with_suffix(".private").exists()) == (
        "out.private" if shareable else "out",
        shareable,
    )


def test_an_earlier_batch_is_set_aside_with_its_audits(tmp_path, monkeypatch):
    monkeypatch.setattr("medmicn_short.api.jobs.ShortSweep.load", lambda job: 1 / 0)
    command = ["audit", "phantom", "--attribute", "age", "sex", "--out-dir", str(tmp_path)]
    main(command)
    before = files_in(tmp_path)
    main(command)
    (aside,) = tmp_path.glob("set_aside/*")
    assert files_in(aside) == before and len(list(aside.glob("*/error.txt"))) == 2


def test_a_small_group_is_not_named_and_the_others_are(tmp_path, clinic):
    report = ms.fairness_report(
        clinic.score, clinic.label, clinic[["country", "sex"]], clinic.patient, stratify_by="country"
    )
    report.save(tmp_path / "out", shareable=True)
    assert not found_in(tmp_path / "out", ["Tuvalu"])
    groups = pd.read_csv(tmp_path / "out/groups.csv")
    assert set(groups.group) == {"all", "Chile", "Kenya", "F", "M"} and groups.patients.min() >= 10
    assert "Tuvalu" in report.to_html() and "groups.csv" in found_in(tmp_path / "out.private", ["Tuvalu"])


@pytest.mark.parametrize(("column", "form"), [("hospital_number", "H{}"), ("who", "Mr Q{}son"), ("nhs", "{}")])
def test_an_identifier_is_not_shown_though_it_was_said_not_to_be_the_patient(tmp_path, clinic, column, form):
    codes = (4100 + 7 * clinic.patient).map(form.format).rename(column)
    ms.audit_scores(clinic.score, clinic.label, codes, range(600)).save(tmp_path / "out", shareable=True)
    assert not found_in(tmp_path / "out", set(codes))


@pytest.mark.usefixtures("blank_figures")
def test_a_small_group_that_is_a_number_is_not_named(tmp_path, clinic):
    site = pd.Series(np.where(clinic.patient < 7, 81 + clinic.patient, 1 + clinic.patient % 2), name="site")
    audit = ms.audit_scores(clinic.score, clinic.label, site, clinic.patient, attribute_kind="categorical")
    audit.save(tmp_path / "out", shareable=True)
    groups = json.loads((tmp_path / "out/summary.json").read_text())["attribute"]["groups"]
    assert groups == ["1", "2", *(f"unnamed group {number}" for number in range(1, 8))]
    assert not found_in(tmp_path / "out", ["site:? 8[1-7]", '"8[1-7]"'])


@pytest.mark.usefixtures("brief_sweeps", "few_patterns", "blank_figures")
@pytest.mark.parametrize("kind", ["sweep", "scan", "classifier", "discovered", "stress"])
def test_no_report_on_images_names_a_patient(tmp_path, kind):
    table = ms.load_cohort("phantom", patients=120).table
    rank = (table.label + table.age.astype(str)).rank(method="first").astype(int) - 1
    table = table.assign(hospital_number="H" + (4100 + rank * 12 // len(table)).astype(str))
    cohort = ms.Cohort.from_table(table, patient="image", attributes=["hospital_number"], concepts=["nodule"])
    reports = {
        "sweep": lambda: ms.audit_cohort(
            cohort, "hospital_number", image_size=32, n_scales=3, n_seeds=1, cross_fit=False
        ),
        "stress": lambda: ms.stress_test(lambda x: x.mean((1, 2, 3)), cohort, "hospital_number", ["ink"], image_size=8),
        "scan": lambda: ms.scan_shortcuts(cohort, image_size=32),
        "classifier": lambda: ms.evaluate_classifier(ms.train_classifier(cohort, **SMALL), cohort),
        "discovered": lambda: ms.evaluate_classifier(
            ms.train_classifier(cohort, backbone="resnet18", n_concepts=2, **SMALL), cohort
        ),
    }
    reports[kind]().save(tmp_path / "out", shareable=True)
    assert not found_in(tmp_path / "out", set(table.hospital_number))
    assert found_in(tmp_path / "out.private", set(table.hospital_number))


def test_the_command_keeps_an_earlier_notebook_and_shares_a_clean_one(tmp_path, monkeypatch, clinic):
    monkeypatch.chdir(tmp_path)
    clinic.to_csv("smith.csv", index=False)
    (tmp_path / "sent").mkdir()
    for name in ("out.ipynb", "out.html"):
        (tmp_path / "sent" / name).write_text("smith, last week")
    options = "-p table smith.csv -p attributes country -p out_dir sent --html --shareable"
    assert main(f"run fairness_report sent/out.ipynb {options}".split()) == 0
    assert not found_in(tmp_path / "sent", ["smith", "Tuvalu", tmp_path.name])
    assert "out.ipynb" in found_in(tmp_path / "sent", ["Kenya"])
    nbformat.validate(nbformat.read("sent/out.ipynb", 4))
    assert [path.read_text() for path in tmp_path.glob("sent.private/set_aside/*/out.*")] == ["smith, last week"] * 2


@pytest.mark.usefixtures("blank_figures")
def test_no_cell_runs_with_the_old_parameters_after_a_refusal(tmp_path, monkeypatch, clinic):
    monkeypatch.chdir(tmp_path)
    clinic.to_csv("scores.csv", index=False)
    notebook, kernel = nbformat.read(ROOT / "nbs/fairness_report.ipynb", 4), {"_ih": []}
    given, check, *later = (cell.source for cell in notebook.cells if cell.cell_type == "code")
    given = given.replace("table = None", 'table = "scores.csv"').replace("attributes = None", 'attributes = "sex"')

    def run(*sources):
        for source in sources:
            kernel["_ih"].append(source)
            exec(source, kernel)

    run(given, check, *later[:2], given.replace("shareable = False", "shareable = True"))
    for source in later:
        with pytest.raises(ms.InputError, match="parameters have changed"):
            run(source)
    run(check, *later[:2])
    assert json.loads((tmp_path / "results/fairness_report/summary.json").read_text())["provenance"]["parameters"][
        "shareable"
    ]


def test_the_cache_is_private_checked_and_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDMICN_CACHE", str(cache := tmp_path / "mine"))
    (cache / "features").mkdir(parents=True)
    (own := cache / "features/notes.json").write_text("mine")
    modes = [path.stat().st_mode for path in (cache, own)]

    def train():
        cohort = ms.load_cohort("phantom", patients=40)
        return cohort, ms.train_classifier(cohort, **SMALL).predict(cohort.table.image[:8])

    cohort, first = train()
    ours = [path for path in cache.glob("[a-z]*/**/*") if path != own]
    assert {path.relative_to(cache).parts[0] for path in ours} >= {"features", "phantom", "training"}
    assert os.name == "nt" or not any(path.stat().st_mode & 0o077 for path in ours)
    for path in filter(os.path.isfile, ours):
        content = bytearray(path.read_bytes())
        content[len(content) // 2 : -40] = bytes(len(content[len(content) // 2 : -40]))
        path.write_bytes(content)
    monkeypatch.setenv("MEDMICN_CACHE_GB", "0")
    pd.testing.assert_frame_equal(train()[1], first)
    assert not list(cache.rglob("*.safetensors")) and all(map(os.path.isfile, cohort.table.image))
    assert own.read_text() == "mine" and modes == [path.stat().st_mode for path in (cache, own)]


def test_another_process_does_not_evict_what_this_one_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path))
    cohort = ms.load_cohort("phantom", patients=20)
    unused = shutil.copytree(next(tmp_path.glob("phantom/*")), tmp_path / "phantom" / ("a" * 24))
    job = "import medmicn_short as ms\nfrom medmicn_short.core.progress import plan\n"
    job += "with plan([]): ms.load_cohort('phantom', patients=21)"
    subprocess.run([sys.executable, "-c", job], env=os.environ | {"MEDMICN_CACHE_GB": "0"}, check=True)
    assert all(map(os.path.isfile, cohort.table.image)) and not unused.exists()
