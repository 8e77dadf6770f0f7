// Calls to the gateway, with the API key.

const STORED_KEY = `tectum-key:${location.pathname}`;

let apiKey = "";
try {
  apiKey = sessionStorage.getItem(STORED_KEY) ?? "";
} catch {
  // A browser may forbid storage. The key is then asked for after each reload.
}

export const hasKey = () => apiKey !== "";

export function setKey(key) {
  apiKey = key;
  try {
    sessionStorage.setItem(STORED_KEY, key);
  } catch {
    // As above.
  }
}

/** The server has refused the key, or wants one. */
export class KeyNeeded extends Error {}

/** Like fetch, but any status other than success is thrown, with the server's own message. */
export async function request(path, { headers, ...options } = {}) {
  const key = apiKey ? { authorization: `Bearer ${apiKey}` } : {};
  let response;
  try {
    response = await fetch(path, { ...options, headers: { ...headers, ...key } });
  } catch (error) {
    throw options.signal?.aborted ? error : new Error("The server cannot be reached.");
  }
  if (response.ok) return response;
  // A proxy's error page is not JSON.
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw response.status === 401 ? new KeyNeeded(message) : new Error(message);
}

export const getJson = async (path, options) => (await request(path, options)).json();

/** A browser cannot set a WebSocket's headers, so the key goes as a subprotocol, in base64url. */
export function openSocket(path) {
  const url = new URL(path, document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  const encoded = btoa(apiKey).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  return new WebSocket(url, apiKey ? ["tectum", `tectum-key.${encoded}`] : ["tectum"]);
}
