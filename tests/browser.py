"""Fixtures for the tests that drive Chromium."""

import functools
import shutil

import pytest

VIEWPORTS = {"desktop": {"width": 1280, "height": 720}, "phone": {"width": 360, "height": 640}}


@pytest.fixture(scope="module")
def get_page():
    """Return each device's one page. Opening a page costs more than most tests do."""
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium on PATH")

    @functools.cache
    def create_page(device):
        page = browser.new_page(viewport=VIEWPORTS[device], has_touch=device == "phone")
        page.set_default_timeout(300_000)  # The first navigation is slow on a busy machine.
        page.clock.install(time=0)
        page.clock.pause_at(10**6)  # From here on, only a test advances the time.
        return page

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield create_page


@pytest.fixture
def page(get_page, request):
    """The desktop page, or that of the device in an indirect parameter.

    The test fails if a script throws, or if the page requests a resource.
    """
    page, errors = get_page(getattr(request, "param", "desktop")), []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "request": lambda sent: sent.is_navigation_request() or errors.append(sent.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not errors
