"""The typed events of a trace. These classes are the format: the reader and the JSON Schema derive from them."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

FORMAT = "tracereel"
VERSION = 1

EVENT_TYPES: dict[str, type["Event"]] = {}


@dataclass(slots=True, kw_only=True)
class Event:
    type: ClassVar[str]
    t: int
    run: int = 0
    rank: int = 0
    # Where the reader found it, for messages. Never written.
    line: int = field(default=0, compare=False, repr=False)

    def __init_subclass__(cls) -> None:
        if "type" in vars(cls):
            EVENT_TYPES[cls.type] = cls


@dataclass(slots=True, kw_only=True)
class Span(Event):
    dur: int

    @property
    def end(self) -> int:
        return self.t + self.dur


@dataclass(slots=True, kw_only=True)
class RunStart(Event):
    """One per model, loader or table. `kind` selects the lesson."""

    type = "run"
    kind: str
    engine: str
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class Tier(Event):
    """A place that holds weights. Overrunning an unenforced capacity is a finding, not a broken trace."""

    type = "tier"
    name: str
    kind: Literal["gpu", "cpu", "disk"]
    capacity: int | None = None
    enforced: bool = True
    emulated: bool = False


@dataclass(slots=True, kw_only=True)
class Unit(Event):
    """Weights that move together. `home`, and each tier of `also_in`, holds them at the start."""

    type = "unit"
    name: str
    bytes: int
    home: str | None = None
    also_in: list[str] = field(default_factory=list)
    offset: int | None = None  # where it lies on the GPU, if it is there


@dataclass(slots=True, kw_only=True)
class Module(Event):
    """A layer. A tied embedding and head are two modules on one unit."""

    type = "module"
    name: str
    parent: str | None = None
    order: int
    units: list[str]
    role: str | None = None
    part: str | None = None  # "encoder", for a layer that reads the input once for a whole text


@dataclass(slots=True, kw_only=True)
class File(Event):
    """One file of the checkpoint: its size, and the bytes that each unit takes in it."""

    type = "file"
    name: str
    tier: str
    bytes: int
    units: dict[str, int]


@dataclass(slots=True, kw_only=True)
class Slot(Event):
    """Room was set aside in a tier for units that pass through it."""

    type = "slot"
    tier: str
    bytes: int
    offset: int | None = None


@dataclass(slots=True, kw_only=True)
class Transfer(Span):
    unit: str
    src: str
    dst: str
    bytes: int
    reason: Literal["place", "demand", "prefetch", "writeback"]
    offset: int | None = None  # where it lands in `dst`


@dataclass(slots=True, kw_only=True)
class Copy(Transfer):
    """The unit takes room in `dst` from `t` and is usable from `t + dur`. `src` keeps its copy."""

    type = "copy"


@dataclass(slots=True, kw_only=True)
class Map(Transfer):
    """As `copy`, but made usable in `dst` by a file mapping, with no bytes copied."""

    type = "map"


@dataclass(slots=True, kw_only=True)
class Evict(Event):
    """That tier's copy of the unit is dropped."""

    type = "evict"
    unit: str
    tier: str


@dataclass(slots=True, kw_only=True)
class Compute(Span):
    """The module runs, with those units in that tier throughout. Spans may nest."""

    type = "compute"
    module: str
    units: list[str]
    tier: str
    phase: str = "forward"


@dataclass(slots=True, kw_only=True)
class Wait(Span):
    """Compute is stalled for that unit."""

    type = "wait"
    unit: str


@dataclass(slots=True, kw_only=True)
class Prompt(Event):
    """Text generation starts from this text."""

    type = "prompt"
    text: str


@dataclass(slots=True, kw_only=True)
class Step(Span):
    """One complete forward pass, with the text of its token where there is one."""

    type = "step"
    index: int
    token: str | None = None


@dataclass(slots=True, kw_only=True)
class EpochStart(Event):
    """This rank starts a pass over its loader; at a later `step` than 0 if it resumes one."""

    type = "epoch"
    epoch: int
    step: int = 0


@dataclass(slots=True, kw_only=True)
class EpochEnd(Event):
    """This rank's loader ran out. Absent if the loop was left early."""

    type = "epoch_end"
    epoch: int


@dataclass(slots=True, kw_only=True)
class Read(Span):
    """This rank fetched these samples from the dataset. With workers, the span is the time it waited for them."""

    type = "read"
    epoch: int
    step: int
    samples: list[int]


@dataclass(slots=True, kw_only=True)
class Broadcast(Span):
    """This rank's part in sending a global batch from rank `src` to all."""

    type = "broadcast"
    epoch: int
    step: int
    src: int
    samples: list[int]


@dataclass(slots=True, kw_only=True)
class Batch(Event):
    """What this rank received. Its sample `i` is number `first + i * stride` in the step's global batch."""

    type = "batch"
    epoch: int
    step: int
    samples: list[int]
    padded: list[int] = field(default_factory=list)  # positions in `samples`
    first: int | None = None
    stride: int = 1


@dataclass(slots=True, kw_only=True)
class Drop(Event):
    """These samples were too few for a global batch, and were dealt to no rank."""

    type = "drop"
    epoch: int
    step: int
    samples: list[int]


@dataclass(slots=True, kw_only=True)
class AllReduce(Span):
    """This rank's part in averaging gradients. `before` and `after` are the gradient of one weight."""

    type = "allreduce"
    epoch: int
    step: int
    bytes: int
    before: float | None = None
    after: float | None = None


@dataclass(slots=True, kw_only=True)
class Stage(Event):
    """This rank's layers and each one's bytes. The totals count a tied weight once."""

    type = "stage"
    layers: list[str]
    sizes: list[int]
    bytes: int
    parameters: int
    trainable: int
    shared: list[str] = field(default_factory=list)  # the layers with a weight that another stage holds too


@dataclass(slots=True, kw_only=True)
class Cut(Event):
    """A step's batch is cut into micro-batches with these numbers of real rows. Shorter ones are padded."""

    type = "cut"
    step: int
    sizes: list[int]
    schedule: str


@dataclass(slots=True, kw_only=True)
class Work(Span):
    """This stage's pass over a micro-batch, which took `cpu` nanoseconds of CPU time.

    A forward pass leaves `kept` bytes of activations, until its backward pass ends.
    """

    type = "work"
    step: int
    microbatch: int
    phase: Literal["forward", "backward"]
    cpu: int
    kept: int = 0


@dataclass(slots=True, kw_only=True)
class Send(Event):
    """This stage hands over a pass's result, to be sent to stage `peer`."""

    type = "send"
    step: int
    microbatch: int
    phase: Literal["forward", "backward"]
    peer: int
    bytes: int


@dataclass(slots=True, kw_only=True)
class Receive(Span):
    """This stage waits for a pass's input from stage `peer`, and has it at the end."""

    type = "receive"
    step: int
    microbatch: int
    phase: Literal["forward", "backward"]
    peer: int
    bytes: int


@dataclass(slots=True, kw_only=True)
class Tie(Span):
    """This stage's part in summing the gradient of a weight that several stages hold."""

    type = "tie"
    step: int
    bytes: int


@dataclass(slots=True, kw_only=True)
class Matrix(Event):
    """A paged table, or the state that the optimizer `owner` keeps for its rows. `labels` names the first rows."""

    type = "matrix"
    name: str
    tier: str
    rows: int
    row_bytes: int
    owner: str | None = None
    labels: list[str] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Lookup(Event):
    """The table is called with these ids, repeats and all."""

    type = "lookup"
    step: int
    ids: list[int]


@dataclass(slots=True, kw_only=True)
class PageIn(Span):
    """These rows are copied to the GPU."""

    type = "page_in"
    step: int
    matrix: str
    rows: list[int]
    bytes: int


@dataclass(slots=True, kw_only=True)
class Update(Span):
    """The optimizer changes these rows of those matrices, on the GPU."""

    type = "update"
    step: int
    rows: list[int]
    matrices: list[str]


@dataclass(slots=True, kw_only=True)
class PageOut(Span):
    """These rows are written back from the GPU."""

    type = "page_out"
    step: int
    matrix: str
    rows: list[int]
    bytes: int


@dataclass(slots=True, kw_only=True)
class Release(Event):
    """The GPU drops all its rows."""

    type = "release"
    step: int


@dataclass(slots=True, kw_only=True)
class Clock(Event):
    """This rank's clock started `offset` after the recording's, give or take `uncertainty`. Its times include that."""

    type = "clock"
    offset: int
    uncertainty: int


@dataclass(slots=True, kw_only=True)
class Sync(Event):
    """All that this rank began before `t` has been written."""

    type = "sync"


@dataclass(slots=True, kw_only=True)
class End(Event):
    """One per rank; absent if the process was killed. `error` is the exception's class name."""

    type = "end"
    status: Literal["ok", "error", "interrupted"]
    error: str | None = None
