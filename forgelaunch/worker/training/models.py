"""The script's modules: what their parameters are called, and which ranks should hold the same ones.

Parameters are known by their ids. Even a weak reference to one would make torch refuse to swap it.
"""

import itertools
import re
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forgelaunch.protocol.training import Basis
from forgelaunch.worker.training import private
from forgelaunch.worker.training.readout import Tensor, digest

Module = Any
_MEANT_TO_DIFFER = re.compile(r"expert|moe|personal|per_rank", re.I)
_WRAPPERS_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


@dataclass(frozen=True)
class Placement:
    name: str
    basis: Basis = "rest"
    holders: str = ""
    """Stands for the ranks that should hold the same values."""
    copies: int = 0
    identity: str = ""
    """Tells it from parameters of the same shape, where each rank's optimizer has only some of them."""
    is_in_module: bool = True
    wrapper: int = 0
    """The id of its DDP."""


class Models:
    def __init__(self) -> None:
        self._modules = weakref.WeakValueDictionary[int, Module]()

    def note(self, module: Module) -> None:
        """It has been given a parameter or a submodule."""
        self._modules[id(module)] = module

    def wrappers(self) -> list[Module]:
        """Those of DDP. One whose constructor has failed has no reducer."""
        kind = sys.modules["torch"].nn.parallel.DistributedDataParallel
        return [each for each in self._all() if isinstance(each, kind) and "reducer" in vars(each)]

    def are_compiled(self) -> bool:
        return private.has_compiled() or any("_orig_mod" in each._modules for each in self._all())

    def team(self) -> str:
        """Stands for the ranks that average their gradients with this one, if a wrapper says so."""
        teams = (private.data_parallel_ranks(each) for each in self._all())
        return next((_holders(ranks) for ranks in teams if len(ranks) > 1), "")

    def trainable(self) -> Iterator[Tensor]:
        owned = (each for module in self._all() for each in module._parameters.values())
        return (each for each in owned if each is not None and each.requires_grad)

    def placements(self, parameters: Sequence[Tensor]) -> list[Placement]:
        names, wrapped = self._names({id(each) for each in parameters}), self._wrapped()
        replicas: dict[object, tuple[int, ...]] = {}
        found = []
        for number, parameter in enumerate(parameters):
            name, path = names.get(id(parameter), (f"parameter {number}", ""))
            is_expert = _MEANT_TO_DIFFER.search(path) or getattr(parameter, "allreduce", True) is False
            placement = wrapped.get(id(parameter))
            if private.local_tensor(parameter) is not parameter:
                layout = id(parameter.device_mesh), parameter.placements
                ranks = replicas[layout] = replicas.get(layout) or _replicas(parameter)
                placement = Placement(name, "mesh" if len(ranks) > 1 else "alone", _holders(ranks), len(ranks), name)
            elif is_expert and (placement is None or placement.basis == "added"):
                placement = Placement(name, "alone")
            found.append(replace(placement, name=name) if placement else Placement(name, is_in_module=bool(path)))
        return found

    def _all(self) -> list[Module]:
        """Another thread may be making modules meanwhile."""
        return [module for reference in self._modules.valuerefs() if (module := reference()) is not None]

    def _names(self, wanted: set[int]) -> dict[int, tuple[str, str]]:
        """By id: the name to show, and a path that also has the variable and the classes on the way to it."""
        modules = self._all()
        children = {id(child) for module in modules for child in module._modules.values()}
        variables = {id(value): name for name, value in list(vars(sys.modules["__main__"]).items())}
        by_root = []
        for root in (each for each in modules if id(each) not in children):
            variable = variables.get(id(root), type(root).__name__)
            if own := {key: names for key, names in _walk(root, "", variable, set()) if key in wanted}:
                by_root.append((variable, own))
        is_several = all(len(own) < len({key for _, each in by_root for key in each}) for _, own in by_root)
        return {
            key: (f"{variable}.{name}" if is_several else name, path)
            for variable, own in reversed(by_root)
            for key, (name, path) in own.items()
        }

    def _wrapped(self) -> dict[int, Placement]:
        found = {}
        for wrapper in self.wrappers():
            state = private.ddp_state(wrapper)
            holders = f"{_holders(state.ranks)}@{state.moment}"
            for name, parameter in wrapper.module.named_parameters():
                basis: Basis = "ddp" if id(parameter) in state.parameters else "added"
                if name in state.ignored or state.has_unknown_hook or len(state.ranks) < 2:
                    basis = "alone"
                found[id(parameter)] = Placement(name, basis, holders, len(state.ranks), name, wrapper=id(wrapper))
        return found


def _walk(module: Module, prefix: str, path: str, seen: set[int]) -> Iterator[tuple[int, tuple[str, str]]]:
    """Like named_parameters, which wrappers override, and without the wrappers' own names."""
    seen.add(id(module))
    path = f"{path} {type(module).__name__}"
    for name, parameter in module._parameters.items():
        yield id(parameter), (prefix + name, f"{path} {name}")
    is_ddp = "reducer" in vars(module)
    for name, child in module._modules.items():
        if child is not None and id(child) not in seen:
            shown = "" if is_ddp or name in _WRAPPERS_NAMES else f"{name}."
            yield from _walk(child, prefix + shown, f"{path} {name}", seen)


def _replicas(tensor: Tensor) -> tuple[int, ...]:
    """The ranks that hold the same part of a DTensor as this one."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return ()
    pairs = zip(tensor.placements, coordinate, strict=True)
    return tuple(mesh.mesh[tuple(slice(None) if each.is_replicate() else at for each, at in pairs)].flatten().tolist())


def _holders(ranks: Iterable[int]) -> str:
    return f"{digest(sorted(ranks)):x}"


def parameters_of(optimizer: Any) -> list[Tensor]:
    return list(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))
