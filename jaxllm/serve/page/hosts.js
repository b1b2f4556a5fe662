// Finds the hosts in a status. Each has a name, a state, facts, and spans: the runs of layers that it holds.

import { count, facts, number } from "./format.js";

export function hostsOf({ workers, runtime, state }) {
  if (workers.length) return workers.map(workerHost);
  return runtime ? meshHosts(runtime, state) : [];
}

/** A leader that is still loading knows only the layers that it has given out. */
export function layerCount({ runtime }, hosts) {
  const inStages = (runtime?.stage_layers ?? []).reduce((sum, layers) => sum + layers, 0);
  return Math.max(inStages, ...hosts.flatMap((host) => host.spans.map((span) => span.first + span.layers)));
}

function workerHost(worker) {
  const { name, state, first_layer: first, layer_count: layers } = worker;
  return {
    name,
    state: state === "online" && !layers ? "spare" : state,
    facts: facts(
      count(worker.devices, "device"),
      `${number(worker.memory_bytes / 2 ** 30, 1)} GiB`,
      worker.step_seconds && `${number(worker.step_seconds * 1000, 1)} ms a step`,
    ),
    spans: layers ? [{ first, layers }] : [],
  };
}

/** Each process is a host. A stage may lie across several, and one may hold several stages. */
function meshHosts({ mesh, stage_layers: stageLayers, device_processes: processes }, state) {
  const width = Number(mesh.split("x")[1]);
  let next = 0;
  const stages = stageLayers.map((layers, index) => {
    const first = next;
    next += layers;
    return { first, layers, processes: processes.slice(index * width, (index + 1) * width) };
  });
  return [...new Set(processes)].map((process) => ({
    name: `Host ${process}`,
    state,
    facts: count(processes.filter((other) => other === process).length, "device"),
    spans: stages.filter((stage) => stage.processes.includes(process)),
  }));
}
