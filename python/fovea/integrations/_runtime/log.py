"""The running record of one model's attention calls, with the kernel chosen for each kind."""

import statistics
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from fovea.config._policy import Limits, Place
from fovea.integrations._report import Row
from fovea.integrations._runtime.choice import Choice
from fovea.integrations._runtime.guard import Errors, Watch
from fovea.integrations._runtime.race import Timer


class Moment(NamedTuple):
    step: int
    timestep: float
    #: Whether `Handle.at_timestep` gave it.
    is_given: bool


@dataclass
class Entry:
    role: str
    phase: str | None
    shape: tuple[int, int, int, int, int]
    choice: Choice
    limits: Limits = field(default_factory=Limits)
    scheme: str | None = None
    bytes_sent: int = 0
    layers: set[int] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)
    calls: int = 0
    timers: list[Timer] = field(default_factory=list)
    densities: list[float] = field(default_factory=list)
    #: The largest that the guard found in these calls, and in what they are the remedy for.
    error: float | None = None
    excess: Errors = Errors()  # noqa: RUF009 (it is a tuple)
    #: The sparse method whose error that was.
    eased: str = ""

    @property
    def is_sampled(self) -> bool:
        """Whether the next call is number 1, 2, 4, 8 or so on: a few, over layers and steps."""
        return not self.calls & (self.calls + 1)

    def count(self, place: Place, *notes: str) -> None:
        self.calls += 1
        self.notes.update(notes)
        if place.layer is not None:
            self.layers.add(place.layer)

    @property
    def why(self) -> str:
        remedies = []
        if error := self.excess.quant:
            limit = f"max_quant_error, {self.limits.quant:g}"
            remedies.append(f"not 8-bit: its error was {error:.3f}, above {limit}")
        if error := self.excess.sparse:
            limit = f"max_sparse_error, {self.limits.sparse:g}"
            remedy = "dense" if self.choice.sparse is None else "denser"
            remedies.append(f"{remedy}: {self.eased}'s error was {error:.3f}, above {limit}")
        return "; ".join([*sorted(self.notes - {""}), *remedies, self.choice.why])


class Log:
    def __init__(self, name: str) -> None:
        self.name = name
        self.phase: str | None = None
        #: That of the current forward, if a router needs it.
        self.moment: Moment | None = None
        self.entries: dict[Hashable, Entry] = {}
        self.watches: defaultdict[tuple[Hashable, str | None], Watch] = defaultdict(Watch)
        #: The kinds of call whose mask was found to be no key mask.
        self.whole_masks: set[Hashable] = set()

    @property
    def used(self) -> list[Entry]:
        """Without those whose only try the guard turned down."""
        return [entry for entry in list(self.entries.values()) if entry.calls]

    def rows(self) -> list[Row]:
        return [self._row(entry) for entry in self.used]

    def _row(self, entry: Entry) -> Row:
        # The first call also loads the kernels.
        times = [timer() for timer in entry.timers[1:] or entry.timers]
        return Row(
            transformer=self.name,
            role=entry.role,
            layers=tuple(sorted(entry.layers)),
            phase=entry.phase,
            shape=entry.shape,
            kernel=entry.choice.name,
            why=entry.why,
            calls=entry.calls,
            ms=statistics.median(times) if times else None,
            density=statistics.fmean(entry.densities) if entry.densities else None,
            scheme=entry.scheme,
            bytes_sent=entry.bytes_sent,
            error=entry.error,
        )
