// One answer on the page, from its wait to its figures. Chat and the live view both use it.

import { element, fromTemplate } from "./dom.js";
import { count, duration, number } from "./format.js";

// The runbook's wait reasons.
const WAITS_FOR = {
  token_budget: "earlier requests",
  seq_slots: "a free sequence",
  lora_slots: "a free adapter slot",
  kv_blocks: "room in the KV cache",
  embedding_window: "room for embeddings",
  encoder: "the vision encoder",
  shared_prefix: "a prefix that is being computed",
  grammar: "the grammar to compile",
  step: "a long step to end",
  tower: "the vision encoder",
  cache_room: "room in the encoder's cache",
  pixels: "the pixels",
  media: "the media to be prepared",
  pod: "a pod that is ready",
};

export class Answer {
  node = fromTemplate("answer-template");
  text = "";
  reasoning = "";
  #usualCause = this.#part(".cause").textContent;

  #part(selector) {
    return this.node.querySelector(selector);
  }

  /** Without a reason, the request is advancing. */
  showWait({ reason = "", detail = "", remedy = "" } = {}) {
    const cause = reason ? `Waiting for ${WAITS_FOR[reason] ?? "the server"}` : this.#usualCause;
    this.#part(".cause").textContent = cause;
    this.#part(".headline code").textContent = reason;
    this.#part(".detail").textContent = detail;
    this.#part(".remedy").textContent = remedy && `If it lasts: ${remedy}`;
  }

  append(text, reasoning) {
    this.#part(".wait").hidden = true;
    const thoughts = this.#part(".reasoning");
    if (reasoning) {
      if (!this.reasoning) thoughts.open = !this.text;
      thoughts.hidden = false;
      this.reasoning += reasoning;
      // Appending, unlike replacing the text, keeps what the reader has selected.
      thoughts.querySelector("p").append(reasoning);
    }
    if (text) {
      if (!this.text) thoughts.open = false;
      this.text += text;
      const shown = this.#part(".text");
      // Many models begin with a space.
      shown.append(shown.textContent ? text : text.trimStart());
    }
  }

  /** Every field is optional, because an answer may be stopped or fail at any point. */
  finish({ firstTokenSeconds, usage, notes = [], problem = "" }) {
    this.node.ariaBusy = "false";
    this.#part(".wait").hidden = true;
    this.#part(".problem").textContent = problem;
    this.#part(".notes").append(...notes.map((note) => element("li", {}, note)));
    if (firstTokenSeconds !== undefined) this.#addFact(duration(firstTokenSeconds), "to the first token");
    if (usage) {
      const cached = usage.prompt_tokens_details?.cached_tokens ?? 0;
      const share = Math.floor((100 * cached) / usage.prompt_tokens);
      const tokens = `${number(cached)} of ${count(usage.prompt_tokens, "token")}`;
      this.#addFact(`${share}%`, `from cache (${tokens})`);
      this.#addFact(number(usage.completion_tokens), "generated");
    }
  }

  #addFact(figure, meaning) {
    this.#part(".facts").append(element("li", {}, element("b", {}, figure), ` ${meaning}`));
  }
}
