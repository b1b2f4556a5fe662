// Draws how busy the server is: its KV cache, throughput and queue.

import { byId, setText } from "./dom.js";
import { count, facts, number, percent, rate } from "./format.js";
import { KEPT_RATES, Throughput } from "./throughput.js";

const throughput = new Throughput();

export function drawLoad(status) {
  const { load } = status;
  byId("load").hidden = !load;
  if (!load) return;
  drawCache(load);
  throughput.record(status, performance.now());
  drawRates(throughput.rates);
  setText(byId("requests"), facts(`${count(load.running, "request")} running`, `${number(load.waiting)} waiting`));
}

function drawCache({ kv_tokens: size, kv_tokens_used: used, kv_tokens_cached: cached }) {
  byId("kv-used").style.width = percent(used, size);
  byId("kv-cached").style.width = percent(cached, size);
  setText(byId("kv"), facts(`${number(used)} of ${number(size)} tokens in use`, `${number(cached)} cached`));
}

function drawRates(rates) {
  const latest = rates.at(-1);
  setText(byId("generated-rate"), latest ? rate(latest.generated) : "–");
  setText(byId("prompt-rate"), latest ? rate(latest.prompt) : "–");

  const peak = Math.max(1, ...rates.map(({ generated }) => generated));
  const x = (index) => 100 - (100 * (rates.length - 1 - index)) / (KEPT_RATES - 1);
  const points = rates.map(({ generated }, index) => `${x(index)},${100 - (100 * generated) / peak}`).join(" ");
  byId("chart-line").setAttribute("points", points);
  byId("chart-area").setAttribute("points", `${x(0)},100 ${points} 100,100`);
}
