"""Writes `docs/api.md` from the docstrings. Run it as `python -m docs.make_api`."""

import enum
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import metadeconf as md
from metadeconf import auto

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API

<!-- Generated from the docstrings by `python -m docs.make_api`. Do not edit. -->

These are the public names of `import metadeconf as md`, and of `from metadeconf import auto`. Of a
class, only what this page names is public.
"""
# Each name goes under the first heading that lists it, or the start of its module's name.
HEADINGS = {
    "Tasks": "Rows Episodes metadeconf.data.",
    "Learners": "learner InnerLoop annealed_weights Learner",
    "Objectives": "regression classification objective model_objective",
    "Training": "init meta_step meta_loss train State save load pretrain",
    "Parameters": "parameters with_parameters optimizer_groups",
    "Prediction": "adapt predict predict_distribution weights Adapted",
    "Evaluation": "metadeconf.audit.",
    "Models": "metadeconf.models.",
    "Backbones": "metadeconf.backbones.",
    "Regularizers": "metadeconf.regularizers.",
    "Likelihoods": "metadeconf.gp.",
    "Your own tables": "metadeconf.auto.",
    "Errors": "InputError DivergenceError",
    "Extending": "solve_symmetric whitener metadeconf.base.",
}
# These methods serve the library alone.
_INTERNAL = ("at_precision", "checked", "fold_in", "on_batch", "regularizers_with", "objective_for")
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example|References):\n", re.MULTILINE)


def public_names() -> dict[str, Any]:
    parts = {f"{name}.": getattr(md, name) for name in ("models", "data", "likelihoods")}
    modules = {"": md, **parts, "auto.": auto}
    named = {
        prefix + name: getattr(module, name)
        for prefix, module in modules.items()
        for name in module.__all__
    }
    return {name: value for name, value in named.items() if not inspect.ismodule(value)}


def page() -> str:
    named, listed = public_names(), " ".join(HEADINGS.values()).split()
    parts = [INTRODUCTION]
    for heading, words in HEADINGS.items():
        starts = tuple(word for word in words.split() if word.endswith("."))
        names = [word for word in words.split() if word in named]
        names += [
            name
            for name, value in named.items()
            if name not in listed and value.__module__.startswith(starts)
        ]
        parts += [f"## {heading}\n", *(_entry(name, named[name]) for name in names)]
    return "\n".join(parts)


def _entry(name: str, value: Any) -> str:
    is_class = inspect.isclass(value)
    has_own_arguments = not is_class or name.endswith(
        ("InnerLoop", "Rows", "Gaussians", "Linear", "Regressor")
    )
    call = f"```text\n{_call(name, value)}\n```\n\n" if has_own_arguments else ""
    text = f"### {name}\n\n{call}{_markdown(inspect.cleandoc(value.__doc__))}\n"
    methods = _methods(value) if is_class and not issubclass(value, enum.Enum) else {}
    items = (
        f"- `{_call(method_name, method)}` {' '.join(str(method.__doc__).split())}\n"
        for method_name, method in methods.items()
    )
    return text + ("\n**Methods**\n\n" + "".join(items) if methods else "")


def _methods(kind: type) -> dict[str, Any]:
    """Returns the documented methods that the class has from this package, in their order."""
    if md.likelihoods.Likelihood in kind.__bases__:  # Its base shows them all.
        return {}
    bases = [base for base in reversed(kind.__mro__) if base.__module__.startswith("metadeconf")]
    return {
        name: method
        for base in bases
        if base is kind or base.__name__ not in md.__all__
        for name, method in vars(base).items()
        if inspect.isfunction(method) and method.__module__.startswith("metadeconf")
        if method.__doc__ and not name.startswith("_") and name not in _INTERNAL
    }


def _call(name: str, function: Any) -> str:
    """Leaves out the annotations, whose spelling differs between releases of Python and JAX."""
    signature = inspect.signature(function)
    parameters = [
        some.replace(annotation=some.empty)
        for some in signature.parameters.values()
        if some.name != "self"
    ]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return name + re.sub(r"<[^=]*>", "...", text)


def _markdown(docstring: str) -> str:
    description, *sections = _SECTION.split(docstring)
    blocks = [description.strip()]
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        text = textwrap.dedent(indented).strip()
        if title == "Example":
            blocks.append(f"```pycon\n{text}\n```")
        elif title in ("Returns", "References"):
            blocks.append(f"**{title}:** {text}")
        else:
            blocks += [f"**{title}**", re.sub(r"^(\w[\w, ]*):", r"- `\1`:", text, flags=re.M)]
    return "\n\n".join(blocks)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
