"""The site's page of public names, from their signatures and docstrings."""

import inspect
import re
import textwrap
from collections.abc import Callable
from functools import cached_property
from typing import Any, get_type_hints

import medmicn_short as ms
from medmicn_short.concepts.phantom_clip import train_phantom_clip
from medmicn_short.training.distributed import keep_workers


def format_signature(name: str, function: Callable[..., Any]) -> str:
    """A call with its defaults. The types are left to the docstring."""
    signature = inspect.signature(function)
    parameters = [one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"]
    call = name + str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return "```python\n" + textwrap.fill(call, 90, subsequent_indent="    ", break_on_hyphens=False) + "\n```"


def format_docstring(thing: Any) -> str:
    """A numpy-style docstring as markdown, with a definition list for each section of names."""
    summary, *rest = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(thing) or "", flags=re.MULTILINE)
    parts = [summary]
    for heading, body in zip(rest[::2], rest[1::2], strict=True):
        parts.append(f"**{heading}**")
        if heading not in ("Parameters", "Other Parameters", "Attributes", "Returns", "Raises"):
            parts.append(f"```python\n{body.strip()}\n```" if ">>>" in body else body)
            continue
        for entry in re.split(r"\n(?=\S)", body.strip()):
            first, _, meaning = entry.partition("\n")
            name, _, kind = first.partition(" : ")
            parts.append(f"`{name}` {kind}\n:   {' '.join(meaning.split())}" if meaning.strip() else first)
    return "\n\n".join(parts)


def describe(title: str, thing: Any, level: str) -> list[str]:
    """The markdown of one name: a function, a property, or a class with its documented members."""
    parts = [f"{level} `{title}`"]
    if inspect.isroutine(thing) and not isinstance(thing, cached_property):
        parts.append(format_signature(title, thing))
    parts.append(format_docstring(thing))
    if level == "###":
        notebook = "nbs/" + thing.__module__.partition(".")[2].replace(".", "/") + ".ipynb"
        parts.append(f"[Its notebook]({notebook})")
    if inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith(ms.__name__)]
        for name in dict.fromkeys(name for base in ours for name in vars(base) if not name.startswith("_")):
            member = getattr(thing, name)
            if (inspect.isroutine(member) or isinstance(member, property)) and inspect.getdoc(member):
                parts += describe(f"{thing.__name__}.{name}", member, "####")
    return parts


def returned_class(function: Callable[..., Any]) -> type | None:
    """The class of ours that `function` returns, if it returns one."""
    kind = get_type_hints(function).get("return")
    return kind if inspect.isclass(kind) and kind.__module__.startswith(ms.__name__) else None


def api_page() -> str:
    """The public functions and classes, and the classes that they return."""
    public = {f"ms.{name}": getattr(ms, name) for name in sorted(ms.__all__, key=str.lower)}
    functions = {title: thing for title, thing in public.items() if not inspect.isclass(thing)}
    functions |= {f"{one.__module__}.{one.__name__}": one for one in (train_phantom_clip, keep_workers)}
    classes = {title: thing for title, thing in public.items() if inspect.isclass(thing)}
    returned = filter(None, map(returned_class, [*functions.values(), ms.Classifier.explain]))
    classes |= {kind.__name__: kind for kind in returned if kind not in classes.values()}
    parts = ["# API reference", "After `import medmicn_short as ms`. See also [what is public](docs/reference.md)."]
    for heading, things in {"Functions": functions, "Classes": classes}.items():
        parts += [f"## {heading}", *(part for title, thing in things.items() for part in describe(title, thing, "###"))]
    return "\n\n".join(parts)
