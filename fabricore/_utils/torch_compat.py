"""Every private torch name that fabricore uses, each with the reason. Look here first after a torch upgrade."""

import contextlib
import functools
import importlib
import inspect
import operator
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch.compiler import is_compiling
from torch.utils._python_dispatch import TorchDispatchMode

P = ParamSpec("P")
T = TypeVar("T")

# Base classes that torch documents or that other libraries use, and that have no public name.
DispatchMode = TorchDispatchMode
BatchNorm = torch.nn.modules.batchnorm._BatchNorm
LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter

# Whether a profiler is on. Opening a `record_function` regardless would cost more than a whole barrier.
is_profiling = torch._C._autograd._profiler_enabled

# When C++ calls a Python process group, torch 2.6 frees the Python half of the `Work` that it gets, and then waits for
# ever on the other half.
LOSES_PYTHON_WORK = torch.__version__.startswith("2.6.")


def torch_is_at_least(version: str) -> bool:
    """A nightly or a vendor's build counts as the release that it leads to."""
    # This takes 20 ms to import, and most ranks never ask.
    from lightning_utilities.core.imports import compare_version

    return compare_version("torch", operator.ge, version, use_base_version=True)


def no_compile(function: Callable[P, T]) -> Callable[P, T]:
    """Keep `torch.compile` out of code that works on raw memory.

    `torch.compiler.disable` does the same, but imports the compiler, which takes seconds, even where it is not used.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        chosen: Callable[P, T] = torch.compiler.disable(function) if is_compiling() else function
        return chosen(*args, **kwargs)

    return call


def no_compile_callback(function: Callable[P, T]) -> Callable[P, T]:
    """`no_compile` for a method that C++ calls in the midst of compiled code. It costs nothing at run time.

    The compiler would trace `no_compile`'s wrapper, and fails on a process group among its arguments.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # torch 2.6
        return no_compile(function)
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def open_archive(file: Any) -> None:
    """Raise if `torch.load` would refuse this archive's directory. It reads no tensor."""
    torch._C.PyTorchFileReader(file)


def process_groups() -> list[dist.ProcessGroup]:
    """The groups that exist. torch has no public list, and destroying an unknown group is an error."""
    return list(dist.distributed_c10d._world.pg_map)


def gloo_address_key(group_rank: int) -> str:
    """Under which a member of a gloo backend publishes its address, and leaves it for good."""
    return f"0/{group_rank}"


def address_key_of(group: dist.ProcessGroup) -> tuple[dist.Store, str]:
    """The store of a torch group, and this rank's `gloo_address_key` in it."""
    return dist.distributed_c10d._world.pg_map[group][1], f"cpu//{gloo_address_key(group.rank())}"


def default_store() -> dist.Store:
    """The default group's store. The public `get_group_store` is missing in torch 2.6."""
    return dist.distributed_c10d._get_default_store()


# The methods of a process group that torch 2.13 renamed, with their earlier names.
RENAMED_GROUP_METHODS = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}


def group_method(group: dist.ProcessGroup, name: str) -> Any:
    """By its name in torch 2.13."""
    return getattr(group, name, None) or getattr(group, RENAMED_GROUP_METHODS[name])


def make_backend(name: str, store: dist.Store, group: Any, device: torch.device | None) -> Any:
    """An accelerator's backend on its own. torch makes one only as part of a new group.

    Args:
        name: Such as `"nccl"`.
        store: For this group alone.
        group: The options that torch has passed for the new group.
        device: The rank's. From torch 2.16, NCCL is bound to one at once, and would otherwise go by LOCAL_RANK.
    """
    store, rank, size, timeout = dist.PrefixStore(name, store), group.group_rank, group.group_size, group.timeout
    # From torch 2.16 its own backends are plugins too, and are registered at their first use.
    getattr(dist.Backend, "_ensure_backend_registered", lambda name: None)(name)
    if (plugin := dist.Backend._plugins.get(name.upper())) is None:
        kind = getattr(dist, f"ProcessGroup{name.upper()}")
        options = kind.Options()
        options._timeout = timeout
        return kind(store, rank, size, options)
    if not plugin.extended_api:
        return plugin.creator_fn(store, rank, size, timeout)
    options = cast(Any, torch._C._distributed_c10d._DistributedBackendOptions())
    options.store, options.group_rank, options.group_size, options.timeout = store, rank, size, timeout
    options.group_id, options.global_ranks_in_group = group.group_id, group.global_ranks_in_group
    if (owner := getattr(group, "process_group", None)) is not None:
        owner.bound_device_id = owner.bound_device_id or device
        options.process_group = owner
    return plugin.creator_fn(options, None)


def enclosing_p2p_batch() -> tuple[list[dist.P2POp], list[dist.Work]] | None:
    """From a group's `send` or `recv`: the operations of the `batch_isend_irecv` that calls it, and its works so far.

    Some versions of torch start the operations one by one if the group is a subclass, and do not tell it of the batch.
    Replacing that function would change it for the whole process, and miss those who have imported it by name.
    """
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_globals is vars(dist.distributed_c10d):
        if frame.f_code.co_name == "batch_isend_irecv" and "reqs" in frame.f_locals:
            return frame.f_locals["p2p_op_list"], frame.f_locals["reqs"]
        frame = frame.f_back
    return None


def set_backends(group: dist.ProcessGroup, backends: dict[str, Any]) -> None:
    """Give a bare group a gloo backend for `"cpu"`, and others by their type of device."""
    types = dist.ProcessGroup.BackendType
    group._set_default_backend(types.GLOO)
    for kind, backend in backends.items():
        backend_type = {"cpu": types.GLOO, "cuda": types.NCCL}.get(kind, types.CUSTOM)
        group._register_backend(torch.device(kind), backend_type, backend)


class Recorded(NamedTuple):
    """A collective on gloo, as torch's flight recorder has it. `number` counts the collectives of its group."""

    group: str
    number: int
    op: str
    inputs: str
    is_over: bool


def recorded_collectives() -> list[Recorded]:
    """The latest ones, oldest first. Older versions of torch record none. Stacks would take seconds to read."""
    if (dump := getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)) is None:
        return []
    return [
        Recorded(
            entry["process_group"][0],
            entry["collective_seq_id"],
            entry["profiling_name"].removeprefix("gloo:"),
            ", ".join(
                f"{dtype} {tuple(shape)}"
                for dtype, shape in zip(entry["input_dtypes"], entry["input_sizes"], strict=True)
            ),
            entry["retired"],
        )
        for entry in pickle.loads(dump(True, False, False)).get("entries", ())
        # torch 2.16 also records sends and receives, under the number of the collective before them.
        if entry["profiling_name"].startswith("gloo:") and not entry["is_p2p"]
    ]


def cpu_backend(group: dist.ProcessGroup) -> Any:
    return group._get_backend(torch.device("cpu"))


def calls_so_far(group: dist.ProcessGroup) -> int:
    """How many collectives, sends and receives this rank has started on the group's gloo backend."""
    return int(cpu_backend(group)._get_sequence_number_for_group())


def nccl_calls_so_far(group: dist.ProcessGroup) -> int | None:
    """How many collectives this rank has started on the group's NCCL backend. `None` if it has none."""
    backend: Any = group._get_backend(torch.device("cuda")) if torch.device("cuda") in group._device_types else None
    is_nccl = isinstance(backend, getattr(dist, "ProcessGroupNCCL", ()))
    return int(backend._get_sequence_number_for_group()) if is_nccl else None


def nccl_collectives() -> list[tuple[int, bool]]:
    """The ids of the latest ones, oldest first, each with whether it has ended on the device. This never waits.

    The list is empty if torch's flight recorder is off, as it is by default in torch 2.6.
    """
    c10d: Any = torch._C._distributed_c10d
    dump = getattr(c10d, "_dump_nccl_trace", None)
    if getattr(c10d, "ProcessGroupNCCL2", None) is getattr(c10d, "ProcessGroupNCCL", ()):
        # torch 2.16 has replaced its NCCL backend, and keeps a record for each kind of backend.
        dump = functools.partial(c10d._dump_fr_trace, backend="nccl2")
    entries = pickle.loads(dump(True, False, False)).get("entries", ()) if dump else ()
    # The sends and receives of a batch have no event of their own. They are retired with the batch.
    return [(entry["record_id"], entry["retired"] or entry["state"] == "completed") for entry in entries]


def groups_made() -> int:
    """The count by which torch names the next group. Ranks whose counts differ cannot make one together."""
    return dist.distributed_c10d._world.group_count


def set_groups_made(count: int) -> None:
    dist.distributed_c10d._world.group_count = count


def name_like(group: dist.ProcessGroup, other: dist.ProcessGroup) -> None:
    """Give a bare group's backends the name of another group, as `new_group` does for its own."""
    group._set_group_name(other.group_name)


def work_from_future(future: "torch.futures.Future[Any]") -> dist.Work:
    """A finished `Work` for a Python process group. A Python subclass of `Work` costs a GIL round trip a call."""
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined,no-any-return]


def registers_works() -> bool:
    """Whether this thread is inside `allow_inflight_collective_as_graph_input_ctx`."""
    return torch._C._distributed_c10d._allow_inflight_collective_as_graph_input()


def register_work(tensor: torch.Tensor, work: dist.Work) -> None:
    """Make `wait_tensor(tensor)` wait for `work`. torch does this itself only for groups in C++."""
    torch._C._distributed_c10d._register_work(tensor, work)


def wait_tensor(tensor: torch.Tensor) -> None:
    """Wait for the works that are registered for the tensor's storage, and forget them."""
    torch.ops._c10d_functional.wait_tensor(tensor)


def end_with(event: Any, future: "torch.futures.Future[Any]") -> None:
    """Let a `record_function` last until `future` is done, and not until its block ends."""
    event._call_end_callbacks_on_future(future)


class ObservedGloo(dist.ProcessGroupGloo):
    """torch's `_set_pg_timeout` passes a group by and goes to its gloo backend, so this tells the group."""

    on_timeout: Callable[[timedelta], timedelta]

    @classmethod
    def connect(cls, store: dist.Store, rank: int, size: int, timeout: timedelta, devices: list[Any]) -> "ObservedGloo":
        """On gloo's `devices`. If there are none, gloo makes its own, and they are added to the list."""
        if not devices:
            gloo = cls(store, rank, size, timeout)
            devices += gloo.options._devices  # type: ignore[attr-defined]
            return gloo
        options: Any = cls._Options()  # type: ignore[attr-defined]
        options._devices, options._timeout, options._threads = devices, timeout, 2 * len(devices)
        return cls(store, rank, size, options)

    def _set_default_timeout(self, timeout: timedelta) -> None:
        super()._set_default_timeout(self.on_timeout(timeout))


def set_timeout(backend: Any, timeout: timedelta) -> None:
    """`ProcessGroup.set_timeout` is missing in torch 2.6, and does not reach a Python subclass."""
    backend._set_default_timeout(timeout)


def source_rank(work: Any) -> int:
    """Who sent an any-source receive. `dist.recv` asks the same way, but it cannot be waited on in a thread of ours."""
    return int(work._source_rank())


def print_options() -> dict[str, Any]:
    """The arguments of `set_printoptions`, which has no public getter."""
    return dict(vars(torch._tensor_str.PRINT_OPTS))


def changed_options() -> list[tuple[str, str, Any]]:
    """The module, name and value of each option that is not at its default in `torch._dynamo.config` and its like."""
    config_module = getattr(sys.modules.get("torch.utils._config_module"), "ConfigModule", ())
    return [
        (name, option, value)
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), config_module) and name.startswith("torch.")
        for option, value in module._get_dict(skip_default=True).items()
        # torch 2.6 counts a container as changed once it has been read, and each rank would import the compiler for it.
        if not (isinstance(value, set | list | dict) and value == module._config[option].default)
    ]


@contextlib.contextmanager
def after_worker_signal_handlers(function: Callable[[], object]) -> Iterator[None]:
    """Have the loader workers that are forked in this block call `function`, once torch has set their handlers."""
    module: Any = importlib.import_module("torch.utils.data._utils.signal_handling")
    set_handlers = module._set_worker_signal_handlers
    module._set_worker_signal_handlers = lambda: (set_handlers(), function())
    try:
        yield
    finally:
        module._set_worker_signal_handlers = set_handlers


def size_of_own_round(rendezvous: Any) -> int:
    """How many nodes are left in the round of torchrun's dynamic rendezvous, or 0 if this one is not among them.

    It tells only of nodes that wait to join, and not of those that it has dropped for a missing heartbeat.
    """
    participants = rendezvous._state_holder.state.participants
    return len(participants) if rendezvous._this_node in participants else 0


def compiler_stance() -> str:
    """What `torch.compiler.set_stance` was given, which has no getter."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return "default" if stance is None else str(stance.stance)


def code_before_compiling(code: Any) -> Any:
    """The code that `torch.compile` has rewritten into this one. Any other is returned as it is."""
    originals = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", {})
    return originals.get(code, code)


def _global_hook_tables() -> list[tuple[Any, dict[int, Any]]]:
    """Each with the function that adds to it."""
    layers, steps = sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"]
    backward = "full_backward" if layers._global_is_full_backward_hook else "backward"
    return [
        (layers.register_module_buffer_registration_hook, layers._global_buffer_registration_hooks),
        (layers.register_module_module_registration_hook, layers._global_module_registration_hooks),
        (layers.register_module_parameter_registration_hook, layers._global_parameter_registration_hooks),
        (layers.register_module_forward_pre_hook, layers._global_forward_pre_hooks),
        (layers.register_module_forward_hook, layers._global_forward_hooks),
        (layers.register_module_full_backward_pre_hook, layers._global_backward_pre_hooks),
        (getattr(layers, f"register_module_{backward}_hook"), layers._global_backward_hooks),
        (steps.register_optimizer_step_pre_hook, steps._global_optimizer_pre_hooks),
        (steps.register_optimizer_step_post_hook, steps._global_optimizer_post_hooks),
    ]


def global_hooks() -> "dict[int, functools.partial[Any]]":
    """The hooks on all modules and optimizers, which have no getter: by id, the call that has registered each."""
    layers = torch.nn.modules.module
    options = {
        "with_kwargs": layers._global_forward_hooks_with_kwargs,
        "always_call": layers._global_forward_hooks_always_called,
    }
    return {
        key: functools.partial(register, hook, **{name: True for name, keys in options.items() if key in keys})
        for register, table in _global_hook_tables()
        for key, hook in list(table.items())
    }


def remove_global_hook(key: int) -> None:
    """The public way needs the handle."""
    for _, table in _global_hook_tables():
        table.pop(key, None)


def validates_distributions() -> bool:
    """What `Distribution.set_default_validate_args` was given, which has no getter."""
    return torch.distributions.Distribution._validate_args


# The level of each of torch's loggers, and the artifacts that are on.
LogSettings = tuple[dict[str, Any], set[str]]


def log_settings() -> LogSettings:
    """What `torch._logging.set_logs` has set. It has no getter, and takes the settings only by their aliases."""
    state = torch._logging._internal.log_state
    return dict(state.log_qname_to_level), set(state.artifact_names)


def set_log_settings(settings: LogSettings) -> None:
    state = torch._logging._internal.log_state
    state.log_qname_to_level, state.artifact_names = settings
    torch._logging._internal._init_logs()


def empty_parametrized(cls: type[torch.nn.Module], names: list[str]) -> torch.nn.Module:
    """An object of `cls` without state, whose tensors `names` are parametrized. The public way runs them."""
    module = cls.__new__(cls)
    torch.nn.utils.parametrize._inject_new_class(module)
    for name in names:
        torch.nn.utils.parametrize._inject_property(module, name)
    return module


def default_device() -> torch.device:
    """The default device as it was given.

    `torch.get_default_device` turns "cuda" into cuda:0 by starting CUDA, and fails in torch 2.6 after a reset.
    """
    # The module is loaded by the first `set_default_device` or `with torch.device(...)`.
    device_mode = getattr(sys.modules.get("torch.utils._device"), "DeviceContext", ())
    modes: list[Any] = torch.overrides._get_current_function_mode_stack()
    devices: list[torch.device] = [mode.device for mode in modes if isinstance(mode, device_mode)]
    return devices[-1] if devices else torch.device("cpu")


def pending_cuda_seed() -> int | None:
    """The latest seed that waits for CUDA to be initialised. The public `initial_seed` would initialise it."""
    calls = [call for call in torch.cuda._lazy_seed_tracker.get_calls() if call]
    # Each is a closure over its seed, with a traceback. That of `torch.cuda.seed()` has no seed.
    return inspect.getclosurevars(calls[-1][0]).nonlocals.get("seed") if calls else None


def drop_pending_cuda_seeds() -> None:
    """When CUDA is initialised, waiting seeds are applied after a waiting `set_rng_state`, even if they are older."""
    torch.cuda._lazy_seed_tracker = type(torch.cuda._lazy_seed_tracker)()


def abort_process_groups() -> None:
    """Destroying a NCCL group waits for its kernels, which never end once a peer is gone."""
    dist.distributed_c10d._abort_process_group()


# A parent module calls these on its children, so a wrapper must pass them on.
RECURSIVE_MODULE_METHODS = ("_apply", "_load_from_state_dict")
# `module.compile()` stores here what to call, which for a wrapper is its own business.
CALL_ATTRIBUTES = ("_compiled_call_impl",)


def module_contents(module: torch.nn.Module) -> dict[str, Any]:
    """The containers that torch reads past any accessor. A wrapper that shares them adds no prefix to names."""
    names = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_load_state_dict_post_hooks")
    return {name: getattr(module, name) for name in names}


def uncompiled(module: Any) -> Any:
    """What was passed to `torch.compile`, which has no public inverse. Anything else is returned as it is."""
    compiled = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return module._orig_mod if isinstance(module, compiled) else module


def compile_like(compiled: Any, module: torch.nn.Module) -> torch.nn.Module:
    """Compile `module` with the options of `compiled`, which nothing public tells."""
    return compiled.dynamo_ctx(module)  # type: ignore[no-any-return]


class DDPWithoutReducer(torch.nn.parallel.DistributedDataParallel):
    """All of DDP but the reducer, for which there is no option."""

    def _ddp_init_helper(self, *_: Any, **__: Any) -> None:
        """This is where torch makes it."""

    def run_module(self, *args: Any, **kwargs: Any) -> Any:
        """So that `torch.compile` cuts the graph where buckets end, and their sums can overlap the backward pass."""
        return self._run_ddp_forward(*args, **kwargs)  # type: ignore[no-untyped-call]


def shares_buffers(ddp: Any) -> bool:
    """torch 2.13 has renamed this option."""
    return bool(getattr(ddp, "forward_sync_buffers", ddp.broadcast_buffers))


def ignored_by_ddp(module: torch.nn.Module) -> Sequence[str]:
    """The names that a module tells DDP to leave alone. Libraries set them, though nothing public does."""
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


def copy_from_last_joiner(ddp: Any, is_last_joiner: bool) -> None:
    """What DDP's own hook does at the end of a `Join`."""
    ddp._sync_final_model(is_last_joiner)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one call, and on an accelerator in a few kernels. The functions for lists have no public names."""
    if targets:
        torch._foreach_copy_(targets, sources)


def multiply_all(tensors: list[torch.Tensor], factor: Any) -> None:
    """In place, as `copy_all` does."""
    torch._foreach_mul_(tensors, factor)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """The device raises when it gets there. Any public way makes the host wait."""
    torch._assert_async(condition, message)


def argument_names(operator: Any) -> list[str]:
    """Those of an ATen operator, in order."""
    return [argument.name for argument in operator._schema.arguments]


def views_of_contents(layer: torch.nn.Module) -> tuple[Iterable[Any], Iterable[Any]]:
    """Its own parameters and its children, as views that follow later changes."""
    return layer._parameters.values(), layer._modules.values()


def scaler_has_seen(scaler: Any, optimizer: Any) -> bool:
    """Whether `GradScaler` has unscaled the optimizer's gradients since its last update."""
    return id(optimizer) in scaler._per_optimizer_states


def _fsdp_groups(unit: Any) -> list[Any]:
    """torch 2.13 has given a unit several."""
    state = unit._get_fsdp_state()
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def _fsdp_records(unit: Any) -> list[Any]:
    return [record for group in _fsdp_groups(unit) for record in group.fsdp_params]


def fsdp_layers(unit: Any) -> list[torch.nn.Module]:
    """The layers that hold the unit's parameters."""
    infos = [record._module_info for record in _fsdp_records(unit)]
    return list(dict.fromkeys(layer for info in infos for layer in (info.module, *info.shared_modules)))


def fsdp_shards(unit: Any) -> list[torch.Tensor]:
    """The unit's sharded parameters, also while its layers hold the whole ones."""
    return [record.sharded_param for record in _fsdp_records(unit)]


def fsdp_parameters(unit: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each sharded parameter with its whole one, once the unit has been gathered."""
    return [(record.sharded_param, record.unsharded_param) for record in _fsdp_records(unit)]


def init_fsdp_root(root: Any) -> None:
    """FSDP takes the first unit that runs for the root, and fails later if that was an inner one."""
    if hasattr(root, "_get_fsdp_state"):
        root._get_fsdp_state()._lazy_init()


def renew_fsdp_dtypes(unit: Any) -> None:
    """FSDP looks only once at which parameters are trained, and has no dtype for gradients if none was."""
    for group in _fsdp_groups(unit):
        group._init_mp_dtypes()


def is_fsdp_running(unit: Any) -> bool:
    """Whether the unit is in its forward or backward pass, where FSDP keeps it gathered."""
    return unit._get_fsdp_state()._training_state.name != "IDLE" and all(g.is_unsharded for g in _fsdp_groups(unit))


def enter_fsdp_unit(unit: Any, args: Any, kwargs: Any) -> Any:
    """What FSDP does before the unit's `forward`. The public way to get that takes the name of a method."""
    return unit._get_fsdp_state()._pre_forward(unit, args, kwargs)


def leave_fsdp_unit(unit: Any, args: Any, output: Any) -> Any:
    return unit._get_fsdp_state()._post_forward(unit, args, output)


def gather_for_backward(unit: Any) -> None:
    """What FSDP does when a gradient reaches the unit's output."""
    if any(group._training_state.name != "PRE_BACKWARD" for group in _fsdp_groups(unit)):
        unit._get_fsdp_state()._pre_backward(None)


def keep_gathered(unit: Any, is_kept: bool) -> None:
    """The public setters miss the resharding after a forward pass of a unit that has begun its backward pass."""
    for group in _fsdp_groups(unit):
        vars(group).pop("reshard", None)
        if is_kept:
            group.reshard = lambda: None


def abandon_fsdp_pass(unit: Any) -> None:
    """`reset_iter_state` fails on any unit but a root that has run, which nothing public tells. Old torch lacks it."""
    if unit._get_fsdp_state()._is_root and hasattr(unit, "reset_iter_state"):
        # torch 2.16 also clears the gradients, though those of earlier passes may be whole.
        inner = [layer for layer in unit.modules() if hasattr(layer, "_get_fsdp_state")]
        gradients = {shard: shard.grad for layer in inner for shard in fsdp_shards(layer)}
        unit.reset_iter_state()
        for shard, gradient in gradients.items():
            shard.grad = gradient


def has_unreduced_gradients(unit: Any) -> bool:
    """Whether an FSDP unit has gradients from a pass without synchronization. They are in no parameter's `grad`."""
    return any(
        record.unsharded_accumulated_grad is not None
        or getattr(getattr(record, "_unsharded_param", None), "grad", None) is not None
        for record in _fsdp_records(unit)
    )


def drop_unreduced_gradients(unit: Any) -> None:
    """`zero_grad` does not reach them."""
    for record in _fsdp_records(unit):
        # In torch 2.16 this is only another name for the gradient below.
        if "unsharded_accumulated_grad" in vars(record):
            record.unsharded_accumulated_grad = None
        if hasattr(record, "_unsharded_param"):
            record._unsharded_param.grad = None


def is_in_join(ddp: Any) -> bool:
    """Whether a `Join` has taken this module over. It stays true after the block."""
    return bool(ddp._join_config.enable)


def register_ranks(group: dist.ProcessGroup, like: dist.ProcessGroup) -> None:
    """Let `dist.get_rank(group)` work for a group that `new_group` did not make. It lasts as long as the world."""
    ranks = dist.distributed_c10d._world.pg_group_ranks
    ranks[group] = ranks[like]


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: run `callback` when this backward pass is over. Callbacks run in order, and may add more."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Any:
    """The node that autograd is running. In a callback, that of an outer backward pass or `None`."""
    return torch._C._current_autograd_node()


def backward_keeps_graph() -> bool:
    """From a hook: whether this backward pass has `retain_graph` set."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def default_mixed_precision(unit: Any, policy: Any) -> bool:
    """Give `policy` to a unit that `fully_shard` made without one, before its first pass. Returns whether it did."""
    state = unit._get_fsdp_state()
    if state._mp_policy != type(policy)():
        return False
    state._mp_policy = policy
    for group in _fsdp_groups(unit):
        for owner in (group, *group.fsdp_params):
            owner.mp_policy = policy
    return True


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The dict itself. Public assignment refuses a tensor that is computed from a parameter."""
    return module._parameters


def all_gather_single(*args: Any, **kwargs: Any) -> Any:
    """The name that torch 2.13 gave to `all_gather_into_tensor`."""
    return (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(*args, **kwargs)


def reduce_scatter_single(*args: Any, **kwargs: Any) -> Any:
    """The name that torch 2.13 gave to `reduce_scatter_tensor`."""
    return (getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor)(*args, **kwargs)


def is_python_backend_tensor(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary tensor of an out-of-tree device. One written in Python makes those as a subclass."""
    return tensor.device.type == torch._C._get_privateuse1_backend_name() and not hasattr(tensor, "__tensor_flatten__")


def without_view_tracking() -> Any:
    """In this context, slices of one buffer come out as unrelated tensors. Tracked, they would share a version counter
    and refuse in-place changes. The public way is to copy each, which takes three times as long."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def fake_tensors_like(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """CPU tensors without memory, for `torch.serialization.skip_data`. It documents them under this private name."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    specs = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    with FakeTensorMode():
        return [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in specs]


def pin_memory(batch: Any) -> Any:
    """What `DataLoader(pin_memory=True)` does to a batch. It has no public name."""
    return torch.utils.data._utils.pin_memory.pin_memory(batch)


# The method through which `DataLoader.__iter__` makes its iterator. There is no public hook between the two.
ITERATOR_FACTORY = "_get_iterator"


def has_own_iterator(loader: Any) -> bool:
    """Whether a subclass of `DataLoader` fetches with its own iterator class, as those of torchdata and litdata do."""
    return type(loader)._get_iterator is not torch.utils.data.DataLoader._get_iterator


def new_iterator(loader: Any) -> Any:
    """What `DataLoader.__iter__` returns if no workers are left from an earlier epoch."""
    return type(loader)._get_iterator(loader)


def restart_iterator(iterator: Any, loader: Any) -> None:
    """What `DataLoader.__iter__` does to the iterator that holds its persistent workers."""
    iterator._reset(loader)


def next_in_process(iterator: Any) -> Any:
    """`next` of torch's iterator without workers, whose profiler range is a sixth of a small batch even if unused."""
    return next(iterator) if torch._C._autograd._profiler_enabled() else iterator._next_data()


def set_worker_dataset(dataset: Any) -> None:
    """Make `get_worker_info().dataset` this object. The record is frozen."""
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)


# What the pickled metadata of a distributed checkpoint names, by module. Nothing else is let in.
CHECKPOINT_METADATA_NAMES = {
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta TensorProperties "
        "TensorStorageMetadata _MEM_FORMAT_ENCODING"
    ).split(),
}


def call_on_plain_tensors(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call without asking tensor subclasses at either level. Subclasses have no public way to reach their own data."""
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        return function(*args, **kwargs)


def without_torch_function() -> Any:
    """A block in which tensor subclasses' `__torch_function__` is not asked. DTensor's dispatch still works."""
    return torch._C.DisableTorchFunctionSubclass()


def detached_subclass(cls: type[torch.Tensor], tensor: torch.Tensor, requires_grad: bool = False) -> Any:
    """How `nn.Parameter` is made. The public `as_subclass` gives a view, which restricts in-place operations."""
    return torch.Tensor._make_subclass(cls, tensor, requires_grad)


def is_view(tensor: torch.Tensor) -> bool:
    """Whether autograd ties the tensor to a base, which nothing public tells."""
    return tensor._is_view()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_in_backward() -> bool:
    """Whether autograd's engine is running this. Only a class that is made for tracking modules tells it publicly."""
    return torch._C._current_graph_task_id() != -1


def version_of(tensor: torch.Tensor) -> int:
    """Counts in-place changes to a tensor and its views. Nothing public tells whether a function wrote to one."""
    return tensor._version


def replicate_module(module: Any, tensors: dict[int, torch.Tensor], replicas: dict[int, Any]) -> Any:
    """A shallow copy of a module tree with other tensors in it. Both dicts go by the originals' ids.

    torch's public `replicate` works only on accelerators, and only private names set a parameter to a plain tensor.
    """
    # What is compiled is bound to the original.
    module = uncompiled(module)
    if id(module) in replicas:
        return replicas[id(module)]
    replica = replicas[id(module)] = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = None if child is None else replicate_module(child, tensors, replicas)
    for originals, copies in ((module._parameters, replica._parameters), (module._buffers, replica._buffers)):
        for name, tensor in originals.items():
            copies[name] = None if tensor is None else tensors[id(tensor)]
    vars(replica).pop("_compiled_call_impl", None)
    return replica
