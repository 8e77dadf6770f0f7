// The corner of the header that names the model, and the dialog that asks for the API key.

import { byId, element } from "./dom.js";
import { getJson, hasKey, KeyNeeded, setKey } from "./server.js";

const RETRY_MS = 2000;

const state = byId("connection");
const picker = byId("model");
const dialog = byId("key-dialog");
let retryTimer;

/** Empty, for the server's default, until the list of models has come. */
export const chosenModel = () => picker.value;

/** Lists the models, and so finds out whether the key is good. Throws if that fails. */
export async function checkConnection() {
  clearTimeout(retryTimer);
  try {
    showModels((await getJson("v1/models")).data.map((model) => model.id));
  } catch (error) {
    if (error instanceof KeyNeeded) {
      askForKey();
    } else {
      showState("down", "Not connected");
      retryTimer = setTimeout(connect, RETRY_MS);
    }
    throw error;
  }
}

/** For callers that have nothing to add, since the header shows a failure. */
export const connect = () => checkConnection().catch(() => {});

function showState(name, text) {
  state.className = name;
  state.textContent = state.title = text;
  picker.hidden = true;
}

function showModels(names) {
  const chosen = chosenModel();
  const options = names.map((value) => element("option", { value, selected: value === chosen }, value));
  picker.replaceChildren(...options);
  // There is a choice only if the server has adapters or several names.
  showState("up", names.length > 1 ? "" : names[0]);
  picker.hidden = names.length < 2;
  byId("change-key").hidden = !hasKey();
  dialog.close();
}

function askForKey() {
  showState("down", "Needs a key");
  byId("change-key").hidden = false;
  openDialog(hasKey() ? "The server did not accept that key." : "");
}

function openDialog(problem) {
  byId("key-problem").textContent = problem;
  if (!dialog.open) dialog.showModal();
  byId("key").select();
}

export function setUpConnection() {
  byId("change-key").addEventListener("click", () => openDialog(""));
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    setKey(byId("key").value.trim());
    checkConnection().catch((error) => {
      if (!(error instanceof KeyNeeded)) byId("key-problem").textContent = error.message;
    });
  });
  connect();
}
