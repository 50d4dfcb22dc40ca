"""Trees of layers, with named parameters."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from infinishim.compat.infinicore.tensor import Tensor


class Parameter(Tensor):
    """A tensor that its module saves and loads. It shares the memory of `data`."""

    def __init__(self, data: Tensor) -> None:
        if not isinstance(data, Tensor):
            raise ValueError(f"data is of type {type(data).__name__}; needs an infinicore.Tensor")
        super().__init__(data._underlying, _torch_ref=data._torch_ref)


class Unmatched(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for name, thing in named:
        first.setdefault(id(thing), (name, thing))
    return iter(first.values())


class Module:
    """A layer. Its attributes that are modules or parameters are its children and its weights."""

    def __init__(self) -> None:
        self._buffer_is_saved: dict[str, bool] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and isinstance(value, Tensor):
            value = value if isinstance(value, Parameter) else Parameter(value)
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)  # type: ignore[attr-defined]

    def add_module(self, name: str, module: "Module | None") -> None:
        setattr(self, name, module)

    def register_parameter(self, name: str, param: Tensor | None) -> None:
        setattr(self, name, param if param is None or isinstance(param, Parameter) else Parameter(param))

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._buffer_is_saved[name] = persistent
        setattr(self, name, tensor)

    def eval(self) -> "Module":
        """There is no other mode."""
        return self

    def _children(self) -> Iterable[tuple[str, "Module"]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Module)]

    def _walk(self, prefix: str) -> Iterator[tuple[str, "Module"]]:
        yield prefix, self
        for name, child in self._children():
            yield from child._walk(_joined(prefix, name))

    def _tensors(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, "Module", str, Tensor]]:
        """The key, owner, attribute name and value of each parameter and buffer."""
        for path, module in self._walk(prefix) if recurse else [(prefix, self)]:
            for name, value in vars(module).items():
                if isinstance(value, Parameter) or (isinstance(value, Tensor) and name in module._buffer_is_saved):
                    yield _joined(path, name), module, name, value

    def _saved(self) -> dict[str, tuple["Module", str]]:
        return {key: (owner, name) for key, owner, name, _ in self._tensors() if owner._buffer_is_saved.get(name, True)}

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return _distinct(self._children())

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, "Module"]]:
        return _distinct(self._walk(prefix)) if remove_duplicate else self._walk(prefix)

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        return _distinct(
            (key, value) for key, *_, value in self._tensors(prefix, recurse) if isinstance(value, Parameter)
        )

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (value for _, value in self.named_parameters(recurse=recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        found = self._tensors(prefix, recurse)
        return _distinct((key, value) for key, *_, value in found if not isinstance(value, Parameter))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (value for _, value in self.named_buffers(recurse=recurse))

    def state_dict(self, *, prefix: str = "") -> dict[str, Tensor]:
        """The parameters and persistent buffers themselves, by dotted name."""
        return {prefix + key: getattr(*place) for key, place in self._saved().items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> Unmatched:
        """Copy the tensors in. One of another dtype or device takes the parameter's place instead, as upstream.

        Raises:
            RuntimeError: for a wrong shape or, if `strict`, a missing or unknown key. Nothing is loaded then.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict is of type {type(state_dict).__name__}; needs a mapping")
        places = self._saved()
        unmatched = Unmatched([k for k in places if k not in state_dict], [k for k in state_dict if k not in places])
        problems = []
        if strict:
            problems += [f"{key} is missing" for key in unmatched.missing_keys]
            problems += [f"{key} is unexpected" for key in unmatched.unexpected_keys]
        pairs = [(key, getattr(*place), state_dict[key]) for key, place in places.items() if key in state_dict]
        for key, own, given in pairs:
            if not isinstance(given, Tensor):
                raise TypeError(f"{key} is of type {type(given).__name__}; needs an infinicore.Tensor")
            if given.shape != own.shape:
                problems.append(f"{key} has shape {given.shape}; needs {own.shape}")
        if problems:
            raise RuntimeError("\n  ".join((f"state_dict does not fit {type(self).__name__}:", *problems)))
        for key, own, given in pairs:
            if (given.dtype, given.device) == (own.dtype, own.device):
                own.copy_(given)
            else:
                setattr(*places[key], given)
        return unmatched


class ModuleList(Module):
    """Modules in order, whose names are their positions."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self._items: list[Module] = []
        self.extend(modules or ())

    def _children(self) -> Iterable[tuple[str, Module]]:
        return [*((str(at), module) for at, module in enumerate(self._items)), *super()._children()]

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._items)

    def __getitem__(self, idx: int | slice) -> Module:
        return ModuleList(self._items[idx]) if isinstance(idx, slice) else self._items[idx]

    def __setitem__(self, idx: int, module: Module) -> None:
        self._items[idx] = _checked(module)

    def __delitem__(self, idx: int | slice) -> None:
        del self._items[idx]

    def __add__(self, other: Iterable[Module]) -> "ModuleList":
        return ModuleList([*self, *other])

    def __iadd__(self, modules: Iterable[Module]) -> "ModuleList":
        return self.extend(modules)

    def append(self, module: Module) -> "ModuleList":
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> "ModuleList":
        self._items += list(map(_checked, modules))
        return self

    def insert(self, index: int, module: Module) -> None:
        self._items.insert(index, _checked(module))

    def pop(self, idx: int = -1) -> Module:
        return self._items.pop(idx)


def _checked(module: Module) -> Module:
    if not isinstance(module, Module):
        raise TypeError(f"module is of type {type(module).__name__}; needs an infinicore.nn.Module")
    return module
