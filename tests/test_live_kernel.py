"""A report notebook in a real JupyterLab, corrected and rerun without a restart."""

import json

import nbformat
import numpy as np
import pandas as pd
from conftest import ROOT
from playwright.sync_api import expect


def test_a_corrected_mistake_is_forgotten_and_the_users_variables_are_left_alone(lab):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"label": rng.integers(2, size=200), "sex": rng.choice(["F", "M"], 200)})
    table.assign(score=(table.label + rng.random(200)) / 2).to_csv(lab.folder / "scores.csv", index=False)
    cells = [cell for cell in nbformat.read(ROOT / "nbs/fairness_report.ipynb", 4).cells if cell.cell_type == "code"]
    right = cells[0].source.replace("table = None", 'table = "scores.csv"')
    right = right.replace("attributes = None", 'attributes = "sex"')
    cells[0].source = right.replace("attributes =", "atributes =")
    parameters, check, read, work, _, own = range(6)
    cells[read].source = f'import os\nos.environ.pop("TQDM_DISABLE", None)\n{cells[read].source}'
    mine = 'first = report.summary\ntable = report.groups\nthreshold = 0.9\nprint("mine")'
    lab.open("report.ipynb", [*cells, mine])
    page = lab.page

    def part(number, selector):
        return page.locator(f".jp-Notebook .jp-Cell[data-windowed-list-index='{number}'] {selector}")

    def run(*numbers):
        for number in numbers:
            lab.run_cell(number)
            expect(part(number, ".jp-InputPrompt")).not_to_contain_text("*")
        return part(numbers[-1], ".jp-OutputArea")

    def edit(source):
        part(parameters, ".cm-line").first.click()
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.insert_text(source)

    expect(run(parameters, check)).to_have_text("InputError: Unknown parameter 'atributes'. Did you mean 'attributes'?")
    edit(right)
    expect(run(parameters, check)).to_contain_text("attributes = ['sex']")
    expect(output := run(read, work)).to_contain_text("5 of 5  Writing the report")
    assert list(json.loads((lab.folder / "results/fairness_report/summary.json").read_text())["attributes"]) == ["sex"]

    expect(run(own)).to_contain_text("mine")
    expect(checked := run(check)).to_contain_text("Your variable `threshold` was not used")
    expect(checked).to_contain_text("table = 'scores.csv'")
    expect(checked).not_to_contain_text("0.9")

    output.get_by_role("link", name="results/fairness_report/report.html").click()
    expect(page.frame_locator(".jp-HTMLViewer iframe").locator("h1")).to_contain_text("sex", ignore_case=True)
