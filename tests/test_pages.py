"""The page of every report in Chromium: on a desk, on a phone, and as an A4 PDF.

`test_scan.py` gives the pages of its own runs to `faults_of`.
"""

import base64
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import medmicn_short as ms
from medmicn_short.metrics.fairness import adjust_verdicts
from medmicn_short.report.page import Plot, Section, page_html
from medmicn_short.report.runs import Index

pytestmark = pytest.mark.filterwarnings("error:constrained_layout not applied")
DESK, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}
PAPER = {"width": 672, "height": 1000}  # A4 less its margins, in pixels
STORED = Path(__file__).parent / "stored"
SITES = ["東京大学医学部附属病院", "مستشفى القاهرة", "<img src=x>$a$", "St Bartholomew's and the Royal London Hospital"]
NAMES = r"medmicn_short|test_resnet|results_1_audit|/[\w/-]+"  # the package, and the users' files and models

# What lies outside the window, and figures that are broken, cut, or too small to read.
OUTSIDE = """() => [...document.querySelectorAll('html, table, img, pre, p, li, h1, h2')]
  .filter(e => getComputedStyle(e.parentElement ?? e).overflowX != 'auto')  // its frame scrolls
  .filter(e => Math.max(e.scrollWidth, e.getBoundingClientRect().right) > document.documentElement.clientWidth + 1)
  .map(e => `too wide: ${e.tagName} ${e.innerText.slice(0, 60)}`)"""
FIGURES = """async () => {
  const faults = [];
  for (const image of document.images) {
    await image.decode();
    const bytes = Uint8Array.from(atob(image.currentSrc.split(',')[1]), letter => letter.charCodeAt(0));
    const parsed = new DOMParser().parseFromString(new TextDecoder().decode(bytes), 'image/svg+xml');
    const svg = document.body.appendChild(parsed.documentElement), box = svg.getBoundingClientRect();
    for (const text of svg.querySelectorAll('text')) {
      const at = text.getBoundingClientRect(), size = parseFloat(getComputedStyle(text).fontSize);
      const out = Math.max(box.left - at.left, at.right - box.right, box.top - at.top, at.bottom - box.bottom);
      if (out > 3) faults.push(`cut off: ${text.textContent}`);
      if (size * image.width / svg.viewBox.baseVal.width < 8) faults.push(`under 8 pixels: ${text.textContent}`);
    }
    svg.remove();
  }
  return faults;
}"""
# A label is a column's name, or a cell too short to be a sentence.
TALL_LABELS = """() => [...document.querySelectorAll('th, td')].filter(cell => {
  const range = document.createRange();
  range.selectNodeContents(cell);
  return cell.innerText.length < 70 && new Set([...range.getClientRects()].map(line => line.top)).size > 3;
}).map(cell => `four lines: ${cell.innerText}`)"""
# A PDF lists the page of every place that a link points to. So we link to each heading, and to what follows it.
MARK_HEADINGS = """() => [...document.querySelectorAll('h1, h2, h3')].map((heading, n) => {
  const next = (heading.closest('summary') ?? heading).nextElementSibling;
  const first = next.querySelector('td, li, img, h2') ?? next;
  const mark = first.matches('img') ? first : first.insertAdjacentElement('afterbegin', document.createElement('i'));
  mark.id = `after${n}`;
  heading.id = `heading${n}`;
  for (const id of [`heading${n}`, `after${n}`])
    document.body.append(Object.assign(document.createElement('a'), {href: `#${id}`}));
  return heading.innerText;
})"""
PROSE = """() => [...document.querySelectorAll('h1, h2, h3, p, li, th, td, figcaption, img')]
  .filter(e => !e.closest('details')).map(e => e.alt ?? e.innerText).join('\\n')"""


def stranded_headings(page):
    """The headings that end a page of the PDF."""
    headings = page.evaluate(MARK_HEADINGS)
    pdf = page.pdf(prefer_css_page_size=True).decode("latin-1")
    assert {tuple(round(float(n)) for n in box) for box in re.findall(r"MediaBox \[0 0 (\S+) (\S+)\]", pdf)} == {
        (595, 842)
    }
    on = dict(re.findall(r"/((?:heading|after)\d+) \[(\d+) 0 R", pdf))
    return [f"stranded: {words}" for n, words in enumerate(headings) if on[f"heading{n}"] != on[f"after{n}"]]


def wording_faults(page):
    """Code in the prose, a plural for one thing, and figures that are not described. Names of files may stand."""
    prose = re.sub(rf"[\w./-]+\.(csv|json|html|png|ipynb|safetensors)\b|{NAMES}", "", page.evaluate(PROSE))
    code = r"`|\b[a-z]+_\w+|\b(?:nan|NaN|None|True|False)\b(?! [a-z])|\b(?:the|a|'s) calls?\b"
    plural = r"(?<![\d.,] )(?<![\d.,])\b1 (?:images|patients|rows|files|models|concepts|audits)\b"
    figures = page.eval_on_selector_all("figure", "all => all.map(e => [e.querySelector('img').alt, e.innerText])")
    undescribed = [f"no alt text: {caption}" for alt, caption in figures if alt == caption or len(alt.split()) < 5]
    return [f"wording: {found}" for found in re.findall(f"{code}|{plural}", prose)] + undescribed


def faults_of(browser, file):
    """All that is wrong with the page in `file`."""
    with browser.new_context(viewport=DESK, offline=True) as context:
        page, faults = context.new_page(), []
        page.on("request", lambda request: request.url == file.as_uri() or faults.append(f"loads {request.url}"))
        page.on("console", lambda message: faults.append(message.text))  # as when the page's policy stops a load
        page.goto(file.as_uri())
        faults += wording_faults(page)
        if page.locator("header").bounding_box()["height"] > DESK["height"] and page.locator(".answers").count():
            faults.append(f"the answers take {page.locator('header').bounding_box()['height']:.0f} pixels")
        folded = page.locator("details > :not(summary)").all()
        assert not any(block.is_visible() for block in folded)

        page.emulate_media(media="print")
        page.set_viewport_size(PAPER)
        assert all(block.evaluate("e => e.checkVisibility()") for block in folded)
        faults += [
            f"on paper, {f}" for f in page.evaluate(OUTSIDE) + page.evaluate(TALL_LABELS) + stranded_headings(page)
        ]

        page.emulate_media(media="screen")
        page.eval_on_selector_all("details", "all => all.forEach(e => e.open = true)")
        for size in (DESK, PHONE):
            page.set_viewport_size(size)
            page.evaluate("() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
            faults += [f"at {size['width']}, {fault}" for fault in page.evaluate(FIGURES) + page.evaluate(OUTSIDE)]
        assert page.locator("meta[name=viewport]").count() and not page.locator("script").count()
        return faults


@pytest.mark.parametrize(
    ("run", "name"),
    [
        ("tutorial_run", "report.html"),
        ("tutorial_run", "model/model_card.html"),
        ("bypass_run", "report.html"),
        ("checkpoint_run", "report.html"),
        ("fairness_run", "report.html"),
        ("classifier_run", "report.html"),
        ("folds_run", "report.html"),
    ],
)
def test_the_page_of_a_run(run, name, request, browser):
    file = request.getfixturevalue(run) / "out" / name
    assert not faults_of(browser, file)
    opening = re.search(r'<header>(?:<p class="banner"[^>]*>(.*?)</p>)?<h1>(.*?)</h1>', file.read_text("utf-8"))
    assert ("Synthetic data" in (opening[1] or "")) == (run == "tutorial_run") and "ynthetic" not in opening[2]


def labelling(_):
    cohort = ms.load_cohort("phantom", patients=60)
    marks = cohort.table.query("split == 'train'").melt("image", ["basal haze"], "concept", "present")
    return ms.label_concepts(cohort, examples=marks, image_size=64, keep_flagged=True)


def batch(_):
    verdicts = ["shortcut", "no_evidence", "protective", "inconclusive", "failed"]
    runs = pd.DataFrame({"attribute": ["age", *SITES], "verdict": verdicts, "p_value": [1e-4, 0.5, 0.9, None, None]})
    runs = runs.assign(dataset="phantom", task="effusion", synthetic=True, folder="01", error="Give `concept_labels`.")
    return Index(adjust_verdicts(runs.assign(p_unfair=runs.p_value).to_dict("records")))


def comparison(folder):
    other = shutil.copytree(STORED / "results_1_audit", folder / "other")
    rows = pd.read_csv(other / "predictions.csv")
    rows.assign(score=np.random.default_rng(0).random(len(rows))).to_csv(other / "predictions.csv", index=False)
    return ms.compare_runs(STORED / "results_1_audit", other)


@pytest.mark.parametrize("make", [labelling, batch, comparison])
def test_the_page_of_a_small_report(make, browser, tmp_path):
    (report := make(tmp_path)).save(tmp_path)
    assert not faults_of(browser, tmp_path / "report.html")
    assert repr(report).startswith("Synthetic data")


def test_names_in_any_script_stay_text(browser, tmp_path):
    rng = np.random.default_rng(0)
    ill, site = rng.random(1500) < 0.3, pd.Series(rng.choice(SITES, 1500), name="病院")
    features = rng.normal(size=(1500, 2)) + np.c_[2 * ill, 3 * (site == SITES[0])]
    ms.audit_scores(expit(features @ [1, 0.5] - 1), ill, site, features=features).save(tmp_path)
    assert not faults_of(browser, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    drawn = "".join(base64.b64decode(svg).decode() for svg in re.findall(r'svg\+xml;base64,([^"]*)', page))
    assert all(f">{name}</text>" in drawn for name in [*SITES[:2], "&lt;img src=x&gt;$a$"])
    assert "<img src=x" not in page + drawn


def test_the_checks_find_a_bad_page(browser, tmp_path):
    plot = Plot("bad", "A caption.", lambda figure: figure.text(0, 0.5, "tiny", fontsize=3), (3, 1))
    table = pd.DataFrame({"A label that runs on and on for line after line": ["no_evidence"]})
    spoilt = "<style>th{min-width:0!important;width:0}table{width:0}p{width:99em;max-width:none!important}"
    spoilt += "h2{break-after:page!important}</style><link rel=stylesheet href=missing.css>"
    page = page_html("", [Section("Bad", ["1 images"]), Section("Last", [table, plot])])
    (tmp_path / "bad.html").write_text(page + spoilt)
    faults = "\n".join(faults_of(browser, tmp_path / "bad.html"))
    for fault in [
        "no_evidence",
        "1 images",
        "no alt",
        "four lines",
        "stranded: Last",
        "too wide",
        "under 8",
        "missing.css",
    ]:
        assert fault in faults
