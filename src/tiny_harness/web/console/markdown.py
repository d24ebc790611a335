"""Markdown as a tree that the console builds its elements from, so that no text is ever parsed as HTML."""

import re
import unicodedata
from collections import Counter
from typing import Literal

from linkify_it.main import LinkifyIt, Match  # pyright: ignore[reportMissingTypeStubs]
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode
from pydantic import JsonValue

from tiny_harness.task.transcript import JsonObject

_MAX_NESTING = 30
_LIVE = re.compile(r"https?://|mailto:", re.IGNORECASE)
# These scripts put no space after an address, and linkify would take the next words for its path.
_END_OF_ADDRESS = re.compile(
    "[\u060c\u061b\u061f\u3001\u3002\u3008-\u3011\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f]"
    "|(?<=[A-Za-z0-9])[\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7a3]"
)
_MAX_URL = 4096
_LIST = re.compile(r"([-*]|\d{1,9}[.)])[ \t](?!.*^\+)", re.DOTALL | re.MULTILINE)  # With a +, it is a diff.
_WORD = re.compile(r"[^\W\d_]+")
_HAS_DIRECTION = {"p", "ul", "ol", "blockquote", "table", "th", "td", "h2", "h3", "h4", "h5", "h6"}


class _Links(LinkifyIt):
    def match_at_start(self, text: str) -> Match | None:
        address = _END_OF_ADDRESS.split(text[:_MAX_URL], maxsplit=1)[0]
        return super().match_at_start(address)  # pyright: ignore[reportUnknownMemberType]


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"linkify": True, "maxNesting": _MAX_NESTING})
        self.linkify = _Links(options={"fuzzy_link": False})  # Or main.py would be a site in Paraguay.

    def validateLink(self, url: str) -> bool:
        return bool(_LIVE.match(url))


def as_tree(text: str) -> list[JsonValue]:
    """Each node is a string, or `[tag, attributes, *nodes]`. HTML stays text, and an image is a link."""
    parser, tokens = _Parser(), list[Token]()  # One for each call, as linkify keeps state.
    for token in parser.parse(text):
        # Models indent their lists, and put their code in fences.
        is_list = token.type == "code_block" and not token.level and _LIST.match(token.content)
        tokens += parser.parse(token.content) if is_list else [token]
    # The parser has dropped the blocks that lie deeper, and emphasis could nest past Python's own limit.
    if any(each.level >= _MAX_NESTING - 1 for token in tokens for each in (token, *(token.children or ()))):
        return as_plain(text)
    return _nodes(SyntaxTreeNode(tokens))


def as_plain(text: str) -> list[JsonValue]:
    return [["p", {"class": "plain", "dir": direction(text)}, text]]


def direction(text: str) -> Literal["ltr", "rtl"]:
    """That of most of its words. A browser goes by the first letter, which is often a brand's."""
    words = (word[0] for word in _WORD.findall(text[:2000]))
    is_rtl = Counter(unicodedata.bidirectional(letter) in ("R", "AL") for letter in words)
    return "rtl" if is_rtl[True] and is_rtl[True] >= is_rtl[False] else "ltr"


def _nodes(parent: SyntaxTreeNode) -> list[JsonValue]:
    return [each for child in parent.children for each in _converted(child)]


def _converted(node: SyntaxTreeNode) -> list[JsonValue]:
    match node.type:
        case "text" | "text_special":
            return [node.content]
        case "inline":
            return _nodes(node)
        case "code_inline":
            return [["code", {}, node.content]]
        case "code_block" | "fence":
            return [["pre", {}, ["code", {}, node.content.removesuffix("\n")]]]
        case "link" | "image":
            url = str(node.attrs.get("href") or node.attrs.get("src") or "")
            label = _nodes(node) or [url]
            return [["a", {"href": url}, *label]] if _LIVE.match(url) else label
        case _:
            tag = f"h{min(6, int(node.tag[1]) + 1)}" if node.type == "heading" else node.tag
            return [[tag, _attributes(tag, node), *_nodes(node)]]


def _attributes(tag: str, node: SyntaxTreeNode) -> JsonObject:
    found: JsonObject = {}
    if "start" in node.attrs:
        found["start"] = str(node.attrs["start"])
    if style := node.attrs.get("style"):  # The content policy allows no inline style.
        found["class"] = str(style).removeprefix("text-align:")
    if tag in _HAS_DIRECTION and _WORD.search(prose := _prose(node)):
        found["dir"] = direction(prose)
    return found


def _prose(node: SyntaxTreeNode) -> str:
    """Without code and addresses, which say nothing of the writer's language."""
    if node.type == "text":
        return node.content
    is_address = node.type == "link" and node.info == "auto"
    return "" if is_address else " ".join(map(_prose, node.children))
