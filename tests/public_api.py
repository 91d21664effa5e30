"""Lists every public name with its parameters.

After a deliberate addition, run `python tests/public_api.py > tests/public_api.txt`.
"""

import importlib
import inspect

MODULES = ("cli collectives compat errors launch loggers ops spatial strategies testing training utilities").split()


def parameters_of(function):
    """Names, kinds and defaults. Annotations are left out, since they do not decide whether a program runs."""
    signature = inspect.signature(function)
    plain = []
    for parameter in signature.parameters.values():
        is_opaque = type(parameter.default) is object
        default = Ellipsis if is_opaque else parameter.default
        plain.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(signature.replace(parameters=plain, return_annotation=signature.empty))


def members_of(cls):
    """What fabricore itself defines on a class or its bases, apart from private names."""
    members = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("fabricore"):
            members.update(vars(owner))
    return {name: member for name, member in sorted(members.items()) if not name.startswith("_") or name == "__init__"}


def public_objects():
    """Each public function, class and member, by its full name."""
    for module_name in ["fabricore", *(f"fabricore.{name}" for name in MODULES)]:
        module = importlib.import_module(module_name)
        for name in sorted(module.__all__):
            value = getattr(module, name)
            yield f"{module_name}.{name}", value
            for member in members_of(value) if inspect.isclass(value) else ():
                yield f"{module_name}.{name}.{member}", getattr(value, member)


def public_api():
    # A cached property counts as a routine, but cannot be called.
    return [
        name + (parameters_of(value) if inspect.isroutine(value) and callable(value) else "")
        for name, value in public_objects()
    ]


if __name__ == "__main__":
    print("\n".join(public_api()))
