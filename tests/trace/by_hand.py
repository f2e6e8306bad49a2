"""A small trace written out by hand: unit `a` stays on the GPU, and `b` comes from disk through the CPU."""

import json

import tracereel

HEADER = {"format": "tracereel", "version": 1, "requires": []}
PASS = ("run a", "stage", "fetch", "unstage", "wait", "run b", "drop", "step", "stepped")


def events():
    def copy(t, unit, src, dst, reason):
        return {"type": "copy", "t": t, "dur": 10, "unit": unit, "src": src, "dst": dst, "bytes": 100, "reason": reason}

    def compute(t, unit):
        return {"type": "compute", "t": t, "dur": 10, "module": unit.upper(), "units": [unit], "tier": "gpu"}

    return {
        "run": {"type": "run", "t": 0, "kind": "offload", "engine": "by hand"},
        "gpu": {"type": "tier", "t": 0, "name": "gpu", "kind": "gpu", "capacity": 200},
        "cpu": {"type": "tier", "t": 0, "name": "cpu", "kind": "cpu", "capacity": 100},
        "disk": {"type": "tier", "t": 0, "name": "disk", "kind": "disk", "capacity": None},
        "a": {"type": "unit", "t": 0, "name": "a", "bytes": 100, "home": "disk"},
        "b": {"type": "unit", "t": 0, "name": "b", "bytes": 100, "home": "disk"},
        "A": {"type": "module", "t": 0, "name": "A", "parent": None, "order": 0, "units": ["a"]},
        "B": {"type": "module", "t": 0, "name": "B", "parent": None, "order": 1, "units": ["b"]},
        "place": copy(10, "a", "disk", "gpu", "place"),
        "loaded": {"type": "sync", "t": 50},
        "run a": compute(100, "a"),
        "stage": copy(110, "b", "disk", "cpu", "demand"),
        "fetch": copy(120, "b", "cpu", "gpu", "demand"),
        "unstage": {"type": "evict", "t": 130, "unit": "b", "tier": "cpu"},
        "wait": {"type": "wait", "t": 110, "dur": 20, "unit": "b"},
        "run b": compute(130, "b"),
        "drop": {"type": "evict", "t": 140, "unit": "b", "tier": "gpu"},
        "step": {"type": "step", "t": 100, "dur": 50, "index": 0, "token": "é"},
        "stepped": {"type": "sync", "t": 160},
        "end": {"type": "end", "t": 170, "status": "ok"},
    }


def line_of(name):
    return list(events()).index(name) + 2


def text(changes=None, header=None):
    """`changes` maps an event's name to fields to set, or to None to leave the event out."""
    lines = events()
    for name, fields in (changes or {}).items():
        lines[name] = None if fields is None else lines.get(name, {}) | fields
    records = [HEADER | (header or {}), *filter(None, lines.values())]
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(folder, content):
    path = folder / "run.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(folder, changes=None, header=None):
    return tracereel.read(write(folder, text(changes, header)))


def timed_passes(folder, extra_compute=(0, 0), extra_waiting=(0, 0), emulated=False):
    """Each pass takes 50 ns, of which it computes for 15 and waits for 20, plus its extras."""
    one, changes, start = events(), dict.fromkeys((*PASS, "end")), 0
    for index, (compute, waiting) in enumerate(zip(extra_compute, extra_waiting, strict=True)):
        longer = {"run a": compute - 5, "stage": waiting, "wait": waiting, "step": compute + waiting}
        for name in PASS:
            delay = 0 if name in ("run a", "step") else compute + waiting * (name not in ("stage", "wait"))
            event = one[name] | {"t": one[name]["t"] + start + delay}
            if name in longer:
                event["dur"] += longer[name]
            changes[f"{name} {index}"] = event | ({"index": index} if name == "step" else {})
        start += 100 + compute + waiting
    changes["over"] = one["end"] | {"t": 170 + start}
    return read(folder, changes | {"gpu": {"emulated": emulated}})
