// The settings form, as parts of a request.

import { byId } from "./dom.js";

const form = byId("settings");
form.addEventListener("submit", (event) => event.preventDefault());

/** If one is wrong, this shows it to the user. */
export function checkSettings() {
  if (!form.checkValidity()) byId("settings-panel").open = true;
  return form.reportValidity();
}

export function systemMessages() {
  const content = byId("system").value;
  return content.trim() ? [{ role: "system", content }] : [];
}

/** A blank field is left out, so that the server's default applies. */
export function samplingFields() {
  const filled = [...new FormData(form)].filter(([, value]) => value !== "");
  const fields = Object.fromEntries(filled.map(([name, value]) => [name, Number(value)]));
  return byId("thinking").checked ? fields : { ...fields, enable_thinking: false };
}
