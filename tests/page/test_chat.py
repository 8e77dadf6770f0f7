import re

from playwright.sync_api import expect

from tests.page.driving import (
    HTML,
    add_to_requests,
    answers,
    attach,
    file,
    finished_answer,
    message_box,
    send,
)
from tests.support.media import clip, encode, picture
from tests.support.pdfs import numbered_pdf
from tests.support.server import suspended

PHOTO = file("photo.png", "image/png", encode(picture(0)))

GIVE_FILE = """([how, name, bytes]) => {
  const files = new DataTransfer();
  files.items.add(new File([new Uint8Array(bytes)], name, {type: "image/png"}));
  document.activeElement.dispatchEvent(how === "drop"
    ? new DragEvent("drop", {dataTransfer: files, bubbles: true})
    : new ClipboardEvent("paste", {clipboardData: files, bubbles: true}));
}"""
STOP_AT_THE_FIRST_TEXT = """() => new MutationObserver((_, observer) => {
  if (!document.querySelector(".answer .text")?.textContent) return;
  observer.disconnect();
  document.getElementById("stop").click();
}).observe(document.body, {childList: true, subtree: true})"""


def test_uploads_reach_the_model_and_the_answer_says_what_was_left_out(page):
    bodies = add_to_requests(page, guided_choice=["Three files."])
    animation = encode(picture(1), "GIF", save_all=True, append_images=[picture(2)])
    attach(
        page,
        file("moving.gif", "image/gif", animation),
        file("clip.mp4", "video/mp4", clip([picture(3), picture(4)])),
        file("report.pdf", "application/pdf", numbered_pdf(1)),
    )
    send(page, "What are these?")

    answer = finished_answer(page)
    expect(answer.locator(".text")).to_have_text("Three files.")
    expect(answer).to_contain_text(re.compile(r"clip\.mp4: the model saw \d+ frames"))
    expect(answer).to_contain_text("moving.gif: an animation")
    (message,) = bodies[0]["messages"]
    assert [part["type"] for part in message["content"]] == ["file", "file", "file", "text"]


def test_files_can_be_dropped_pasted_and_removed(page):
    for how in ("drop", "paste"):
        page.evaluate(GIVE_FILE, [how, f"{how}.png", list(PHOTO["buffer"])])
    files = page.get_by_role("list", name="Files to send").locator(".name")
    expect(files).to_have_text(["drop.png", "paste.png"])
    page.get_by_role("button", name="Remove drop.png").click()
    expect(files).to_have_text(["paste.png"])


def test_a_second_turn_carries_the_first_and_shows_how_much_came_from_cache(page):
    bodies = add_to_requests(page, guided_choice=["A picture."], cache_salt="two turns")
    attach(page, PHOTO)
    send(page, "What is it?")
    expect(finished_answer(page)).to_contain_text("0% from cache (0 of")
    send(page, "Are you sure?")

    second = finished_answer(page, 1)
    expect(second).to_contain_text(re.compile(r"\d m?s to the first token"))
    expect(second).to_contain_text(re.compile(r"[1-9]\d% from cache"))
    assert [message["role"] for message in bodies[1]["messages"]] == ["user", "assistant", "user"]
    assert bodies[1]["messages"][1]["content"] == "A picture."

    page.get_by_role("button", name="New chat").click()
    send(page, "Hello")
    finished_answer(page)
    assert len(bodies[2]["messages"]) == 1


def test_an_answer_shows_while_it_streams_and_can_be_stopped(page, tiny_server):
    add_to_requests(page, ignore_eos=True, guided_regex="[a-z]+")
    page.evaluate(STOP_AT_THE_FIRST_TEXT)
    send(page, "Go on and on.")

    answer = finished_answer(page)
    expect(answer).to_contain_text("You stopped this answer.")
    expect(answer.locator(".text")).not_to_be_empty()
    expect(answer).to_contain_text("from cache")
    tiny_server.wait_until_nothing_is_held()


def test_a_refusal_shows_the_servers_message_and_keeps_the_draft(page, tiny_server):
    add_to_requests(page, guided_choice=["Better."])
    attach(page, file("broken.png", "image/png", PHOTO["buffer"][:200]))
    with page.expect_response("**/v1/chat/completions") as refusal:
        send(page, "What is this?")

    assert refusal.value.status == 400
    expect(page.get_by_role("alert")).to_have_text(refusal.value.json()["error"]["message"])
    expect(message_box(page)).to_have_value("What is this?")
    page.get_by_role("button", name="Remove broken.png").click()
    page.keyboard.press("Enter")
    expect(finished_answer(page).locator(".text")).to_have_text("Better.")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_file_over_the_servers_limit_is_refused_with_the_flag(page, tmp_path):
    large = tmp_path / "large.mp4"
    large.write_bytes(bytes(13 * 2**20))  # In base64, it is over the limit of 16 MiB.
    attach(page, large)
    send(page, "What happens?")
    expect(page.get_by_role("alert")).to_contain_text("--max-request-bytes")


def test_a_waiting_request_shows_its_reason_until_it_is_answered(page, tiny_server):
    add_to_requests(page, guided_choice=["At last."], cache_salt="waits")
    attach(page, PHOTO)
    with suspended(tiny_server.children()["encoder"]):
        send(page, "What is it?")
        expect(answers(page)).to_contain_text("Waiting for the vision encoder")
        expect(answers(page)).to_contain_text("If it lasts: ")
    expect(finished_answer(page).locator(".text")).to_have_text("At last.")
    expect(page.get_by_text("Waiting for")).to_be_hidden()


def test_the_keyboard_alone_writes_sends_and_stops(page, tiny_server):
    add_to_requests(page, guided_choice=["Done."])
    page.keyboard.type("One")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("Two")
    page.keyboard.press("Tab")
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Enter")
    chooser.value.set_files(PHOTO)
    expect(message_box(page)).to_be_focused()

    with suspended(tiny_server.children()["decode"]):
        with page.expect_request("**/v1/chat/completions"):
            page.keyboard.press("Enter")
        page.keyboard.press("Escape")
        expect(message_box(page)).to_have_value("One\nTwo")
    page.keyboard.press("Enter")
    expect(finished_answer(page).locator(".text")).to_have_text("Done.")


def test_html_in_reasoning_an_answer_or_a_files_name_stays_text(scripted_page, scripted):
    page = scripted_page
    seed = scripted.seed_for(f"Hm, {HTML}\n</think>\n\n{HTML}")
    add_to_requests(page, seed=seed, enable_thinking=True)
    attach(page, PHOTO | {"name": HTML})
    send(page, HTML)

    answer = finished_answer(page)
    expect(answer.locator(".text")).to_have_text(HTML)
    expect(page.locator(".question :is(.name, .bubble)")).to_have_text([HTML, HTML])
    thoughts = answer.get_by_text(f"Hm, {HTML}")
    expect(thoughts).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(thoughts).to_be_visible()
    expect(page.locator("body script, img[src=x], b:text('bold')")).to_have_count(0)
    expect(page).to_have_title("Tectum")
