"""The running record of a model's attention calls, and the report and summary made from it."""

import logging
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fovea.config._phases import Moment
from fovea.config._policy import Limits, Place
from fovea.integrations._report import Report, Row
from fovea.integrations._runtime.choice import Choice, Timer
from fovea.integrations._runtime.guard import Errors, Watch

_logger = logging.getLogger("fovea")
_MAX_REASONS = 3


@dataclass
class Entry:
    role: str
    phase: str | None
    shape: tuple[int, ...]
    choice: Choice
    limits: Limits = field(default_factory=Limits)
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
        return "; ".join(filter(None, [*sorted(self.notes), *remedies, self.choice.why]))

    def row(self, transformer: str) -> Row:
        # The first call also loads the kernels.
        times = [timer() for timer in self.timers[1:] or self.timers]
        return Row(
            transformer=transformer,
            role=self.role,
            layers=tuple(sorted(self.layers)),
            phase=self.phase,
            shape=self.shape,
            kernel=self.choice.name,
            why=self.why,
            calls=self.calls,
            ms=statistics.median(times) if times else None,
            density=statistics.fmean(self.densities) if self.densities else None,
            scheme=self.choice.scheme,
            bytes_sent=self.choice.bytes_sent,
            error=self.error,
        )


class Log:
    def __init__(self, name: str, *, is_scheduled: bool = False) -> None:
        self.name = name
        #: Whether the sites depend on what the model's hook reads before a forward.
        self.is_scheduled = is_scheduled
        self.phase: str | None = None
        #: That of the current forward, if a router needs it.
        self.moment = Moment()
        #: Whether the handle gave it, as it must for graph capture.
        self.is_moment_given = False
        self.entries: dict[Hashable, Entry] = {}
        self.watches: defaultdict[tuple[Hashable, str | None], Watch] = defaultdict(Watch)
        #: The kinds of call whose mask was found to be no key mask.
        self.whole_masks: set[Hashable] = set()


class Summary:
    """What all of a pipeline's models have run."""

    def __init__(self, logs: Sequence[Log], *, expects_change: bool) -> None:
        self._logs, self._expects_change, self._is_given = logs, expects_change, False

    def _entries(self) -> list[tuple[str, Entry]]:
        """Without those whose only try the guard turned down."""
        return [(log.name, e) for log in self._logs for e in list(log.entries.values()) if e.calls]

    def report(self) -> Report:
        return Report(tuple(entry.row(name) for name, entry in self._entries()))

    def give(self, *, has_generated: bool = False) -> None:
        """Logs it, once, after anything has run. It waits for no device."""
        if self._is_given or not ((entries := self._entries()) or has_generated):
            return
        self._is_given = True
        calls: Counter[str] = Counter()
        for _, entry in entries:
            calls[entry.choice.name] += entry.calls
        line = ", ".join(f"{count:,} by {name}" for name, count in calls.most_common()) or "none"
        eased = {(name, n) for name, each in entries if any(each.excess) for n in each.layers}
        if any(any(entry.excess) for _, entry in entries):
            line += f"; the accuracy guard made {len(eased) or 1} layer(s) more exact"
        _logger.info("attention calls: %s", line)
        if self._expects_change and not any(e.choice.candidate.backend for _, e in entries):
            reasons = dict.fromkeys(f"{e.choice.name} ({e.why})" for _, e in entries)
            ran = ", ".join(list(reasons)[:_MAX_REASONS]) or "no call that fovea could see"
            warnings.warn(f"fovea changed no attention call. What ran was {ran}", stacklevel=3)
