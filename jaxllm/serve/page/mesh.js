// Draws the hosts, each with bars that show where its layers lie in the model.

import { byId, element, setText } from "./dom.js";
import { count, facts, percent } from "./format.js";
import { hostsOf, layerCount } from "./hosts.js";

let drawn = "";

export function drawMesh(status) {
  const hosts = hostsOf(status);
  const total = layerCount(status, hosts);
  setText(byId("runtime"), status.runtime ? describeRuntime(status.runtime) : "The model is not loaded yet.");
  const picture = JSON.stringify([hosts, total]);
  if (picture !== drawn) byId("hosts").replaceChildren(...hosts.map((host) => drawHost(host, total)));
  drawn = picture;
}

function describeRuntime({ mesh, platform, kernels, quantize }) {
  const [stages, width] = mesh.split("x").map(Number);
  const shape = `${count(stages, "stage")} × ${count(width, "device")}`;
  return facts(shape, platform, `${kernels} kernels`, quantize);
}

function drawHost(host, total) {
  const title = element("div", "title", element("h3", "name", host.name), element("span", "state", host.state));
  const spans = host.spans.map((span) => drawSpan(span, total));
  const node = element("li", "host", title, element("p", "facts", host.facts), ...spans);
  node.dataset.state = host.state;
  return node;
}

function drawSpan({ first, layers }, total) {
  const bar = element("span", "bar");
  bar.style.marginLeft = percent(first, total);
  bar.style.width = percent(layers, total);
  bar.style.setProperty("--layers", layers);
  const label = layers === 1 ? `layer ${first}` : `layers ${first}–${first + layers - 1}`;
  return element("div", "span", element("span", "layers", label), element("div", "track", bar));
}
