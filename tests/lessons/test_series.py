"""What makes the lessons one series, and what it takes to add another."""

import pytest

import scenes
import tracereel
from scenes import lessons
from scenes.storyboards.words import VERDICT
from tests.trace import by_hand

# A storyboard and a scene, for runs of the kind "tally".
NEW_LESSON = """
from scenes.lesson import Lesson
from scenes.storyboards.beats import Beat, Chapter, Storyboard
from scenes.widgets.key import figure

class TallyStage:
    def __init__(self, run):
        beats = [Beat("This many.", len(run.events))]
        self.storyboard = Storyboard("A run", [], "", [Chapter("count", "How many events?", beats)], "count")

    def draw(self, beat, elapsed):
        return figure("events", str(beat.shot), "events", 960, 500)

class Tally(Lesson):
    name = "tally"
    stage_type = TallyStage
"""


@pytest.mark.parametrize(
    ("names", "answer"),
    [
        (["toy"], "That is offloading"),
        (["shuffled"], "That is sharding"),
        (["unsharded"], "That is the mistake"),
        (["1f1b"], "That is a pipeline"),
        (["words"], "That is paging"),
        (["on_demand", "prefetched"], "faster"),
        (["gpipe", "1f1b"], "holds 4 at once"),
    ],
)
def test_a_lesson_opens_with_a_question_and_closes_with_its_answer(recording, manim_config, names, answer):
    runs = [tracereel.read(recording(name)).run() for name in names]
    first, *_, last = lessons.scene_of(*runs)(*runs).stage.storyboard.chapters
    assert first.title.endswith("?")
    assert any(beat.caption.endswith("?") for beat in first.beats)
    assert last.title == VERDICT
    assert answer in last.beats[-1].caption


def test_a_new_lesson_needs_a_storyboard_a_scene_file_and_one_registration(tmp_path, monkeypatch):
    (tmp_path / "tally.py").write_text(NEW_LESSON)
    monkeypatch.setattr(scenes, "__path__", [*scenes.__path__, str(tmp_path)])
    monkeypatch.setattr(lessons, "LESSONS", (*lessons.LESSONS, "tally"))
    video = tracereel.render(by_hand.read(tmp_path, {"run": {"kind": "tally"}}), tmp_path, quality="preview")
    assert video.path.name == "tally.mp4"
    assert "This many." in video.captions.read_text()
