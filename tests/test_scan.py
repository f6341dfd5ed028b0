"""The scan from end to end, on synthetic images with a planted tag and an awkward table."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score
from test_pages import faults_of

import medmicn_short as ms
from medmicn_short.api import cli
from medmicn_short.api.jobs import JOBS
from medmicn_short.report.page import Command, Plot, flatten, page_html

WARD = "<b>=ward</b>"
QUICK = {"n_scales": 3, "n_seeds": 1, "cross_fit": False}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A table of 300 images; which have a tag, as most of the ill do; and other labels, which ignore the tag."""
    folder, rng = tmp_path_factory.mktemp("hospital"), np.random.default_rng(0)
    sources = ms.load_cohort("phantom", patients=200).table.image[:300]
    ill, unlinked = rng.random((2, len(sources))) < 0.4
    tag = rng.random(len(sources)) < np.where(ill, 0.7, 0.1)
    for row, source in enumerate(sources):
        picture = Image.open(source).resize((64, 64))
        picture.paste(255 if tag[row] else 0, (3, 3, 12, 12))
        picture.paste(int(128 + 40 * unlinked[row] + rng.integers(-30, 30)), (26, 26, 38, 38))  # the sign of `unlinked`
        picture.save(folder / f"secret{row}.bmp")
    Image.open(folder / "secret0.bmp").point(lambda value: 0.9 * value).save(folder / "secret1.bmp")
    ill[1], tag[1], unlinked[1] = not ill[0], tag[0], unlinked[0]
    names = [f"secret{row}" for row in range(len(sources))]
    columns = {
        "image": [f"{name}.bmp" for name in names],
        "patient": names,
        "patient name": [f"Mx {name}" for name in names],
        "my dx": 1 * ill,
        "diagnosis code": np.where(ill, "J90", "Z00"),
        WARD: np.where(ill ^ (rng.random(len(ill)) < 0.35), "=ICU", "外来"),
        "label": rng.choice(["red", "blue"], len(ill)),
        "weight": [*rng.normal(70, 9, len(ill) - 20).round(1), *[""] * 19, "heavy"],
        "empty": "",
    }
    pd.DataFrame(columns).to_csv(folder / "my table.csv", index=False)
    return folder / "my table.csv", tag, unlinked


@pytest.fixture(scope="module")
def scanned(planted, tmp_path_factory):
    """The folder of a shareable scan from the command line, and the scan."""
    folder, reports = tmp_path_factory.mktemp("results") / "scan", []
    with pytest.MonkeyPatch.context() as patch:
        run = JOBS["shortcut_scan"].run
        patch.setattr(JOBS["shortcut_scan"], "run", lambda job: reports.append(run(job)))
        options = ["--task", "my dx", "--image-size", "64", "--out-dir", str(folder), "--shareable"]
        assert cli.main(["scan", str(planted[0]), *options, "-p", "n_galleries", "2"]) == 0
    return folder, reports[0]


def matching(scan, tag):
    """The causes among the first three that are the tag."""
    top = scan.causes.head(3).query("source != 'column'")
    return top[[abs(roc_auc_score(tag, scan.values[name]) - 0.5) > 0.4 for name in top.name]]


def next_command(report):
    (command,) = (block for block in flatten(report.sections[0].blocks) if isinstance(block, Command))
    return command.text


def test_a_planted_tag_is_flagged_and_shown(planted, scanned):
    (_, tag, _), (folder, scan) = planted, scanned
    name = matching(scan, tag).name.iloc[0]
    assert name in pd.read_csv(folder / "findings.csv").query("flagged").name.tolist()
    summary = json.loads((folder / "summary.json").read_text("utf-8"), parse_constant=pytest.fail)
    assert summary["verdict"] == "flagged" and summary["duplicates"]["labels_differ"] == 1
    assert scan.cheating.set_index("name").low["border alone"] > 0.6

    galleries = [block for block in scan.gallery(name).blocks if isinstance(block, Plot)]
    assert len(galleries) == 2
    for gallery in galleries:  # in the corner of each tile, one row is white and the other black
        rows = [ax.images[0].get_array() for ax in gallery.figure.axes if "enlarged" not in ax.get_title("left")]
        assert sorted(set(row[18, 20::164, 0]) for row in rows) in ([{0}, {255}], [{255}, {0}])


def test_awkward_columns_are_used_or_set_aside_and_stay_text(scanned):
    folder, scan = scanned
    findings, page = scan.findings.set_index("name"), (folder / "report.html").read_text("utf-8")
    assert findings.flagged[WARD] and not findings.flagged["weight"] and "label (column)" in findings.index
    assert {"patient name", "diagnosis code", "empty"} <= {one["name"] for one in scan.summary["set_aside"]}
    assert "<b>=ward" not in page and "&lt;b&gt;=ward" in page and "disease itself" in page
    assert ",=ICU" not in (folder / "findings.csv").read_text("utf-8")


def test_the_page_with_its_galleries(scanned, browser, tmp_path):
    (file := tmp_path / "whole.html").write_text(page_html("", scanned[1].sections), "utf-8")
    assert not faults_of(browser, file)


def test_a_shareable_scan_holds_no_image_name_or_patient(scanned):
    folder, scan = scanned
    for path in filter(Path.is_file, folder.rglob("*")):
        assert not re.search(rb"secret|my table|hospital\d|<image", path.read_bytes()), path.name
    assert len(re.findall("<img", (folder / "report.html").read_text("utf-8"))) == 1  # the chart of the cheats
    private = folder.with_name("scan.private")
    assert not (folder / "values.csv").exists() and len(pd.read_csv(private / "values.csv")) == len(scan.values)
    assert pd.read_csv(private / "duplicates.csv").image.tolist() == ["secret0.bmp", "secret1.bmp"]


@pytest.mark.usefixtures("brief_sweeps", "blank_figures")
def test_the_pages_command_audits_the_finding_and_says_who_proposed_it(planted, scanned, monkeypatch, tmp_path):
    (folder, scan), audits = scanned, []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        cli, "run_report", lambda name, _, given, __: audits.append(JOBS[name].from_notebook(given).run())
    )
    assert (
        cli.main([*shlex.split(next_command(scan))[1:], *shlex.split("-p n_scales 3 -p n_seeds 1 -p cross_fit no")])
        == 0
    )
    name, (audit,) = scan.findings.name[0], audits
    assert audit.summary["attribute"]["name"] == name and name in set(audit.tables["groups"].attribute)
    assert "on these same patients" in str(audit.sections[0])

    scores = pd.read_csv(planted[0])[["image", "my dx"]].assign(score=0.2 + 0.6 * planted[1])
    scores[::-1].to_csv("scores.csv", index=False)
    given = {"table": "scores.csv", "task": "my dx", "attributes": matching(scan, planted[1]).name.iloc[0]}
    fairness = JOBS["fairness_report"].from_notebook(given | {"scan_dir": str(folder)}).run()
    assert fairness.summary[given["attributes"]]["unfair"]


def test_a_shared_scan_follows_its_pattern_to_another_hospital_with_the_same_file_names(planted, scanned, tmp_path):
    (table, tag, _), (folder, scan) = planted, scanned
    name, order = matching(scan, tag).name.iloc[0], np.arange(60, 0, -1)
    for row, source in enumerate(order):
        Image.open(table.with_name(f"secret{source}.bmp")).rotate(1).save(tmp_path / f"secret{row}.bmp")
    rows = pd.DataFrame({"image": [f"secret{row}.bmp" for row in range(60)], "label": order % 2})
    other = ms.Cohort.from_table(rows, root=tmp_path)
    for saved in (folder, shutil.copytree(folder, tmp_path / "sent")):  # the copy has no private folder
        marked = ms.with_findings(other, saved)
        assert abs(roc_auc_score(tag[order], marked.table[name]) - 0.5) > 0.4 and name in marked.places
        assert not marked.proposed and WARD not in marked.attributes and "measured anew in 60" in str(marked.notes)
    same = ms.with_findings(scan.cohort, folder, name)
    np.testing.assert_allclose(same.table[name], scan.values[name], atol=1e-5)
    assert same.proposed == (name,)


@pytest.fixture(scope="module")
def two_causes(tmp_path_factory):
    """Brighter images from the clinic of the ill, and which images have a tag that is independent of that."""
    folder, rng = tmp_path_factory.mktemp("clinics"), np.random.default_rng(0)
    ill = rng.random(400) < 0.5
    clinic, tag = rng.random((2, 400)) < 0.1 + np.outer([0.75, 0.4], ill)
    for row in range(400):
        pixels = rng.normal(rng.normal(100 + 35 * clinic[row], 12), rng.uniform(5, 25), (32, 32))
        pixels[1:5, 1:5] = 255 if tag[row] else pixels[1:5, 1:5]
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(folder / f"{row}.bmp")
    table = pd.DataFrame({"image": [f"{row}.bmp" for row in range(400)], "label": 1 * ill})
    table["clinic"], table["dx_type"] = np.where(clinic, "B", "A"), np.where(ill | clinic, "biopsy", "follow-up")
    return ms.Cohort.from_table(table, root=folder), tag


@pytest.mark.usefixtures("few_patterns")
def test_what_a_clinic_explains_is_folded_and_an_independent_tag_is_not(two_causes, monkeypatch, tmp_path):
    cohort, tag = two_causes
    monkeypatch.setattr("medmicn_short.api.scan.load_vlm", lambda *_: "a model")
    monkeypatch.setattr("medmicn_short.api.scan.suggest_name", lambda *_: "a square")
    scan = ms.scan_shortcuts(cohort, image_size=32, vlm="made/up")
    findings, name = scan.findings.set_index("name"), matching(scan, tag).name.iloc[0]
    assert findings.index[0] == findings.cause["brightness"] == "clinic" and findings.flagged["dx_type"]
    assert "perhaps a square" in str(scan.gallery(name)) and "guess" in repr(scan)

    adjusted = ms.scan_shortcuts(cohort, image_size=32, adjust_for="clinic", seed=1)
    after = adjusted.findings.set_index("name")
    assert len(matching(adjusted, tag)) and "clinic" not in after.index and "alike in clinic" in repr(adjusted)
    assert after.p_linked["brightness"] > 1e-3 > findings.p_linked["brightness"]
    assert after.label_auc["dx_type"] == findings.label_auc["dx_type"]

    scan.rename({name: "=tag"}).save(tmp_path)
    assert "=tag" in ms.with_findings(cohort, tmp_path).attributes
    assert "=tag" in json.loads((tmp_path / "summary.json").read_text("utf-8"))["causes"]


@pytest.mark.usefixtures("few_patterns", "honest_steps")
def test_with_no_data_the_report_scans_the_phantom(run_cells, tmp_path):
    summary = run_cells("shortcut_scan", patients=120, association=3, image_size=32, n_galleries=0, rename="age=years")
    assert summary["cohort"]["synthetic"] and "years" in summary["causes"]
    assert "Synthetic data" in (tmp_path / "out/report.html").read_text("utf-8")


def unlinked_cohort(planted):
    table = pd.read_csv(planted[0])[["image", "patient"]].assign(label=1 * planted[2])
    return ms.Cohort.from_table(table, root=planted[0].parent)


def reads(sign, tag):
    """A model of the user's, which weighs the true sign and the tag."""
    return lambda images: sign * (images[:, 0, 28:36, 28:36].mean((1, 2)) - 0.58) + tag * images[:, 0, 7, 7]


@pytest.mark.usefixtures("blank_figures", "brief_sweeps", "few_patterns")
def test_a_model_that_reads_a_tag_is_caught_where_the_tag_is_not_linked(planted):
    cohort, how = unlinked_cohort(planted), {"image_size": 64, "mean": 0, "std": 1}
    scan = ms.scan_shortcuts(cohort, model := reads(20, 3), **how)
    found = matching(scan, planted[1]).iloc[0]
    assert found.used and not found.linked and scan.summary["model"] == "yours"
    assert found.shown and "Shown by experiment: " + found["name"] in str(scan.sections[0])
    assert "every patient was taken as held out" in str(scan.sections[0])
    assert "Was your model read rightly?" in (page := scan.to_html()) and "Before and after" in page
    assert "Before and after" not in scan.to_html(shareable=True)
    audit = eval(next_command(scan), {"ms": ms, "scan": scan, "model": model})
    assert (audit.summary["verdict"], audit.summary["attribute"]["name"]) == ("shortcut", found["name"])


@pytest.mark.usefixtures("few_patterns")
def test_a_model_at_chance_stops_the_scan_and_training_patients_are_refused(planted):
    def scramble(images):
        return (255 * images[:, 0]).round().sum((1, 2)) % 101 / 101

    table = pd.read_csv(planted[0])[["image", "patient"]]
    scores = pd.Series([np.sum(Image.open(planted[0].with_name(name))) % 101 for name in table.image])
    label = scores.rank(method="first").astype(int) % 2  # the classes take turns, so the AUC is 0.5
    cohort = ms.Cohort.from_table(table.assign(label=label), root=planted[0].parent)
    scan = ms.scan_shortcuts(cohort, scramble, image_size=64, mean=0, std=1)
    assert scan.cheating.auc[0] == pytest.approx(0.5, abs=0.01)
    assert scan.summary["verdict"] == "inconclusive" and "no better than chance" in scan.sections[0].title
    assert not scan.findings.used.any()

    cohort = cohort.keep(cohort.table.index < 60, "")
    model = ms.train_classifier(cohort, head="blackbox", depth="head", epochs=1, image_size=32)
    all_tested = ms.Cohort.from_table(cohort.table.assign(split="test"))
    with pytest.raises(ms.InputError, match="train"):
        ms.scan_shortcuts(all_tested, model)


@pytest.mark.usefixtures("brief_sweeps")
def test_all_audits_every_column_and_allows_for_their_number(planted, browser, tmp_path):
    table = pd.read_csv(planted[0]).assign(**{"my dx": 1 * planted[2], "tagged": planted[1]})
    cohort = ms.Cohort.from_table(table.drop(columns="diagnosis code"), label="my dx", root=planted[0].parent)
    audit = ms.audit_model(reads(20, 3), cohort, "all", image_size=64, mean=0, std=1)
    assert set(audit.audits) == {WARD, "label (column)", "weight", "tagged"} and "patient name" in audit.set_aside
    assert (audit.summary["verdict"], audit.summary["attribute"]["name"]) == ("shortcut", "tagged")
    assert audit.summary["p_value"] == pytest.approx(4 * audit.audits["tagged"].summary["p_value"], abs=0)
    audit.save(tmp_path)
    assert len(pd.read_csv(tmp_path / "index.csv")) == 4
    assert not faults_of(browser, tmp_path / "report.html")


@pytest.mark.usefixtures("brief_sweeps")
def test_another_reports_data_check_mentions_a_strong_column(planted):
    table = pd.read_csv(planted[0]).assign(tagged=planted[1])
    cohort = ms.Cohort.from_table(table, label="my dx", attributes=[WARD], root=planted[0].parent)
    notes = ms.audit_cohort(cohort, WARD, image_size=64, **QUICK).summary["cohort"]["notes"]
    assert [note for note in notes if "may be a shortcut: the column tagged." in note and "weight" not in note]


def test_a_mistake_is_refused_before_the_scan(planted, capsys, tmp_path):
    for wrong, message in [
        ("--task dx", "my dx, diagnosis code"),
        ("--task label --checkpoint no.pt", "no checkpoint"),
        ("--task label --rename ruler", "has no new name"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            cli.main(["scan", str(planted[0]), "--out-dir", str(tmp_path), *wrong.split()])
        assert message in capsys.readouterr().err
