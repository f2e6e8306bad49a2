"""`PagedOptimizer`: torch's own update code, run on just the rows that have a gradient."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn, optim

from simulator.errors import InputError, RunError
from simulator.paging.embedding import PagedEmbedding
from simulator.paging.matrices import Array
from simulator.paging.table import ROWS, STATE
from simulator.trace import events

# Each of these updates a number from that number's own history alone, so rows can be updated apart.
SUPPORTED: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        optim.SGD,
        optim.Adagrad,
        optim.Adadelta,
        optim.Adam,
        optim.AdamW,
        optim.Adamax,
        optim.RMSprop,
        optim.Rprop,
        optim.ASGD,
        optim.SparseAdam,
    )
}


class PagedOptimizer(optim.Optimizer):
    """Trains `table` as if each row were a parameter of its own under `optimizer(..., **options)`.

    So `step` counts per row, and a row without a gradient is left alone. SparseAdam alone has one step for the table.
    """

    def __init__(self, table: PagedEmbedding, optimizer: Any, **options: Any) -> None:
        name = getattr(optimizer, "__name__", None) or type(optimizer).__name__
        if SUPPORTED.get(name) is not optimizer:
            raise InputError(
                f"{name} cannot be paged. Give one of these classes from torch.optim: {', '.join(SUPPORTED)}."
            )
        if not isinstance(table, PagedEmbedding) or table.pager.table.dtype.itemsize < 4:
            raise InputError("PagedOptimizer trains a PagedEmbedding of float32 or float64. Give it the table itself.")
        if refused := next(
            (option for option in ("fused", "capturable", "differentiable") if options.get(option)), None
        ):
            raise InputError(f"The option {refused} does not work with paged state. Leave it out.")
        self._kind: Any = optimizer
        self._embedding, self._options, self._pager = table, options, table.pager
        self._sparse, self._dim = optimizer is optim.SparseAdam, table.embedding_dim
        trial = self._probe()
        # A state row holds each vector, then each scalar, then whether the row has been updated before.
        self._vectors = sorted(key for key, value in trial.items() if isinstance(value, torch.Tensor) and value.ndim)
        self._scalars = {
            key: trial[key].dtype
            for key in sorted(trial)
            if isinstance(trial[key], torch.Tensor) and not trial[key].ndim
        }
        self._claim_state(name)
        super().__init__([nn.Parameter(torch.zeros(0))], dict(self._stock.defaults))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        pager, names = self._pager, [ROWS, *[STATE] * bool(self._vectors)]
        with pager.page():
            try:
                if any(len(ids) for ids, _ in self._embedding.gradients):
                    ids, gradient = self._merged_gradients()
                    values = [pager.rows(ids), *(pager.page_in(STATE, ids) for _ in names[1:])]
                    with pager.span(events.Update, rows=ids, matrices=names):
                        ids, values = self._update(ids, gradient, *values)
                    for name, rows in zip(names, values, strict=True):
                        pager.page_out(name, ids, rows)
            finally:
                # A parent module's `zero_grad` cannot reach the table, so its gradients must not outlive their step.
                self._embedding.zero_grad()
                pager.release()
            pager.step += 1
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._embedding.zero_grad()

    def save(self) -> None:
        """The same as the table's `save`, which holds this state too."""
        self._embedding.save()

    def state_dict(self) -> NoReturn:
        raise InputError("A paged optimizer's state lies in its table. Use the table's save() and open().")

    def _probe(self) -> dict[str, Any]:
        """The state that the optimizer keeps, learnt from one step on a stand-in."""
        with torch.enable_grad():
            stand_in = nn.Parameter(torch.ones(1, 1, dtype=getattr(torch, self._pager.table.dtype.name), device="cpu"))
        try:
            self._stock: Any = self._kind([stand_in], **self._options)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self._kind.__name__} does not take those options: {error}") from None
        stand_in.grad = torch.ones_like(stand_in).to_sparse() if self._sparse else torch.ones_like(stand_in)
        self._stock.step()
        return dict(self._stock.state[stand_in])

    def _claim_state(self, name: str) -> None:
        table, layout = self._pager.table, [*self._vectors, *self._scalars]
        table.matrix(ROWS, to_write=True)
        if not self._vectors:
            return
        if STATE not in table:
            table.add(STATE, len(self._vectors) * self._dim + (0 if self._sparse else len(self._scalars) + 1))
            table.notes |= {"optimizer": name, "layout": layout, "steps": 0}
        elif (table.notes["optimizer"], table.notes["layout"]) != (name, layout):
            raise InputError(
                f"This table holds the state of {table.notes['optimizer']} ({', '.join(table.notes['layout'])}), which "
                f"{name} with these options cannot use. To start afresh, export the table and import it."
            )

    def _merged_gradients(self) -> tuple[Array, torch.Tensor]:
        parts = self._embedding.gradients
        if len(parts) > 1:
            ids, places = np.unique(np.concatenate([ids for ids, _ in parts]), return_inverse=True)
            stacked = torch.cat([gradient for _, gradient in parts])
            summed = stacked.new_zeros(len(ids), self._dim).index_add_(
                0, torch.from_numpy(places).to(stacked.device), stacked
            )
            parts[:] = [(ids, summed)]
        return parts[0]

    def _update(
        self, ids: Array, gradient: torch.Tensor, rows: torch.Tensor, state: torch.Tensor | None = None
    ) -> tuple[Array, list[torch.Tensor]]:
        """Gives the ids, in the order in which their rows and state come back."""
        if state is None:
            if self._run(self._stock, [_parameter(rows, gradient)], [{}])[0].get("momentum_buffer") is not None:
                raise RunError(
                    "Momentum was turned on after the optimizer was made, so its state has no place. Start with it on."
                )
            return ids, [rows]
        if self._sparse:
            places = torch.arange(len(ids), device=rows.device)[None]
            sparse = torch.sparse_coo_tensor(places, gradient, rows.shape, is_coalesced=True, check_invariants=False)
            own = {key: part.contiguous() for key, part in self._split(state).items()} | {
                "step": self._pager.table.notes["steps"]
            }
            self._run(self._stock, [_parameter(rows, sparse)], [own])
            self._pager.table.notes["steps"] += 1
            return ids, [rows, torch.cat([own[key] for key in self._vectors], dim=1)]

        # Rows with the same scalars, such as `step`, can pass as one parameter.
        scalars = state[:, len(self._vectors) * self._dim :].cpu().numpy()
        order = np.lexsort(scalars.T)
        rows, gradient, state = (self._pager.pick(tensor, order) for tensor in (rows, gradient, state))
        scalars = scalars[order]
        spans = list(pairwise([0, *(1 + np.flatnonzero((scalars[1:] != scalars[:-1]).any(axis=1))).tolist(), len(ids)]))
        parameters = [_parameter(rows[a:b], gradient[a:b]) for a, b in spans]
        fresh = int(not scalars[0, -1])
        states = [
            self._split(state[a:b])
            | {
                key: torch.tensor(value, dtype=dtype)
                for (key, dtype), value in zip(self._scalars.items(), scalars[a].tolist(), strict=False)
            }
            for a, b in spans[fresh:]
        ]
        results = self._run(self._stock, parameters[fresh:], states)
        if fresh:  # A new optimizer starts their state in its own way.
            results[:0] = self._run(self._kind(parameters[:1], **self._options), parameters[:1], None)
            for key, part in self._split(state[: spans[0][1]]).items():
                if results[0].get(key) is not None:
                    part.copy_(results[0][key])
        for (a, b), result in zip(spans, results, strict=True):
            scalars[a:b] = [*(float(result[key]) for key in self._scalars), 1]
        state[:, len(self._vectors) * self._dim :] = torch.from_numpy(scalars).to(state.device)
        return ids[order], [rows, state]

    def _split(self, state: torch.Tensor) -> dict[str, Any]:
        return {key: state[:, index * self._dim : (index + 1) * self._dim] for index, key in enumerate(self._vectors)}

    def _run(
        self, stock: optim.Optimizer, parameters: list[torch.Tensor], states: list[dict[str, Any]] | None
    ) -> list[dict[str, Any]]:
        # ASGD keeps its scalars on the parameter's device, and the others keep theirs on the CPU.
        for parameter, state in zip(parameters, states or [], strict=False) if self._kind is optim.ASGD else ():
            state.update({key: state[key].to(parameter.device) for key in self._scalars})
        stock.param_groups = [self.param_groups[0] | {"params": parameters}]
        if states is not None:
            stock.state = defaultdict(dict, zip(parameters, states, strict=True))
        if parameters:
            stock.step()
        results = [stock.state[parameter] for parameter in parameters]
        stock.param_groups, stock.state = [], defaultdict(dict)
        return results


def _parameter(rows: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    parameter = rows.detach().requires_grad_()
    parameter.grad = gradient
    return parameter
