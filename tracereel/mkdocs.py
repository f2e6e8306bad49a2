"""The MkDocs plugin: `[text](run.jsonl "tracereel")` renders the trace and embeds its video.

A link, so that the page still reads well as plain Markdown; its text, which may be an image, is the fallback there.
"""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from markdown import Extension, Markdown
from markdown.treeprocessors import Treeprocessor, UnescapeTreeprocessor
from mkdocs.config import base, config_options
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.plugins import BasePlugin, get_plugin_logger
from mkdocs.structure.pages import Page
from mkdocs.utils import get_relative_url

from tracereel import TracereelError
from tracereel.embedding import Video, player, publish, rendered

_VIDEOS = "assets/tracereel"
_logger = get_plugin_logger("tracereel")


class Settings(base.Config):
    quality = config_options.Type(str, default="hd")
    theme = config_options.Type(str, default="dark")
    cache_dir = config_options.Type(str, default=".cache/tracereel")


class Plugin(BasePlugin[Settings]):
    def on_config(self, config: MkDocsConfig) -> None:
        self._videos: set[Video] = set()
        self._docs = Path(config.docs_dir)
        self._cache = Path(config.config_file_path or "").parent / self.config.cache_dir
        extensions: list[Any] = config.markdown_extensions
        extensions.append(_Lessons(self._embed))

    def on_page_markdown(self, markdown: str, /, *, page: Page, **_: Any) -> None:
        self._page = page

    def on_post_build(self, *, config: MkDocsConfig) -> None:
        for video in self._videos:
            publish(video, Path(config.site_dir, _VIDEOS))

    def _embed(self, target: str, options: str) -> str:
        page = self._page
        try:
            given = {name: value for name, _, value in (word.partition("=") for word in shlex.split(options))}
            folder = (self._docs / page.file.src_uri).parent
            names = filter(None, [unquote(target), given.get("compare")])
            paths = [self._docs / name[1:] if name.startswith("/") else folder / name for name in names]
            given = {"quality": self.config.quality, "theme": self.config.theme} | given
            video = rendered(paths, given, self._docs, self._cache, _logger.info)
        except (TracereelError, ValueError) as error:
            raise PluginError(f"{page.file.src_uri}: {error}") from error
        self._videos.add(video)
        return player(video, get_relative_url(_VIDEOS, page.url))


class _Lessons(Extension, Treeprocessor):
    def __init__(self, embed: Callable[[str, str], str]) -> None:
        super().__init__()
        self._embed = embed

    def extendMarkdown(self, md: Markdown) -> None:
        self.md = md
        # After links are parsed, and before MkDocs checks where they lead.
        md.treeprocessors.register(self, "tracereel", 15)

    def run(self, root: Element) -> None:
        unescape = UnescapeTreeprocessor().unescape
        for parent in list(root.iter()):
            for link in parent.findall("a"):
                word, _, options = unescape(link.get("title", "")).partition(" ")
                if word != "tracereel":
                    continue
                placeholder = self.md.htmlStash.store(self._embed(unescape(link.get("href", "")), options))
                # Markdown drops the paragraph around a block of HTML that stands alone.
                before = parent[list(parent).index(link) - 1] if parent[0] is not link else None
                if before is None:
                    parent.text = (parent.text or "") + placeholder + (link.tail or "")
                else:
                    before.tail = (before.tail or "") + placeholder + (link.tail or "")
                parent.remove(link)
