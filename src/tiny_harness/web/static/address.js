// The page's own addresses:
//   #/                 the overview          #/~approvals       the inbox
//   #/<agent>          a new conversation    #/~tasks?filters   all tasks
//   #/<agent>/<id>     a past one            #/~tasks/<id>      a task's chain
// No agent's id has a "~".
export const INBOX = "~approvals";
export const TASKS = "~tasks";

export const linkTo = (...path) => `#/${path.map(encodeURIComponent).join("/")}`;

/** `path` is null for an address that cannot be read. */
export function address() {
  const [path, query] = location.hash.slice(1).split("?");
  try {
    return {
      path: path.split("/").filter(Boolean).map(decodeURIComponent),
      query: new URLSearchParams(query),
    };
  } catch {
    return { path: null };
  }
}

/** Changes the address, and keeps the page that is open. */
export const rename = (hash) => history.replaceState(null, "", hash);
