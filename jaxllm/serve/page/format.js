// Numbers and lists as the page writes them.

export const number = (value, decimals = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const rate = (value) => number(value, value > 0 && value < 100 ? 1 : 0);

export const percent = (part, whole) => `${whole ? (100 * part) / whole : 0}%`;

/** Leaves out the empty ones. */
export const facts = (...items) => items.filter(Boolean).join(" · ");
