"""Makes the process group where PyTorch would make a plain one: at the start, beside other backends, and on shrinking.

PyTorch has no interface for the last two, so they use its own variables and functions.
"""

import inspect
from typing import Any, cast

import torch.distributed as dist
from torch._C._distributed_c10d import Backend, PrefixStore, Store, _DistributedBackendOptions
from torch.distributed import distributed_c10d

from ._group import ProcessGroupRoundel
from ._member import Member


def create(given: _DistributedBackendOptions, options: object) -> ProcessGroupRoundel:
    """What `register_backend` takes. A dict of options is Roundel's, and any other kind another backend's."""
    caller: Any = inspect.currentframe()
    config = caller.f_back.f_locals["backend_config"].get_device_backend_map()
    others = {device: str(name) for device, name in config.items() if name != "roundel"}
    own, theirs = (options, None) if isinstance(options, dict) else ({}, options)
    if theirs is not None and not others:
        raise TypeError(f"pg_options must be a dict of a communicator's options, not a {type(options).__name__}")
    if own.keys() & {"timeout", "device"}:
        raise TypeError("pg_options cannot give the timeout or the device, which are the process group's")
    plain, store = cast(dist.ProcessGroup, given.process_group), given.store
    made = {device.type: plain._get_backend(device) for device in plain._device_types}
    partners = {
        device: (dist.Backend.backend_type_map[name], made.get(device) or _partner(name, device, given, store, theirs))
        for device, name in others.items()
    }
    member = Member(store, given.group_rank, given.group_size, given.timeout, own)
    return ProcessGroupRoundel(plain.get_group_store(), member, partners, plain.bound_device_id)


def _partner(name: str, device: str, given: _DistributedBackendOptions, store: Store, options: object) -> Backend:
    """PyTorch makes no further backend once one has given it a group."""
    dist.Backend._ensure_backend_registered(name)
    creator, takes_options = dist.Backend._plugins[name.upper()]
    given.store = PrefixStore(f"{device}/", store)
    arguments = (given, options) if takes_options else (given.store, given.group_rank, given.group_size, given.timeout)
    return cast(Backend, creator(*arguments))


def prepare_for_shrinking() -> None:
    """Changes nothing for other backends."""
    usual = distributed_c10d._create_shrunk_process_group

    def create_shrunk(backend: Any, *arguments: Any, **keywords: Any) -> dist.ProcessGroup:
        plain = usual(backend, *arguments, **keywords)
        if not isinstance(member := getattr(backend, "member", None), Member):
            return plain
        group = ProcessGroupRoundel(plain.get_group_store(), member, {}, plain.bound_device_id)
        group._set_group_name(plain.group_name)
        group._set_group_desc(plain.group_desc)
        distributed_c10d._world.pg_backend_config.pop(plain, None)
        return group

    distributed_c10d._create_shrunk_process_group = create_shrunk  # type: ignore[assignment]
