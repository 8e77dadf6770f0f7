// The conversation: each turn is sent with all those before it.

import { Answer } from "./answer.js";
import { streamCompletion } from "./completion.js";
import { chosenModel, connect } from "./connection.js";
import { byId, element } from "./dom.js";
import { focusDraft, restoreDraft, setUpDraft, takeDraft } from "./draft.js";
import { notesOn } from "./notes.js";
import { KeyNeeded } from "./server.js";

const NEAR_THE_END_PX = 60;

const scroller = byId("chat-scroller");
const problem = byId("chat-problem");
const messages = [];
const attachments = [];
/** The AbortController of the answer that is under way. */
let running;

async function send() {
  const draft = running ? undefined : takeDraft();
  if (!draft) return;
  const answer = new Answer();
  const turn = element("div", { className: "turn" }, questionNode(draft), answer.node);
  byId("turns").append(turn);
  scroller.scrollTop = scroller.scrollHeight;
  problem.textContent = "";
  setRunning(new AbortController());

  const { question, error, ...outcome } = await ask(draft, answer, running.signal);
  const wasStopped = running.signal.aborted;
  const failure = error && !wasStopped ? error.message : "";
  if (outcome.firstTokenSeconds === undefined) {
    // The turn never began, so it goes back to be edited and sent again.
    turn.remove();
    restoreDraft(draft);
    problem.textContent = error instanceof KeyNeeded ? "" : failure;
    if (failure) connect();
  } else {
    messages.push(question, { role: "assistant", content: answer.text, reasoning: answer.reasoning || null });
    attachments.push(...draft.attachments);
    const notes = notesOn(outcome.usage, outcome.finishReason, attachments);
    if (error && wasStopped) notes.push("You stopped this answer.");
    followTheEnd(() => answer.finish({ ...outcome, notes, problem: failure }));
  }
  setRunning(undefined);
}

/** Streams into `answer`. Returns as much as was learned, with the `error` if there was one. */
async function ask(draft, answer, signal) {
  const outcome = {};
  try {
    const content = await Promise.all(draft.attachments.map((attachment) => attachment.part()));
    if (draft.text) content.push({ type: "text", text: draft.text });
    outcome.question = { role: "user", content };
    const body = { model: chosenModel(), messages: [...messages, outcome.question] };
    const showWait = (waiting) => followTheEnd(() => answer.showWait(waiting));
    const sentAt = performance.now();
    for await (const { choices: [choice], usage } of streamCompletion(body, signal, showWait)) {
      outcome.firstTokenSeconds ??= (performance.now() - sentAt) / 1000;
      outcome.usage = usage ?? outcome.usage;
      outcome.finishReason ??= choice?.finish_reason;
      followTheEnd(() => answer.append(choice?.delta.content, choice?.delta.reasoning));
    }
  } catch (error) {
    outcome.error = error;
  }
  return outcome;
}

function questionNode(draft) {
  const files = element("ul", { className: "files" }, ...draft.attachments.map(({ node }) => node));
  const text = element("p", { className: "bubble", dir: "auto" }, draft.text);
  return element("article", { className: "question", ariaLabel: "You" }, files, text);
}

/** Keeps the end in view through a change, unless the reader has scrolled away from it. */
function followTheEnd(change) {
  const distance = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  change();
  if (distance < NEAR_THE_END_PX) scroller.scrollTop = scroller.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  // A button that is hidden while it has the focus would drop the keyboard's place.
  if (document.activeElement.matches("#composer button")) focusDraft();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("new-chat").hidden = Boolean(running) || !messages.length;
}

function startAgain() {
  messages.length = 0;
  for (const attachment of attachments.splice(0)) attachment.discard();
  byId("turns").replaceChildren();
  problem.textContent = "";
  setRunning(undefined);
}

export function setUpChat() {
  setUpDraft();
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("new-chat").addEventListener("click", startAgain);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !byId("chat-view").hidden) running?.abort();
  });
}
