"""Every public name, with its signature and docstring, as directives of Sphinx's Python domain.

griffe reads the source, where autodoc would import it: no venv can import the adapters for both
APIs of verifiers, and the others would need every trainer.
"""

import griffe

PACKAGES = {"envpool_mgr": ".", "envpool_mgr_adapters": "adapters"}


def api_reference(root):
    loader = griffe.GriffeLoader(search_paths=[root / at for at in PACKAGES.values()])
    packages = [loader.load(name, try_relative_path=False) for name in PACKAGES]
    loader.resolve_aliases()
    described = {}
    for module in (module for package in packages for module in _exporting(package)):
        yield f"## {module.path}\n\n```{{py:module}} {module.path}\n```\n\n{_docstring(module)}"
        for name in module.exports:
            item, path = module[name], f"{module.path}.{name}"
            if item.is_alias and not item.resolved:  # another library's
                first = item.target_path
            else:
                first = described.setdefault(item.canonical_path, path)
            yield _entry(item) if first == path else f"`{name}` is {{py:obj}}`{first}`."


def _exporting(module):
    if module.exports:
        yield module
    for name, member in sorted(module.members.items()):
        if not name.startswith("_") and not member.is_alias and member.is_module:
            yield from _exporting(member)


def _entry(item, *, is_member=False):
    options, members = "", []
    if item.is_class:
        kind, signature = "class", _parameters(item)
        members = [_entry(member, is_member=True) for member in _members(item)]
    elif item.is_function:
        kind, signature = "method" if is_member else "function", _parameters(item)
        signature += f" -> {item.returns}" if item.returns else ""
        options = "".join(f":{label}:\n" for label in item.labels & {"async", "classmethod"})
    else:
        kind, signature = "attribute" if is_member else "data", ""
        options = f":type: {item.annotation}\n" if item.annotation else ""
    fence = "`" * (4 if is_member else 5)
    head = f"{fence}{{py:{kind}}} {item.name}{signature}\n{options}"
    return "\n\n".join([head, _docstring(item), *members, fence])


def _members(owner):
    """Of the attributes that `__init__` sets, only those with a docstring are meant for users."""
    for name, member in owner.all_members.items():
        if not name.startswith("_") and (member.docstring or not _is_set_in_init(member)):
            yield member


def _is_set_in_init(member):
    home = member.final_target.parent if member.is_alias else member.parent
    init = home.members.get("__init__")
    return init is not None and init.lineno <= member.lineno <= init.endlineno


def _parameters(item):
    kinds, shown = griffe.ParameterKind, []
    for parameter in item.parameters:
        if parameter.name in ("self", "cls"):
            continue
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        if parameter.kind is kinds.keyword_only and not any(s.startswith("*") for s in shown):
            shown.append("*")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default and not stars else ""
        shown.append(f"{stars}{parameter.name}{annotation}{default}")
    return f"({', '.join(shown)})"


def _docstring(item):
    init = item.members.get("__init__") if item.is_class else None
    docstrings = [part.docstring for part in (item, init) if part and part.docstring]
    sections = (each for text in docstrings for each in text.parse("google", warnings=False))
    return "\n\n".join(map(_section, sections))


def _section(section):
    if isinstance(section.value, str):
        return section.value
    if section.kind is griffe.DocstringSectionKind.admonition:  # text that ends in a colon
        return f"{section.title}:\n\n{section.value.description}"
    lines = [f"**{section.kind.value.capitalize()}**\n"]
    for entry in section.value:
        name = getattr(entry, "name", None) or entry.annotation
        lines.append(f"- `{name}`: {' '.join(entry.description.split())}")
    return "\n".join(lines)
