"""What the ranks run. It is in a module of its own so that they need not import the tests."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tracereel
from tests.offloading.loading_code import HasExtraState, StoresItTransposed, TagsItsWeight
from tests.offloading.nets import WIDTH, X


def plain_stack():
    torch.manual_seed(0)
    return [nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(8)]


def run_plain_stack(schedule, microbatches, rows, placement, device, progress):
    pipe = tracereel.pipeline(plain_stack(), schedule=schedule, microbatches=microbatches, placement=placement)
    x = torch.randn(rows, 40, 256)
    for _ in range(1 if schedule == "forward" else 2):
        pipe(x) if schedule == "forward" else pipe.step(x, x, nn.functional.mse_loss)


class Entry(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 6)

    def forward(self, batch):
        return {
            "hidden": self.table(batch["ids"]),
            "extras": (batch["keep"], batch["ids"].float(), None, batch["scale"]),
        }


class Middle(nn.Linear):
    def forward(self, value):
        keep, _, _, scale = value["extras"]
        return value | {"hidden": super().forward(value["hidden"]).tanh() * keep[..., None] * scale}


class Exit(nn.Linear):
    def forward(self, value):
        return super().forward(value["hidden"]), {"total": value["hidden"].sum(1)}


def structured_stack():
    """A frozen first stage could be had from it, a head tied to the embedding, and a tensor that nothing uses."""
    torch.manual_seed(0)
    layers = [Entry(), Middle(6, 6).requires_grad_(False), Middle(6, 6), Middle(6, 6), Exit(6, 11)]
    layers[-1].weight = layers[0].table.weight
    return layers


def structured_batch(rows):
    generator = torch.Generator().manual_seed(rows)
    ids = torch.randint(11, (rows, 4), generator=generator)
    return {"ids": ids, "keep": ids > 1, "scale": 1.5}, ids.flip(1)


def structured_loss(output, target):
    return nn.functional.cross_entropy(output[0].transpose(1, 2), target) + output[1]["total"].square().mean()


def match_the_unsplit_model(folder, device, progress):
    cases = [
        ("1f1b", 3, [7, 7], False),
        ("gpipe", 2, [5, 2], True),
        ("gpipe", None, [13], False),
        ("1f1b", None, [24], True),
    ]
    for schedule, microbatches, batches, frozen in cases:
        whole, layers = nn.Sequential(*structured_stack()), structured_stack()
        options = {"schedule": schedule, "microbatches": microbatches, "placement": [2, 1, 2]}
        if microbatches is None:
            torch.save(
                whole.state_dict(), options.setdefault("checkpoint", folder / f"{dist.get_rank()}{schedule}.bin")
            )
            with torch.device("meta"):
                layers = structured_stack()
        for model in (whole, layers):
            model[0].requires_grad_(not frozen)
        pipe = tracereel.pipeline(layers, **options)
        for inputs, targets in map(structured_batch, batches):
            (loss := structured_loss(whole(inputs), targets)).backward()
            assert pipe.step(inputs, targets, structured_loss) == pytest.approx(loss.item(), rel=1e-5)
        own = pipe.placement[dist.get_rank()]
        for index in own:
            ours, theirs = (
                [None if p.grad is None else p.grad.cpu() for p in model[index].parameters()]
                for model in (layers, whole)
            )
            torch.testing.assert_close(ours, theirs)
        if microbatches is None and dist.get_rank() == 1:
            assert [next(layer.parameters()).is_meta for layer in layers] == [True, True, False, True, True]
        output = pipe(inputs)
        torch.testing.assert_close(output, whole(inputs) if dist.get_rank() == 2 else None, check_device=False)
    with pytest.raises(tracereel.TracereelError, match=r"inputs\['ids'\] has 24, .*targets has 3"):
        pipe.step(inputs, targets[:3], structured_loss)
    with pytest.raises(tracereel.TracereelError, match="at least 3 micro-batches"):
        pipe.step(*structured_batch(2), structured_loss)
    return True


class Spectrum(nn.Linear):
    def forward(self, x):
        return x, torch.fft.rfft(super().forward(x)).conj()


class Waveform(nn.Linear):
    def forward(self, value):
        return super().forward(value[0] + torch.fft.irfft(value[1]))


def train_through_a_spectrum(device, progress):
    torch.manual_seed(0)
    whole, x = nn.Sequential(Spectrum(4, 4), Waveform(4, 4)), torch.randn(6, 4)
    pipe = tracereel.pipeline(copy.deepcopy(whole), microbatches=2)
    nn.functional.mse_loss(whole(x), x).backward()
    pipe.step(x, x, nn.functional.mse_loss)
    expected = [p.grad for p in whole[dist.get_rank()].parameters()]
    torch.testing.assert_close([p.grad for p in pipe.parameters()], expected)
    return True


class Trim(nn.Module):
    def forward(self, x):
        return x[:, : int(x.max())]


def work_in_place_and_change_shape(device, progress):
    x = torch.tensor([[2.0, 2.0], [1.0, 1.0]])
    layers = [nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 2)]
    tracereel.pipeline(layers, placement=[1, 2]).step(x, x, nn.functional.mse_loss)
    tracereel.pipeline([Trim(), nn.Identity()], microbatches=2)(x)


class Closure(nn.Linear):
    def __init__(self, of_its_weight):
        super().__init__(4, 4)
        self.register_buffer("size", self.weight.norm())
        table = self.weight if of_its_weight else torch.eye(4)
        self.project = lambda x: nn.functional.linear(x, table)

    def forward(self, x):
        return self.project(super().forward(x)) * self.size


def load_layers_with_closures(folder, device, progress):
    whole, x = nn.Sequential(Closure(True)), torch.ones(2, 4)
    torch.save(whole.state_dict(), path := folder / "layers.bin")
    whole[0].size.detach_()
    nn.functional.mse_loss(whole(x), x).backward()
    layers = [Closure(True)]
    for schedule in ("gpipe", "1f1b"):  # The second must not start with the gradients of the first.
        tracereel.pipeline(layers, checkpoint=path, schedule=schedule, microbatches=1).step(
            x, x, nn.functional.mse_loss
        )
        torch.testing.assert_close(layers[0].weight.grad, whole[0].weight.grad)
    for of_its_weight in (True, False):
        with torch.device("meta"):
            layers = [Closure(of_its_weight)]
        with pytest.raises(tracereel.TracereelError, match=r"uses a tensor in 0\.project"):
            tracereel.pipeline(layers, checkpoint=path)(x)
    return True


def die_in_the_second_step(device, progress):
    layers = plain_stack()
    pipe, x = tracereel.pipeline(layers, microbatches=4), torch.ones(4, 256)
    pipe.step(x, x, nn.functional.mse_loss)
    layers[4].register_forward_hook(lambda *_: os._exit(9))
    pipe.step(x, x, nn.functional.mse_loss)


def load_layers_with_their_own_code(folder, device, progress):
    kinds = (StoresItTransposed, HasExtraState, TagsItsWeight)
    whole = nn.Sequential(*(kind() for kind in kinds), nn.BatchNorm1d(WIDTH))
    torch.save(whole.state_dict(), path := folder / "layers.bin")
    whole.load_state_dict(torch.load(path))
    exact = []
    for place in ("cpu", "meta"):
        with torch.device(place):
            layers = [kind() for kind in kinds]
        with pytest.warns(UserWarning, match=r"no place for 3\.weight"):
            pipe = tracereel.pipeline(layers, checkpoint=path, microbatches=1)
        exact.append(torch.equal(pipe(X), whole[:3](X)))
    return exact
