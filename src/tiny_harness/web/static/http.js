// Requests to the page's own origin. Every address is relative to the page, so any prefix works.
import { identityHeaders } from "./identity.js";

export const ROOT = new URL("..", location.href);
const TIMEOUT_MS = 30_000;

/** `status` is the HTTP status: 0 when there was no answer, and 200 for an answer that says no. */
export class Problem extends Error {
  constructor(message, status = 200, more = {}) {
    super(message);
    Object.assign(this, { status, passing: status === 0 || status === 429 || status >= 500 }, more);
  }
}

export function unreachable() {
  throw new Problem("The server cannot be reached.", 0);
}

/** A POST if there is a `body`. */
export async function request(url, { body, signal, timeout = TIMEOUT_MS } = {}) {
  const response = await fetch(url, {
    method: body ? "POST" : "GET",
    headers: {
      "A2A-Version": "1.0",
      ...identityHeaders(),
      ...(body && { "Content-Type": "application/json" }),
    },
    body: body && JSON.stringify(body),
    signal: AbortSignal.any([AbortSignal.timeout(timeout), ...(signal ? [signal] : [])]),
    priority: signal ? "low" : "high", // What a person does goes before what the page reads by itself.
    cache: "no-store",
    redirect: "manual",
  }).catch(unreachable);
  if (response.ok) return response;
  if (response.type === "opaqueredirect") throw new Problem("You are not signed in.", 302, { url });
  const answer = (await response.json().catch(() => null)) ?? {};
  const cause = [answer.error?.message, answer.error, answer.detail].find((text) => typeof text === "string");
  const retryMs = response.headers.get("Retry-After") * 1000 || undefined;
  throw new Problem(cause ?? `The server answered HTTP ${response.status}.`, response.status, {
    answer,
    retryMs,
  });
}

export async function json(url, options) {
  const text = await (await request(url, options)).text().catch(unreachable);
  try {
    return parse(text);
  } catch {
    throw new Problem("The server's answer is not JSON. Is a login page in the way?", 502);
  }
}

export async function* jsonLines(url, options) {
  const reader = (await request(url, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let chunk, rest = ""; !(chunk = await reader.read().catch(unreachable)).done;) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    yield* lines.map(parse);
  }
}

/** A whole number that is too large for JavaScript keeps its digits, to be shown and sent back unchanged. */
export const parse = (text) =>
  JSON.parse(text, (_, value, { source } = {}) =>
    Math.abs(typeof value === "number" && value) > Number.MAX_SAFE_INTEGER && source
      ? JSON.rawJSON(source)
      : value,
  );

export function withQuery(url, query) {
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return url;
}
