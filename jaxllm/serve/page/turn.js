// One question and its answer, and how they look.

import { element } from "./dom.js";
import { facts } from "./format.js";
import { Speed } from "./speed.js";

export class Turn {
  #speed = new Speed(performance.now());
  #ending = "";
  #failed = false;
  #answer = new Text();
  #reasoning = new Text();
  #details = element("details", "reasoning", element("summary", "", "Reasoning"), paragraph("", this.#reasoning));
  #stats = element("p", "facts stats");

  constructor(question) {
    this.question = question;
    this.#details.hidden = true;
    this.node = element(
      "article",
      "turn pending",
      element("h2", "unseen", "You"),
      paragraph("question", question),
      element("h2", "unseen", "Model"),
      this.#details,
      paragraph("answer", this.#answer),
      this.#stats,
    );
  }

  get answer() {
    return this.#answer.data;
  }

  /** What later requests repeat. A refused question is left out, or it would get them refused too. */
  messages() {
    if (this.#failed && !this.answer) return [];
    return [
      { role: "user", content: this.question },
      { role: "assistant", content: this.answer },
    ];
  }

  add(chunk) {
    const choice = chunk.choices?.[0];
    this.#answer.appendData(choice?.delta?.content ?? "");
    this.#reasoning.appendData(choice?.delta?.reasoning_content ?? "");
    this.#details.hidden = !this.#reasoning.length;
    this.#speed.record(chunk.usage?.completion_tokens, performance.now());
    if (choice?.finish_reason === "length") this.#ending = "reached the token limit";
    this.#showStats();
  }

  finish() {
    this.node.classList.remove("pending");
    this.#showStats();
  }

  stop() {
    this.#ending = "stopped";
    this.finish();
  }

  fail(message) {
    this.#failed = true;
    this.#stats.before(paragraph("error", message));
    this.finish();
  }

  #showStats() {
    this.#stats.textContent = facts(this.#speed.describe(), this.#ending);
  }
}

function paragraph(className, text) {
  const node = element("p", `text ${className}`, text);
  node.dir = "auto";
  return node;
}
