// Files on their way to an agent and back.
import { h } from "./dom.js";
import { Problem, request, unreachable } from "./http.js";
import { size } from "./values.js";

export const TRANSFER_MS = 600_000;

/** The file as a part of a message. */
export function partOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    // Windows calls a CSV file an Excel sheet. Without a type, the agent goes by the name.
    const mediaType = /\.csv$/i.test(file.name) ? "" : file.type;
    reader.onload = () =>
      resolve({ raw: reader.result.split("base64,")[1] ?? "", filename: file.name, mediaType });
    reader.onerror = () =>
      reject(new Problem(`${file.name} cannot be read. Remove it, and attach it again.`));
    reader.readAsDataURL(file);
  });
}

/** Tells one such part from another. It is FNV-1a, as crypto.subtle is missing on plain-HTTP pages. */
export function fingerprint({ filename, raw }) {
  let hash = 0x811c9dc5;
  for (let at = 0; at < raw.length; at++) hash = Math.imul(hash ^ raw.charCodeAt(at), 0x01000193);
  return `${filename} ${raw.length} ${hash}`;
}

/** The files under that path of an agent. A stored one is fetched by the page, as a plain link could not carry the identity. */
export function fileList(files, agent, path, action, disabled = false) {
  const item = ({ id, name, url, size: bytes }) => {
    if (!url) {
      const onclick = () => action.run(() => save(agent.at(...path, "files", id), name));
      return h("button.file", { onclick, disabled }, h("bdi", name), " ", h("small", size(bytes)));
    }
    const link = /^https?:/i.test(url) && { href: url, target: "_blank", rel: "noopener noreferrer" };
    return h("a.file", { title: url, ...link }, h("bdi", name));
  };
  return files.length && h("div.files", files.map(item));
}

async function save(url, name) {
  const blob = await (await request(url, { timeout: TRANSFER_MS })).blob().catch(unreachable);
  const link = Object.assign(document.createElement("a"), {
    href: URL.createObjectURL(blob),
    download: name,
  });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
