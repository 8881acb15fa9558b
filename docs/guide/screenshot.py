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
    page = browser.new_page(viewport={"width": 1100, "height": 890}, device_scale_factor=1.5)
    page.set_default_timeout(300_000)
    page.goto(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/")
    page.click("#call")
    page.wait_for_selector("article[data-outcome=done]")
    page.wait_for_timeout(2000)
    page.fill("#text", "Which ocean is the deepest? Answer in one sentence.")
    page.press("#text", "Enter")
    page.wait_for_selector("article:nth-of-type(2)[data-outcome=done]")
    page.screenshot(path=DOCS / "console.png")
PIL.Image.open(DOCS / "console.png").quantize(256, PIL.Image.Quantize.MAXCOVERAGE).save(
    DOCS / "console.png", optimize=True
)
