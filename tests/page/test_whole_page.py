"""What holds in both views: the content policy, the key, and a phone's width."""

import pytest
from playwright.sync_api import expect

from tests.page.driving import (
    KEY,
    add_to_requests,
    ask_live,
    attach,
    enter_key,
    file,
    finished_answer,
    send,
    start_watching,
)
from tests.support.media import encode, picture

SCROLLS_SIDEWAYS = """() => [...document.querySelectorAll("*")]
  .filter(node => node.matches("html, body") || getComputedStyle(node).overflowX === "auto")
  .filter(node => node.scrollWidth > node.clientWidth)
  .map(node => node.id || node.className || node.tagName)"""


@pytest.mark.parametrize("path", ["/", "/page/main.js"])
def test_its_files_come_with_a_policy_that_allows_no_other_host(tiny_server, path):
    headers = tiny_server.http.get(path).raise_for_status().headers
    policy = dict(rule.split(" ", 1) for rule in headers["content-security-policy"].split("; "))
    assert policy["default-src"] == "'none'"
    assert set(" ".join(policy.values()).split()) == {"'none'", "'self'", "'script'", "blob:"}
    assert headers["x-content-type-options"] == "nosniff"


def test_it_asks_for_the_key_until_that_is_right_and_remembers_it(visit, scripted):
    page = visit(scripted.page_url)
    dialog = page.get_by_role("dialog", name="This server needs an API key")
    enter_key(page, "wrong")
    expect(dialog).to_contain_text("did not accept that key")
    enter_key(page, KEY)
    expect(dialog).to_be_hidden()

    page.reload()
    add_to_requests(page, seed=scripted.seed_for("Welcome."), enable_thinking=False)
    send(page, "Hello")
    expect(finished_answer(page).locator(".text")).to_have_text("Welcome.")


def test_nothing_scrolls_sideways_on_a_phone(visit, tiny_server):
    page = visit(tiny_server.url, viewport={"width": 320, "height": 640})
    word = "w" * 200
    add_to_requests(page, guided_choice=[word])
    wide = file(f"{word}.png", "image/png", encode(picture(0, (900, 90))))
    attach(page, wide)
    send(page, word)
    finished_answer(page)
    attach(page, wide, wide)
    assert page.evaluate(SCROLLS_SIDEWAYS) == []
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)

    start_watching(page)
    ask_live(page, word)
    finished_answer(page)
    assert page.evaluate(SCROLLS_SIDEWAYS) == []
