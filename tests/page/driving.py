"""What a user does on the page, and where to look for the result."""

import json

from playwright.sync_api import expect

# Its base64 has padding and both of the characters that a subprotocol's name may not have.
KEY = "k?>>>???~~~~a"
PREFIX = "/vision"
HTML = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>bold</b> &amp;'


def enter_key(page, key):
    page.get_by_placeholder("API key").fill(key)
    page.keyboard.press("Enter")


def add_to_requests(page, **fields):
    """Gives each chat request fields that the page has no control for. Returns the bodies sent."""
    bodies = []

    def extend(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | fields))

    page.route("**/v1/chat/completions", extend)
    return bodies


def file(name, media_type, data):
    return {"name": name, "mimeType": media_type, "buffer": data}


def attach(page, *files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add files").click()
    chooser.value.set_files(files)


def message_box(page):
    return page.get_by_role("textbox", name="Message")


def send(page, text):
    message_box(page).fill(text)
    page.keyboard.press("Enter")


def answers(page):
    return page.get_by_role("article", name="Answer")


def finished_answer(page, number=0):
    answer = answers(page).nth(number)
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def start_watching(page, button="Use the camera"):
    page.get_by_role("link", name="Live").click()
    page.get_by_role("button", name=button).click()
    expect(page.get_by_role("img", name="Frame").first).to_be_visible()


def ask_live(page, text):
    page.get_by_role("textbox", name="Question").fill(text)
    page.get_by_role("button", name="Ask", exact=True).click()
