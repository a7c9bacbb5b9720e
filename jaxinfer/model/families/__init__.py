"""The families of models. Each other module here defines one `FAMILY`, and is found by itself."""

import functools
import importlib
import pkgutil

from jaxinfer.model.family import Family

_registered: dict[str, Family] = {}


def all_families() -> dict[str, Family]:
    """By the `model_type` of config.json."""
    return _built_in() | _registered


def is_built_in(family: Family) -> bool:
    return family.model_type in _built_in()


def register_family(family: Family) -> None:
    """Lets this process load checkpoints whose config.json has the family's `model_type`."""
    if not isinstance(family, Family):
        raise ValueError(f"register_family takes a jaxinfer.modeling.Family, not {family!r}")
    if is_built_in(family):
        # Any later model of that type would silently be run as the changed one.
        raise ValueError(
            f"model_type {family.model_type!r} is built in; give your family a type of its own, "
            "and set it in config.json"
        )
    _registered[family.model_type] = family


@functools.cache
def _built_in() -> dict[str, Family]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    families = (importlib.import_module(f"{__name__}.{name}").FAMILY for name in names)
    return {family.model_type: family for family in families}
