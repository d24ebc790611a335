"""The files that a child has returned. They are copied, so that they rise to the first caller."""

import anyio.to_thread
from a2a import types as a2a

from tiny_harness.peers.files import FileLost, file_of, file_parts
from tiny_harness.peers.peer import Peer
from tiny_harness.task.files import MAX_BYTES, MAX_FILES, MAX_URL, Attachment

_DOWNLOAD_SECONDS = 300


async def collect(peer: Peer, child: a2a.Task) -> tuple[tuple[Attachment, ...], str]:
    """The files, and a note on those that are left out. Raises PeerError if a download may work later."""
    parts, room = file_parts(child), MAX_BYTES
    files: dict[str, Attachment] = {}
    lost = [f"a result has at most {MAX_FILES} files"] if len(parts) > MAX_FILES else []
    for part in parts[:MAX_FILES]:
        try:
            with peer.exchange(_DOWNLOAD_SECONDS):
                file = await file_of(peer.http, peer.base_url, child.id, part, room)
        except FileLost as error:
            lost.append(str(error))
            continue
        if file:
            found = await anyio.to_thread.run_sync(Attachment.of, file)
        elif part.url.startswith(("http://", "https://")) and len(part.url) <= MAX_URL:
            found = Attachment.link(part.url, part.filename, part.media_type)
        else:
            continue
        files[found.id], room = found, room - found.size
    note = f"\n[Not all of its files could be taken: {'; '.join(dict.fromkeys(lost))}.]" if lost else ""
    return tuple(files.values()), note
