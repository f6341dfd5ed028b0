"""The explorer and the review in a real JupyterLab, driven by headless Chromium."""

import json
import re
from pathlib import Path

import nbformat
from nbconvert import HTMLExporter
from playwright.sync_api import expect

import medmicn_short as ms

MODEL = Path(__file__).parent / "stored" / "model_1_rulebook_head"
PHANTOM = {"patients": 100, "association": 2, "seed": 1}
ANGLE, AORTA = "blunted costophrenic angle", "aortic calcification"


def expected_table():
    """The test images with what the model says of them, found without the explorer."""
    model, cohort = ms.load_model(MODEL), ms.load_cohort("phantom", **PHANTOM)
    table = cohort.table.assign(name=cohort.names()).query("split == 'test'")
    y_proba, seen = model.predict(table.image), model.concept_scores(table.image) > 0.5
    wrong = y_proba.idxmax(axis=1) != table.label
    return table.assign(wrong=wrong, confidence=y_proba.max(axis=1), angle=seen[ANGLE], aorta=seen[AORTA])


def choose(explorer, name, words):
    """Choose by position, because the counts in a choice's words may change at any moment."""
    menu = explorer.get_by_label(name, exact=True)
    choices = [" ".join(text.split()) for text in menu.locator("option").all_text_contents()]
    menu.select_option(index=[choice.startswith(words) for choice in choices].index(True))
    if name != "Order":
        expect(explorer.locator("b", has_text=f"{name}: {words}")).to_be_visible()


def expect_images(explorer, rows):
    """The count is that of `rows`, and the grid starts with the first of them."""
    count = rf"^{len(rows)} images?, {rows.wrong.sum()} errors?\b"
    expect(explorer.locator("b", has_text=re.compile(count))).to_be_visible()
    names = [re.compile(f"^{re.escape(name)}") for name in rows.name[:20]]
    expect(explorer.locator(".medmicn-tiles button:visible")).to_have_text(names)


def filter_down_to_the_misses(explorer, table):
    expect_images(explorer, table.iloc[(-table.confidence * table.wrong).argsort(kind="stable")])
    choose(explorer, "Order", "least confident")
    expect_images(explorer, table := table.sort_values("confidence"))
    explorer.get_by_role("button", name="Next", exact=True).click()
    expect(explorer.locator(".medmicn-stack img").first).to_have_attribute("alt", re.compile(table.name.iloc[20]))

    choose(explorer, "Group (sex)", sex := table.query("wrong and label == '1' and not angle").sex.iloc[0])
    expect_images(explorer, table := table[table.sex == sex])
    expect(explorer.get_by_label("Show", exact=True)).to_contain_text(re.compile(rf"errors\s\({table.wrong.sum()}\s"))
    explorer.get_by_text("Rule: see where").click()
    explorer.get_by_label(f"no effusion, if NOT {ANGLE}").click()
    expect_images(explorer, table := table[~table.angle])
    choose(explorer, "Concept", f"{ANGLE}: not")
    choose(explorer, "Show", "errors")
    choose(explorer, "Label", "effusion")
    expect_images(explorer, table := table[table.wrong & (table.label == "1")])
    return table


def flip_a_miss(explorer, miss):
    explorer.get_by_role("button", name=miss["name"]).click()
    facts, panel = f"{miss['name']}Label: effusion. ✗ An error.", explorer.locator(".medmicn-column").last
    expect(panel).to_contain_text(re.compile(f"{re.escape(facts)}.*age: {miss.age:g}; sex: {miss.sex}"))
    expect(panel).to_contain_text("Predicted: no effusion")
    for concept in [ANGLE] if miss.aorta else [ANGLE, AORTA]:
        explorer.get_by_label(concept, exact=True).click()
    expect(panel).to_contain_text(f"After: effusion, because {ANGLE} AND {AORTA}.")
    expect(panel).to_contain_text(re.compile(r"Before: no effusion \(\d+%\)After: effusion \(\d+%\)"))
    expect(explorer.get_by_text("Predicted: effusion (").last).to_contain_text(f"because {ANGLE} AND {AORTA}")
    explorer.evaluate("element => element.scrollIntoView()")
    for part in (panel, *map(explorer.locator, [".medmicn-filters", ".medmicn-stack", ".medmicn-boxes"])):
        expect(part).to_be_in_viewport(ratio=0.99)


def test_filters_and_flips_and_the_card_that_a_saved_notebook_keeps(lab, tmp_path):
    table, page = expected_table(), lab.page
    page.set_default_timeout(120_000)
    call = f"ms.explore(ms.load_model({str(MODEL)!r}), ms.load_cohort('phantom', **{PHANTOM}))"
    lab.open("explore.ipynb", [f"import medmicn_short as ms\n{call}"])
    lab.run_cell(0)
    explorer, still = page.locator(".medmicn-explorer"), page.locator(".medmicn-still")
    flip_a_miss(explorer, miss := filter_down_to_the_misses(explorer, table).iloc[-1])
    page.screenshot(path=tmp_path / "explorer.png")
    expect(still).to_contain_text("After: effusion")
    explorer.get_by_role("button", name="Undo the flips").click()
    expect(still).to_contain_text("Predicted: no effusion")
    expect(still).to_be_hidden()

    with page.expect_response(lambda response: response.request.method == "PUT" and "/contents/" in response.url):
        page.locator("jp-button[data-command='docmanager:save']").click()
    expect(page.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(0)
    page.locator(".jp-mod-current .lm-TabBar-tabCloseIcon").click()
    lab.stop_kernels()
    page.locator(".jp-DirListing-item", has_text="explore.ipynb").dblclick()
    expect(page.get_by_text("model not found")).to_be_attached()  # JupyterLab has given the widget up
    expect(page.get_by_text("model not found")).to_be_hidden()
    expect(still.locator("img")).to_be_visible()

    exported = HTMLExporter().from_notebook_node(nbformat.read(lab.folder / "explore.ipynb", 4))[0]
    page.goto("about:blank")
    page.route("**/*", lambda route: route.abort())  # nbconvert's page asks for scripts that the card does not need
    page.set_content(exported)
    expect(still.locator("img")).to_be_visible()
    expect(still).to_contain_text(re.compile(f"{re.escape(miss['name'])}.*Predicted: no effusion"))
    assert "model not found" not in exported and "widget-view" not in page.locator("body").inner_html()


def test_a_clinician_names_strikes_out_teaches_and_undoes(lab, marked_run, tmp_path):
    page, file = lab.page, tmp_path / "review.json"
    page.set_default_timeout(120_000)
    cohort = f"ms.Cohort.from_table({str(marked_run / 'labels.csv')!r}, label='ill')"
    call = f"ms.review(ms.load_model({str(marked_run / 'model')!r}), {cohort}, {str(file)!r})"
    lab.open("review.ipynb", [f"import medmicn_short as ms\n{call}"])
    lab.run_cell(0)
    review = page.locator(".medmicn-review")
    menu, name = review.get_by_label("Concept", exact=True), review.get_by_label("Name", exact=True)

    def press(words):
        review.get_by_role("button", name=words, exact=True).click()

    expect(review.get_by_alt_text("where the concept is strongest")).to_have_count(2)
    name.fill("<i>$spot$")
    press("Next")  # leaving the box gives the name to the concept that was shown
    expect(menu.locator("option:checked")).to_contain_text(re.compile(r"concept\s2"))
    expect(menu).to_contain_text(re.compile(r"concept\s1:\s<i>\$spot\$"))
    name.fill("<i>$spot$")
    name.press("Enter")
    expect(review.get_by_role("status").first).to_contain_text("The name '<i>$spot$' is taken")
    press("Strike out")
    expect(review).to_contain_text("It is struck out.")
    press("Undo")
    expect(review.get_by_role("button", name="Strike out")).to_be_visible()

    review.get_by_label("Your own").fill("dot")
    press("Teach it")
    for number, question in enumerate(review.locator(".medmicn-page > *").nth(n) for n in range(10)):
        question.get_by_role("button", name="Yes" if number % 2 else "No").click()
    expect(review).to_contain_text("10 marks so far")
    expect(review.locator(".medmicn-page .mod-active")).to_have_count(0)
    press("Undo")
    expect(review.locator(".medmicn-page .mod-active")).to_have_text(["No", "Yes"] * 4 + ["No"])
    page.screenshot(path=tmp_path / "review.png")
    assert [step["action"] for step in json.loads(file.read_text())["steps"]] == ["name"] * 2 + ["mark"] * 9
    expect(page.locator(".medmicn-kept")).to_be_hidden()
    expect(review.locator("i", has_text="spot")).to_have_count(0)
