"""The rows that are on the GPU for the current step. Each move is noted where it is made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from simulator.devices.base import Device
from simulator.devices.journal import Journal
from simulator.paging.matrices import Array
from simulator.paging.shuttles import choose_shuttle
from simulator.paging.table import ROWS, STATE, Table
from simulator.trace import events
from simulator.trace.recording import active_recorder


class Pager:
    def __init__(self, table: Table, device: Device) -> None:
        self.table, self.device = table, device
        self.shuttle = choose_shuttle(table, device)
        self.settings: dict[str, Any] = {"model": "PagedEmbedding"}
        self.labels: list[str] = []
        self.step = 0
        self._journal = Journal(device, self._describe, lambda: None)
        self._declared: set[str] = set()
        self._ids: Array = np.zeros(0, np.int64)  # sorted
        self._rows: torch.Tensor | None = None

    def page(self) -> Any:
        return nullcontext() if active_recorder() is None else self._journal.page()

    def note(self, event_type: Callable[..., events.Event], **fields: Any) -> None:
        if self._journal.recording:
            self._journal.note(event_type, self.device.mark(), **_plain(fields))

    @contextmanager
    def span(self, event_type: Callable[..., events.Event], **fields: Any) -> Iterator[None]:
        start = self.device.mark() if self._journal.recording else None
        yield
        if start is not None:
            self._journal.note(event_type, start, self.device.mark(), step=self.step, **_plain(fields))

    def rows(self, ids: Array) -> torch.Tensor:
        """`ids` are sorted and distinct. Those that an earlier call of this step brought in are not copied again."""
        if self._rows is None:
            self._ids, self._rows = ids, self.page_in(ROWS, ids)
        elif not np.array_equal(ids, self._ids) and len(missing := np.setdiff1d(ids, self._ids, assume_unique=True)):
            together = np.concatenate([self._ids, missing])
            order = np.argsort(together)
            self._ids, self._rows = (
                together[order],
                self.pick(torch.cat([self._rows, self.page_in(ROWS, missing)]), order),
            )
        return self._rows if len(ids) == len(self._ids) else self.pick(self._rows, np.searchsorted(self._ids, ids))

    def pick(self, rows: torch.Tensor, places: Array) -> torch.Tensor:
        return rows.index_select(0, torch.from_numpy(places).to(rows.device))

    def page_in(self, name: str, ids: Array) -> torch.Tensor:
        if self._journal.recording and name not in self._declared:
            self._declared.add(name)
            self.note(events.Matrix, **self._matrix(name))
        with (
            self.span(events.PageIn, matrix=name, rows=ids, bytes=len(ids) * self.table.matrix(name).row_bytes),
            torch.inference_mode(False),
        ):
            return self.shuttle.gather(name, ids)

    def page_out(self, name: str, ids: Array, rows: torch.Tensor) -> None:
        with self.span(events.PageOut, matrix=name, rows=ids, bytes=rows.nbytes):
            self.shuttle.scatter(name, ids, rows)

    def release(self) -> None:
        if self._rows is not None:
            self._rows = None
            self.note(events.Release, step=self.step)

    def _matrix(self, name: str) -> dict[str, Any]:
        described = {
            "name": name,
            "tier": self.table.store,
            "rows": self.table.rows,
            "row_bytes": self.table.matrix(name).row_bytes,
        }
        return described | ({"labels": self.labels} if name == ROWS else {"owner": self.table.notes.get("optimizer")})

    def _describe(self) -> Iterator[events.Event]:
        self._rows = None  # The recording must see every row arrive.
        self._declared = {name for name in (ROWS, STATE) if name in self.table}
        settings = self.settings | {
            "dim": self.table.width(ROWS),
            "dtype": self.table.dtype.name,
            "device": self.device.description,
            "kernels": self.shuttle.name,
        }
        yield events.RunStart(t=0, kind="paging", engine="tracereel", settings=settings)
        yield events.Tier(t=0, name="gpu", kind="gpu", emulated=self.device.emulated)
        yield events.Tier(t=0, name=self.table.store, kind="cpu" if self.table.store == "cpu" else "disk")
        yield from (events.Matrix(t=0, **self._matrix(name)) for name in sorted(self._declared))


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in fields.items()}
