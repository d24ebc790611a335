// Reads an A2A task, and keeps it up to date from the events of a stream.
const ENDED = ["COMPLETED", "FAILED", "CANCELED", "REJECTED"];

export const stateOf = (task) => task.status.state.replace("TASK_STATE_", "");
export const hasEnded = (task) => ENDED.includes(stateOf(task));
export const needsReply = (task) => ["INPUT_REQUIRED", "AUTH_REQUIRED"].includes(stateOf(task)) && !waitOf(task);
/** Also while it waits for an approver, since it then goes on by itself. */
export const isRunning = (task) => !hasEnded(task) && !needsReply(task);

export const textOf = (holder) => (holder?.parts ?? []).map((part) => part.text ?? "").join("");
export const dataOf = (message) => message?.parts?.find((part) => part.data)?.data;
export const isWait = (message) => dataOf(message)?.type === "waiting";
/** What the task waits for that no reply can give. */
export const waitOf = (task) => (!hasEnded(task) && isWait(task.status.message) ? dataOf(task.status.message) : null);
export const detailsOf = (task) => task.metadata?.["tiny-harness/task"] ?? {};
export const timelineOf = (task) => task.metadata?.["tiny-harness/timeline"] ?? [];

export function answerOf(task) {
  const streamed = (task.artifacts ?? []).map(textOf).join("\n\n");
  return (stateOf(task) === "COMPLETED" && textOf(task.status.message)) || streamed;
}

/** The timeline's entries at every depth, in reading order. `by` is the peer that did it, if any. */
export function stepsOf(entries, depth = 0, by = undefined) {
  return entries.flatMap((entry) => [
    { ...entry, depth, by },
    ...stepsOf(entry.children ?? [], depth + 1, entry.name),
  ]);
}

export function applyEvent(task, { task: snapshot, message, statusUpdate, artifactUpdate }) {
  if (snapshot) {
    Object.assign(task, { artifacts: [] }, snapshot);
  } else if (message) {
    task.status = { state: "TASK_STATE_COMPLETED", message };
  } else if (statusUpdate) {
    task.status = statusUpdate.status;
    task.metadata = { ...task.metadata, ...statusUpdate.metadata };
  } else if (artifactUpdate) {
    const { artifact, append } = artifactUpdate;
    const known = task.artifacts.find(({ artifactId }) => artifactId === artifact.artifactId);
    if (known) known.parts = [{ text: (append ? textOf(known) : "") + textOf(artifact) }];
    else task.artifacts.push(artifact);
  }
}
