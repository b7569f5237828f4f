"""Makes the README's picture of a report: .venv/bin/python -m tests.browser.picture"""

import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.browser import build
from tests.browser.conftest import OFFLINE
from tests.unit import made_up

PICTURE = Path(__file__).parents[2] / "docs/report.png"


def main():
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        history, page = Path(folder, "history"), Path(folder, "page.html")
        made_up.write_history(history, made_up.january())
        command = [sys.executable, "-m", "gpuclaim", "report", "--month", "2026-01", history]
        subprocess.run([*command, "--html", page], check=True)
        browser = playwright.chromium.launch(
            executable_path=build.CHROMIUM, args=OFFLINE, env=build.environment(folder)
        )
        window = browser.new_page(viewport={"width": 1200, "height": 900})
        window.goto(page.as_uri())
        plots = window.locator("section").first.bounding_box()
        top = {"x": 0, "y": 0, "width": 1200, "height": plots["y"] + plots["height"] + 16}
        window.screenshot(path=PICTURE, full_page=True, clip=top)


if __name__ == "__main__":
    main()
