"""Tables as hospitals export them give the clean cohort, or a question."""

import gzip
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import medmicn_short as ms
from medmicn_short.api.cli import main
from medmicn_short.api.jobs import Job
from medmicn_short.api.sources import cohort_for
from medmicn_short.core.errors import Private
from medmicn_short.data.extra_tables import read_score_table
from medmicn_short.data.tables import read_table

ROWS = np.arange(24)
CLEAN = pd.DataFrame(
    {
        "image": [f"{row}.png" for row in ROWS],
        "patient": [f"P{row // 2}" for row in ROWS],
        "label": ROWS // 2 % 2,
        "age": 67 + ROWS,
        "site": np.where(ROWS % 3, "Köln", "Créteil"),
    }
)
FINDINGS = ["No Finding", "Effusion|Mass", "Mass", "Effusion"] * 6


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for row, name in enumerate(CLEAN.image):
        Image.fromarray(np.eye(8, dtype="uint8") * (100 + row)).save(folder / name)
    return folder


@pytest.fixture
def load(images):
    return lambda table, **options: ms.Cohort.from_table(table, root=images, **options)


def write_ods(path):
    def row(cells):
        parts = (f'<table:table-cell office:value-type="string"><text:p>{c}</text:p></table:table-cell>' for c in cells)
        return f"<table:table-row>{''.join(parts)}</table:table-row>"

    rows = "".join(map(row, [CLEAN.columns, *CLEAN.to_numpy()]))
    sheet = f'<office:spreadsheet><table:table table:name="a">{rows}</table:table></office:spreadsheet>'
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr(
            "content.xml", f"<office:document-content><office:body>{sheet}</office:body></office:document-content>"
        )


EXPORTS = {
    "windows.csv": lambda path: CLEAN.to_csv(path, sep=";", encoding="cp1252", index=False),
    "unicode.txt": lambda path: CLEAN.to_csv(path, sep="\t", encoding="utf-16", index=False),
    "packed.csv.gz": lambda path: path.write_bytes(gzip.compress(CLEAN.to_csv().encode())),
    "sheet.xlsx": lambda path: CLEAN.to_excel(path, startrow=2),
    "sheet.ods": write_ods,
    "notes.csv": lambda path: CLEAN.assign(note="small, round, dark, 3 mm,\nstable, benign, old, 2 of 4, seen").to_csv(
        path
    ),
    "totals.csv": lambda path: path.write_bytes((CLEAN.to_csv(index=False) + "Total,,12,,").encode()),
    "boxes.csv": lambda path: pd.concat([CLEAN, CLEAN[CLEAN.label == 1]]).to_csv(path),
    "capped.csv": lambda path: CLEAN.assign(age=CLEAN.age.map("{:03}Y".format).replace("090Y", ">89")).to_csv(path),
    "subjects.csv": lambda path: CLEAN.rename(columns={"patient": "Subject ID"}).to_csv(path),
    "lesions.csv": lambda path: CLEAN.rename(columns={"patient": "lesion_id"}).to_csv(path),
    "cases.csv": lambda path: CLEAN.assign(patient=CLEAN.patient.mask(ROWS % 2 == 1, CLEAN.patient.str.lower())).to_csv(
        path
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_clean_cohort(name, load, tmp_path):
    EXPORTS[name](tmp_path / name)
    found, clean = (load(table, attributes=["age", "site"]) for table in (tmp_path / name, CLEAN))
    pd.testing.assert_frame_equal(found.table, clean.table)
    assumed = name.split(".")[0] in ("totals", "boxes", "capped", "subjects", "lesions", "cases")
    assert (found.notes != clean.notes) == assumed


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": FINDINGS}, "several findings"),
        ({"label": ["CT", "MR", "MR"] * 8}, "Name it as `positive`"),
        ({"patient": 1.2345e15 + 1e11 * (ROWS // 2)}, "spreadsheet has rounded"),
        ({"Age": 30}, "'age' and 'Age'"),
        ({"site": ["1.200", "900"] * 12}, "decimals or thousands"),
        ({"patient": ["P1", "p1", *CLEAN.patient[2:] + "x"], "split": ["train"] + ["test"] * 23}, "two splits"),
    ],
)
def test_what_is_ambiguous_is_asked(columns, message, load):
    with pytest.raises(ms.InputError, match=message):
        load(CLEAN.assign(**columns), attributes=["age", "site"])


def test_patients_exported_as_floats_keep_their_names_and_split(load, tmp_path):
    CLEAN.assign(patient=ROWS // 2 * 5.0).to_csv(tmp_path / "floats.csv")
    pd.testing.assert_frame_equal(load(tmp_path / "floats.csv").table, load(CLEAN.assign(patient=ROWS // 2 * 5)).table)


def test_an_old_excel_workbook():
    table = read_table(Path(__file__).parent / "inputs/labels.xls", ["image"])
    assert table.to_numpy().tolist() == [["a.png", "007", "1"], ["b.png", "7", "0"]]


def test_a_stray_quotation_mark_swallows_no_rows(load, tmp_path):
    lines = CLEAN.assign(note="ok").to_csv(index=False).splitlines()
    lines[4], lines[20] = lines[4].replace("ok", '"'), lines[20].replace("ok", '"')
    (tmp_path / "ditto.csv").write_bytes("\n".join(lines).encode())
    with pytest.raises(ms.InputError, match="line 5 .* line 21"):
        load(tmp_path / "ditto.csv")


@pytest.mark.parametrize("task", [{"label": "Effusion"}, {"label": "findings", "positive": "effusion"}])
def test_one_of_several_findings_is_the_task(task, load):
    cohort = load(CLEAN.assign(findings=FINDINGS), concepts=["findings"], **task)
    assert (cohort.task, cohort.table.label.tolist()) == ("Effusion", ["0", "1", "0", "1"] * 6)
    assert cohort.table["findings: Mass"].tolist() == [0, 1, 1, 0] * 6


def test_chexpert_has_a_policy_for_each_kind_of_gap(load):
    cohort = load(CLEAN.assign(label=[1, 0, -1, None] * 6), uncertain="positive", blank="negative")
    assert cohort.table.label.tolist() == ["1", "0", "1", "0"] * 6


def test_patients_are_private(load):
    notes = load(CLEAN.assign(patient=["P1", "p1", *CLEAN.patient[2:]]), where="patient != 'P7'").notes
    assert [isinstance(note, Private) for note in notes if "P1" in note or "P7" in note] == [True, True]


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("PatientAge", [300, 58, 61], [np.nan, 58, 61]),
        ("Age (yrs)", ["058Y", "90+", "018M"], [58, 90, 1.5]),
        ("age_days", [30, 400, 9000], [30, 400, 9000]),
        ("fitzpatrick", [-1, 1, 6], [np.nan, 1, 6]),
        ("sex", ["M", "Male", "F"], ["M", "M", "F"]),
    ],
)
def test_attribute_values(name, cells, expected, load):
    found = load(CLEAN.assign(**{name: cells * 8}), attributes=[name]).table[name]
    np.testing.assert_array_equal(found[:3].tolist(), expected)


def test_a_report_reads_a_table_that_was_not_edited(images, tmp_path):
    table = CLEAN.rename(columns={"image": "file", "patient": "who"}).assign(label=CLEAN.label == 1, roi="0.png")
    table.assign(file=table.file.mask(table.site == "Créteil", "gone.png")).to_csv(tmp_path / "a.csv")
    given = {"table": str(tmp_path / "a.csv"), "data_dir": str(images), "out_dir": str(tmp_path / "out")}
    given |= {"image": "file", "patient": "who", "mask": "roi", "where": "site == 'köln'", "positive": True}
    cohort = cohort_for(Job.from_notebook(given))
    assert (len(cohort), cohort.table.patient.nunique(), cohort.classes) == (16, 12, ("0", "1"))
    assert cohort.masks(cohort.table.image[0])["label"].mean() == 1 / 8


def test_the_command_line_passes_the_columns_on(monkeypatch, tmp_path):
    seen = {}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels.csv").write_text("image,label,who,age\na.png,1,A,40\n")
    monkeypatch.setattr("medmicn_short.api.cli.run_report", lambda *arguments: seen.update(arguments[2]))
    options = ["-p", "table", "labels.csv", "--patient", "who", "-p", "where", "age > 18"]
    assert main(["run", "short_sweep", "out.ipynb", *options]) == 0
    assert (seen["patient"], seen["where"]) == ("who", "age > 18")


def test_a_filter_runs_no_code(load, tmp_path):
    with pytest.raises(ms.InputError, match="filter"):
        load(CLEAN, where=f"age > 0 and open({str(tmp_path / 'made')!r}, 'w')")
    assert not (tmp_path / "made").exists()


def test_the_shared_score_tables(shared):
    def read(name, attribute):
        return read_score_table(shared / "inputs/tables" / name, "score", "label", [attribute])[0]

    assert read("ja_nein.csv", "sex").classes == ("nein", "ja")
    assert read("patient_spelling.csv", "sex").table.patient.tolist() == ["P1", "P1", "2", "2"]
    for name, attribute, message in [("ditto.csv", "sex", "line 3"), ("thousands.csv", "weight", "thousands")]:
        with pytest.raises(ms.InputError, match=message):
            read(name, attribute)
