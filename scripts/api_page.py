"""Writes docs/api.md from the docstrings: `python scripts/api_page.py`. It reads the source, and imports none of it.

A docstring's "Notes:" are for rare cases. The page in the repository links to them, and the built site shows them.
"""

import re
import textwrap
from pathlib import Path

import griffe

ROOT = Path(__file__).parent.parent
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
MIRRORS = {"Actors": ["Collector", "VectorEnv"], "ShardedReplay": ["ReplayBuffer"]}  # which they are used as
FOR_OUR_OWN_MODULES = {"lineage", "loader", "paused", "recording", "started"}
NOT_CONSTRUCTED = {f"vecenv.{name}" for name in f"VectorEnv {SECTIONS['Errors']}".split()}
INTRODUCTION = """# API

Generated from the docstrings by `scripts/api_page.py`. What the manual does not name is private. The `options` of
runners and `Actors` are [in the reference](reference/runners.md#options). `GAMMA` is 0.99."""


def signature(name, function):
    words, kind = [], griffe.ParameterKind
    for parameter in function.parameters:
        if parameter.kind is kind.keyword_only and not any(word.startswith("*") for word in words):
            words.append("*")
        if stars := {kind.var_positional: "*", kind.var_keyword: "**"}.get(parameter.kind):
            words.append(stars + parameter.name)
        elif parameter.name not in {"self", "cls", *FOR_OUR_OWN_MODULES}:
            default = "" if parameter.default is None else f"={parameter.default}"
            words.append(parameter.name + default.replace("'", '"'))
    return f"{name}({', '.join(words)})"


def described(thing, with_notes):
    text, _, notes = thing.docstring.value.partition("\n\nNotes:\n")
    if not notes:
        return text
    if with_notes:
        return f"{text}\n\n{notes}"
    return f"{text} [Notes](../{thing.filepath.relative_to(ROOT).as_posix()})."


def members(cls):
    """Its own and its inherited ones that have a docstring. An override that has none keeps its base's."""
    found = {}
    for owner in [cls, *cls.mro()]:
        for name, member in owner.members.items():
            if not name.startswith("_") and name not in FOR_OUR_OWN_MODULES and member.docstring:
                found.setdefault(name, member)
    return found


def entry(title, thing, listed, with_notes):
    name = title.rpartition(".")[2]
    yield f"### {title}"
    fields = [one for one in thing.members.values() if one.is_attribute and one.annotation and not one.docstring]
    if thing.is_function:
        yield code(signature(name, thing))
    elif "dataclass" in thing.labels and not title.startswith("vecenv."):
        yield code(", ".join(field.name for field in fields))
    elif title.startswith("vecenv.") and "__init__" in thing.all_members and title not in NOT_CONSTRUCTED:
        yield code(signature(name, thing.all_members["__init__"]))
    yield described(thing, with_notes)
    shared = {}
    for member_name, member in (members(thing) if thing.is_class else {}).items():
        head = signature(member_name, member) if member.is_function else member_name
        mirrored = [other for other in MIRRORS.get(name, ()) if (other, head) in listed and not with_notes]
        if other := listed.get(member.path) or next(iter(mirrored), None):
            shared.setdefault(other, []).append(f"`{member_name}`")
        else:
            listed[member.path] = listed[name, head] = name
            yield f"**`{head}`**: " + re.sub(r"\n\n(?!- )", "\n", described(member, with_notes))
    for other, names in shared.items():
        if other not in (base.name for base in thing.mro()):
            yield f"As in `{other}`: {', '.join(names)}."


def code(line):
    return "```text\n" + "\n".join(textwrap.wrap(line, 100, subsequent_indent="    ")) + "\n```"


def render(with_notes=False):
    package, listed, parts = griffe.load("vecenv", search_paths=[ROOT]), {}, [INTRODUCTION]
    for section, names in SECTIONS.items():
        parts.append(f"## {section}")
        for name in names.split():
            thing = package[name]
            title = thing.name if section == "What you are handed" else f"vecenv.{name}"
            parts += entry(title, thing.final_target if thing.is_alias else thing, listed, with_notes)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
