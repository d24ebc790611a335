// Everything that the page shows is read again and again, so that nothing on it stays wrong.
import { Problem } from "./http.js";

const RETRY_MS = 1000;

/** A yes that comes sooner after its request has appeared was probably meant for what was there before. */
export const READING_MS = 700;

export const changes = new EventTarget();
export const redraw = () => changes.dispatchEvent(new Event("change"));

export class Live {
  value;
  /** Why the last read failed. The value stays only if the problem may pass. */
  problem;
  #round;

  /** Calls `read(signal)` until `signal` aborts, with `pause()` ms in between. A hidden tab does not read. */
  constructor(signal, read, pause) {
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh(), { signal });
    queueMicrotask(async () => {
      while (!signal.aborted) {
        this.#round = new AbortController();
        const round = AbortSignal.any([signal, this.#round.signal]);
        await this.#read(read, round);
        await rest(this.problem?.passing ? (this.problem.retryMs ?? RETRY_MS) : pause(), round);
      }
    });
  }

  /** Reads now. An answer that is on its way may be older than the change, so it is dropped. */
  refresh() {
    this.#round?.abort();
  }

  async #read(read, signal) {
    try {
      const value = await read(signal);
      if (signal.aborted) return;
      Object.assign(this, { value, problem: undefined });
    } catch (problem) {
      if (signal.aborted) return;
      if (!(problem instanceof Problem)) reportError(problem);
      Object.assign(this, { value: problem.passing ? this.value : undefined, problem });
    }
    redraw();
  }
}

function rest(ms, signal) {
  return new Promise((resolve) => {
    if (signal.aborted) resolve();
    signal.onabort = resolve;
    setTimeout(() => document.hidden || resolve(), ms);
  });
}

/** Something that a button does. One runs at a time, so that a double click does it once. */
export class Action {
  isRunning = false;
  /** Why the last one failed. */
  failure = "";

  async run(action) {
    if (this.isRunning) return;
    Object.assign(this, { isRunning: true, failure: "" });
    redraw();
    try {
      await action();
    } catch (problem) {
      if (!(problem instanceof Problem)) reportError(problem);
      this.failure = problem.message;
    }
    this.isRunning = false;
    redraw();
  }
}
