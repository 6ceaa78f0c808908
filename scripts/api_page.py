"""Writes docs/api.md from the docstrings: `python scripts/api_page.py`. It reads the source, and imports none of it.

A docstring's "Notes:" are for rare cases. The page in the repository links to them, and the built site shows them.
"""

import re
import textwrap
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/api.md"

# A member that several classes have is listed under the first of them.
SECTIONS = {
    "Runners": "make VectorEnv ShmemVectorEnv SubprocVectorEnv DummyVectorEnv RayVectorEnv Batched",
    "Collecting": "Collector Actors Decision Job Episode",
    "Evaluating": "evaluate evaluation.Report",
    "Buffers": "ReplayBuffer RolloutBuffer Dataset Prioritized RateLimiter Hindsight Mix Normalizer Batch "
    "buffers.Timesteps buffers.Monitor",
    "Saving a run": "save_run load_run",
    "What you are handed": "collection.stats.CollectStats collection.policies.Context "
    "collection.actors.messages.ActorInfo buffers.writer.Writer buffers.stats.ReplayStats",
    "Errors": "VecEnvError WorkerDied EnvTimeout SpaceMismatch EnvError NotEnoughData RateLimited",
    "Integrations": "integrations.sb3.VecEnv integrations.sb3.ReplayBuffer integrations.tianshou.VectorEnv "
    "integrations.minari.to_dataset integrations.minari.from_dataset integrations.lerobot.to_dataset "
    "integrations.lerobot.from_dataset integrations.pettingzoo.Team integrations.ray.ShardedReplay "
    "integrations.ray.ShardLost",
}
MIRRORS = {"Actors": ["Collector", "VectorEnv"]}  # whose members of the same signature mean the same
FOR_OUR_OWN_MODULES = {"lineage", "loader", "observer", "paused", "recording", "started"}
DEFAULTS = {"GAMMA": "0.99", "reading.GAMMA": "0.99", "dict()": "{}"}
INTRODUCTION = """# API

Generated from the docstrings by `scripts/api_page.py`. What the manual does not name is private. The `options` of
runners and `Actors` are [in the reference](reference/runners.md#options). A buffer's `len()` is its rows. Runners,
`Actors`, datasets, monitors and `ShardedReplay` are context managers."""


def signature(name, function):
    words, kind = [], griffe.ParameterKind
    for parameter in function.parameters:
        if parameter.kind is kind.keyword_only and not any(word.startswith("*") for word in words):
            words.append("*")
        if stars := {kind.var_positional: "*", kind.var_keyword: "**"}.get(parameter.kind):
            words.append(stars + parameter.name)
        elif parameter.name not in {"self", "cls", *FOR_OUR_OWN_MODULES}:
            default = str(parameter.default).replace("'", '"')
            words.append(parameter.name + ("" if parameter.default is None else f"={DEFAULTS.get(default, default)}"))
    return f"{name}({', '.join(words)})"


def declaration(thing, section):
    if thing.is_function:
        return signature(thing.name, thing)
    if any(str(base).endswith(("Error", "Warning")) or str(base) == "Exception" for base in thing.bases):
        return f"class {thing.name}({', '.join(map(str, thing.bases))})"
    if section == "What you are handed":
        return ", ".join(name for name, one in thing.members.items() if one.is_attribute and one.annotation)
    return "" if thing.path == "vecenv.runner.vector_env.VectorEnv" else signature(thing.name, thing["__init__"])


def described(thing, with_notes):
    text, _, notes = thing.docstring.value.partition("\n\nNotes:\n")
    if not notes:
        return text
    if with_notes:
        return f"{text}\n\nNotes:\n\n{notes}"
    return f"{text}\n\n[Notes](../{thing.filepath.relative_to(ROOT).as_posix()})."


def members(cls):
    """Its own and its inherited ones that have a docstring. An override that has none keeps its base's."""
    found = {}
    for owner in [cls, *cls.mro()]:
        for name, member in owner.members.items():
            if not name.startswith("_") and name not in FOR_OUR_OWN_MODULES and member.docstring:
                found.setdefault(name, member)
    return found


def member_entries(cls, listed, with_notes):
    """`listed` says under which class each member so far stands, by its path and by (class, signature)."""
    shared = {}
    for name, member in members(cls).items():
        owner = f"{cls.name}." if member.labels & {"classmethod", "staticmethod"} else ""
        head = signature(owner + name, member) if member.is_function else name
        mirrored = next((other for other in MIRRORS.get(cls.name, ()) if (other, head) in listed), None)
        if other := listed.get(member.path) or mirrored:
            shared.setdefault(other, []).append(f"`{name}`")
        else:
            listed[member.path] = listed[cls.name, head] = cls.name
            yield f"**`{head}`**: " + re.sub(r"\n\n(?!- )", "\n", described(member, with_notes))
    for other, names in shared.items():
        if other not in (base.name for base in cls.mro()):
            yield f"As in `{other}`: {', '.join(names)}."


def render(with_notes=False):
    package, listed, parts = griffe.load("vecenv", search_paths=[ROOT]), {}, [INTRODUCTION]
    for section, names in SECTIONS.items():
        parts.append(f"## {section}")
        for name in names.split():
            thing = package[name].final_target if package[name].is_alias else package[name]
            parts.append(f"### {thing.name}" if section == "What you are handed" else f"### vecenv.{name}")
            if lines := textwrap.wrap(declaration(thing, section), 100, subsequent_indent="    "):
                parts.append("\n".join(["```text", *lines, "```"]))
            parts.append(described(thing, with_notes))
            parts += member_entries(thing, listed, with_notes) if thing.is_class else []
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
