import re
import shutil

import av
import markdown
import numpy as np
import pytest
from docutils import nodes
from docutils.core import publish_doctree
from PIL import Image

import tracereel
from scenes.publishing import filming, gif
from tests.commands import assert_bad_input
from tests.publishing.conftest import MODEL

QUICK = {"quality": "preview", "chapter": "skeleton"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_render_writes_the_video_and_all_its_companions(video):
    endings = {name.removeprefix("offload") for name in contents(video.path.parent) if name[0] != "."}
    assert endings == {".mp4", ".vtt", ".chapters.vtt", ".png", ".txt", ".gif", ".html", ".md", ".rst"}
    data = video.path.read_bytes()
    assert data.index(b"moov") < data.index(b"mdat"), "faststart"
    assert Image.open(video.poster).size == (854, 480)
    assert video.gif.stat().st_size < 5_000_000
    assert Image.open(video.gif).n_frames > 50


def test_each_chapter_starts_on_a_keyframe_and_is_in_the_transcript(video):
    cues = re.findall(r"00:(\d+):([\d.]+) --> .*\n(.*)", video.chapters.read_text())
    with av.open(str(video.path)) as container:
        keyframes = [float(packet.pts * packet.time_base) for packet in container.demux() if packet.is_keyframe]
    assert len(cues) == 7
    for minutes, seconds, title in cues:
        assert min(abs(60 * int(minutes) + float(seconds) - key) for key in keyframes) < 0.01
        assert f"{int(minutes)}:{int(float(seconds)):02} {title}" in video.transcript.read_text()


def test_users_text_stays_text_in_captions_and_snippets(video):
    captions = video.captions.read_text()
    assert "<" not in captions
    assert all(block.count("-->") == 1 for block in captions.split("\n\n")[1:])
    assert MODEL in video.transcript.read_text()
    page = markdown.markdown(video.path.with_suffix(".md").read_text())
    assert set(re.findall(r"<(\w+)", page)) == {"p", "a", "img"}
    tree = publish_doctree(video.path.with_suffix(".rst").read_text(), settings_overrides={"halt_level": 1})
    (image,) = tree.findall(nodes.image)
    assert MODEL in image["alt"]


def test_users_text_stays_text_in_the_terminal(cli, hostile_trace):
    result = cli("inspect", hostile_trace)
    assert MODEL in result.stdout
    assert len(result.stdout) < 3000


def test_one_chapter_in_the_light_theme(recording, tmp_path):
    video = tracereel.render(recording("toy"), tmp_path, theme="light", **QUICK)
    assert video.chapters.read_text().count("-->") == 1
    assert "skeleton" in video.transcript.read_text()
    assert "verdict" not in video.transcript.read_text()
    with av.open(str(video.path)) as container:
        assert np.median(next(container.decode(video=0)).to_ndarray(format="rgb24")) > 240


def test_only_a_change_renders_again(recording, tmp_path):
    trace = shutil.copy(recording("toy"), tmp_path)

    def reused(**changes):
        return tracereel.render(trace, tmp_path / "out", **QUICK | changes).reused

    assert [reused(), reused(), reused(theme="light"), reused(theme="light")] == [False, True, False, True]
    (tmp_path / "out/offload.gif").write_bytes(b"")
    assert not reused(theme="light")
    shutil.copy(recording("fits"), trace)
    assert not reused(theme="light")


def test_an_interrupted_render_leaves_the_earlier_files_whole(recording, tmp_path, monkeypatch):
    tracereel.render(recording("toy"), tmp_path, **QUICK)
    before = contents(tmp_path)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(filming.Excerpt, "write", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tracereel.render(recording("toy"), tmp_path, theme="light", **QUICK)
    assert contents(tmp_path) == before


def test_a_gif_that_is_too_large_is_shrunk(recording, tmp_path, monkeypatch):
    monkeypatch.setattr(gif, "LARGEST", 60_000)
    video = tracereel.render(recording("toy"), tmp_path, **QUICK)
    assert video.gif.stat().st_size < 60_000
    assert Image.open(video.gif).width < 854


def test_a_page_of_the_users_own_is_never_overwritten(cli, recording, tmp_path):
    (tmp_path / "offload.md").write_text("mine")
    assert_bad_input(cli("render", recording("toy"), "-o", tmp_path), "offload.md", "would be lost")
    assert contents(tmp_path) == {"offload.md": b"mine"}


@pytest.mark.parametrize(("option", "hint"), [("--theme", "dark or light"), ("--chapter", "skeleton, checkpoint")])
def test_an_unknown_choice_lists_the_known_ones(cli, recording, option, hint):
    assert_bad_input(cli("render", recording("toy"), option, "mauve"), "mauve", hint)
