"""Which file a row of a table means. Tables rarely say which folder their paths start from."""

import functools
import re
from pathlib import Path

from fsl_jax.data.readers.files import is_image
from fsl_jax.data.readers.listing import Tree
from fsl_jax.data.readers.names import loose, split_of

RAVI_NAME = re.compile(r"(n\d{8})(\d{8})\.jpg")


class Index:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._endings: dict[int, dict[str, list[str]]] = {}
        self._in_ilsvrc: dict[str, list[str]] = {}

    @functools.cached_property
    def folders(self) -> dict[str, list[Path]]:
        """Those with images, by name."""
        folders: dict[str, list[Path]] = {}
        for folder in sorted(self.tree.with_images - {self.tree.root.parent}):
            folders.setdefault(loose(folder.name), []).append(folder)
        return folders

    @functools.cached_property
    def _paths(self) -> dict[str, list[str]]:
        """By the path from the root, with and without its extension."""
        paths: dict[str, list[str]] = {}
        for path in self.tree.images(self.tree.root):
            whole = loose(self.tree.name(path))
            for key in (whole, whole.rpartition(".")[0]):
                paths.setdefault(key, []).append(path)
        return paths

    def names_an_image(self, written: str) -> bool:
        return is_image(written) or bool(self._ending_in(loose(written).rpartition("/")[2]))

    def find(self, written: str, label: str, table: Path, split: str) -> list[str]:
        """The files that fit best. An id without an extension fits any."""
        parts = [part for part in loose(written).split("/") if part not in ("", ".", "..")]
        name = "/".join(parts)
        paths = self._ending_in(f"{loose(label)}/{name}") or self._ending_in(name)
        if not paths:  # a path that starts above the dataset, or on another machine
            tails = ("/".join(parts[start:]) for start in range(len(parts)))
            paths = next((self._paths[tail] for tail in tails if tail in self._paths), [])
        if not paths and (ravi := RAVI_NAME.fullmatch(name)):
            paths = self._numbered(ravi[1])[int(ravi[2]) - 1 : int(ravi[2])]
        for fits in (
            lambda path: path.startswith(f"{table.parent}/"),
            lambda path: self.tree.split_above(Path(path)) == (split or "train"),
            lambda path: "images" in self.tree.name(path).split("/"),
            lambda path: path.endswith(written),
        ):
            if len(paths) > 1:
                paths = list(filter(fits, paths)) or paths
        return paths

    def find_class(self, written: str) -> list[Path]:
        """The folders that fit a class's name, or its path from anywhere."""
        parts = loose(written).rstrip("/").split("/")
        folders = self.folders.get(parts[-1], [])
        for depth in range(2, len(parts) + 1):
            ending = "/" + "/".join(parts[-depth:])
            folders = [f for f in folders if loose(str(f)).endswith(ending)] or folders
        return [f for f in folders if split_of(f.parent.name) == "train"] or folders  # ILSVRC

    def _ending_in(self, name: str) -> list[str]:
        if (depth := name.count("/") + 1) not in self._endings:
            endings = self._endings.setdefault(depth, {})
            for key, paths in self._paths.items():
                endings.setdefault("/".join(key.split("/")[-depth:]), []).extend(paths)
        return self._endings[depth].get(name, [])

    def _numbered(self, wnid: str) -> list[str]:
        """Ravi's names count through a class's files `<wnid>_<n>.JPEG` in the order of n."""
        if wnid not in self._in_ilsvrc:
            paths = [path for f in self.folders.get(wnid, []) for path in self.tree.own_images(f)]
            numbered = [(re.search(rf"{wnid}_(\d+)\.\w+$", path), path) for path in paths]
            self._in_ilsvrc[wnid] = [p for _, p in sorted((int(n[1]), p) for n, p in numbered if n)]
        return self._in_ilsvrc[wnid]
