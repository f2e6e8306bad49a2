"""A caption's name for a layer must lead to one cell of the picture."""

import pytest
import torch
import transformers

import tracereel
from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.naming import Layer, labelled, subject
from simulator.offloading.description import identity_of
from simulator.trace.events import Module
from tests.recordings import OFFLOADS, cases


def labels(*names, roles=None):
    modules = [Module(t=0, name=name, order=0, units=[], role=(roles or {}).get(name)) for name in names]
    return [layer.label for layer in labelled(modules)]


def numbered(*numbers):
    return [Layer(f"h.{number}", str(number), number, []) for number in numbers]


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("stem.convolution", "conv"),
        ("vit.embeddings", "embed"),
        ("word_embeddings", "embed"),
        ("fc_projection", "fc_proj"),
        ("q_proj", "q_proj"),
        ("upsampling_12", "upsampli…"),
        ("before_norm", "before_n…"),
        ("", "model"),
    ],
)
def test_a_long_name_is_shortened_by_words_before_it_is_cut(name, label):
    assert labels(name) == [label]


def test_layers_of_one_name_get_letters():
    roles = {"a.ln": "norm", "b.layer_norm": "norm"}
    assert labels("a.ln", "a.0", "b.layer_norm", "b.0", "out", roles=roles) == ["norm A", "0", "norm B", "1", "out"]


def test_a_head_in_a_stack_is_not_numbered():
    assert labels("h.0", "h.1", "classifier.1", roles={"classifier.1": "head"}) == ["0", "1", "head"]


@pytest.mark.parametrize(
    ("layers", "small_ones", "text"),
    [
        (numbered(2), 0, "layer 2"),
        (numbered(0, 1, 2, 3), 4, "layers 0–3 and some small ones"),
        (numbered(4, 5), 1, "layers 4, 5 and a small one"),
        ([Layer("wte", "embed", None, []), *numbered(0, 1, 2, 6, 7)], 0, "layers 0–2, 6, 7 and “embed”"),
        (numbered(*range(0, 12, 2)), 0, "6 layers"),
        (numbered(*range(0, 12, 2)), 4, "6 numbered layers and 4 others"),
    ],
)
def test_layers_are_listed_while_that_is_short(layers, small_ones, text):
    assert subject(layers, small_ones).text == text


@pytest.mark.parametrize("name", cases(OFFLOADS))
def test_no_two_layers_of_a_real_run_share_a_label(recording, name):
    layers = Cast(tracereel.read(recording(name)).run()).layers
    assert len({layer.label for layer in layers}) == len(layers)


def test_only_the_last_member_of_a_classifier_is_its_head(tmp_path):
    net = torch.nn.Sequential()
    net.add_module("classifier", torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))))
    with tracereel.record(tmp_path / "run.jsonl"):
        tracereel.offload(net, gpu=400)(torch.ones(8))
    assert [layer.label for layer in Cast(tracereel.read(tmp_path / "run.jsonl").run()).layers] == ["0", "1", "head"]


@pytest.mark.parametrize(
    ("name", "takes"), [("VideoMAEModel", "video"), ("WhisperModel", "audio"), ("CLIPModel", None)]
)
def test_the_input_is_named_only_if_the_model_takes_one_kind(name, takes):
    kind = getattr(transformers, name)
    with torch.device("meta"):
        assert identity_of(kind(kind.config_class())).get("input") == takes
