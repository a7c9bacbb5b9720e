"""The families of models. Each other module here defines one `FAMILY`, and is found by itself."""

import importlib
import pkgutil

from jaxinfer.model.family import Family


def all_families() -> dict[str, Family]:
    """By the `model_type` of config.json."""
    names = (module.name for module in pkgutil.iter_modules(__path__))
    families = (importlib.import_module(f"{__name__}.{name}").FAMILY for name in names)
    return {family.model_type: family for family in families}
