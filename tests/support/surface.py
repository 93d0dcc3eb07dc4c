"""The public names of a module with their signatures, as lines of text."""

import importlib
import inspect


def _signature(function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def surface(module_name):
    module, lines = importlib.import_module(module_name), []
    for name in sorted(module.__all__):
        item = getattr(module, name)
        made_by_us = name == "Report" or (inspect.isclass(item) and issubclass(item, Exception))
        lines.append(f"{module_name}.{name}{'' if made_by_us else _signature(item)}")
        own = [c for c in getattr(item, "__mro__", ()) if c.__module__.startswith("gradgate")]
        foreign = [c for c in getattr(item, "__mro__", ()) if c not in own]
        fields = getattr(item, "__dataclass_fields__", ())
        for member in sorted({*fields, *(member for c in own for member in vars(c))}):
            hidden = member.startswith("_") and member != "__call__"
            # What a host's base class declares, such as a callback's hooks, is the host's surface.
            if not hidden and not any(member in vars(c) for c in foreign):
                value = inspect.getattr_static(item, member, None)
                shown = _signature(value) if inspect.isfunction(value) else ""
                lines.append(f"{module_name}.{name}.{member}{shown}")
    return lines
