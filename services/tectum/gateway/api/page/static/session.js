// A live session: the WebSocket, and the pace at which frames go into it.

import { openSocket } from "./server.js";

const FRAME_INTERVAL_MS = 250;

export class Session {
  #socket = openSocket("v1/live");
  #grabFrame;
  #listener;
  #hasStarted = false;
  #isClosed = false;
  /** The one frame that the server has not yet reported on. */
  #frameInFlight;
  #lastGrabAt = -Infinity;

  /**
   * The listener has onStarted(), onFrame(event, jpeg) for each frame's `frame` or `error` event,
   * onQuestion(event), onProblem(message), and onLost(message) for an end that close() did not ask for.
   */
  constructor(start, grabFrame, listener) {
    this.#grabFrame = grabFrame;
    this.#listener = listener;
    this.#socket.onopen = () => this.send({ type: "start", ...start });
    this.#socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    this.#socket.onclose = () => {
      this.#lose(
        this.#hasStarted
          ? "The connection to the server was lost."
          : "The server opened no session. A proxy in front of it must pass WebSockets on.",
      );
    };
  }

  send(message) {
    this.#socket.send(JSON.stringify(message));
  }

  close() {
    this.#isClosed = true;
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
  }

  #lose(message) {
    this.close();
    this.#listener.onLost(message);
  }

  #receive(event) {
    if (event.type === "error" && (event.final || !this.#hasStarted)) {
      this.#lose(event.error.message);
    } else if (event.type === "started") {
      this.#hasStarted = true;
      this.#listener.onStarted();
      this.#sendNextFrame();
    } else if (Number.isInteger(event.index)) {
      this.#listener.onFrame(event, this.#frameInFlight);
      this.#sendNextFrame();
    } else if (event.id) {
      this.#listener.onQuestion(event);
    } else if (event.type === "error") {
      this.#listener.onProblem(event.error.message);
    }
  }

  /** A frame is taken only once the last has had its event, so none grows old in a queue. */
  async #sendNextFrame() {
    do {
      const pause = this.#lastGrabAt + FRAME_INTERVAL_MS - performance.now();
      await new Promise((resolve) => setTimeout(resolve, Math.max(0, pause)));
      this.#lastGrabAt = performance.now();
      this.#frameInFlight = await this.#grabFrame();
      if (this.#isClosed) return;
    } while (!this.#frameInFlight);
    this.#socket.send(this.#frameInFlight);
  }
}
