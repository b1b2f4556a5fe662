// Asks for the server's status every second, and shows it.

import { fetchStatus } from "./api.js";
import { byId, setText } from "./dom.js";
import { onNewKey, showKeyForm } from "./key.js";
import { drawLoad } from "./load.js";
import { drawMesh } from "./mesh.js";

const INTERVAL_MS = 1000;
const NOTICES = {
  loading: "The server is loading its model.",
  draining: "The server is shutting down, and takes no new requests.",
  unavailable: "The server has too few workers to hold the model.",
  unreachable: "The server does not answer. This page keeps trying.",
};

let timer;
let latestPoll = 0;

export function watchServer() {
  onNewKey(poll);
  poll();
}

async function poll() {
  clearTimeout(timer);
  const thisPoll = ++latestPoll;
  const { status, error } = await fetchStatus().then(
    (status) => ({ status }),
    (error) => ({ error }),
  );
  if (thisPoll !== latestPoll) return; // it was sent with an earlier key
  timer = setTimeout(poll, INTERVAL_MS);
  showState(status?.state ?? (error?.status === 401 ? "locked" : "unreachable"));
  byId("live").classList.toggle("stale", !status);
  if (!status) return;
  setText(byId("model"), status.model);
  document.title = `${status.model} · jaxllm`;
  drawMesh(status);
  drawLoad(status);
}

function showState(state) {
  byId("state").dataset.state = state;
  setText(byId("state"), state);
  setText(byId("notice"), NOTICES[state] ?? "");
  if (state !== "unreachable") showKeyForm(state === "locked");
}
