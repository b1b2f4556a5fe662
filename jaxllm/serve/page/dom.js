// Helpers for drawing. A string always becomes text, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

/** Leaves equal text alone, so that a selection survives and a live region stays quiet. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
