// The message that is being written: its text, and the files that are chosen, dropped or pasted.

import { Attachment } from "./attachment.js";
import { byId } from "./dom.js";

const input = byId("message");
let attachments = [];

export const focusDraft = () => input.focus();

/** Empties the draft and returns what it held, or nothing if it was empty. */
export function takeDraft() {
  const draft = { text: input.value.trim(), attachments };
  if (!draft.text && !attachments.length) return undefined;
  show("", []);
  return draft;
}

/** Puts a message back, before whatever has been written since it was taken. */
export function restoreDraft(draft) {
  const text = [draft.text, input.value].filter(Boolean).join("\n");
  show(text, [...draft.attachments, ...attachments]);
}

function show(text, newAttachments) {
  input.value = text;
  attachments = newAttachments;
  byId("draft-files").replaceChildren(...attachments.map(({ node }) => node));
  fitHeight();
}

function fitHeight() {
  input.style.height = "auto";
  // A hidden view has no height to measure.
  if (input.scrollHeight) input.style.height = `${input.scrollHeight}px`;
}

function add(files) {
  show(input.value, [...attachments, ...Array.from(files, (file) => new Attachment(file, remove))]);
  location.hash = "chat";
  focusDraft();
}

function remove(attachment) {
  attachments = attachments.filter((other) => other !== attachment);
  attachment.discard();
  focusDraft();
}

function acceptDrops() {
  const target = byId("drop-target");
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    target.hidden = false;
  });
  // The target covers the window, so a drag that leaves it has left the page.
  target.addEventListener("dragleave", () => (target.hidden = true));
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    target.hidden = true;
    add(event.dataTransfer.files);
  });
}

export function setUpDraft() {
  const picker = byId("file-picker");
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    add(picker.files);
    picker.value = ""; // So that choosing the same file again is a change too.
  });
  acceptDrops();
  document.addEventListener("paste", (event) => {
    if (!event.clipboardData.files.length) return;
    event.preventDefault();
    add(event.clipboardData.files);
  });
  input.addEventListener("input", fitHeight);
  input.addEventListener("keydown", (event) => {
    // While a word is composed, as in Japanese, Enter only confirms the word.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    input.form.requestSubmit();
  });
}
