import re

import pytest
from playwright.sync_api import expect

from tests.page.driving import HTML, answers, ask_live, finished_answer, start_watching
from tests.support.server import eventually, suspended

# Chromium's fake camera always moves, so this one films a plain canvas.
STILL_CAMERA = """() => {
  const canvas = document.createElement("canvas");
  window.paint = canvas.getContext("2d");
  setInterval(() => paint.fillRect(0, 0, canvas.width, canvas.height), 50);
  navigator.mediaDevices.getUserMedia = async () => canvas.captureStream();
}"""
# Playwright's own events leave out a message that is sent as a Blob.
RECORD_TRAFFIC = """() => {
  window.traffic = [];
  const record = (data) => traffic.push(data instanceof Blob ? {type: "jpeg"} : JSON.parse(data));
  window.WebSocket = class extends WebSocket {
    constructor(...options) {
      super(...options);
      this.addEventListener("message", ({data}) => record(data));
    }
    send(data) {
      record(data);
      super.send(data);
    }
  };
}"""


@pytest.fixture
def traffic(page):
    """Returns the socket's messages of the given types so far, in both directions."""
    page.evaluate(RECORD_TRAFFIC)
    return lambda *types: [m for m in page.evaluate("() => traffic") if m["type"] in types]


def test_a_question_about_the_camera_gets_a_timed_answer_as_text(scripted_page, scripted):
    page = scripted_page
    scripted.write_script("default", HTML)
    start_watching(page)
    ask_live(page, "What is there?")

    answer = finished_answer(page)
    expect(answer.locator(".text")).to_have_text(HTML)
    expect(answer).to_contain_text("to the first token")
    expect(answer).to_contain_text("from cache")
    expect(page.locator(".moment")).to_have_text(re.compile(r"\d+:\d\d"))


def test_a_standing_question_is_answered_again_until_it_is_stopped(page, traffic):
    start_watching(page)
    page.get_by_label("Ask again").check()
    ask_live(page, "And now?")
    expect(page.locator(".moment:not(:empty)").nth(1)).to_be_attached()

    page.get_by_role("button", name="Stop asking").click()
    expect(page.get_by_role("button", name="Stop asking")).to_have_count(0)
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    assert [m["id"] for m in traffic("cancel")] == [m["id"] for m in traffic("ask")]


def test_still_frames_are_counted_as_skipped_and_none_queues_in_the_socket(page, traffic):
    page.evaluate(STILL_CAMERA)
    start_watching(page)
    expect(page.locator(".legend")).to_have_text(re.compile(r"^1 kept ([2-9]|\d\d+) skipped"))
    page.evaluate("() => { paint.fillStyle = 'white' }")
    expect(page.get_by_role("img", name="Frame")).to_have_count(2)

    kinds = [message["type"] for message in traffic("jpeg", "frame")]
    assert set(kinds[0::2]) == {"jpeg"}
    assert set(kinds[1::2]) == {"frame"}


def test_the_screen_is_sent_in_high_detail(page, traffic):
    start_watching(page, "Share a screen")
    (start,) = traffic("start")
    assert start["detail"] == "high"


def test_a_live_question_that_waits_says_so(page, traffic, tiny_server):
    with suspended(tiny_server.children()["encoder"]):
        page.get_by_role("link", name="Live").click()
        page.get_by_role("button", name="Use the camera").click()
        eventually(lambda: traffic("jpeg"))
        ask_live(page, "What is there?")
        expect(answers(page)).to_contain_text("Waiting for")
        expect(answers(page).locator("code")).to_have_text(traffic("waiting")[-1]["reason"])
    expect(finished_answer(page)).to_contain_text("to the first token")


def test_a_refused_question_is_given_back_and_the_session_goes_on(page):
    start_watching(page)
    too_long = " ".join(map(str, range(2000)))
    ask_live(page, too_long)
    expect(finished_answer(page)).to_contain_text("--max-model-len")
    expect(page.get_by_role("textbox", name="Question")).to_have_value(too_long)
    ask_live(page, "Shorter?")
    expect(answers(page).first).to_contain_text("to the first token")


def test_stopping_turns_the_camera_off_and_ends_the_session(page, tiny_server):
    start_watching(page)
    track = page.evaluate_handle("() => document.querySelector('video').srcObject.getTracks()[0]")
    page.get_by_role("button", name="Stop watching").press("Enter")

    expect(page.get_by_role("button", name="Use the camera")).to_be_focused()
    assert track.evaluate("track => track.readyState") == "ended"
    tiny_server.wait_until_nothing_is_held()


def test_without_a_secure_context_it_says_why_there_is_no_camera(visit, tiny_server):
    page = visit(f"http://insecure.test:{tiny_server.port}/#live")
    expect(page.get_by_role("alert")).to_contain_text("https:// or at localhost")
    expect(page.get_by_role("button", name="Use the camera")).to_be_disabled()
