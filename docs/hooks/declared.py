"""An extension for Griffe that shows what only a running Python sees.

Those are the public names, the keywords that `called_with` gives a function, and the fields of a
`result`.
"""

import dataclasses
import inspect
import re

import griffe


class Declared(griffe.Extension):
    def on_module_members(self, *, mod: griffe.Module, **_: object) -> None:
        if mod.path == "calm_jax":
            mod.exports = list(griffe.dynamic_import(mod.path).__all__)

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        if not _has_decorator(func, "called_with"):
            return
        function = griffe.dynamic_import(func.path)
        parameters = inspect.signature(function).parameters.values()
        func.parameters = griffe.Parameters(*map(_parameter, parameters))
        _document(func, re.sub(r"(?m)^Args:\n(?: .*\n?)+", _without_links, function.__doc__))

    def on_class_instance(self, *, cls: griffe.Class, **_: object) -> None:
        if not _has_decorator(cls, "result"):
            return
        result = griffe.dynamic_import(cls.path)
        fields = [f"{field.name}: {_short(field.type)}" for field in dataclasses.fields(result)]
        _document(cls, "\n".join([inspect.getdoc(result), "", "```python", *fields, "```"]))


def _without_links(arguments: re.Match[str]) -> str:
    """A setting's help is plain text, so its square brackets are no Markdown."""
    return re.sub(r"(`[^`]*`)|\[", lambda found: found[1] or r"\[", arguments[0])


def _has_decorator(target: griffe.Function | griffe.Class, name: str) -> bool:
    return any(one.callable_path.endswith(f".{name}") for one in target.decorators)


def _document(target: griffe.Object, text: str) -> None:
    target.docstring = griffe.Docstring(text, parent=target, parser="google")


def _parameter(parameter: inspect.Parameter) -> griffe.Parameter:
    return griffe.Parameter(
        parameter.name,
        annotation=_short(parameter.annotation),
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=None if parameter.default is parameter.empty else repr(parameter.default),
    )


def _short(annotation: object) -> str:
    """As one would write it, without its modules."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"ForwardRef\('(.*?)'\)", r"\1", text)
    return re.sub(r"\b(\w+\.)+(?=\w)", "", text).replace("NoneType", "None")
