"""Describe what a user's program can rely on, and find where that has been broken.

This reads `common` only through its public names, so it works on any release.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import json
import re
import tempfile
import textwrap
import tomllib
from pathlib import Path
from unittest import mock

import nbformat

REQUIRED = "required"
_VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def describe(root):
    """Return the surface of the project at `root`, whose `common` must be the one imported."""
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    found = {
        "names": _names(root),
        "notebooks": {p.stem: _parameters(p) for p in sorted(root.glob("notebooks/*.ipynb"))},
        "commands": _commands(project["scripts"]["tpu-notebooks"]),
        "extras": sorted(project["optional-dependencies"]),
        "full_runs": sorted(path.stem for path in root.glob("full_runs/*.yaml")),
        "variables": _variables(),
    }
    return json.loads(json.dumps(found))


def breaks(old, new, place=""):
    """Yield each way in which `new` does not offer what `old` did. Additions are no break."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key not in new:
                yield f"{place}/{key} is gone"
            elif key == "signature":
                yield from (f"{place}: {each}" for each in _signature_breaks(value, new[key]))
            else:
                yield from breaks(value, new[key], f"{place}/{key}")
    elif isinstance(old, list) and isinstance(new, list):
        yield from (f"{place} has lost {item}" for item in old if item not in new)
    elif old != new and new != _widened(old):
        yield f"{place} was {old!r} and is {new!r}"


def _widened(old):
    """A notebook's text parameter may come to take a list of texts too, with the same default."""
    return re.sub("^str = ", "object = ", old) if isinstance(old, str) else old


def outputs(folder):
    """Return the files of a run, with each table's columns and each JSON object's keys."""
    found = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        top, *inside = path.relative_to(folder).parts
        fields = []
        if not inside and path.suffix == ".csv":
            fields = path.read_text("utf-8").splitlines()[0].split(",")
        elif not inside and path.suffix == ".json":
            fields = list(json.loads(path.read_bytes()))
        found[re.sub(r"\d+", "*", "/".join([top, *inside]))] = fields
    return found


def signature(function):
    """Return each parameter as `name kind default`."""
    return [
        f"{each.name} {each.kind.name} {_default(each)}"
        for each in inspect.signature(function).parameters.values()
    ]


def _default(parameter):
    if parameter.default is parameter.empty:
        return "-" if parameter.kind.name in _VARIADIC else REQUIRED
    is_function = inspect.isfunction(parameter.default)
    return "a function" if is_function else repr(parameter.default)


def _signature_breaks(old, new):
    old, new = ([line.split(" ", 2) for line in lines] for lines in (old, new))
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind in _VARIADIC:
            if kind not in (each[1] for each in new):
                yield f"*{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif now[name][1] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is now {now[name][1]}"
        elif kind != "KEYWORD_ONLY" and now[name][0] != place:
            yield f"{name} has moved"
        elif default not in (REQUIRED, now[name][2]):
            yield f"the default of {name} was {default} and is {now[name][2]}"
    for name in now.keys() - {name for name, _, _ in old}:
        if now[name][2] == REQUIRED:
            yield f"{name} is new and has no default"


def _names(root):
    found = {}
    for path in sorted(root.glob("common/**/*.py")):
        if "\n__all__ = " in path.read_text():
            name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            module = importlib.import_module(name)
            assert Path(module.__file__) == path, f"{module.__file__} is not of {root}"
            found |= {f"{name}.{each}": _object(getattr(module, each)) for each in module.__all__}
    return found


def _object(thing):
    if inspect.isclass(thing):
        return _class(thing)
    if callable(thing):
        return {"signature": signature(thing)}
    return {"type": "Path"} if isinstance(thing, Path) else {"value": thing}


def _class(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("common")]
    members = {name: {} for name in getattr(kind, "_fields", ())}
    if dataclasses.is_dataclass(kind):
        members |= {field.name: {} for field in dataclasses.fields(kind)}
    for base in reversed(ours):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_assigned and ast.unparse(node.value) == "self":
                members[node.attr] = {}
        for name in vars(base):
            member = getattr(kind, name)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            members[name] = {"signature": signature(member)} if is_method else {}
    public = {n: m for n, m in sorted(members.items()) if n[0] != "_" or n == "__call__"}
    if issubclass(kind, Exception):
        return {"members": public, "bases": [base.__name__ for base in kind.__mro__[1:]]}
    return {"signature": signature(kind), "members": public}


def _parameters(path):
    (cell,) = (
        c for c in nbformat.read(path, 4).cells if "parameters" in c.metadata.get("tags", [])
    )
    return {
        node.target.id: f"{ast.unparse(node.annotation)} = {ast.unparse(node.value)}"
        for node in ast.parse(cell.source).body
        if isinstance(node, ast.AnnAssign)
    }


def _commands(entry_point):
    module, name = entry_point.split(":")
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        getattr(importlib.import_module(module), name)([])
    (commands,) = parse.call_args.args[0]._subparsers._group_actions
    found = {}
    for command, parser in commands.choices.items():
        positional = enumerate(parser._get_positional_actions(), 1)
        actions = {f"argument {number}": action for number, action in positional}
        found[command] = {
            flag: {
                "takes": f"{type(action).__name__} of {action.nargs}, by default {action.default}",
                "choices": list(action.choices or ()),
            }
            for flag, action in (actions | parser._option_string_actions).items()
        }
        # As one text, so that a new required argument is a change.
        found[command]["required"] = " ".join(a.dest for a in parser._actions if a.required)
    return found


def _variables():
    """Return the paths that key a checkpoint, for the forms of each model that `tiny` is not."""
    import transformers

    from common.motion import pretrained as motion
    from common.motion import raster
    from common.speech import pretrained as speech
    from common.text import t5_pretrained as t5

    def checkpoint(module, config):
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            return module.open_checkpoint(folder, pretrained=False)

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 8, "conv_dim": [4] * 7, "feat_extract_norm": "layer"}
    xls_r = checkpoint(speech, transformers.Wav2Vec2Config(**sizes, conv_bias=True))
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "vocab_size": 384}
    gated = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    flan = checkpoint(t5, transformers.T5Config(**sizes, **gated))
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [2]}
    bottleneck = checkpoint(motion, transformers.ResNetConfig(**sizes))
    models = {
        "XLS-R": speech.build_model(xls_r, speech.choose_vocabulary(xls_r, ["ab"])),
        "T5 v1.1": t5.build_model(flan, flan.tokenizer),
        "ResNet-50": motion.build_model(bottleneck, raster.Geometry(), average_decay=0.5),
    }
    return {
        name: [f"{variable.path} {tuple(variable.shape)}" for variable in model.variables]
        for name, model in models.items()
    }
