"""Finding the file that a config's name stands for."""

from pathlib import Path

from jaxinfer.experiments.other_names import lm_eval_advice, shipped_configs
from jaxinfer.experiments.run_folder import MANIFEST
from jaxinfer.utils.errors import closest, similar_path
from jaxinfer.utils.text_files import read_text


def find_config(name: str, folder: Path, extended_by: Path | None = None) -> Path:
    """Looks in `folder` first, and then among the shipped configs."""
    given = Path(name).expanduser()
    for path in (folder / given, folder / f"{given}.yaml"):
        # A file may extend the shipped config whose name it has taken.
        is_itself = extended_by and path.resolve() == extended_by.resolve() and not given.suffix
        if path.exists() and not path.is_dir() and not is_itself:
            return path
    shipped = shipped_configs()
    stem = given.name.removesuffix(".yaml")
    if given.parent in (Path(), Path("configs")) and stem in shipped:
        return shipped[stem]
    match = similar_path(folder / given) or closest(given.stem, shipped)
    if (folder / given / MANIFEST).exists():
        match = folder / given / MANIFEST
    hint = (
        f"did you mean '{match}'?" if match else f"give a YAML file or one of: {', '.join(shipped)}"
    )
    is_bare_name = not given.suffix and not (folder / given).exists()
    if is_bare_name and (advice := lm_eval_advice(name)):
        hint = f"{hint} If not, {advice}" if match and str(match).startswith(name) else advice
    raise ValueError(f"there is no config '{name}'; {hint}")


def is_config(name: str) -> bool:
    """Whether a name stands for a config, and not for a model's folder or a model on the hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        return False
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    return is_yaml or path.name == MANIFEST or name in shipped_configs()


def is_manifest(path: Path) -> bool:
    """A manifest that was renamed is known by its first key."""
    if path.suffix.lower() != ".json":
        return False
    return path.name == MANIFEST or '"format_version"' in read_text(path)[:200]
