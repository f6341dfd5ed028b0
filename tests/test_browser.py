"""The explorer in a real JupyterLab, driven by headless Chromium."""

from pathlib import Path

from playwright.sync_api import expect

STORED = Path(__file__).parent / "stored"


def test_flipping_a_concept_changes_the_card(lab):
    model, images = str(STORED / "model_1_rulebook_head"), sorted(map(str, STORED.glob("*.png")))
    lab.open("explore.ipynb", [f"import medmicn_short as ms\nms.explore(ms.load_model({model!r}), {images!r})"])
    lab.run_cell(0)
    caption = (page := lab.page).locator(".widget-html em")
    expect(caption).to_contain_text("Predicted: no effusion")

    page.get_by_label("blunted costophrenic angle").click()
    expect(caption).to_contain_text("Predicted: effusion")
    expect(caption).not_to_contain_text("NOT blunted")
    page.get_by_role("button", name="Undo the flips").click()
    expect(caption).to_contain_text("Predicted: no effusion")
