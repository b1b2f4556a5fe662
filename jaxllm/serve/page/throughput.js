// Turns the server's running totals into tokens a second. Times are in milliseconds.

export const KEPT_RATES = 60;

export class Throughput {
  rates = []; // oldest first
  #last = null;

  record({ load, uptime_seconds: uptime }, time) {
    const last = this.#last;
    const now = { generated: load.generated_tokens, prompt: load.prompt_tokens, uptime, time };
    this.#last = now;
    const restarted = last && ["generated", "prompt", "uptime"].some((name) => now[name] < last[name]);
    if (!last || restarted) {
      this.rates = [];
      return;
    }
    const perSecond = (name) => (1000 * (now[name] - last[name])) / (time - last.time);
    this.rates = [...this.rates, { generated: perSecond("generated"), prompt: perSecond("prompt") }].slice(-KEPT_RATES);
  }
}
