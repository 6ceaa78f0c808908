"""The envs and functions that a command line names."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import importlib.util
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym

from vecenv.envs.batch import Batched
from vecenv.runner.backends import env_factory

_BATCHED = "batched:"


class UsageError(Exception):
    """A mistake on the command line. It is shown as one line, with no traceback."""


@contextlib.contextmanager
def mistakes(*kinds: type[Exception], lead: str = "") -> Iterator[None]:
    """Raise errors of these kinds as a `UsageError`, in the command line's words."""
    try:
        yield
    except kinds as error:
        raise UsageError(lead + str(error).replace("allow_pickle=True", "--allow-pickle")) from error


@dataclass(frozen=True)
class Reference:
    """`module:name`, `file.py:name` or `file.py`, as it was typed. Any process can resolve it, from any folder."""

    what: str
    text: str
    folder: str = field(default_factory=os.getcwd)

    @property
    def place(self) -> str:
        """The module or file, or "" where the text is only a name."""
        return self.text if self.text.endswith(".py") else self.text.rpartition(":")[0]

    @property
    def name(self) -> str:
        return self.text.removeprefix(self.place).removeprefix(":")

    def file(self) -> Path | None:
        """Where it names a file, that. Its folder joins `sys.path`, which workers inherit, but nothing is imported."""
        if not self.place.endswith(".py"):
            return None
        path = Path(os.path.abspath(os.path.join(self.folder, os.path.expanduser(self.place))))
        if not path.is_file():
            raise UsageError(f"{self.what} {self.text!r} was not found: there is no file {str(path)!r}")
        root, module = _import_name(path)
        if root not in sys.path:  # in front, as for a script, unless workers would then take it for a module in use
            sys.path.insert(len(sys.path) if module.partition(".")[0] in sys.modules else 0, root)
        return path

    def module(self) -> ModuleType:
        if not self.place or (self.place.startswith(".") and not self.file()):
            raise UsageError(f"{self.what} must be module:name, file.py:name or file.py, got {self.text!r}")
        with mistakes(ImportError, lead=f"{self.what} {self.text!r} was not found: "):
            return _import_file(path) if (path := self.file()) else importlib.import_module(self.place)

    def function(self, *usual_names: str) -> Callable[..., Any]:
        """Of a file alone: what it defines under one of the usual names, or else its only function."""
        module = self.module()
        own = _defined_in(module)
        usual = [name for name in usual_names if callable(getattr(module, name, None))]
        name = self.name or self.only(usual or [name for name in own if not isinstance(own[name], type)], "function")
        with mistakes(AttributeError, lead=f"{self.what} {self.text!r} was not found: "):
            found = functools.reduce(getattr, name.split("."), module)
        if not callable(found):
            raise UsageError(f"{self.what} {self.text!r} must be a function or a class, but it is {found!r}")
        return found

    def only(self, names: list[str], kind: str) -> str:
        if len(names) != 1:
            choices = " or ".join(f"{self.place}:{name}" for name in names or ["NAME"])
            count = "more than one" if names else "no"
            raise UsageError(f"{self.what} {self.text!r} has {count} {kind}. Say which to use: {choices}")
        return names[0]


@dataclass(frozen=True)
class Target:
    """ENV and --kwargs as they were typed. Nothing is imported until it is asked for, so a worker can be the first."""

    env: str
    kwargs: str | None = None
    folder: str = field(default_factory=os.getcwd)

    @property
    def reference(self) -> Reference:
        return Reference("ENV", self.env.removeprefix(_BATCHED), self.folder)

    def env_kwargs(self) -> dict[str, Any]:
        """--kwargs, as JSON or as a Python literal."""
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse("{}" if self.kwargs is None else self.kwargs)
                if isinstance(value, dict) and all(isinstance(key, str) for key in value):
                    return value
        raise UsageError(f"""--kwargs must be a JSON object, such as '{{"g": 3.7}}', got {self.kwargs!r}""")

    def spelled_out(self) -> str:
        """ENV as a Gymnasium id, `module:id` or `module:factory`. A file is imported for this."""
        reference = self.reference
        if not reference.file():
            return reference.text
        module = reference.module()
        return f"{module.__name__}:{reference.name or _env_of(reference, module)}"

    def factory(self) -> Callable[[], Any]:
        """A function that makes one env, or a `Batched`. `make` and `Actors` take either."""
        env = self.spelled_out()
        unknown = f"ENV {self.env!r} is neither a Gymnasium id nor module:factory nor file.py. "
        with mistakes(gym.error.Error, ImportError, lead=unknown):
            if self.is_factory:
                source: Any = Reference("ENV", env).function()
            else:
                # Workers import an id's module for themselves. That of a file may have no name, so they get its spec.
                source = (gym.registry.get(env.rpartition(":")[2]) if self.reference.file() else None) or env
            if self.env.startswith(_BATCHED) and not isinstance(source, Batched):
                source = Batched(source)
            return env_factory(source, env_kwargs=self.env_kwargs())

    @property
    def is_batched(self) -> bool:
        """Whether ENV begins with `batched:`, or names a `Batched`."""
        return isinstance(self.factory(), Batched)

    @property
    def is_factory(self) -> bool:
        """Whether `spelled_out()` is module:factory. Gymnasium's own `module:Id-v0` is an id."""
        module, _, name = self.spelled_out().rpartition(":")
        is_id = name in gym.registry and not hasattr(sys.modules.get(module), name)
        return bool(module) and not is_id and all(part.isidentifier() for part in name.split("."))

    @contextlib.contextmanager
    def construction_errors(self) -> Iterator[None]:
        """Around the making of envs: wrong --kwargs and missing packages become one line."""
        try:
            yield
        except (TypeError, ValueError, LookupError, OverflowError, ImportError, MemoryError, gym.error.Error) as error:
            raise UsageError(f"ENV {self.env!r} could not be made: {type(error).__name__}: {error}") from error


def policy_maker(named: Reference | None) -> Callable[[Any], Any] | None:
    """--policy as a `make_policy`, so that the policy need not pickle. Of a file alone, its `policy` or `act`."""
    return (lambda actor: named.function("policy", "act")) if named else None


def _env_of(reference: Reference, module: ModuleType) -> str:
    """A file's factory, or else the id that it registers for its env, or else its env class."""
    own = _defined_in(module)
    classes = {name: kind for name, kind in own.items() if isinstance(kind, type) and issubclass(kind, gym.Env)}
    factories: list[str] = [name for name in ("make", "make_env") if name in own]
    factories = factories or [name for name, value in vars(module).items() if isinstance(value, Batched)]
    entry_points = [*own.values(), *(f"{module.__name__}:{name}" for name in own)]
    ids = [spec.id for spec in gym.registry.values() if spec.entry_point in entry_points]
    envs = [name for name, kind in classes.items() if not issubclass(kind, gym.Wrapper)]
    functions = [name for name in own if not isinstance(own[name], type)]
    return reference.only(factories or ids or envs or functions, "env")


def _defined_in(module: ModuleType) -> dict[str, Any]:
    public = {name: value for name, value in vars(module).items() if callable(value) and not name.startswith("_")}
    return {name: value for name, value in public.items() if getattr(value, "__module__", None) == module.__name__}


def _import_name(path: Path) -> tuple[str, str]:
    """The folder to import a file from, and its name there. A file in a package may import its siblings."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return str(root), ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _import_file(path: Path) -> ModuleType:
    if _leads_to(name := _import_name(path)[1], path):
        return importlib.import_module(name)
    # Its name is taken, or is no module's name. Workers cannot import it then, and are sent its code.
    name = f"file_{zlib.crc32(os.fsencode(path)):08x}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        cloudpickle.register_pickle_by_value(module)
    return sys.modules[name]


def _leads_to(name: str, path: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path.resolve()
