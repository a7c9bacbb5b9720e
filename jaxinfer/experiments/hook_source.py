"""The hash of a layer hook's source code."""

import ast
from pathlib import Path

from jaxinfer.experiments.hashes import content_hash, hash_of
from jaxinfer.scoring.user_code import CodeName, import_code, source_hashes


def hook_hash(text: str) -> str:
    """Covers the hook's module, and those that it imports from beside itself.

    It follows import statements and not what is loaded, since a sweep loads other hooks too.
    """
    import_code(text)
    name = CodeName.parse(text)
    if not name.folder:
        return hash_of([name.attribute, source_hashes([text])])
    folder = Path(name.folder)
    hashes: dict[str, str] = {}
    seen = {"jaxinfer"}
    pending = {name.package}
    while pending:
        package = pending.pop()
        seen.add(package)
        for path in [*folder.glob(f"{package}.py"), *(folder / package).rglob("*.py")]:
            hashes[path.relative_to(folder).as_posix()] = content_hash(path)
            pending |= _imported_packages(path) - seen
    return hash_of([name.module, name.attribute, hashes])


def _imported_packages(path: Path) -> set[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # The hook has been imported, so it does not use this file.
        return set()
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}
