"""`pipeline`: a sequence of layers, split over the ranks of a process group."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe
from torch.utils._pytree import tree_leaves, tree_map_only

from simulator.devices.choice import device_at
from simulator.devices.journal import Journal
from simulator.errors import InputError
from simulator.models.checkpoint import Stored, open_checkpoint
from simulator.models.fitting import fit, warn_of_unused
from simulator.paths import PathLike, expanded
from simulator.pipelining.batches import join, row_count, split, without_padding
from simulator.pipelining.placement import Placement, cut, place, require_schedule
from simulator.pipelining.stage import Packing, RecordedStage, StageModule, Tensors, packed
from simulator.pipelining.weights import Ties, describe_stage, load_own, sizes_of, stored_by_identity
from simulator.ranks.place import Place, process_group
from simulator.trace import events

Loss = Callable[[Any, Any], torch.Tensor]


def pipeline(
    layers: Iterable[nn.Module],
    *,
    schedule: str = "1f1b",
    microbatches: int | None = None,
    placement: Placement | None = None,
    checkpoint: PathLike | None = None,
) -> "Pipeline":
    """This rank's stage of `layers`, each of which takes the output of the one before. Call it on every rank.

    `schedule` is "1f1b", "gpipe" or "forward". `placement` gives each stage's layers, as counts or as indices.
    With a `checkpoint` of `nn.Sequential(*layers)`, the layers may be on the meta device: each rank reads only its own.
    """
    model = layers if isinstance(layers, nn.Sequential) else nn.Sequential(*layers)
    stored = {}
    if checkpoint is not None:
        with torch.inference_mode(False):
            by_name, unused = fit(model, open_checkpoint(expanded(checkpoint)))
        stored = {} if by_name is None else stored_by_identity(model, by_name)
        warn_of_unused(model, unused)
    return Pipeline(model, schedule, microbatches, placement, stored, {"model": type(model).__name__})


class Pipeline:
    """Every rank makes the same calls, with the same batch."""

    def __init__(
        self,
        model: nn.Sequential,
        schedule: str,
        microbatches: int | None,
        placement: Placement | None,
        stored: Mapping[int, Stored],
        settings: dict[str, Any],
    ) -> None:
        if process_group() is None:
            raise InputError(
                "A pipeline needs a process group, one rank for each stage. Use torchrun and init_process_group."
            )
        self._place = here = Place.of_this_process()
        require_schedule(schedule, here.ranks, microbatches)
        layers = list(model)
        self.placement = [list(span) for span in place([sizes_of(layer) for layer in layers], here.ranks, placement)]
        on_gpu = dist.get_backend() == "nccl"
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self._schedule, self._microbatches = schedule, microbatches
        self._ties = Ties(layers, self.placement, here.rank)
        named = list(model._modules)
        own = self.placement[here.rank]
        self.layers = nn.Sequential(*(layers[index] for index in own))
        _agree(
            here,
            (schedule, microbatches, self.placement),
            lambda: self._ties.rebind(load_own(self.layers, stored, self.device)),
        )
        self._ties.equalise()
        self._clock = device_at(self.device)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        contended = not on_gpu and int(os.environ.get("LOCAL_WORLD_SIZE", here.ranks)) > cores
        settings = settings | {
            "ranks": here.ranks,
            "schedule": schedule,
            "backend": str(dist.get_backend()),
            "device": self._clock.description if on_gpu else "stages on the CPU",
            "contended": any(here.from_each(contended)),
        }
        start = events.RunStart(t=0, kind="pipeline", engine="tracereel", settings=settings)
        declared = [start, describe_stage([named[index] for index in own], self.layers, self._ties.identities)]
        self._journal = Journal(
            self._clock,
            lambda: map(copy.copy, declared),
            lambda: None,
            likeness=f"pipeline {schedule} {self.placement}",
        )
        self._built: tuple[Any, StageModule, RecordedStage, Any] | None = None
        self._steps = 0

    def parameters(self) -> Iterator[nn.Parameter]:
        """This stage's, for its optimizer."""
        return self.layers.parameters()

    def __call__(self, inputs: Any) -> Any:
        """Runs forward only. The last rank gets the joined output, and the others None."""
        outputs: list[Any] = []
        sizes = cut(row_count(inputs=inputs), "forward", self._place.ranks, self._microbatches)

        def finish(index: int, output: Any) -> torch.Tensor:
            outputs[index:] = [without_padding(output, sizes[index], sizes[0])]
            return torch.zeros(1, device=self.device)

        with torch.no_grad():
            self._run(inputs, sizes, "forward", finish)
        return join(outputs) if outputs else None

    def step(self, inputs: Any, targets: Any, loss: Loss) -> float:
        """Runs forward and backward, and adds to the gradients. Every rank gets the batch's loss.

        `loss(output, target)` is given one micro-batch's real rows, and must return their mean.
        """
        if self._schedule == "forward":
            raise InputError("The forward schedule has no backward pass. Call the pipeline, or use gpipe or 1f1b.")
        rows = row_count(inputs=inputs, targets=targets)
        sizes = cut(rows, self._schedule, self._place.ranks, self._microbatches)
        wanted, losses = split(targets, sizes), dict[int, torch.Tensor]()

        def finish(index: int, output: Any) -> torch.Tensor:
            share = (
                loss(without_padding(output, sizes[index], sizes[0]), self._on_device(wanted[index]))
                * sizes[index]
                / rows
            )
            losses[index] = share.detach()
            return share.reshape(1)

        with torch.enable_grad(), self._ties.summing(self._note_tie):
            self._run(inputs, sizes, self._schedule, finish)
        return self._place.from_each(float(sum(losses.values())))[-1]

    def _on_device(self, batch: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), batch)

    def _note_tie(self, size: int, reduce: Callable[[], None]) -> None:
        with self._journal.page():
            start = self._clock.mark()
            reduce()
            self._journal.note(events.Tie, start, self._clock.mark(), step=self._steps - 1, bytes=size)

    def _run(self, inputs: Any, sizes: list[int], schedule: str, finish: Callable[[int, Any], torch.Tensor]) -> None:
        pieces = split(inputs, sizes, width=sizes[0])
        form = [(leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(pieces[0])]
        key = (form, len(sizes), schedule, self.layers.training)
        # torch fixes a stage's shapes once, so other shapes need a new one.
        if self._built is None or self._built[0] != key:
            self._built = key, *self._build(pieces[0], len(sizes), schedule, finish)
        _, module, stage, runner = self._built
        module.feed, module.finish, stage.step = lambda index: self._on_device(pieces[index]), finish, self._steps
        tickets = torch.zeros(len(sizes), device=self.device)  # torch cuts these, in place of the batch.
        with self._journal.page():
            if self._place.rank == 0:
                self._journal.note(events.Cut, self._clock.mark(), step=self._steps, sizes=sizes, schedule=schedule)
            self._steps += 1
            runner.step(
                *[tickets] * stage.is_first,
                target=tickets if stage.is_last and schedule != "forward" else None,
                return_outputs=False,
            )

    def _build(
        self, first: Any, count: int, schedule: str, finish: Callable[[int, Any], torch.Tensor]
    ) -> tuple[StageModule, RecordedStage, Any]:
        here = self._place
        module, inputs, outputs = self._probe(first, finish)
        stage = RecordedStage(module, here.rank, here.ranks, self.device, input_args=inputs, output_args=outputs)
        stage.attach(self._journal, self._clock)
        loss = None if schedule == "forward" else lambda output, _: output[0][0]
        runner = (Schedule1F1B if schedule == "1f1b" else ScheduleGPipe)(stage, count, loss_fn=loss, scale_grads=False)
        dist.barrier()
        return module, stage, runner

    def _probe(self, first: Any, finish: Callable[[int, Any], torch.Tensor]) -> tuple[StageModule, Tensors, Tensors]:
        """Passes one real micro-batch along to learn the shapes. torch's own probe would run on junk values."""
        here, box = self._place, [first]
        if here.rank:
            dist.recv_object_list(box, src=here.rank - 1)
        arrived, is_last = self._on_device(box[0]), here.rank == here.ranks - 1
        buffers = [buffer.clone() for buffer in self.layers.buffers()]
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []), torch.no_grad():
            output = self.layers(tree_map_only(torch.Tensor, torch.clone, arrived))
            output = finish(0, output) if is_last else output
            for buffer, before in zip(self.layers.buffers(), buffers, strict=True):
                buffer.copy_(before)
        if not is_last:
            dist.send_object_list([tree_map_only(torch.Tensor, torch.Tensor.cpu, output)], dst=here.rank + 1)
        module = StageModule(
            self.layers, Packing.of(arrived) if here.rank else None, None if is_last else Packing.of(output)
        )
        return module, packed(arrived) if here.rank else (torch.zeros(1, device=self.device),), packed(output)


def _agree(here: Place, choices: Any, load: Callable[[], None]) -> None:
    """A rank with a problem still takes part, so that all ranks raise and none hangs."""
    problem = None
    try:
        load()
    except InputError as error:
        problem = str(error)
    everyone: Sequence[tuple[str | None, Any]] = here.from_each((problem, choices))
    if problem := next((each for each, _ in everyone if each), None):
        raise InputError(problem)
    if any(theirs != choices for _, theirs in everyone):
        raise InputError("The ranks' pipelines differ. Give every rank the same layers and options.")
