// One streamed chat completion, and why it waits.

import { getJson, request } from "./server.js";

const POLL_MS = 1000;

/** Yields the stream's chunks. Until the first, `onWaiting` hears each second why there is none. */
export async function* streamCompletion(body, signal, onWaiting) {
  const traceId = randomHex(16);
  const polling = new AbortController();
  pollWaitReason(traceId, polling.signal, onWaiting);
  // The server holds back its status until the first token, so this is the whole wait.
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json", traceparent: `00-${traceId}-${randomHex(8)}-01` },
    body: JSON.stringify({
      ...body,
      stream: true,
      // With usage in every chunk, an answer that is stopped has its figures too.
      stream_options: { include_usage: true, continuous_usage_stats: true },
    }),
    signal,
  }).finally(() => polling.abort());

  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection ended before the answer did.");
}

/** Ends early if the connection breaks or the request is aborted. */
async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const pieces = (unfinished + value).split("\n");
    unfinished = pieces.pop();
    yield* pieces;
  }
}

async function pollWaitReason(traceId, signal, onWaiting) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    // A failed poll is no news: the request itself reports whatever is wrong.
    const status = await getJson("status", { signal }).catch(() => null);
    if (signal.aborted) return;
    const waiting = (status?.pods ?? []).flatMap((pod) => pod.waiting ?? []);
    if (status) onWaiting(waiting.find((entry) => entry.trace_id === traceId));
  }
}

function randomHex(bytes) {
  const values = crypto.getRandomValues(new Uint8Array(bytes));
  return Array.from(values, (value) => value.toString(16).padStart(2, "0")).join("");
}
