"""Every command and snippet of the manual, run in order on made-up files, with the work shrunk.

Each page has a check below, of what its text promises.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import dask
import dask_jobqueue  # noqa: F401  (its defaults must be loaded before ours are set)
import nbformat
import numpy as np
import pandas as pd
import papermill.cli
import pydicom
import pytest
import timm
import torch
from conftest import ROOT, serve_as, tar_of
from PIL import Image
from pydicom.data import get_testdata_file
from torchvision import transforms

import medmicn_short as ms
from medmicn_short.api.cli import main
from medmicn_short.concepts.phantom_clip import train_phantom_clip
from medmicn_short.report.page import Plot
from medmicn_short.training import batched

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("data_cards/*.md"))]
SWEEP, PATIENTS = {"n_scales": 3, "n_seeds": 1}, 60


def blocks_of(page):
    return re.findall(r"^```(bash|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def execute(input_path, output_path, parameters, **_):
    """In the place of papermill's: the notebook's cells in this process, which saves a kernel's start each time."""
    small = SWEEP | {"image_size": 32, "seeds": [0], "keep_flagged": True}
    small |= {"splits": 1, "unlinked_splits": 0, "timed_rows": [300]}  # the zoo's
    if Path(input_path).stem == "train_micn" or "depth" in parameters:
        small["epochs"] = 1
    small |= {"folds": 2} if "folds" in parameters else {}
    if not parameters.keys() & {"table", "dataset"}:
        small["patients"] = PATIENTS
    if "llm" in parameters:
        small["vlm"] = train_phantom_clip("clip", steps=0)
    names = {}
    for cell in nbformat.read(input_path, 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
        if "parameters" in cell.metadata.get("tags", []):
            assert parameters.keys() <= names.keys()
            names |= parameters | {name: value for name, value in small.items() if name in names}


@pytest.fixture(autouse=True)
def shrunk(monkeypatch, few_patterns):
    optimise = batched.optimise
    for module in (batched,):
        monkeypatch.setattr(module, "optimise", lambda *a: optimise(*a[:5], replace(a[5], steps=10), *a[6:]))
    monkeypatch.setattr(Plot, "render", lambda *_: b"")  # other tests draw the figures
    for module in (papermill, papermill.cli):
        monkeypatch.setattr(module, "execute_notebook", execute)
    monkeypatch.setattr(ms, "shortcut_test", partial(ms.shortcut_test, **SWEEP))
    monkeypatch.setattr(ms, "audit_model", partial(ms.audit_model, **SWEEP))
    audit = partial(ms.audit_cohort, image_size=32, **SWEEP)
    monkeypatch.setattr(
        ms, "audit_cohort", lambda *a, **k: audit(*a, **k | {"resample": "none"}, epochs=1 if "depth" in k else None)
    )
    monkeypatch.setattr(ms, "scan_shortcuts", partial(ms.scan_shortcuts, image_size=32))
    monkeypatch.setattr(ms, "label_concepts", partial(ms.label_concepts, image_size=32, keep_flagged=True))
    monkeypatch.setattr(ms, "cross_validate", partial(ms.cross_validate, folds=2, image_size=32, epochs=5))
    monkeypatch.setattr(ms, "train_classifier", partial(ms.train_classifier, image_size=32, epochs=1))


@pytest.fixture
def table(tmp_path, monkeypatch):
    """The files that the manual speaks of, in the working folder."""
    monkeypatch.chdir(tmp_path)
    Path("nbs").symlink_to(ROOT / "nbs")
    shutil.copytree(ROOT / "tests/stored/model_1_fused_full", "results/train_micn/model")
    table = ms.load_cohort("phantom", patients=PATIENTS).table.rename(columns={"label": "diagnosis"})
    rng = np.random.default_rng(0)
    table = table.assign(site=rng.choice(["north", "south"], len(table)), ulcer=table["basal haze"])
    table.to_csv("labels.csv", index=False)
    table.assign(score=rng.random(len(table))).drop(columns="split").to_csv("scores.csv", index=False)
    table.drop(columns="split").to_csv("test_set.csv", index=False)
    table[["image", "ulcer"]].to_csv("concepts.csv", index=False)
    table[["image"]].assign(concept="ulcer", present=table.ulcer).to_csv("marks.csv", index=False)
    data = pydicom.dcmread(get_testdata_file("MR_small.dcm"))
    for row in table.itertuples():
        data.update({"PatientAge": f"{row.age:03.0f}Y", "PatientSex": row.sex, "PatientID": row.patient})
        data.PixelData = np.asarray(Image.open(row.image).resize((64, 64)), "int16").tobytes()
        Path("dicoms", row.diagnosis).mkdir(parents=True, exist_ok=True)
        data.save_as(f"dicoms/{row.diagnosis}/{row.Index}.dcm")
    return table


@pytest.fixture
def nih(table, server, monkeypatch):
    """The same images as a download of NIH."""
    findings = table.diagnosis.map({"0": "No Finding", "1": "Effusion|Atelectasis"})
    columns = {"Image Index": table.index.map("{}.png".format), "Finding Labels": findings, "Patient ID": table.patient}
    views = table.site.map({"north": "PA", "south": "AP"})
    columns |= {"Patient Age": table.age, "Patient Sex": table.sex, "View Position": views}
    images = {f"images/{row}.png": Path(path).read_bytes() for row, path in table.image.items()}
    files = {"Data_Entry_2017.csv": table[[]].assign(**columns).to_csv().encode(), "images_001.tar.gz": tar_of(images)}
    serve_as("nih", files, server, monkeypatch)


@pytest.fixture
def names(table):
    """The variables that the snippets take for granted."""
    torch.save((module := timm.create_model("resnet18", num_classes=2)).state_dict(), "best.pt")
    rng = np.random.default_rng(0)
    return {
        "cohort": ms.Cohort.from_table("labels.csv", label="diagnosis", attributes=["age"], concepts=["ulcer"]),
        **{"table": table, "label": table.diagnosis, "paths": table.image[:2].tolist(), "module": module},
        **{name: table[name] for name in ("age", "patient", "split")},
        **{
            "embeddings": rng.normal(size=(len(table), 8)),
            "scores": (rng.random(len(table)) + (table.diagnosis == "1")) / 2,
        },
        "transform": transforms.Compose([transforms.Resize(32), transforms.Grayscale(3), transforms.ToTensor()]),
    }


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """A Slurm that starts the first job on this machine, and leaves the others queued."""
    scripts = {
        "sbatch": f'mkdir {tmp_path}/busy 2>&- && {{ setsid bash -c "$(cat $1)" >&- 2>&- & echo $! >{tmp_path}/job; }}',
        "scancel": f"kill -9 -$(cat {tmp_path}/job) 2>&-",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\necho $$\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]))
    local = {"scheduler-options": {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}}
    local["worker-extra-args"] = ["--host", "127.0.0.1", "--no-dashboard"]
    with dask.config.set({f"jobqueue.slurm.{key}": value for key, value in local.items()}):
        yield


def run_command(words, background):
    if words[-1] == "&":
        process = background.enter_context(subprocess.Popen(["env", *words[:-1]], start_new_session=True))
        background.callback(os.killpg, process.pid, 9)
    elif words[:2] == ["medmicn-short", "scan"]:
        assert main([*words[1:], "--image-size", "32", "-p", "n_galleries", "1"]) == 0
    elif words[0] == "medmicn-short":
        assert main(words[1:]) == 0
    elif words[0] == "papermill":
        papermill.cli.papermill.main(words[1:], standalone_mode=False)
    elif words[0] == "make":
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
    else:
        assert words[:2] == ["pip", "install"]
        target = Path("installed").resolve()
        subprocess.run([sys.executable, "-m", *words, "--no-deps", "--target", target], cwd=ROOT, check=True)
        shipped = {path.name for path in target.glob("medmicn_short/**/*")}
        notebooks = {path.name for pattern in ("*.ipynb", "chapters/*.ipynb") for path in ROOT.glob(f"nbs/{pattern}")}
        assert {"py.typed", "phantom.json", *notebooks} - {"index.ipynb"} <= shipped
        copy = "from medmicn_short.api.jobs import copy_notebooks; print(len(copy_notebooks('../copies')))"
        assert int(subprocess.check_output([sys.executable, "-c", copy], cwd=target)) == len(notebooks & shipped)


def summary_in(folder):
    return json.loads(Path("results", folder, "summary.json").read_text())


def check_readme(made):
    assert "site" in pd.read_csv("results/shortcut_scan/findings.csv").name.tolist()
    assert summary_in("train_micn")["model"]["concepts"] == ["ulcer"]
    assert summary_in("short_sweep")["cohort"]["synthetic"]
    assert "ulcer" in Path("out.html").read_text(encoding="utf-8")


def check_audit(made):
    assert {"age", "sex", "site"} <= {one["attribute"] for one in summary_in("all")["audits"]}
    assert summary_in("audit")["p_value"] == made.audit.summary["p_value"]
    assert summary_in("short_sweep")["cohort"]["images"] == len(made.table)
    index = pd.read_csv("results/audits/index.csv")
    assert len(set(zip(index.task, index.attribute, strict=True))) == 4 and index.verdict.notna().all()


def check_carriers(made):
    assert "ulcer" in made.audit.naming.carriers.parts.name.tolist()
    assert summary_in("short_sweep")["mitigation"]["method"] == "concepts"
    assert {"nominated", "carrier", "low", "high", "encodes"} <= set(pd.read_csv("results/short_sweep/carriers.csv"))


def check_classifier(made):
    saved = pd.read_csv("results/train_micn/predictions.csv")
    np.testing.assert_allclose(made.model.predict(saved.image[:3].tolist())["1"], saved.p_1[:3], atol=1e-3)
    np.testing.assert_allclose(saved.probability, saved[["p_0", "p_1"]].max(axis=1), atol=1e-3)
    assert list(made.model.concept_scores(made.paths)) == ["ulcer"]


def check_clusters(made):
    for models in (pd.read_csv("results/short_sweep/models.csv"), made.audit.models):
        assert len(models) == SWEEP["n_scales"] and models.encoding_error.nunique() > 1


def check_concepts(made):
    assert list(made.model.concept_scores(made.paths)) == ["ulcer"]
    assert len(made.labelling.labels) == len(made.table)
    assert "basal haze" in Path("results/label_concepts/concept_set.json").read_text()
    assert "automatic" in Path("results/train_micn/report.html").read_text(encoding="utf-8")


def check_fairness(made):
    assert made.finding["p_value"] < 0.001


def check_images(made):
    stored = pydicom.dcmread(made.cohort.table.image[0]).pixel_array
    np.testing.assert_allclose(made.image[0], stored / 255, atol=0.005)


def check_new_patients(made):
    scores = pd.read_csv("scores.csv")
    assert scores.image.tolist() == made.table.image.tolist() and {"predicted", "unfamiliar"} <= set(scores)
    np.testing.assert_allclose(made.model.predict(made.paths)["1"], scores.p_1[:2], atol=1e-4)
    assert made.model.operating_point.specificity[0] >= 0.9


def check_small_cohorts(made):
    assert list(summary_in("train_micn")["models"]) == list(made.cv.summary["models"])
    assert len(made.cv.predictions) == len(made.table)
    assert "cross-validated" in Path("my_model/model_card.html").read_text(encoding="utf-8")


def check_own_data(made):
    assert summary_in("fairness_report")["cohort"]["images"] == (made.table.age >= 30).sum()
    assert made.cohort.table.ulcer.tolist() == made.table.ulcer.tolist()
    assert summary_in("short_sweep")["cohort"]["name"] == "nih"


def check_own_model(made):
    np.testing.assert_allclose(made.corrected, made.check.correct(made.scores, made.embeddings), atol=1e-6)
    assert made.check.summary["verdict"] == "no_evidence"  # these scores owe nothing to age
    assert summary_in("short_sweep")["cohort"]["patients"] == PATIENTS
    assert set(made.fairness.summary) == {"age", "sex"}


def check_paper(made):
    assert summary_in("comparison")["paired_images"] == made.comparison.summary["paired_images"] > 0
    assert "Everyone" in Path("my_model/model_card.html").read_text(encoding="utf-8")


def check_scan(made):
    assert summary_in("shortcut_scan")["model"] == "baseline" and summary_in("my_model")["model"] == "yours"
    assert "on these same patients" in str(summary_in("short_sweep")["cohort"]["notes"])
    assert made.audit.summary["attribute"]["name"] == made.name


def check_reports(made):
    for page in (Path("out.html"), Path("results/train_micn/report.html")):
        assert ".png" not in page.read_text(encoding="utf-8")
    assert pd.read_csv("results/train_micn.private/predictions.csv").image.str.endswith(".png").all()


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=lambda page: page.stem)
def test_a_page(page, names, nih, slurm, mock, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_BASE_URL", mock.url)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    if page.stem != "own_data":
        main(["fetch", "nih"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        ours = {"8786": free.getsockname()[1], "11434": mock.server_port, "=224": "=32", "\\\n": ""}
    for number, (language, code) in enumerate(blocks_of(page)):
        for theirs, mine in ours.items():
            code = code.replace(theirs, str(mine))
        if page.stem == "clusters":  # or a later recipe would find its models done
            monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path / f"cache{number}"))
        if page.stem == "scan" and "scan_dir" in code:  # age stands for the first finding, and may rank too low here
            first = pd.read_csv("results/shortcut_scan/findings.csv").name[0]
            code = code.replace("attribute age", f"attribute {shlex.quote(first)}")
        with ExitStack() as background:
            if language == "python":
                exec(code, names)
                continue
            for words in filter(None, (shlex.split(line, comments=True) for line in code.splitlines())):
                run_command(words, background)
    if check := globals().get(f"check_{page.stem.lower()}"):
        check(SimpleNamespace(**names))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
