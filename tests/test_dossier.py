"""What a review board reads: the dossier's first page, its print, its checklists and its shareable form."""

import base64
import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from test_pages import DESK, OUTSIDE, PAPER, SITES, faults_of

import medmicn_short as ms
from medmicn_short.api.cli import main
from medmicn_short.report.page import page_html

pytestmark = pytest.mark.filterwarnings("error:constrained_layout not applied")
FLOOR = {"at_least": {"auc": 0.75}}


def hospital(seed, skill=3.0, usual=0.3, count=300, tasks=("effusion",)):
    """Synthetic scores that follow the site's prevalence. The `new` ones gain only where the model is good."""
    rng, columns = np.random.default_rng(seed), {}
    for task in tasks:
        ill = rng.random(count) < usual
        odds = logit(usual) + skill * (ill - 0.5) + rng.normal(size=count)
        columns |= {task: ill, f"score {task}": expit(odds), f"new {task}": expit(odds + (skill - 2) * ill)}
    return pd.DataFrame(columns)


def drawn(page):
    return "".join(base64.b64decode(svg).decode() for svg in re.findall(r'svg\+xml;base64,([^"]*)', page))


def checklist(result):
    return next(section.blocks[1] for section in result.sections if "reporting items" in section.title)


@pytest.fixture(scope="module")
def dossier():
    """The third site is the worst, and men score higher."""
    sites = {name: hospital(at, 0.5 if at == 2 else 3) for at, name in enumerate(SITES)}
    for table in sites.values():
        table["sex"] = ["F", "M"] * 150
        table["score effusion"] = expit(logit(table["score effusion"]) + (table.sex == "M"))
    asked = {"criteria": FLOOR | {"margins": {"sex": 0.5}}, "prevalence": 0.05, "after": "new effusion"}
    return ms.validate(None, sites, task="effusion", threshold=0.3, **asked)


def test_the_dossier_in_a_browser_and_on_paper(dossier, browser, tmp_path):
    dossier.save(tmp_path)
    assert not faults_of(browser, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<img src=x" not in page + drawn(page) and ">&lt;img src=x&gt;$a$</text>" in drawn(page)
    figures = {path.stem.rsplit("_", 1)[0] for path in tmp_path.glob("figures/*.svg")}
    assert figures >= {"forest", "grid", "calibration", "net_benefit", "differences", "changes"}
    assert dossier.hashes["data"] in page


def test_the_first_page_stands_alone(dossier):
    first, failed = repr(dossier), (dossier.criteria.status == "failed").sum()
    assert first.startswith(f"The model failed {failed} of 8 criteria")
    assert f"The worst site is {SITES[2]}." in first and f"The proposed fix harms {SITES[2]}" in first
    assert re.search("Associated only.* scores lean on [^.]*sex", first) and "by experiment" not in first
    assert all(dossier.hashes[name][:16] in first for name in ("data", "criteria"))


def test_no_criteria_is_no_pass_and_pooling_does_not_flatter():
    sites = {"screening": hospital(0, 1, 0.05, 1000), "referral": hospital(1, 1, 0.7)}
    result = ms.validate(None, sites, task="effusion", threshold=0.3)
    assert result.headline.startswith("No criteria") and not re.search(r"\bmet\b", repr(result))
    assert f"the AUC within sites is {result.pooled.auc_within[0]:.2f}" in repr(result)
    assert result.sections[0].blocks[0].tone == "plain"


def test_a_pass_says_what_was_asked_and_where_the_threshold_fails():
    drifted = hospital(1).assign(**{"score effusion": lambda table: 0.5 + table["score effusion"] / 2})
    result = ms.validate(None, {"A": hospital(0), "B": drifted}, task="effusion", threshold=0.3, criteria=FLOOR)
    assert result.headline == "The model met both criteria" and "The criteria were AUC ≥ 0.75." in repr(result)
    assert "the specificity for effusion at B is 0%" in repr(result)


def test_what_is_not_shown_says_what_it_would_take():
    floor = {"at_least": {"sensitivity": 0.9}}  # which ten ill patients cannot show, though all are found
    table = pd.DataFrame({"label": [0, 1] * 10, "score": [-2.0, 2.0] * 10})
    result = ms.validate(None, {"A": table}, threshold=0, criteria=floor)
    assert result.headline.startswith("Not shown") and "Only A was tested" in repr(result)
    assert f"about {result.criteria.more_patients[0]:.0f} more patients" in repr(result)
    assert "the scores are not probabilities" in result.to_html()


def test_each_item_of_the_guidelines_stands_once_and_follows_the_run(dossier):
    def items(table, name):
        return table.assign(item=table[name].str.split(", ")).explode("item").dropna(subset="item").set_index("item")

    parts = {
        3: "abc",
        5: "ab",
        6: "abc",
        8: "abc",
        9: "abc",
        12: "abcdefg",
        18: "abcdef",
        20: "abc",
        23: "ab",
        27: "abc",
    }
    tripod = [f"{number}{part}" for number in range(1, 28) for part in parts.get(number, [""])]
    assert sorted((full := items(checklist(dossier), "TRIPOD+AI")).index) == sorted(tripod)
    assert sorted(map(int, items(checklist(dossier), "CLAIM").index)) == list(range(1, 45))
    bare = items(checklist(ms.validate(None, [hospital(0)], task="effusion", threshold=0.3)), "TRIPOD+AI")
    assert set(full["This run"][["23a", "23b"]]) == {"answered"} and "answered" not in set(
        bare["This run"][["23a", "23b"]]
    )


def test_fourteen_findings_at_six_sites_fit_one_sheet(browser):
    tasks = [f"Enlarged cardiomediastinum {number}" for number in range(14)]
    names = [f"{SITES[3]} {number}" for number in range(6)]
    sites = {name: hospital(at, 3 if at else 0, 0.2 + 0.12 * at, 50, tasks) for at, name in enumerate(names)}
    result = ms.validate(None, sites, task=tasks, threshold=0.3, criteria=FLOOR, after=[f"new {one}" for one in tasks])
    # The longest that the page can be: every kind of test flags, and there are many cautions.
    kinds = {"stress": ["text", "compression", "crop", "ink"], "errors": tasks, "lean": tasks, "scan": tasks}
    rows = [(task, kind, name) for task in tasks[:4] for kind, some in kinds.items() for name in some[:4]]
    flags = pd.DataFrame(rows, columns=["task", "kind", "attribute"]).assign(flagged=True, effect=1.0, p_adjusted=0.0)
    look = {"site": names[1], "task": tasks[0], "measure": "auc", "drop": 0.2, "change": 0.1, "low": 0.05, "high": 0.15}
    lost = {"measure": "sensitivity", "drop": 0.0, "change": -0.3, "low": -0.4, "high": -0.2}
    result = replace(
        result,
        audits=flags.assign(adjusted=False, group=None, detail=None, cause=None, p_value=0.0),
        looks=pd.DataFrame([look | {"explained": 0.5}, look | lost]),
        performance=result.performance.assign(specificity_high=0.0),
        pooled=result.pooled.assign(between=True),
        ran=("scan", "stress"),
        cautions=[f"At {name}, every label is negative, so it has no AUC and no sensitivity." for name in names],
    )
    assert f"The worst site is {names[0]}," in repr(result) and "explain 50% of the drop" in repr(result)
    assert "costs 0.30 in sensitivity." in repr(result)
    assert "Shown by experiment" in repr(result) and "See 2 more cautions" in repr(result)
    with browser.new_context(viewport=DESK, offline=True) as context:
        (page := context.new_page()).set_content(page_html("", result.sections[:2]))
        assert page.locator("header tbody tr").count() == 14
        assert (box := page.locator(".answers").bounding_box())["y"] + box["height"] < DESK["height"]
        page.emulate_media(media="print")
        page.set_viewport_size(PAPER)
        assert not page.evaluate(OUTSIDE)
        assert page.pdf(prefer_css_page_size=True).count(b"/MediaBox") == 2  # the next section starts the second


def test_the_shareable_form_names_no_file_patient_or_small_group(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ward7").mkdir()
    for name, count in {"first": 200, "second": 200, "third": 6}.items():
        table = hospital(len(name), count=count).assign(patient=[f"MRN{row:05}" for row in range(count)])
        table = table.assign(image=table.patient + ".png", race=["Samoan"] * 2 + ["Asian", "White"] * (count // 2 - 1))
        table.assign(effusion=table.effusion & (count > 6)).to_csv(f"ward7/{name}.csv", index=False)
    (tmp_path / "ward7" / "floors").write_text("[at_least]\nauc = 0.75\n")
    tables = ["north=ward7/first.csv", "south=ward7/second.csv", "hospice=ward7/third.csv"]
    options = ["--task", "effusion", "--threshold", "0.3", "--criteria", "ward7/floors", "--shareable"]
    assert main(["validate", *tables, *options, "--out-dir", "out"]) == 4
    text = "".join(path.read_text("utf-8") for path in tmp_path.glob("out/**/*") if path.is_file())
    text = re.sub(r"base64,[^\"]*", "", text) + drawn(text)
    assert not re.findall(r".{0,40}(?:ward7|first\.csv|MRN0|Samoan|hospice).{0,40}", text) and "south" in text
    assert len(pd.read_csv("out/performance.csv")) == 3
    shared, private = (json.loads((tmp_path / name / "summary.json").read_bytes()) for name in ("out", "out.private"))
    assert shared["hashes"] == private["hashes"]
