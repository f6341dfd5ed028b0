"""Every command and snippet of the manual, run in order on made-up files, with the work shrunk.

Each page has a check below, of what its text promises.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from hashlib import sha256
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

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("data_cards/*.md"))]
SIZE, SWEEP, PATIENTS = {"image_size": 32}, {"n_scales": 3, "n_seeds": 1}, 60
SMALL = {
    "shortcut_scan": SIZE | {"n_galleries": 1},
    "short_sweep": SIZE | SWEEP,
    "train_micn": SIZE | {"epochs": 1},
    "label_concepts": SIZE | {"keep_flagged": True},
    "fairness_report": {},
    "zoo": SIZE | {"splits": 1, "unlinked_splits": 0, "timed_rows": [300]},
}
pytestmark = pytest.mark.usefixtures("brief_sweeps", "few_patterns", "blank_figures")


def blocks_of(page):
    return re.findall(r"^```(bash|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def shrink(report, given):
    """The parameters that make a run quick, beside those that are `given` by name."""
    small = dict(SMALL[report])
    if "depth" in given:
        small["epochs"] = 1
    if "folds" in given:
        small["folds"] = 2
    if "llm" in given:
        small["vlm"] = train_phantom_clip("clip", steps=0)
    if not {"table", "dataset", "data"} & set(given):
        small["patients"] = PATIENTS
    return small


def execute(input_path, output_path, parameters, **_):
    """In the place of papermill's: the notebook's cells in this process, which saves a kernel's start each time."""
    names, notebook = {}, nbformat.read(input_path, 4)
    small = shrink(Path(input_path).stem, [name for name, value in parameters.items() if value])
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
        if "parameters" in cell.metadata.get("tags", []):
            assert parameters.keys() <= names.keys()
            names |= parameters | {name: value for name, value in small.items() if name in names}
    nbformat.write(notebook, output_path)
    return notebook


def shrink_calls(monkeypatch):
    audit = partial(ms.audit_cohort, **SMALL["short_sweep"])
    monkeypatch.setattr(ms, "audit_cohort", lambda *a, **k: audit(*a, **k, epochs=1 if "depth" in k else None))
    for name, small in {
        "shortcut_test": SWEEP,
        "audit_model": SWEEP,
        "scan_shortcuts": SIZE,
        "label_concepts": SMALL["label_concepts"],
        "train_classifier": SMALL["train_micn"],
        "cross_validate": SIZE | {"folds": 2, "epochs": 5},
    }.items():
        monkeypatch.setattr(ms, name, partial(getattr(ms, name), **small))


def write_dicoms(table):
    data = pydicom.dcmread(get_testdata_file("MR_small.dcm"))
    for row in table.itertuples():
        data.update({"PatientAge": f"{row.age:03.0f}Y", "PatientSex": row.sex, "PatientID": row.patient})
        data.PixelData = np.asarray(Image.open(row.image).resize((64, 64)), "int16").tobytes()
        Path("dicoms", row.diagnosis).mkdir(parents=True, exist_ok=True)
        data.save_as(f"dicoms/{row.diagnosis}/{row.Index}.dcm")


def nih_files(table):
    """The same images as a download of NIH."""
    findings = table.diagnosis.map({"0": "No Finding", "1": "Effusion|Atelectasis"})
    columns = {"Image Index": table.index.map("{}.png".format), "Finding Labels": findings, "Patient ID": table.patient}
    views = table.site.map({"north": "PA", "south": "AP"})
    columns |= {"Patient Age": table.age, "Patient Sex": table.sex, "View Position": views}
    images = {f"images/{row}.png": Path(path).read_bytes() for row, path in table.image.items()}
    return {"Data_Entry_2017.csv": table[[]].assign(**columns).to_csv().encode(), "images_001.tar.gz": tar_of(images)}


def leaning_scores(patients=600):
    """The arrays of a model that adds age to a sign of the disease, so that it gets a correction."""
    rng = np.random.default_rng(0)
    label, age, embeddings = np.arange(patients) % 2, rng.uniform(20, 80, patients), rng.normal(size=(patients, 4))
    embeddings[:, 0] += 2 * label - 1
    embeddings[:, 1] = (age - 50) / 17 + embeddings[:, 1] / 10
    return {
        "table": pd.DataFrame({"age": age, "sex": rng.choice(["F", "M"], patients)}),
        "scores": 1 / (1 + np.exp(-embeddings[:, :2].sum(1))),
        **{"label": label, "age": age, "patient": np.arange(patients), "embeddings": embeddings},
    }


@pytest.fixture
def names(page, tmp_path, monkeypatch, server):
    """The variables that the snippets take for granted. The page's files are in the working folder."""
    text = "".join(code for _, code in blocks_of(page))
    monkeypatch.chdir(tmp_path)
    Path("nbs").symlink_to(ROOT / "nbs")
    rows = ms.load_cohort("phantom", patients=PATIENTS).table.rename(columns={"label": "diagnosis"})
    rng = np.random.default_rng(0)
    rows = rows[["image", "patient", "split", "diagnosis", "age", "sex"]].assign(
        site=rng.choice(["north", "south"], len(rows)), ulcer=rows["basal haze"]
    )
    rows.to_csv("labels.csv", index=False)
    rows.assign(score=rng.random(len(rows))).drop(columns="split").to_csv("scores.csv", index=False)
    rows.drop(columns="split").to_csv("test_set.csv", index=False)
    rows[["image", "ulcer"]].to_csv("concepts.csv", index=False)
    rows[["image"]].assign(concept="ulcer", present=rows.ulcer).to_csv("marks.csv", index=False)
    made = leaning_scores() | {"rows": rows, "paths": rows.image[:2].tolist()}
    made["cohort"] = ms.Cohort.from_table("labels.csv", label="diagnosis", attributes=["age"], concepts=["ulcer"])
    if "criteria.toml" in text:
        Path("criteria.toml").write_text(re.findall(r"```toml\n(.*?)```", page.read_text("utf-8"), re.S)[0])
        scored = pd.read_csv("scores.csv").rename(columns={"diagnosis": "effusion"})
        for name, part in scored.groupby(np.where(scored.patient.isin(scored.patient[:40]), "internal", "hospital_b")):
            part.to_csv(f"{name}.csv", index=False)
    if "dicoms" in text:
        write_dicoms(rows)
    if "best.pt" in text:
        made["module"] = timm.create_model("resnet18", num_classes=2)
        made["transform"] = transforms.Compose([transforms.Resize(32), transforms.Grayscale(3), transforms.ToTensor()])
        torch.save(made["module"].state_dict(), "best.pt")
    if "nih" in text:
        serve_as("nih", nih_files(rows), server, monkeypatch)
        if "fetch nih" not in text:
            main(["fetch", "nih"])
    return made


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


def install(words):
    """Install as the manual says, and see that the files beside the code are shipped."""
    target = Path("installed").resolve()
    subprocess.run(
        [sys.executable, "-m", *words, "--no-deps", "--no-compile", "--target", target], cwd=ROOT, check=True
    )
    shipped = {path.name for path in target.glob("medmicn_short/**/*")}
    notebooks = {path.name for pattern in ("*.ipynb", "chapters/*.ipynb") for path in ROOT.glob(f"nbs/{pattern}")}
    templates = {path.name for path in ROOT.glob("medmicn_short/templates/*.*")}
    assert {"py.typed", "phantom.json", *notebooks, *templates} - {"index.ipynb"} <= shipped
    copy = "from medmicn_short.api.cli import main; main(['notebooks', '../copies'])"
    subprocess.run([sys.executable, "-c", copy], cwd=target, check=True)
    assert {path.name for path in Path("copies").rglob("*.ipynb")} == notebooks & shipped


def run_command(words, background):
    match words:
        case [*command, "&"]:
            process = background.enter_context(subprocess.Popen(["env", *command], start_new_session=True))
            background.callback(os.killpg, process.pid, 9)
        case ["medmicn-short", "scan" | "audit" | "run" as command, first, *rest]:
            report = {"scan": "shortcut_scan", "audit": "short_sweep", "run": first}[command]
            given = [word.lstrip("-") for word in rest] + ([] if command == "run" else ["data"])
            pairs = [word for name, value in shrink(report, given).items() for word in ("-p", name, str(value))]
            assert main([*words[1:], *pairs]) == 0
        case ["medmicn-short", "validate", *_]:  # a made-up model meets no criteria
            assert main([*words[1:], "--scan", "false", "--stress", "false"]) in (3, 4)
        case ["medmicn-short", *arguments]:
            assert main(arguments) == 0
        case ["papermill", *arguments]:
            papermill.cli.papermill.main(arguments, standalone_mode=False)
        case ["make", *_]:
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        case _:
            assert words[:2] == ["pip", "install"]
            install(words)


@pytest.fixture
def run_block(names, slurm, mock, monkeypatch):
    """Runs a block of the page, with our servers in the place of its own."""
    for module in (papermill, papermill.cli):
        monkeypatch.setattr(module, "execute_notebook", execute)
    monkeypatch.setenv("OPENAI_BASE_URL", mock.url)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        ours = {"8786": free.getsockname()[1], "11434": mock.server_port, "224": 32, "\\\n": ""}
    ours |= {"--nthreads 4": "--nthreads 1 --no-nanny", "cores=8": "cores=1, nanny=False"}

    def run(language, code):
        code = re.sub("|".join(map(re.escape, ours)), lambda theirs: str(ours[theirs[0]]), code)
        if "scheduler" in code:  # or it would find its models done
            monkeypatch.setenv("MEDMICN_CACHE", str(Path(f"cache_{language}").resolve()))
        if "scan_dir" in code.replace("-", "_"):  # age stands for the first finding, and may rank too low here
            first = pd.read_csv("results/shortcut_scan/findings.csv").name[0]
            code = code.replace("attribute age", f"attribute {shlex.quote(first)}")
        if language == "python":
            with monkeypatch.context() as patch:
                shrink_calls(patch)
                exec(code, names)
            return
        with ExitStack() as background:
            for words in filter(None, (shlex.split(line, comments=True) for line in code.splitlines())):
                run_command(words, background)

    return run


def summary_in(folder):
    return json.loads(Path("results", folder, "summary.json").read_text())


def check_readme(made):
    assert "site" in pd.read_csv("results/shortcut_scan/findings.csv").name.tolist()
    assert summary_in("train_micn")["model"]["discovered"]


def check_own_data(made):
    assert made.cohort.table.ulcer.tolist() == made.rows.ulcer.tolist()
    stored = pydicom.dcmread(made.dicoms.table.image[0]).pixel_array
    np.testing.assert_allclose(made.image[0], stored / 255, atol=0.005)
    assert made.dicoms.table.patient.nunique() == PATIENTS
    assert len(ms.load_cohort("nih", "data/nih")) == len(made.rows)


def check_scan(made):
    assert summary_in("shortcut_scan")["model"] == "baseline" and summary_in("my_model")["model"] == "yours"
    assert "on these same patients" in str(summary_in("short_sweep")["cohort"]["notes"])
    assert made.audit.summary["attribute"]["name"] == made.name


def check_stress(made):
    assert len(summary_in("stress_test")["effects"]) == 12 and summary_in("my_stress")["cohort"]["patients"] == PATIENTS
    assert made.stress.effects.group.dropna().tolist() == ["north", "south"]
    assert made.mine.effects.edit.tolist() == ["mirror"]


def check_validate(made):
    assert summary_in("validate_model")["hashes"]["criteria"] == sha256(Path("criteria.toml").read_bytes()).hexdigest()
    assert made.result.performance.images.sum() == len(made.rows)
    assert set(made.result.criteria.query("criterion == 'sensitivity'").bound) == {0.9}
    assert "internal.csv" not in Path("results/for_the_board/report.html").read_text(encoding="utf-8")


def check_own_model(made):
    assert summary_in("short_sweep")["cohort"]["patients"] == PATIENTS
    assert made.check.summary["verdict"] == "shortcut"
    np.testing.assert_allclose(made.corrected, made.check.correct(made.scores, made.embeddings), atol=1e-6)
    assert summary_in("fairness_report")["cohort"]["images"] == (made.rows.age >= 30).sum()
    assert set(made.fairness.summary) == {"age", "sex"} and made.finding["unfair"]


def check_audit(made):
    assert summary_in("audit")["p_value"] == made.audit.summary["p_value"]
    assert summary_in("short_sweep")["cohort"]["images"] == len(made.rows)
    index = pd.read_csv("results/audits/index.csv")
    assert len(set(zip(index.task, index.attribute, strict=True))) == 4 and index.verdict.notna().all()
    assert {"age", "sex", "site"} <= {one["attribute"] for one in summary_in("all")["audits"]}
    assert made.traced.summary["mitigation"]["method"] == "concepts"
    assert {"nominated", "carrier", "low", "high", "encodes"} <= set(parts := made.traced.naming.carriers.parts)
    assert "ulcer" in parts.name.tolist()
    for models in (pd.read_csv("results/tuned/models.csv"), made.tuned.models):
        assert len(models) == SWEEP["n_scales"] and models.encoding_error.nunique() > 1


def check_classifier(made):
    saved, scores = pd.read_csv("results/train_micn/predictions.csv"), pd.read_csv("scores.csv")
    np.testing.assert_allclose(made.model.predict(saved.image[:3].tolist())["1"], saved.p_1[:3], atol=1e-3)
    np.testing.assert_allclose(made.model.predict(made.paths)["1"], scores.p_1[:2], atol=1e-4)
    assert scores.image.tolist() == made.rows.image.tolist() and {"predicted", "unfamiliar"} <= set(scores)
    assert made.model.concepts[0] == summary_in("train_micn")["model"]["concepts"][0] == "basal haze"
    assert made.model.operating_point.specificity[0] >= 0.9
    assert len(made.cv.predictions) == len(made.rows)
    assert "cross-validated" in Path("my_model/model_card.html").read_text(encoding="utf-8")


def check_discovery(made):
    assert summary_in("discovered")["model"]["discovered"] and "dinov2" in made.model.network.backbone.spec.name
    assert ms.load_model("cured_model").concepts == ("dark rim", *made.model.concepts[2:])


def check_concepts(made):
    assert list(made.model.concept_scores(made.paths)) == ["ulcer"]
    assert len(made.labelling.labels) == len(made.rows)
    assert "basal haze" in Path("results/label_concepts/concept_set.json").read_text()
    assert "automatic" in Path("results/train_micn/report.html").read_text(encoding="utf-8")


def check_reports(made):
    for page in (Path("out.html"), Path("results/train_micn/report.html")):
        assert ".png" not in page.read_text(encoding="utf-8")
    assert pd.read_csv("results/train_micn.private/predictions.csv").image.str.endswith(".png").all()
    assert summary_in("comparison")["paired_images"] == made.comparison.summary["paired_images"] > 0
    assert "Everyone" in Path("my_model/model_card.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=lambda page: page.stem)
def test_a_page(page, names, run_block):
    for block in blocks_of(page):
        run_block(*block)
    if check := globals().get(f"check_{page.stem.lower()}"):
        check(SimpleNamespace(**names))
