"""The private APIs of torch's by which training is observed. Where one is missing, less is observed, or nothing."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from forgelaunch.worker import private

_AVERAGING_HOOKS = ("ddp_comm_hooks.default_hooks", "ddp_comm_hooks.powerSGD_hook", "ddp_comm_hooks.quantization_hooks")


def can_observe_training() -> bool:
    native = sys.modules["torch"]._C
    needed = ("_current_graph_task_id", "_len_torch_dispatch_stack", "_functorch", "_dynamo")
    return all(hasattr(native, name) for name in needed) and hasattr(native._dynamo.eval_frame, "set_eval_frame")


def eval_frame_setter() -> Callable[[object], object]:
    """It sets what compiles this thread's frames, and returns what did."""
    setter: Callable[[object], object] = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame
    return setter


def has_compiled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def call_before_compiling(callback: Callable[..., None]) -> None:
    """Before any frame is traced. torch.compiler.reset forgets it."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    if handler and callback not in handler.start_callbacks:
        handler.register_start_callback(callback)


def is_in_backward_or_traced() -> bool:
    """A dispatch mode would see our operators, and selective checkpointing would then expect them again."""
    native = sys.modules["torch"]._C
    return bool(native._current_graph_task_id() != -1 or native._len_torch_dispatch_stack())


def is_transformed(tensor: Any) -> bool:
    """By vmap or its kin, so that it has no storage."""
    torch = sys.modules["torch"]
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor))


def local_tensor(tensor: Any) -> Any:
    """This rank's part of a DTensor; anything else as it is."""
    return tensor._local_tensor if type(tensor).__name__ == "DTensor" else tensor


def follow_backward(before: Callable[[object, bool], None], after: Callable[[], None]) -> None:
    """`before` is given the roots, and whether they came with gradients. Tensor.backward comes this way too."""
    autograd = sys.modules["torch.autograd"]
    stock: Any = autograd.backward

    @functools.wraps(stock)
    def backward(*arguments: Any, **options: Any) -> Any:
        gradients = arguments[1] if len(arguments) > 1 else options.get("grad_tensors")
        before(arguments[0] if arguments else options.get("tensors"), gradients is not None)
        result = stock(*arguments, **options)
        after()
        return result

    if _keep_from_compiler(backward):
        vars(autograd)["backward"] = backward


def follow_samplers(take: Callable[[Any, object], None]) -> None:
    """`take` is given a DataLoader's iterator, and its sampler's next indices, or None at the end."""
    kind = private.loader_iterator()
    if not (stock := getattr(kind, "_next_index", None)):
        return

    def next_index(iterator: Any) -> Any:
        indices = None
        try:
            indices = stock(iterator)
            return indices
        finally:
            take(iterator, indices)

    if _keep_from_compiler(next_index):
        kind._next_index = next_index


def sampler_iterator(iterator: Any) -> object:
    """A DataLoader's iterator has another for each pass."""
    return getattr(iterator, "_sampler_iter", None)


def dataset_and_sampler(iterator: Any) -> tuple[Any, Any]:
    return getattr(iterator, "_dataset", None), getattr(iterator, "_index_sampler", None)


def batches_yielded(iterator: Any) -> int:
    return int(getattr(iterator, "_num_yielded", 0))


def follow_files(before: Callable[[object, str], None]) -> None:
    """`before` is given what torch.save or torch.load is about to open, and the mode."""

    def following(stock: Callable[..., Any]) -> Callable[..., Any]:
        def opening(target: object, *mode: str) -> Any:
            saver = sys._getframe(1).f_back
            if not (saver and saver.f_code.co_filename.endswith("torch/storage.py")):  # which pickles a tensor so
                before(target, mode[0] if mode else "w")
            return stock(target, *mode)

        _keep_from_compiler(opening)
        return opening

    names = vars(sys.modules["torch.serialization"])
    names.update(
        {name: following(names[name]) for name in ("_open_zipfile_writer", "_open_file_like") if name in names}
    )


def _keep_from_compiler(function: Callable[..., Any]) -> bool:
    """Called between the graphs of a compiled function, it would be compiled too, and add a break of its own."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # from torch 2.7
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    else:
        return False
    return True


def collectives_issued() -> int:
    return sum(group.count for group in private.groups() or () if len(group.ranks) > 1)


def world_size() -> int:
    """0 without a process group."""
    distributed = sys.modules["torch"].distributed
    return int(distributed.get_world_size()) if distributed.is_available() and distributed.is_initialized() else 0


@dataclass(frozen=True)
class DdpState:
    ranks: tuple[int, ...]
    parameters: frozenset[int]
    """The ids of those that it has wrapped."""
    ignored: frozenset[str]
    has_unknown_hook: bool
    """Such as local SGD's, which averages only among some ranks."""
    moment: int
    """Where inputs may be uneven, ranks take different numbers of steps. Their collectives then tell the time."""


def ddp_state(wrapper: Any) -> DdpState:
    state = vars(wrapper)
    hooks = [getattr(hook, "__module__", "") or "" for hook, _ in state.get("_comm_hooks", ())]
    return DdpState(
        _members(state.get("process_group")) if "_module_parameters" in state else (),
        frozenset(map(id, state.get("_module_parameters", ()))),
        frozenset(state.get("parameters_to_ignore", ())),
        any(not each.endswith(_AVERAGING_HOOKS) for each in hooks),
        collectives_issued() if getattr(state.get("_join_config"), "enable", False) else 0,
    )


def has_synced(wrapper: Any) -> bool:
    """Whether DDP's last forward pass was to be followed by an all-reduce."""
    return bool(vars(wrapper).get("require_forward_param_sync", True))


def is_inside_ddp() -> bool:
    return bool(getattr(sys.modules["torch"].nn.parallel.DistributedDataParallel, "_active_ddp_module", True))


def data_parallel_ranks(module: Any) -> tuple[int, ...]:
    """Those over which a module of DDP's, FSDP's or DeepSpeed's averages the gradients."""
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if "FSDPModule" in kinds:
        state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        mesh = getattr(getattr(groups[0], "mesh_info", None), "mesh", None)
        return () if mesh is None else tuple(mesh.mesh.flatten().tolist())
    if kinds & {"DistributedDataParallel", "FullyShardedDataParallel"}:
        return _members(vars(module).get("process_group"))
    return _members(vars(module).get("data_parallel_group")) if "DeepSpeedEngine" in kinds else ()


def _members(group: object) -> tuple[int, ...]:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return tuple(getattr(world, "pg_group_ranks", {}).get(group, ()))
