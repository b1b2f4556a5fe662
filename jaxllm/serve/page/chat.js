// The conversation, with its buttons and keys.

import { Refusal, streamChat } from "./api.js";
import { byId } from "./dom.js";
import { followEnd } from "./scroll.js";
import { checkSettings, samplingFields, systemMessages } from "./settings.js";
import { Turn } from "./turn.js";

const prompt = byId("prompt");
const scrollToEnd = followEnd(byId("transcript"), byId("turns"));
const turns = [];
let running = null; // the AbortController of the answer in progress

export function startChat() {
  byId("composer").addEventListener("submit", send);
  byId("stop").addEventListener("click", stop);
  byId("retry").addEventListener("click", retry);
  byId("new-chat").addEventListener("click", newChat);
  prompt.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !isComposing(event)) send(event);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !isComposing(event)) stop();
  });
}

/** Safari ends a composition before the key that confirms it, and marks that key with code 229. */
const isComposing = (event) => event.isComposing || event.keyCode === 229;

function send(event) {
  event.preventDefault();
  const question = prompt.value;
  if (running || !question.trim() || !checkSettings()) return;
  prompt.value = "";
  ask(question);
}

function stop() {
  if (!running) return;
  turns.at(-1).stop();
  end("Stopped.");
}

function retry() {
  if (!checkSettings()) return;
  stop();
  const last = turns.pop();
  last.node.remove();
  ask(last.question);
}

function newChat() {
  for (const turn of turns.splice(0)) turn.node.remove();
  end("New chat.");
}

async function ask(question) {
  const history = turns.flatMap((turn) => turn.messages());
  const messages = [...systemMessages(), ...history, { role: "user", content: question }];
  const turn = new Turn(question);
  turns.push(turn);
  byId("turns").append(turn.node);
  scrollToEnd();
  running = new AbortController();
  const { signal } = running;
  update("Answering.");
  try {
    for await (const chunk of streamChat({ messages, ...samplingFields() }, signal)) turn.add(chunk);
    turn.finish();
    end(turn.answer);
  } catch (error) {
    if (signal.aborted) return;
    const message = `Error: ${error instanceof Refusal ? error.message : "the connection to the server was lost"}`;
    turn.fail(message);
    end(message);
  }
}

function end(announcement) {
  running?.abort();
  running = null;
  update(announcement);
}

/** Screen readers hear an answer once it is whole, not token by token. */
function update(announcement) {
  const focused = document.activeElement;
  byId("send").disabled = Boolean(running);
  byId("stop").disabled = !running;
  byId("retry").disabled = byId("new-chat").disabled = !turns.length;
  if (focused.disabled) prompt.focus();
  byId("announcer").textContent = announcement;
}
