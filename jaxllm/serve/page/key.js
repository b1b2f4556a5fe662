// The API key, and the form that asks for it. It lasts as long as the tab.

import { byId, setText } from "./dom.js";

const form = byId("key-form");
const input = byId("key");
const problem = byId("key-problem");
const storage = tabStorage();
const STORED_AS = `jaxllm key ${location.pathname}`; // servers behind one proxy share an origin

let key = storage?.getItem(STORED_AS) ?? "";

export const authorization = () => (key ? { authorization: `Bearer ${key}` } : {});

export function onNewKey(listener) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    key = input.value.trim();
    storage?.setItem(STORED_AS, key);
    input.value = "";
    setText(problem, "");
    listener();
  });
}

export function showKeyForm(needed) {
  if (needed) setText(problem, key ? "The server refused that key." : "This server needs its API key.");
  if (form.hidden === !needed) return;
  const focused = document.activeElement;
  form.hidden = !needed;
  if (needed && !focused.value) input.focus();
  if (!needed && form.contains(focused)) byId("prompt").focus();
}

function tabStorage() {
  try {
    return sessionStorage;
  } catch {
    return null; // the browser blocks storage
  }
}
