"""The arrangement of the ranks, and their process groups."""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from fovea import _core, _ops, _torch
from fovea._checks import check_storage, check_type, to_int, to_ints, wrong_type
from fovea.parallel._agreement import compare
from fovea.parallel._group import Group

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_AXES = ("cfg", "tp", "sequence", "context", "row", "column", "ulysses")
#: The dimensions of a DeviceMesh that have a meaning here, in the order of `Mesh`'s own ranks.
_DIMENSIONS = ("cfg", "tp", "ring", "attn2d_rows", "attn2d_columns", "ulysses")

#: An operator takes no objects, so it finds its mesh by name.
MESHES: "weakref.WeakValueDictionary[str, Mesh]" = weakref.WeakValueDictionary()
_names = (f"mesh{number}" for number in itertools.count())
#: For each default group, the groups made so far. Each NCCL group holds GPU memory.
_made: "weakref.WeakKeyDictionary[Any, dict[object, Any]]" = weakref.WeakKeyDictionary()

#: The size of each of `_DIMENSIONS`, and the ranks in that order.
_Arrangement = tuple[Sequence[int], Sequence[int]]


class Mesh:
    """Arranges the ranks of the default process group. Every rank must make it, with equal sizes.

    From slowest to fastest, ranks run over `cfg`, `tp`, `ring` or `attn2d`, and `ulysses`. The last
    two shard the sequence, in rank order. Attention exchanges nothing along the first two.

    Args:
        ulysses: Ranks that trade tokens for heads.
        ring: Ranks that pass keys and values round.
        attn2d: Attention2D's (rows, columns), in place of `ring`.
        tp: Ranks that each hold some of the heads, for tensor parallelism.
        cfg: 2 if the branches of classifier-free guidance run on different ranks.
        timeout: How long a collective waits for a rank. The default is the default group's.
    """

    def __init__(
        self,
        ulysses: int = 1,
        ring: int = 1,
        attn2d: tuple[int, int] = (1, 1),
        tp: int = 1,
        cfg: int = 1,
        *,
        timeout: timedelta | None = None,
    ) -> None:
        def arrange(world: Group) -> _Arrangement:
            sizes = (to_int("cfg", cfg), to_int("tp", tp), to_int("ring", ring))
            sides = to_ints("attn2d", attn2d, "rows", "columns")
            return (*sizes, *sides, to_int("ulysses", ulysses)), world.ranks

        self._connect(arrange, timeout)

    @classmethod
    def from_device_mesh(
        cls, device_mesh: "DeviceMesh", *, timeout: timedelta | None = None
    ) -> "Mesh":
        """Takes the ranks of a DeviceMesh. Every rank must call it.

        Its dimensions named "cfg", "tp", "ring", "attn2d_rows", "attn2d_columns" and "ulysses"
        are the axes. Along any other, such as data parallelism, ranks have nothing to exchange.
        """
        mesh = cls.__new__(cls)
        mesh._connect(lambda world: _arrangement_of(device_mesh), timeout)
        return mesh

    def _connect(self, arrange: Callable[[Group], _Arrangement], timeout: timedelta | None) -> None:
        world = _world()
        try:
            if timeout is not None:
                check_type("timeout", timeout, timedelta)
            sizes, ranks = arrange(world)
            self.cfg, self.tp, self.ring, rows, columns, self.ulysses = sizes
            self.attn2d = (rows, columns)
            if world.handle is None and min(sizes) > 0 and max(sizes) > 1:
                raise ValueError(
                    f"the mesh has {math.prod(sizes)} ranks but torch.distributed is not "
                    "initialised; start the program with torchrun, and call init_process_group"
                )
            ordered = (self.ulysses, self.ring, rows, columns, self.tp, self.cfg)
            self._core = _core.Mesh(ordered, len(ranks))
            place = ranks.index(world.index)
            lines = {
                axis: tuple(ranks[member] for member in self._core.group(axis, place))
                for axis in _AXES
            }
            _check_ascending(lines)
        except (TypeError, ValueError) as error:
            compare(world, error)
        everyone = compare(world, {"the mesh": repr(self), "timeout": timeout}, [*lines.values()])
        handles = _process_groups(world, set(itertools.chain(*everyone)), timeout)
        self._groups = {
            axis: Group(handles.get(line), line, world.index) for axis, line in lines.items()
        }
        #: This rank's place along each axis.
        self.cfg_rank, self.tp_rank = self._groups["cfg"].index, self._groups["tp"].index
        #: Which shard of the sequence this rank holds, and how many there are.
        self.sequence_rank = self._groups["sequence"].index
        self.sequence_size = len(lines["sequence"])
        self._schedules: dict[object, Any] = {}
        self._name = next(_names)
        MESHES[self._name] = self

    def __repr__(self) -> str:
        return (
            f"Mesh(ulysses={self.ulysses}, ring={self.ring}, attn2d={self.attn2d}, "
            f"tp={self.tp}, cfg={self.cfg})"
        )

    def group(self, axis: str) -> "dist.ProcessGroup":
        """This rank's process group along "cfg", "tp", "sequence", "context" or "ulysses"."""
        check_type("axis", axis, str)
        self._core.group(axis, 0)  # Refuses an unknown name.
        handle = self._groups[axis].handle
        if handle is None:
            raise ValueError("there are no groups, since torch.distributed is not initialised")
        return handle

    def split(self, tokens: int) -> tuple[int, ...]:
        """The most even lengths for the shards of a sequence, to pass as `q_shards`."""
        # Here and not in C++, so that the compiler can follow it for a symbolic length.
        tokens, size = to_int("tokens", tokens), self.sequence_size
        if tokens < 0:
            raise ValueError(f"tokens is {tokens}; it must not be negative")
        return tuple((tokens + size - 1 - shard) // size for shard in range(size))

    def shard(self, x: Tensor, shards: Sequence[int] | None = None, dim: int = 1) -> Tensor:
        """This rank's view of a tensor that every rank has whole. `shards` defaults to `split`."""
        check_type("x", x, Tensor)
        lengths = self.split(x.size(dim)) if shards is None else self._lengths("shards", shards)
        if sum(lengths) != x.size(dim):
            raise ValueError(f"shards is {lengths}, but x has {x.size(dim)} tokens in dim {dim}")
        return x.narrow(dim, sum(lengths[: self.sequence_rank]), lengths[self.sequence_rank])

    def gather(self, x: Tensor, shards: Sequence[int], dim: int = 1) -> Tensor:
        """The whole tensor, on every rank, from its shards of these lengths.

        A shard's gradient is the sum of those that the ranks have for it.
        """
        check_type("x", x, Tensor)
        check_storage("x", x)
        lengths = self._lengths("shards", shards)
        self._check_own("shards", lengths, "x", x.size(dim))
        run = _gather if _ops.can_bypass(x) else _gather_op
        rows: Tensor = run(x.movedim(dim, 0), self._name, lengths)
        return rows.movedim(0, dim).contiguous()

    def _lengths(self, name: str, shards: object) -> tuple[int, ...]:
        if not isinstance(shards, (tuple, list)):
            raise wrong_type(name, shards, "a list or tuple of ints, on the host")
        lengths = tuple(to_int(f"{name}[{index}]", size) for index, size in enumerate(shards))
        if len(lengths) != self.sequence_size or any(length < 0 for length in lengths):
            raise ValueError(
                f"{name} is {lengths}; it needs a length, 0 or more, for each of the sequence's "
                f"{self.sequence_size} ranks"
            )
        return lengths

    def _check_own(self, name: str, lengths: Sequence[int], tensor: str, tokens: int) -> None:
        if lengths[self.sequence_rank] != tokens:
            raise ValueError(
                f"{tensor} has {tokens} tokens, but this rank holds shard {self.sequence_rank} of "
                f"{name}, {tuple(lengths)}; they must agree"
            )


def _world() -> Group:
    if not (dist.is_available() and dist.is_initialized()):
        return Group(None, [0], 0)
    return Group(dist.group.WORLD, range(dist.get_world_size()), dist.get_rank())


def _arrangement_of(device_mesh: "DeviceMesh") -> _Arrangement:
    from torch.distributed.device_mesh import DeviceMesh

    check_type("device_mesh", device_mesh, DeviceMesh)
    names, place = device_mesh.mesh_dim_names or (), device_mesh.get_coordinate()
    known = [name for name in names if name in _DIMENSIONS]
    if not known:
        raise ValueError(
            f"device_mesh has the dimensions {names}; name at least one of them "
            f"{' or '.join(_DIMENSIONS)}"
        )
    if place is None:
        raise ValueError("device_mesh leaves this rank out; every rank needs a place")
    own = tuple(slice(None) if name in known else at for name, at in zip(names, place, strict=True))
    ranks = device_mesh.mesh[own]
    sizes = [ranks.size(known.index(name)) if name in known else 1 for name in _DIMENSIONS]
    order = [known.index(name) for name in _DIMENSIONS if name in known]
    return sizes, ranks.permute(order).flatten().tolist()


def _check_ascending(lines: dict[str, tuple[int, ...]]) -> None:
    """A process group numbers its members in the order of their ranks."""
    for axis, line in lines.items():
        if list(line) != sorted(line):
            raise ValueError(
                f"device_mesh has the ranks {line} along the {axis}; they must ascend, so put "
                "ulysses after ring, or after attn2d_rows and attn2d_columns"
            )


def _process_groups(
    world: Group, lines: set[tuple[int, ...]], timeout: timedelta | None
) -> dict[object, Any]:
    """Every rank makes every group, member or not, and in the same order."""
    default = world.handle
    if default is None:
        return {}
    # A new group would not inherit the timeout.
    inherited = _torch.timeout_of(default)
    timeout = inherited if timeout is None else timeout
    made = _made.setdefault(default, {})
    handles: dict[object, Any] = {}
    for line in sorted(lines):
        if line == world.ranks and timeout == inherited:
            handles[line] = default
            continue
        if (line, timeout) not in made:
            made[line, timeout] = dist.new_group(list(line), timeout=timeout)
        handles[line] = made[line, timeout]
    return handles


def _gather(rows: Tensor, mesh: str, lengths: Sequence[int]) -> Tensor:
    # A copy, since an operator may not return its input.
    rows = rows.clone(memory_format=torch.contiguous_format)
    return MESHES[mesh]._groups["sequence"].all_gather(rows, lengths).wait()


def _sum_shards(rows: Tensor, mesh: str, lengths: Sequence[int]) -> Tensor:
    """The adjoint of `_gather`."""
    group = MESHES[mesh]._groups["sequence"]
    own = lengths[group.index]
    parts = group.all_to_all(rows.contiguous(), lengths, [own] * len(lengths)).wait()
    return parts.view(len(lengths), own, *rows.shape[1:]).sum(0, dtype=rows.dtype)


def _save(ctx: Any, inputs: Sequence[object], output: Tensor) -> None:
    ctx.way = inputs[1:]


_sum_shards_op = _ops.define_ordered(
    "parallel_sum_shards(Tensor rows, str mesh, SymInt[] lengths) -> Tensor",
    _sum_shards,
    lambda rows, mesh, lengths: rows.new_empty(
        lengths[MESHES[mesh].sequence_rank], *rows.shape[1:]
    ),
)
_gather_op = _ops.define_ordered(
    "parallel_gather(Tensor rows, str mesh, SymInt[] lengths) -> Tensor",
    _gather,
    lambda rows, mesh, lengths: rows.new_empty(sum(lengths), *rows.shape[1:]),
    _ops.Gradient(_save, lambda ctx, grad: (_sum_shards_op(grad, *ctx.way), None, None)),
)
