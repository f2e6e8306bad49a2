"""Streamed weights are read from the checkpoint in place, so what becomes of that file matters."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import tracereel
from tests.models import generate, llama_config, save_model
from tests.offloading.nets import X, plain
from tracereel import TracereelError


def saved(path, seed=0):
    (torch.save if path.suffix == ".bin" else save_file)(plain(seed=seed).state_dict(), path)
    os.utime(path, (0, 0))  # A test can write twice within one tick of the file system's clock.
    return path


def streamed(path, cpu=0, **options):
    with torch.device("meta"):
        return tracereel.offload(plain(), "50%", cpu, checkpoint=path, device="cpu", **options)


def overwrite(path):
    shutil.copyfile(saved(path.with_stem("other"), seed=1), path)


@pytest.mark.parametrize("name", ["net.bin", "net.safetensors"])
@pytest.mark.parametrize("change", [overwrite, lambda path: os.truncate(path, 0)], ids=["overwritten", "emptied"])
def test_a_file_that_is_written_to_is_named(tmp_path, name, change):
    net = streamed(path := saved(tmp_path / name))
    assert torch.equal(net(X), plain()(X))
    change(path)
    for use in (lambda: net(X), lambda: net[3](X), net.state_dict):
        with pytest.raises(TracereelError, match=f"{name} has changed"):
            use()


def test_a_file_is_followed_when_it_is_renamed(tmp_path):
    net = streamed(path := saved(tmp_path / "net.bin"))
    path = path.rename(tmp_path / "previous.bin")
    assert torch.equal(net(X), plain()(X))
    overwrite(path)
    with pytest.raises(TracereelError, match="has changed"):
        net(X)


@pytest.mark.parametrize("prefetch", [0, 1])
def test_a_write_in_the_middle_of_a_pass_gives_no_result(tmp_path, prefetch):
    net = streamed(path := saved(tmp_path / "net.bin"), prefetch=prefetch)

    def write_one_weight(*_):
        with path.open("r+b") as file:
            file.seek(path.read_bytes().index(plain()[3].bias.detach().numpy().tobytes()))
            file.write(bytes(4))

    net[1].register_forward_hook(write_one_weight)
    with pytest.raises(TracereelError, match="has changed"):
        net(X)


def test_generation_streams_no_token_after_a_write(tmp_path):
    folder, tokens = save_model(tmp_path, llama_config()), []
    os.utime(path := folder / "model.safetensors", (0, 0))

    def write_after_the_second(ids, scores):
        tokens.append(ids[0, -1])
        if len(tokens) == 2:
            with path.open("r+b") as file:
                file.seek(-2, os.SEEK_END)
                file.write(bytes(2))
        return torch.tensor([False])

    with pytest.raises(TracereelError, match="has changed"):
        generate(tracereel.load(folder, cpu=0, device="cpu"), 5, stopping_criteria=[write_after_the_second])
    assert len(tokens) == 2


@pytest.mark.parametrize(
    ("change", "cpu"),
    [
        (lambda path: path.unlink(), 0),
        (lambda path: saved(path.with_stem("other"), seed=1).replace(path), 0),
        (lambda path: path.chmod(0o400), 0),
        (overwrite, "100%"),
    ],
    ids=["deleted", "replaced by renaming", "protected", "overwritten when all of it is in RAM"],
)
def test_a_change_that_cannot_reach_the_weights_is_harmless(tmp_path, change, cpu):
    net = streamed(path := saved(tmp_path / "net.safetensors"), cpu)
    change(path)
    assert torch.equal(net(X), plain()(X))
