// Which frames the model has in its window, and which were skipped as still.

import { byId, element } from "./dom.js";
import { number } from "./format.js";

const MAX_TICKS = 160;

export class FramePanel {
  kept = 0;
  #still = 0;
  #window = [];

  constructor() {
    byId("ticks").replaceChildren();
    this.#showCounts();
    byId("frames").hidden = false;
  }

  add(event, jpeg) {
    if (event.kept) {
      this.kept += 1;
      const url = URL.createObjectURL(jpeg);
      const picture = element("img", { src: url, alt: `Frame ${event.index}` });
      const node = element("li", {}, picture, element("span", {}, `${event.time.toFixed(1)} s`));
      this.#window.push({ index: event.index, url, node });
      byId("window").append(node);
      this.#dropBefore(event.window_start);
    } else if (event.reason === "still") {
      this.#still += 1;
    }
    const ticks = byId("ticks");
    ticks.append(element("i", { className: event.kept ? "kept" : "" }));
    if (ticks.childElementCount > MAX_TICKS) ticks.firstChild.remove();
    this.#showCounts();
  }

  close() {
    this.#dropBefore(Infinity);
    byId("frames").hidden = true;
  }

  #dropBefore(index) {
    while (this.#window[0]?.index < index) {
      const { url, node } = this.#window.shift();
      node.remove();
      URL.revokeObjectURL(url);
    }
  }

  #showCounts() {
    byId("kept-count").textContent = `${number(this.kept)} kept`;
    byId("still-count").textContent = `${number(this.#still)} skipped as still`;
  }
}
