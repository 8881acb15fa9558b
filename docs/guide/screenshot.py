"""Retakes console.png from a running `stagemesh serve voice`, whose URL it may be given."""

import shutil
import sys
from pathlib import Path

import PIL.Image
from playwright.sync_api import sync_playwright

DOCS = Path(__file__).resolve().parent
FLAGS = [
    "--use-fake-ui-for-media-stream",
    "--use-fake-device-for-media-stream",
    f"--use-file-for-fake-audio-capture={DOCS.parents[1] / 'examples/question.wav'}%noloop",
]

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
    page = browser.new_page(viewport={"width": 1100, "height": 810}, device_scale_factor=1.5)
    page.set_default_timeout(300_000)
    page.goto(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/")
    page.click("#record")
    page.wait_for_selector("#record.danger")
    page.wait_for_timeout(3500)
    page.click("#record")
    page.wait_for_selector("article[data-outcome]")
    page.fill("#text", "Which ocean is the deepest, and what lives there?")
    page.press("#text", "Enter")
    page.wait_for_selector("article:nth-of-type(2) .span >> text=speak")
    page.screenshot(path=DOCS / "console.png")
PIL.Image.open(DOCS / "console.png").quantize(256, PIL.Image.Quantize.MAXCOVERAGE).save(
    DOCS / "console.png", optimize=True
)
