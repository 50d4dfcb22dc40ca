"""The public surface as plain data, and what in one surface would break a user of another."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import re
import typing
from types import SimpleNamespace

import typer

MODULES = (
    "cache", "canonical", "canonical.providers", "compat", "compat.infini.ops", "compat.infinicore",
    "compat.infinicore.nn", "compat.infinicore.nn.functional", "legacy", "routing",
)  # fmt: skip
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__add__", "__matmul__")
_MARKS = {"POSITIONAL_ONLY": "/", "KEYWORD_ONLY": ":", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}


def parameters(function):
    """Each as `name` or `name=default`, after "/" if positional only and ":" if keyword only."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        _MARKS.get(each.kind.name, "") + each.name + ("" if each.default is each.empty else f"={_shown(each.default)}")
        for each in found
    ]


def _shown(default):
    return re.sub(r"<(?:[\w.]+\.)?(\w+) object at \w+>| at 0x\w+", r"\1", repr(default))


def _describe(name, value):
    yield name, {"parameters": parameters(value)} if inspect.isroutine(value) else {}
    if not inspect.isclass(value) or not value.__module__.startswith("infinishim"):
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("infinishim")]
    described = {"bases": [base.__name__ for base in value.__mro__ if issubclass(base, Exception)]}
    yield name, described | ({} if issubclass(value, enum.Enum) else {"parameters": parameters(value)})
    members = {member for base in ours for member in vars(base)} | set(getattr(value, "__members__", ()))
    members |= {each.name for each in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
    for member in sorted(members):
        if not member.startswith("_") or member in _PROTOCOLS:
            held = getattr(value, member, None)
            yield f"{name}.{member}", {"parameters": parameters(held)} if inspect.isroutine(held) else {}


def _names():
    for path in MODULES:
        module = importlib.import_module(f"infinishim.{path}")
        for name in module.__all__:
            yield from _describe(f"{path}.{name}", getattr(module, name))


def _choices(hint):
    if isinstance(hint, enum.EnumMeta):
        return [each.value for each in hint]
    return [hint] if isinstance(hint, str) else [choice for each in typing.get_args(hint) for choice in _choices(each)]


def _commands():
    group = typer.main.get_command(importlib.import_module("infinishim.cli.main").build())
    for name, command in group.commands.items():
        positional = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            described = {
                "required": each.required,
                "default": _shown(getattr(each.default, "value", each.default) or None),
                "takes": "nothing" if getattr(each, "is_flag", False) else each.nargs,
                "repeats": each.multiple,
                "choices": _choices(typing.get_type_hints(command.callback).get(each.name)),
            }
            for flag in (
                [f"argument {positional.index(each)}"] if each in positional else each.opts + each.secondary_opts
            ):
                yield f"infinishim {name} {flag}", described
        yield f"infinishim {name}", {}


def _pytest_options():
    parser = argparse.ArgumentParser(add_help=False)
    group = SimpleNamespace(addoption=parser.add_argument)
    plugin = importlib.import_module("infinishim.cli.pytest_plugin")
    plugin.pytest_addoption(SimpleNamespace(getgroup=lambda *_: group, addini=lambda *_, **__: None))
    for action in parser._actions:
        for flag in action.option_strings:
            yield f"pytest {flag}", {"takes": "nothing" if action.nargs == 0 else 1}


def surface():
    found = dict([*_names(), *_commands(), *_pytest_options()])
    return {
        name: {key: value for key, value in each.items() if value not in (None, [])} for name, each in found.items()
    }


def _bare(parameter):
    return parameter.lstrip("/:").partition("=")[0]


def _parameter_breaks(old, new):
    by_name = {_bare(each): each for each in new}
    for at, each in enumerate(old):
        if each.startswith("*"):
            stars = each.count("*")
            if not any(other.startswith("*") and other.count("*") == stars for other in new):
                yield f"{each} is gone"
            continue
        now = new[at] if each.startswith("/") and at < len(new) else by_name.get(_bare(each))
        if now is None or (now.startswith("/") and not each.startswith("/")):
            yield f"{_bare(each)} is gone"
        elif not each.startswith(":") and (now.startswith((":", "*")) or new.index(now) != at):
            yield f"{_bare(each)} has moved"
        elif "=" in each and each.partition("=")[2] != now.partition("=")[2]:
            yield f"{each} is now {now}"
    known = {*map(_bare, old), *(_bare(now) for each, now in zip(old, new, strict=False) if each.startswith("/"))}
    yield from (f"{each} is needed" for each in new if _bare(each) not in known and not re.search("[=*]", each))


def breaks(old, new):
    """Additions are none, unless a caller must give them."""
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name}: gone"
            continue
        found = list(_parameter_breaks(was.get("parameters", []), now.get("parameters", [])))
        found += [
            f"{each} is gone"
            for key in ("bases", "choices")
            for each in was.get(key, ())
            if each not in now.get(key, ())
        ]
        found += [f"{key} was {was[key]}" for key in ("default", "takes") if key in was and was[key] != now.get(key)]
        found += ["is needed"] * (now.get("required", False) > was.get("required", False))
        found += ["no longer repeats"] * (was.get("repeats", False) > now.get("repeats", False))
        yield from (f"{name}: {each}" for each in found)
    for name, now in new.items():
        if now.get("required") and name not in old and " ".join(name.split()[:2]) in old:
            yield f"{name}: is needed"
