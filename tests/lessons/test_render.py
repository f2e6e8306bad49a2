import os
import re

import av
import numpy as np
import pytest

import tracereel
from scenes.lessons import LESSONS
from tests.trace import by_hand


def describe(path):
    with av.open(os.fspath(path)) as container:
        stream = container.streams.video[0]
        return stream.width, stream.height, stream.average_rate, float(stream.frames / stream.average_rate)


def captions_end(video):
    hours, minutes, seconds = re.findall(r"--> (\d+):(\d+):([\d.]+)", video.captions.read_text())[-1]
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds)


@pytest.mark.slow
def test_a_killed_run_renders_with_a_warning_and_captions_in_step(recording, tmp_path):
    with pytest.warns(UserWarning, match="last sync"):
        video = tracereel.render(recording("killed"), tmp_path / "a {b} c", quality="preview")
    assert describe(video) == (854, 480, 15, pytest.approx(captions_end(video), abs=0.001))
    assert video.captions.read_text().startswith("WEBVTT\n")


@pytest.mark.slow
def test_the_command_renders_1080p_without_torch(python, recording, tmp_path):
    program = "import sys; sys.modules['torch'] = None; import tracereel.__main__ as m; m.main()"
    result = python("-c", program, "render", recording("gpt2"), "-o", tmp_path)
    assert result.returncode == 0, result.stderr
    *form, seconds = describe(tmp_path / "offload.mp4")
    assert form == [1920, 1080, 30]
    assert 60 < seconds <= 150
    with av.open(str(tmp_path / "offload.mp4")) as container:
        container.seek(int((seconds - 1) * av.time_base))
        *_, last = container.decode(video=0)
    pixels, blue = last.to_ndarray(format="rgb24"), np.array([0x56, 0xB4, 0xE9])
    # Single pixels stray with the encoder's choice of keyframes, so the colour is judged by their median.
    figure = pixels[np.abs(pixels - blue).max(axis=-1) < 40]
    assert len(figure) > 5000, "the verdict's first figure"
    assert np.median(figure, axis=0) == pytest.approx(blue, abs=8), "in its own colour"


@pytest.mark.slow
@pytest.mark.parametrize("lesson", [name for name in LESSONS if name != "offload"])
def test_bare_manim_renders_every_other_lesson(python, tmp_path, lesson):
    result = python(
        "-m",
        "manim",
        "render",
        "-r",
        "320,180",
        "--fps",
        "5",
        "--silent",
        "--media_dir",
        tmp_path,
        f"scenes/{lesson}.py",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    (video,) = tmp_path.glob(f"videos/{lesson}/*/*.mp4")
    assert 30 < describe(video)[-1] <= 150


@pytest.mark.slow
def test_bare_manim_renders_the_sample_or_the_named_trace(python, tmp_path):
    lengths = []
    for named in ("", by_hand.write(tmp_path, by_hand.text())):
        media = tmp_path / f"media{len(lengths)}"
        command = ["-m", "manim", "render", "-ql", "--silent", "--media_dir", media, "scenes/offload.py"]
        result = python(*command, env=os.environ | {"TRACEREEL_TRACE": str(named)})
        assert result.returncode == 0, result.stdout + result.stderr
        (video,) = media.glob("videos/offload/480p15/*.mp4")
        lengths.append(describe(video)[-1])
    assert 30 < lengths[1] < lengths[0] <= 150
