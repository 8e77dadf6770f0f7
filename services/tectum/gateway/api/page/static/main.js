// Starts the page, and shows the view that the address names.

import { setUpChat } from "./chat.js";
import { setUpConnection } from "./connection.js";
import { byId } from "./dom.js";
import { focusDraft } from "./draft.js";
import { setUpLive } from "./live.js";

function showView() {
  const shown = location.hash === "#live" ? "live" : "chat";
  for (const view of ["chat", "live"]) {
    byId(`${view}-view`).hidden = view !== shown;
    byId(`${view}-link`).ariaCurrent = view === shown ? "page" : null;
  }
  if (shown === "chat") focusDraft();
}

setUpChat();
setUpLive();
setUpConnection();
addEventListener("hashchange", showView);
showView();
