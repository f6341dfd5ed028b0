"""Save a report's first screen, at 1280 × 800 pixels, as a small PNG. It needs Chromium.

The README's picture is made with:

    make report
    .venv/bin/python tools/screenshot.py results/short_sweep/report.html docs/first_screen.png
"""

import io
import os
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright


def save_first_screen(report: Path, picture: Path) -> None:
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    root = hasattr(os, "geteuid") and os.geteuid() == 0  # where Chromium will not start in its sandbox
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=quiet, chromium_sandbox=not root)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(report.resolve().as_uri())
        opening = page.locator("header").bounding_box()
        screen = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    bottom = min(800, round(opening["y"] + opening["height"]) + 10) if opening else 800
    screen.crop((0, 0, 1280, bottom)).quantize(128, dither=Image.Dither.NONE).save(picture, optimize=True)


if __name__ == "__main__":
    save_first_screen(*map(Path, sys.argv[1:]))
