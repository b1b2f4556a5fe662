// The server's two routes. Their URLs are relative, so that the page works behind a path prefix.

import { authorization } from "./key.js";

const STATUS_TIMEOUT_MS = 10_000;

/** The server answered, and said no. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function fetchStatus() {
  const response = await request("status", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
  return response.json();
}

/** Yields the chunks of an answer. Aborting the signal hangs up, which ends the request on the server. */
export async function* streamChat(fields, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const body = JSON.stringify({ ...fields, ...streaming });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  for await (const line of lines(response.body)) {
    signal.throwIfAborted();
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Refusal(chunk.error.message);
    yield chunk;
  }
  throw new Error("the stream ended early");
}

async function request(url, options) {
  const headers = { ...authorization(), ...(options.body && { "content-type": "application/json" }) };
  const response = await fetch(url, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error is not JSON
  throw new Refusal(body?.error?.message ?? `HTTP status ${response.status}`, response.status);
}

async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const found = (unfinished + piece.value).split("\n");
    unfinished = found.pop();
    yield* found;
  }
}
