"""The process group. Every call goes through PyTorch's dispatcher to the backend.

PyTorch's own group would do that too. But it wraps a Python backend's work in one that can only wait and give a
future, so `is_completed` would stay false and a receive from any rank would fail. This group takes the wrapper off.
Going round the dispatcher would be faster, but would skip its hooks, such as the check for NaNs.
"""

# mypy: disable-error-code="override, assignment"
# The base class is C++, and its stubs have overloads that one Python signature cannot match.

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from roundel import Communicator
from torch import Tensor
from torch._C._distributed_c10d import (
    Backend,
    GatherOptions,
    PrefixStore,
    Store,
    _allow_inflight_collective_as_graph_input,
)
from torch.distributed.distributed_c10d import GroupName

from . import _checks
from ._backend import BackendRoundel
from ._member import Member
from ._work import untraced

#: The other backends of a group, with their types, by the kind of device that they serve.
Partners = dict[str, tuple[dist.ProcessGroup.BackendType, Backend]]

# For a tensor that is negated or conjugated only by a flag, these would give the backend a copy, and lose the result.
COPYING_KEYS = torch.DispatchKeySet(torch.DispatchKey.Negative).add(torch.DispatchKey.Conjugate)


def _has_no_flags(tensors: Any) -> bool:
    """Asking is quicker than excluding the keys."""
    is_one = type(tensors) is list and len(tensors) == 1 and type(tensors[0]) is Tensor
    return is_one and not (tensors[0].is_neg() or tensors[0].is_conj())


def _dispatched(name: str) -> Callable[..., dist.Work]:
    """The base class's method of that name, made to return the backend's own work."""
    base, is_short = getattr(dist.ProcessGroup, name), name == "allreduce"

    def method(self: "ProcessGroupRoundel", *arguments: Any, **keywords: Any) -> dist.Work:
        made = self._made
        outer, made.works = made.works, []
        try:
            if is_short and arguments and _has_no_flags(arguments[0]):
                wrapper: dist.Work = base(self, *arguments, **keywords)
            else:
                with torch._C._ExcludeDispatchKeyGuard(COPYING_KEYS):
                    wrapper = base(self, *arguments, **keywords)
        finally:
            works, made.works = made.works, outer
        # A partner, a tracer or a tensor subclass may have answered instead of the backend.
        if len(works) != 1 and not (works and name == "_end_coalescing"):
            _checks.not_meta([*arguments, *keywords.values()])
            return wrapper
        if _allow_inflight_collective_as_graph_input():
            works[-1].registered, works[-1].is_settled = wrapper, False
        return works[-1]

    # pybind11 knows a call of the base class by the name of the caller's code, and would otherwise call this again.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__ = name
    return untraced(method)


def _older_name(name: str, newer: str) -> property:
    def get(self: "ProcessGroupRoundel") -> Any:
        # In the newer method, C++ looks for an override by the older name. Finding that method again would never end.
        return getattr(self, newer) if self._made.works is None else getattr(dist.ProcessGroup, name).__get__(self)

    return property(get)


class ProcessGroupRoundel(dist.ProcessGroup):
    # The base class raises if a group has two backends.
    supports_reconfigure = False

    def __init__(self, store: Store, member: Member, partners: Partners, device: torch.device | None) -> None:
        super().__init__(store, member.rank, member.size)
        self.member, self._partners, self._made = member, partners, member.made
        self.bound_device_id = device
        # PyTorch holds one backend of each type, and only a GPU's sends are batched.
        types = iter([self.BackendType.CUSTOM, self.BackendType.UNDEFINED])
        own = {name: (next(types), BackendRoundel(member, name)) for name in ("cpu", "cuda") if name not in partners}
        self._backends = own | partners
        self._set_default_backend(partners["cuda"][0] if "cuda" in partners else self.BackendType.CUSTOM)
        for name, (kind, backend) in self._backends.items():
            self._register_backend(torch.device(name), kind, backend)

    def getBackendName(self) -> str:
        return self._partners["cuda"][1].name() if "cuda" in self._partners else "roundel"

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Backend.Options | None = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> "ProcessGroupRoundel | None":
        """The base class's would make a plain group, and a set of communicators for each device."""
        ranks = [_checks.rank_in(self.size(), "rank", rank) for rank in ranks]
        if not ranks or len(set(ranks)) != len(ranks):
            raise ValueError(f"a split needs some ranks, each once, not {ranks}")
        name = group_name or f"{self.group_name}:split:{ranks}"
        store = PrefixStore(f"{name}/", self.get_group_store().clone())
        partners = {}
        for device, (kind, backend) in self._partners.items():
            if device_types is None or torch.device(device) in device_types:
                options = opts or backend.options
                options.group_name, options._timeout = name, timeout or options._timeout
                partners[device] = (kind, backend.split(store, ranks, options))  # type: ignore[attr-defined]
        if self.rank() not in ranks:
            return None
        group = ProcessGroupRoundel(store, self.member.among(ranks, name, timeout), partners, self.bound_device_id)
        group._set_group_name(GroupName(name))
        group._set_group_desc(group_desc or f"{self.group_desc}:split")
        if self.member.is_eager and self.bound_device_id is not None:
            group._get_backend(self.bound_device_id).eager_connect_single_device(self.bound_device_id)
        return group

    allreduce = _dispatched("allreduce")
    allreduce_coalesced = _dispatched("allreduce_coalesced")
    reduce = _dispatched("reduce")
    reduce_scatter = _dispatched("reduce_scatter")
    reduce_scatter_single = _dispatched("reduce_scatter_single")
    reduce_scatter_single_coalesced = _dispatched("reduce_scatter_single_coalesced")
    broadcast = _dispatched("broadcast")
    allgather = _dispatched("allgather")
    allgather_coalesced = _dispatched("allgather_coalesced")
    all_gather_single = _dispatched("all_gather_single")
    all_gather_single_coalesced = _dispatched("all_gather_single_coalesced")
    gather = _dispatched("gather")
    scatter = _dispatched("scatter")
    alltoall = _dispatched("alltoall")
    all_to_all_single = _dispatched("all_to_all_single")
    barrier = _dispatched("barrier")
    send = _dispatched("send")
    recv = _dispatched("recv")
    recv_anysource = _dispatched("recv_anysource")
    _end_coalescing = _dispatched("_end_coalescing")

    _allgather_base = _older_name("_allgather_base", "all_gather_single")
    _reduce_scatter_base = _older_name("_reduce_scatter_base", "reduce_scatter_single")
    alltoall_base = _older_name("alltoall_base", "all_to_all_single")
    allgather_into_tensor_coalesced = _older_name("allgather_into_tensor_coalesced", "all_gather_single_coalesced")
    reduce_scatter_tensor_coalesced = _older_name("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced")

    @untraced
    def gather_single(self, output: Tensor, input: Tensor, opts: GatherOptions | None = None) -> dist.Work:
        """PyTorch does not pass this call on to a Python backend, so it goes as a gather into a list of one."""
        opts = opts or GatherOptions()
        if input.device.type in self._partners:
            work: dist.Work = self._partners[input.device.type][1].gather_single(output, input, opts)  # type: ignore[attr-defined]
            return work
        if opts.rootRank != self.rank():
            return self.gather([], [input], opts)
        _checks.count_is("output", output, input.numel() * self.size())
        return self.gather([[output]], [input], opts)

    gather_into_tensor = gather_single


def communicator(group: dist.ProcessGroup | None = None, device: torch.device | str = "cpu") -> Communicator:
    """The group's own communicator on a device. Its calls keep their order among the group's collectives."""
    group, device = dist.group.WORLD if group is None else group, torch.device(device)
    if not isinstance(group, ProcessGroupRoundel):
        raise ValueError(f"{group} is not a process group with the backend `roundel`")
    member = group.member
    if device.type == "cpu":
        return member.host
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return member.gpu.communicator(device)
