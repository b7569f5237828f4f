import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.browser import build
from tests.browser.tab import Tab

# Playwright adds the flags that keep Chromium from fetching updates. These stop all else.
OFFLINE = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    program = shutil.which(os.environ.get("CHROMIUM") or build.CHROMIUM)
    if not program:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("no Chromium: run `make browser-tests`, and on Ubuntu name one with CHROMIUM=")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program,
            args=["--disable-gpu", *OFFLINE],
            env=build.environment(tmp_path_factory.mktemp("home")),
            chromium_sandbox=os.geteuid() != 0,  # As root, it does not start with its sandbox.
        )
        yield browser
        browser.close()


@pytest.fixture
def tab(browser, tmp_path):
    context = browser.new_context(viewport={"width": 1280, "height": 900})
    yield Tab(context.new_page(), tmp_path)
    context.close()
