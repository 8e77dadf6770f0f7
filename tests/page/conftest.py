import contextlib
import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.page.driving import KEY, PREFIX, enter_key
from tests.support.scripted_model import ScriptedModel
from tests.support.server import eventually
from tests.support.tools import tool

_PATIENCE_MS = 90_000  # It only keeps a broken test from hanging.
_FLAGS = [
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    # A name for loopback that the browser does not count as a secure context.
    "--host-resolver-rules=MAP insecure.test 127.0.0.1",
]


# While Playwright runs, its event loop owns the thread, and other tests could start none.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=_PATIENCE_MS)
    program = shutil.which("chromium") or tool("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.fspath(program), args=_FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a page. Afterwards, it must have raised nothing, and asked no other host."""
    faults = []

    def visit(url, **options):
        def check_host(request):
            if urlsplit(request.url.removeprefix("blob:")).netloc != urlsplit(url).netloc:
                faults.append(f"requested {request.url}")

        def check_message(message):
            if "Content Security Policy" in message.text:
                faults.append(message.text)

        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.set_default_timeout(_PATIENCE_MS)
        page.on("request", check_host)
        page.on("websocket", check_host)
        page.on("console", check_message)
        page.on("pageerror", faults.append)
        # Playwright catches file choosers only from a moment after it is first asked to.
        page.on("filechooser", lambda _: None)
        page.goto(url)
        return page

    with contextlib.ExitStack() as stack:
        yield visit
    assert faults == []


@pytest.fixture
def page(visit, tiny_server):
    return visit(tiny_server.url)


@pytest.fixture(scope="package")
def scripted(tiny, tmp_path_factory):
    """A model that writes what a test tells it to, behind a key and under a prefix."""
    with contextlib.ExitStack() as stack:
        flags = [f"--api-key={KEY}", f"--root-path={PREFIX}"]
        model = _WithEncoder(tiny("qwen3_5"), tmp_path_factory.mktemp("scripts"), stack, *flags)
        eventually(lambda: model.gateway.metrics()["tectum_pods_ready:encoder"] == 1)
        model.page_url = f"{model.gateway.url}{PREFIX}/"
        yield model


class _WithEncoder(ScriptedModel):
    def start_gateway(self, pods, *flags):
        return super().start_gateway(pods, f"--encoder={self.start_encoder().address}", *flags)


@pytest.fixture
def scripted_page(visit, scripted):
    page = visit(scripted.page_url)
    enter_key(page, KEY)
    expect(page.get_by_role("dialog")).to_be_hidden()
    return page
