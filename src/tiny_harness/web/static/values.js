// Times, money and data as a person reads them.
import { h } from "./dom.js";

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(1, Math.round(seconds * 1000))} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  if (seconds < 172_800) return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
  return `${Math.floor(seconds / 86_400)} days`;
}

/** `at` is an ISO text, or seconds since the epoch. */
const dateOf = (at) => new Date(typeof at === "number" ? at * 1000 : at);

export const moment = (at) => dateOf(at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const secondsUntil = (at) => (dateOf(at) - Date.now()) / 1000;

/** The time of day for today, else the date. */
export function when(at) {
  const date = dateOf(at);
  const text =
    date.toDateString() === new Date().toDateString()
      ? date.toLocaleTimeString([], { timeStyle: "short" })
      : date.toLocaleDateString([], { month: "short", day: "numeric" });
  return h("time", { title: moment(at) }, text);
}

export const size = (bytes) =>
  bytes < 1000
    ? `${bytes} bytes`
    : bytes < 1e6
      ? `${Math.round(bytes / 1000)} kB`
      : `${(bytes / 1e6).toFixed(1)} MB`;

export function cost({ cost_usd: whole, known_cost_usd: part }) {
  const dollars = (amount) => `$${amount.toFixed(amount < 1 ? 4 : 2)}`;
  return whole != null ? dollars(whole) : part ? `at least ${dollars(part)}` : "";
}

export function spent(usage) {
  const tokens = usage.input_tokens + usage.output_tokens;
  return [tokens && `${tokens.toLocaleString()} tokens`, cost(usage)].filter(Boolean).join(", ");
}

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

/** A value with its invisible characters spelled out, so that what is approved is what was read. */
export function exact(value) {
  const text = asText(value) || '""';
  const hidden = /(?![\n\t])[\p{C}\p{Default_Ignorable_Code_Point}\u2028\u2029\u2800]/gu;
  return text.replace(hidden, (each) => `\\u{${each.codePointAt(0).toString(16)}}`);
}

/** An object as names and values. `show(value, name)` gives each value's view. */
export const fields = (values, show = exact) =>
  h(
    "dl.fields",
    Object.entries(values).map(([name, value]) => [h("dt", exact(name)), h("dd", show(value, name))]),
  );

export const data = (value, show = exact) =>
  value?.constructor === Object && Object.keys(value).length
    ? fields(value, show)
    : h("p.plain", show(value));

/** Markdown, from the tree that the server made of it. */
export const markdown = (nodes) => h("div.markdown", nodes.map(markdownNode));

function markdownNode(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...children] = node;
  const link = tag === "a" && { target: "_blank", rel: "noopener noreferrer" };
  return h(tag, { ...attributes, ...link }, children.map(markdownNode));
}
