"""The Sphinx extension: `.. tracereel:: run.jsonl` renders the trace and embeds its video."""

from pathlib import Path
from typing import Any, ClassVar

from docutils import nodes
from docutils.parsers.rst import directives
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective
from sphinx.util.osutil import relative_uri
from sphinx.util.typing import ExtensionMetadata

from tracereel import TracereelError, __version__
from tracereel.embedding import OPTIONS, Video, player, publish, rendered

_VIDEOS = "_static/tracereel"
_logger = logging.getLogger(__name__)


class lesson(nodes.General, nodes.Element):
    """Stands for a video until it is known what is being built, and where the page will lie."""


class LessonDirective(SphinxDirective):
    required_arguments = 1
    final_argument_whitespace = True
    option_spec: ClassVar[dict[str, Any]] = dict.fromkeys(OPTIONS, directives.unchanged_required)

    def run(self) -> list[nodes.Node]:
        names = filter(None, [self.arguments[0], self.options.get("compare")])
        paths = [Path(self.env.relfn2path(name)[1]) for name in names]
        for path in paths:
            self.env.note_dependency(path)
        given = {"quality": self.config.tracereel_quality, "theme": self.config.tracereel_theme} | self.options
        cache = Path(self.env.doctreedir, "tracereel")
        try:
            video = rendered(
                paths, given, Path(self.env.srcdir), cache, lambda news: _logger.info("tracereel: %s", news)
            )
        except TracereelError as error:
            raise self.error(str(error)) from error
        self.env.note_dependency(video.path)
        return [lesson(video=str(video.path))]


def _resolve(app: Sphinx, doctree: nodes.document, page: str) -> None:
    for node in list(doctree.findall(lesson)):
        video = Video(Path(node["video"]))
        if app.builder.format == "html" and app.builder.name != "epub":
            publish(video, Path(app.outdir, _VIDEOS))
            videos_url = relative_uri(app.builder.get_target_uri(page), _VIDEOS)
            node.replace_self(nodes.raw("", player(video, videos_url), format="html"))
        else:
            node.replace_self(
                [nodes.paragraph(text=line) for line in video.transcript.read_text("utf-8").splitlines() if line]
            )


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_config_value("tracereel_quality", "hd", "env")
    app.add_config_value("tracereel_theme", "dark", "env")
    app.add_node(lesson)
    app.add_directive("tracereel", LessonDirective)
    app.connect("doctree-resolved", _resolve)
    return {"version": __version__, "parallel_read_safe": True, "parallel_write_safe": True}
