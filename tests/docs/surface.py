"""Lists what users can reach by a name without an underscore. `python -m tests.docs.surface` prints it."""

import ast
import importlib
import inspect
import sys
import textwrap
from pathlib import Path

import pyshmem

MODULES = ("pyshmem", "pyshmem.external", "pyshmem.moe", "pyshmem.ops", "pyshmem.qp")
COMPILERS = ("pyshmem.numba", "pyshmem.triton")  # Each needs its compiler, and has a list of its own.
MADE_BY_USERS = {
    "CommandBuffer",
    "Ctx",
    "Dispatcher",
    "Event",
    "KeyRanges",
    "Lock",
    "QueuePair",
}  # Calls make the rest.
PROTOCOLS = {"__bool__", "__enter__", "__eq__", "__getitem__", "__hash__"}


def public_modules():
    root = Path(pyshmem.__file__).parent
    paths = (path.relative_to(root.parent).with_suffix("").as_posix() for path in root.glob("**/*.py"))
    return {name.replace("/", ".") for path in paths if "/_" not in (name := path.removesuffix("/__init__"))}


def lines(names=MODULES):
    """One for each name, with its parameters if it is a call."""
    modules = public_modules()
    for module in map(importlib.import_module, names):
        for name, value in sorted(vars(module).items()):
            path = f"{module.__name__}.{name}"
            # pytest adds names with an @ to the modules of a package that has a plugin.
            if name.startswith(("_", "@")) or path in modules:
                continue
            if inspect.isclass(value):
                yield from _class(path, value)
            else:
                yield _described(path, value)


def _class(path, cls):
    bases = [base.__name__ for base in cls.__mro__[1:-1] if issubclass(cls, BaseException | tuple)]
    yield f"class {path}({', '.join(bases)})" if bases else f"class {path}"
    if cls.__name__ in MADE_BY_USERS:
        yield _described(path, cls)
    for name, value in sorted(_members(cls).items()):
        if name in PROTOCOLS or not name.startswith("_"):
            yield _described(f"{path}.{name}", None if name in PROTOCOLS else value)


def _members(cls):
    """With the attributes that its instances get, and those of private subclasses, which calls return."""
    members = dict.fromkeys(inspect.get_annotations(cls)) | vars(cls)
    if source := _source(members.get("__init__")):
        stores = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
        members |= {node.attr: None for node in stores if isinstance(node.ctx, ast.Store)}
    for subclass in cls.__subclasses__():
        if subclass.__name__.startswith("_"):
            members = _members(subclass) | members
    return members


def _source(function):
    try:
        return textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError):  # There is none, or a dataclass made it.
        return None


def _described(path, value):
    if not callable(value):
        return path
    signature, empty = inspect.signature(value), inspect.Parameter.empty
    parameters = [p.replace(annotation=empty) for p in signature.parameters.values() if p.name != "self"]
    parameters = [p for p in parameters if p.name not in ("_semantic", "_generator")]  # Triton passes these.
    return f"{path}{inspect.Signature(parameters)}"


if __name__ == "__main__":
    print(*lines(sys.argv[1:] or MODULES), sep="\n")
