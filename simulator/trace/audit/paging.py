"""The audit's rules for paged tables."""

from collections.abc import Iterator

from simulator.trace.events import Event, Lookup, PageIn, PageOut, Release, Update
from simulator.trace.pages import Pages


def paging_problems(event: Event, pages: Pages, failed: bool) -> Iterator[tuple[str, str]]:
    """In a run that `failed`, as on a full disk, changes may really have been lost."""
    if isinstance(event, Release):
        for name, rows in pages.changed.items():
            if rows:
                yield (
                    "lost-change" if failed else "write-back",
                    f"row {min(rows)} of {name} was changed, and is dropped without being written back",
                )
    if isinstance(event, Lookup) and (pages.table is None or max(event.ids, default=-1) >= pages.table.rows):
        yield "undeclared", "a lookup names a row that the table lacks"
    if not isinstance(event, PageIn | Update | PageOut):
        return
    for name in event.matrices if isinstance(event, Update) else [event.matrix]:
        matrix, held = pages.matrices.get(name), pages.resident[name]
        if matrix is None or max(event.rows, default=-1) >= matrix.rows:
            yield "undeclared", f"the matrix {name}, or one of those rows of it, is never declared"
        elif not isinstance(event, Update) and event.bytes != len(set(event.rows)) * matrix.row_bytes:
            yield "size", f"{len(set(event.rows))} distinct rows of {name} are not {event.bytes} bytes"
        elif isinstance(event, PageIn) and not held.isdisjoint(event.rows):
            yield (
                "already-held",
                f"row {min(held.intersection(event.rows))} of {name} is copied to the GPU, which holds it",
            )
        elif not isinstance(event, PageIn) and not held.issuperset(event.rows):
            yield "residency", f"row {min(set(event.rows) - held)} of {name} is used on the GPU, which does not hold it"
