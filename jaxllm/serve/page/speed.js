// How fast one answer arrives. Times are in milliseconds.

import { count, facts, number, rate } from "./format.js";

const SHORTEST_SPAN_MS = 20;

export class Speed {
  #asked;
  #first;
  #last;

  constructor(asked) {
    this.#asked = { tokens: 0, time: asked };
  }

  /** `tokens` is the total so far. */
  record(tokens, time) {
    if (!tokens || tokens === this.#last?.tokens) return;
    this.#last = { tokens, time };
    this.#first ??= this.#last;
  }

  /** The rate leaves out the wait for the first token, unless the whole answer came at once. */
  describe() {
    if (!this.#last) return "";
    const from = this.#last.time - this.#first.time < SHORTEST_SPAN_MS ? this.#asked : this.#first;
    const perSecond = (1000 * (this.#last.tokens - from.tokens)) / (this.#last.time - from.time);
    const speed = Number.isFinite(perSecond) && `${rate(perSecond)} tokens/s`; // some browsers have a coarse clock
    const wait = (this.#first.time - this.#asked.time) / 1000;
    return facts(count(this.#last.tokens, "token"), speed, `first in ${number(wait, 2)} s`);
  }
}
