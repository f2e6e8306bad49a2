"""Unlike runs of the real engine, each recorded once per test session."""

import signal
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch import optim
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoModelForImageTextToText, BertConfig, CLIPVisionConfig, LlavaConfig

import tracereel
from simulator.observers.short_way import dispatched_model
from simulator.offloading.loading import start
from simulator.offloading.tokens import find_tokenizer
from simulator.offloading.trial import Trial
from simulator.paging.word_vectors import Corpus, train
from simulator.ranks.launcher import launch
from simulator.sharding.dealing import Rule
from simulator.sharding.training import Training
from tests.models import GPT2, SMOLLM2, arranged, generate, hub_folder, ids, llama_config, save_model
from tests.offloading.nets import WIDTH, Borrows, HoldsTensorsItself, ReadsItsChildren, Tied, smallest_budget
from tests.pipelining.stacks import run_plain_stack
from tests.sharding.parts import Buckets

ROOT = Path(__file__).parent.parent
AWKWARD_TEXT = "<b>&amp; --> [red]{x}\n\x1b[2J 你好 😀 مرحبا " + "w" * 90


def _record(path, model, tokens, prompt="The weights of a large model", **budgets):
    with tracereel.record(path):
        loaded = tracereel.load(model, **budgets)
        tokenizer = find_tokenizer(Path(loaded.name_or_path))
        generate(loaded, tokens, tokenizer(prompt, return_tensors="pt").input_ids)


def gpt2(path):
    hub_folder(GPT2)
    _record(path, GPT2, 8, gpu="256MB", cpu="128MB")


def smollm2(path):
    hub_folder(SMOLLM2)
    _record(path, SMOLLM2, 8)


def _deep_with(name, tokens, **options):
    def record(path):
        folder = save_model(path.parent / "llama-80-layers", llama_config(layers=80), max_shard_size="3MB")
        _record(path, folder, tokens, **options)

    record.__name__ = name
    return record


def toy(path):
    _record(path, "toy", 4)


def fits(path):
    _record(path, "toy", 4, gpu="80GB")


def no_cpu(path):
    _record(path, "toy", 4, cpu=0)


def nothing_resident(path):
    """The slot takes the whole budget, a tied table streams twice, and files hold other sizes than memory."""
    config = llama_config(vocab_size=2048, tie_word_embeddings=True)
    folder = save_model(path.parent / ("a <b>long & [red]odd name " + "W" * 60), config, max_shard_size="60kB")
    _record(path, folder, 3, AWKWARD_TEXT, gpu=2048 * 64 * 2, cpu="200kB", dtype="bfloat16")


def loaded_earlier(path):
    """No text, and a model that was loaded before the recording began."""
    config = BertConfig(
        vocab_size=256, hidden_size=64, num_hidden_layers=6, num_attention_heads=2, intermediate_size=256
    )
    model = tracereel.load(save_model(path.parent / "bert", config, AutoModel))
    with tracereel.record(path):
        for _ in range(3):
            model(ids())


def failed(path):
    """An exception in the middle of the first pass."""
    with suppress(ZeroDivisionError), tracereel.record(path):
        model = tracereel.load("toy")
        model.transformer.h[5].mlp.register_forward_hook(lambda *_: 1 / 0)
        model(ids())


def _toy_with(name, **options):
    def record(path):
        _record(path, "toy", 5, **options)

    record.__name__ = name
    return record


def _sample_of(name, model, **options):
    def record(path):
        skeleton, arrangement = arranged(hub_folder(model), **options)
        trial = Trial.of(skeleton, "translate English to German: A large model.", 4)
        with tracereel.record(path):
            start(skeleton, arrangement)
            trial.run(skeleton.model, torch.device("cpu"), lambda: None, keep=False)

    record.__name__ = name
    return record


def t5_cut_short(path):
    """The most to explain: an encoder, a shared block, a cache, another dtype, two routes and a missing end."""
    _sample_of("t5", "google-t5/t5-small", dtype="bfloat16", policy="farthest", gpu=72_600_000)(path)
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-8]))


def _llava(path):
    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    vision = CLIPVisionConfig(**small, image_size=32, patch_size=16)
    config = LlavaConfig(vision_config=vision, text_config=llama_config(layers=12, width=32), image_token_id=250)
    return save_model(path.parent / "llava", config, AutoModelForImageTextToText)


def captioner(path):
    """A short image tower, and a projector that runs once but is no part of it."""
    inputs = {"input_ids": torch.tensor([[250] * 4 + [70]]), "pixel_values": torch.ones(1, 3, 32, 32)}
    with tracereel.record(path):
        tracereel.load(_llava(path)).generate(**inputs, max_new_tokens=3, min_new_tokens=3)


def no_image(path):
    """The image tower never runs."""
    with tracereel.record(path):
        generate(tracereel.load(_llava(path)), 3)


def routed(path, routes, **options):
    """Eight layers, of which half fit. Each call runs the layers on its route."""
    net = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(8))
    net.forward = lambda x, route: torch.nn.Sequential(*(net[index] for index in route))(x)
    with tracereel.record(path), torch.no_grad():
        tracereel.offload(net, **{"gpu": "50%"} | options)
        for route in routes:
            net(torch.ones(WIDTH), route)


def rerouted(path):
    routed(path, [[0, 4, 5], [1, 3, 5, 7], [6, 7]], policy="farthest")


def wide_names(path):
    net = torch.nn.Module()
    for index in range(8):
        net.add_module(f"{'W' * 8}{index}", torch.nn.Linear(WIDTH, WIDTH))
    net.forward = lambda x: torch.nn.Sequential(*net.children())(x)
    with tracereel.record(path), torch.no_grad():
        tracereel.offload(net)(torch.ones(WIDTH))


def awkward_module(path):
    """No checkpoint, and weights that are loaded for single operations."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(ReadsItsChildren(), HoldsTensorsItself(), Borrows(), Tied()).eval()
    with tracereel.record(path), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        tracereel.offload(net, gpu=smallest_budget(net))
        for _ in range(3):
            net(torch.ones(4, WIDTH))


def accelerate(path):
    skeleton, arrangement = arranged("toy")
    with tracereel.record(path), dispatched_model(skeleton, arrangement) as model:
        generate(model, 4)


def killed(path):
    stop_mid_run(path, signal.SIGKILL)


def stop_mid_run(path, how):
    """Runs the command, and sends it a signal once it has made a few tokens. Returns its status and stderr."""
    command = [sys.executable, "-m", "tracereel", "offload", "toy", "--tokens", "990", "-o", path]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, preexec_fn=_heed_interrupts, **pipes) as process:
        try:
            while not (path.exists() and _tokens(path) >= 3):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
        finally:
            process.send_signal(how)
        return process.wait(timeout=60), process.stderr.read()


def _heed_interrupts():
    """A test run that was started in the background hands down an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _tokens(path):
    return sum(event.type == "step" for event in tracereel.read(path).events)


def _trained(samples, batch_size, ranks, deal="batches", drop_last=False, even=True, dispatch=False, **training):
    work = Training(Rule(deal, ranks, batch_size, drop_last, even, dispatch), samples, **training)
    return lambda path: launch(work, ranks, trace=path)


def _piped(stages, microbatches, schedule, rows=16, placement=None):
    return lambda path: launch(partial(run_plain_stack, schedule, microbatches, rows, placement), stages, trace=path)


def _words(optimizer, steps, **options):
    def record(path):
        corpus = Corpus.of(None, None)
        table = tracereel.PagedEmbedding(len(corpus.words), 16, **options)
        table.pager.labels = corpus.words
        with tracereel.record(path):
            list(train(table, tracereel.PagedOptimizer(table, optimizer), corpus, steps, 32))

    return record


def lookups_only(path):
    table = tracereel.PagedEmbedding(5_000_000, 2, init="zeros", store="disk")
    with tracereel.record(path), torch.no_grad():
        for step in range(5):
            table(torch.arange(3) * 1_600_000 + step)


def tiny_table(path):
    """Every step touches every row, and the optimizer comes after the first lookup."""
    with tracereel.record(path):
        table = tracereel.PagedEmbedding(3, 4)
        table(torch.tensor([0, 1, 2, 2])).sum().backward()
        tracereel.PagedOptimizer(table, optim.Adam, amsgrad=True).step()


def one_rank_of_eight(path):
    """No process group, a batch sampler of the user's own, and a loop that is left early."""
    loader = DataLoader(range(90), batch_sampler=Buckets([2, 5, 3] * 9))
    with tracereel.record(path):
        for _ in islice(tracereel.shard(loader, rank=2, world_size=8), 3):
            pass


OFFLOADS = {
    record.__name__: record
    for record in (
        gpt2,
        smollm2,
        _deep_with("deep", 200),
        _deep_with("deep_prefetched", 4, prefetch=2),
        _deep_with("deep_cached", 4, policy="farthest"),
        toy,
        fits,
        no_cpu,
        nothing_resident,
        loaded_earlier,
        failed,
        killed,
        awkward_module,
        captioner,
        no_image,
        rerouted,
        t5_cut_short,
        wide_names,
        accelerate,
        _toy_with("lru", policy="lru"),
        _toy_with("farthest", policy="farthest"),
        _toy_with("on_demand", link="1GB/s", prefetch=0),
        _toy_with("prefetched", link="1GB/s"),
        _toy_with("cached_ahead", policy="farthest", link="4GB/s", prefetch=2, cpu=0),
        _sample_of("t5", "google-t5/t5-small"),
        _sample_of("resnet", "microsoft/resnet-50"),
        _sample_of("whisper", "openai/whisper-tiny", gpu=51865 * 384 * 4),  # the shared table, and no more
        _sample_of("vit", "google/vit-base-patch16-224"),
    )
}
LOADERS = {
    "shuffled": _trained(22, 3, 4, shuffle=True, epochs=2),
    "unsharded": _trained(12, 3, 4, "none"),
    "dispatched": _trained(30, 3, 4, dispatch=True),
    "streamed": _trained(27, 4, 2, "split", drop_last=True, stream=True),
    "strided": _trained(20, 2, 3, "stride", epochs=2),
    "uneven": _trained(28, 4, 3, even=False),
    "three_samples": _trained(3, 2, 5),
    "alone": _trained(50, 7, 1, shuffle=True, seed=5),
    "crowd": _trained(100_000, 256, 16, shuffle=True),
    "crowd_dispatched": _trained(1000, 32, 8, "split", drop_last=True, dispatch=True, shuffle=True, epochs=2),
    "one_rank_of_eight": one_rank_of_eight,
}
PIPELINES = {
    "1f1b": _piped(4, 8, "1f1b"),
    "gpipe": _piped(4, 8, "gpipe"),
    "known_case": _piped(4, 2, "forward", rows=32, placement=[[0], [1, 2, 3], [4, 5], [6, 7]]),
    "one_piece": _piped(2, 1, "gpipe"),
    "long_pipe": _piped(8, 32, "1f1b", rows=45),
}
TABLES = {
    "words": _words(optim.Adam, 40),
    "stateless": _words(optim.SGD, 2, store="disk"),
    "lookups_only": lookups_only,
    "tiny_table": tiny_table,
}
RECORDINGS = OFFLOADS | LOADERS | PIPELINES | TABLES
_LARGE = {
    "captioner",
    "no_image",
    "wide_names",
    "smollm2",
    "deep",
    "deep_prefetched",
    "deep_cached",
    "killed",
    "t5",
    "t5_cut_short",
    "resnet",
    "whisper",
    "vit",
    "crowd",
    "crowd_dispatched",
    "long_pipe",
}


def cases(names):
    """Recordings as a test's parameters. Those that take long to make or to draw run with the slow tests."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in _LARGE)) for name in names]
