// A live session's questions, and the list of their answers.

import { Answer } from "./answer.js";
import { byId, fromTemplate } from "./dom.js";
import { clockTime, count } from "./format.js";
import { notesOn } from "./notes.js";

const MAX_ANSWERS_SHOWN = 50;
// An answer about a moving scene is of use only if it comes soon. Without randomness, a change in
// a standing question's answer means a change in the picture.
const SAMPLING = { max_tokens: 128, reasoning_effort: "none", temperature: 0 };

export class Questions {
  #session;
  #onRefused;
  /** By id: its `text`, a standing one's `row`, and the `card` and `answer` that are under way. */
  #open = new Map();
  #asked = 0;

  constructor(session, onRefused) {
    this.#session = session;
    this.#onRefused = onRefused;
  }

  ask(text, fields) {
    const id = `q${++this.#asked}`;
    const question = { text };
    this.#open.set(id, question);
    if (fields.on_change) {
      question.row = fromTemplate("standing-template");
      question.row.querySelector(".asked").textContent = text;
      question.row.querySelector("button").addEventListener("click", () => this.#cancel(id));
      byId("standing").append(question.row);
    }
    beginAnswer(question);
    this.#session.send({ type: "ask", id, text, ...SAMPLING, ...fields });
  }

  receive(event) {
    const question = this.#open.get(event.id);
    if (!question) return; // Events may cross a cancellation.
    const answer = question.answer ?? beginAnswer(question);
    if (event.type === "waiting") {
      answer.showWait(event);
    } else if (event.type === "delta") {
      answer.append(event.text, event.reasoning);
    } else if (event.type === "answer") {
      finishAnswer(question, event);
      if (!question.row) this.#forget(event.id);
    } else if (event.type === "error") {
      const notes = event.will_retry ? ["It will be asked again."] : [];
      answer.finish({ problem: event.error.message, notes });
      question.answer = undefined;
      if (event.will_retry) return;
      this.#forget(event.id);
      this.#onRefused(question.text);
    }
  }

  close() {
    for (const id of this.#open.keys()) this.#forget(id);
  }

  #cancel(id) {
    this.#session.send({ type: "cancel", id });
    this.#forget(id);
    byId("question").focus();
  }

  #forget(id) {
    const { row, answer } = this.#open.get(id);
    this.#open.delete(id);
    row?.remove();
    answer?.finish({ notes: ["Stopped before the answer was complete."] });
  }
}

function beginAnswer(question) {
  question.answer = new Answer();
  question.card = fromTemplate("live-answer-template");
  question.card.querySelector(".asked").textContent = question.text;
  question.card.querySelector(".asked").title = question.text;
  question.card.append(question.answer.node);
  const list = byId("live-answers");
  list.prepend(question.card);
  if (list.childElementCount > MAX_ANSWERS_SHOWN) list.lastChild.remove();
  return question.answer;
}

function finishAnswer(question, { times, usage, finish_reason, time_to_first_token }) {
  // An answer is timed by the newest frame that it is about.
  question.card.querySelector(".moment").textContent = clockTime(times.at(-1) ?? 0);
  question.card.querySelector(".frame-count").textContent = count(times.length, "frame");
  const notes = notesOn(usage, finish_reason);
  question.answer.finish({ firstTokenSeconds: time_to_first_token, usage, notes });
  question.answer = undefined;
}
