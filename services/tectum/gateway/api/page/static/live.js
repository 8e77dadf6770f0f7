// The live view: starting and stopping a source, and asking about it.

import { CAMERA, grabFrame, isOffered, openStream, SCREEN } from "./capture.js";
import { checkConnection, chosenModel } from "./connection.js";
import { byId } from "./dom.js";
import { clockTime } from "./format.js";
import { FramePanel } from "./frames.js";
import { Questions } from "./questions.js";
import { KeyNeeded } from "./server.js";
import { Session } from "./session.js";

const NEEDS_SECURE_CONTEXT =
  "A browser shares its camera or screen only with a page at https:// or at localhost. " +
  "Forward the server's port to this machine, or serve it with --ssl-certfile and --ssl-keyfile.";

const video = byId("picture");
const input = byId("question");
/** The `session` that is open, with its `frames` and `questions`. */
let watching;
let isStarting = false;

function showProblem(message) {
  byId("live-problem").textContent = message;
}

async function start(source) {
  if (isStarting) return;
  isStarting = true;
  showProblem("");
  try {
    // This comes first, because a browser offers the screen only just after a click.
    video.srcObject = await openStream(source);
    // A browser does not say why a WebSocket was refused, so the key is tried over HTTP.
    await checkConnection();
    await video.play();
    watch(source);
  } catch (error) {
    stop(error instanceof KeyNeeded ? "" : error.message);
  }
  isStarting = false;
}

function watch(source) {
  const settings = { model: chosenModel(), ...source.start };
  const session = new Session(settings, () => grabFrame(video, source), {
    onStarted: () => (byId("ask").disabled = false),
    onFrame: showFrame,
    onQuestion: (event) => watching.questions.receive(event),
    onProblem: showProblem,
    onLost: stop,
  });
  const questions = new Questions(session, (refusedText) => (input.value ||= refusedText));
  watching = { session, questions, frames: new FramePanel() };
  // The browser has a button of its own to stop sharing, and a camera can be unplugged.
  video.srcObject.getVideoTracks()[0].addEventListener("ended", () => stop(""));
  byId("clock").textContent = "Starting";
  showWatching(true);
  input.focus();
}

function showFrame(event, jpeg) {
  showProblem(event.error ? `A frame was refused: ${event.error.message}` : "");
  if (event.error) return;
  watching.frames.add(event, jpeg);
  byId("clock").textContent = `Live ${clockTime(event.time ?? 0)}`;
}

function stop(problem) {
  for (const part of Object.values(watching ?? {})) part.close();
  watching = undefined;
  for (const track of video.srcObject?.getTracks() ?? []) track.stop();
  video.srcObject = null;
  byId("ask").disabled = true;
  showWatching(false);
  showProblem(problem);
}

function showWatching(isWatching) {
  byId("sources").hidden = isWatching;
  byId("overlay").hidden = !isWatching;
  // The camera stays on behind the chat, which the link to this view then shows.
  byId("live-link").classList.toggle("recording", isWatching);
}

function ask() {
  const text = input.value.trim() || input.placeholder;
  input.value = "";
  if (byId("on-change").checked) {
    watching.questions.ask(text, { on_change: true });
  } else {
    // Some frame is nearly always in the encoder, and the answer should not wait for that one.
    watching.questions.ask(text, { wait_for_frames: watching.frames.kept === 0 });
  }
}

export function setUpLive() {
  for (const source of [CAMERA, SCREEN]) {
    const button = byId(`use-${source.name}`);
    button.disabled = !isOffered(source);
    button.addEventListener("click", () => start(source));
  }
  if (!isSecureContext) showProblem(NEEDS_SECURE_CONTEXT);
  byId("stop-watching").addEventListener("click", () => {
    stop("");
    byId("use-camera").focus();
  });
  byId("asker").addEventListener("submit", (event) => {
    event.preventDefault();
    ask();
  });
}
