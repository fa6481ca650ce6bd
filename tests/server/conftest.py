import os
import shutil

import pytest

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def missing(why):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(why)


@pytest.fixture(scope="module")
def firefox():
    """Playwright drives only its own build of Firefox, so this one is driven by Selenium."""
    from selenium import webdriver

    path = shutil.which("firefox-esr") or shutil.which("firefox")
    if not (path and (driver := shutil.which("geckodriver"))):
        missing("There is no Firefox or no geckodriver on PATH. Install both to test the console.")
    options = webdriver.FirefoxOptions()
    options.binary_location = path
    options.add_argument("-headless")
    for name in ("datareporting.policy.dataSubmissionEnabled", "toolkit.telemetry.enabled"):
        options.set_preference(name, False)
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        yield browser


@pytest.fixture(scope="module")
async def browser():
    from playwright.async_api import async_playwright  # Slow, and few tests need it.

    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        missing("There is no Chromium on PATH. Install it to test the pages.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield browser
        await browser.close()
