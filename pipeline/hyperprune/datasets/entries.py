"""Lists of files that stay small, as a set may have millions."""

import os
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field


class Paths:
    """A list of paths that holds each folder's name once, and no object for a file."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._numbers: dict[str, int] = {}
        self._folders: list[str] = []
        self._homes, self._names, self._edges = array("I"), bytearray(), array("Q", [0])
        for path in paths:
            self.append(path)

    def append(self, path: str) -> None:
        start = path.rfind(os.sep) + 1
        if (folder := path[:start]) not in self._numbers:
            self._numbers[folder] = len(self._folders)
            self._folders.append(folder)
        self._homes.append(self._numbers[folder])
        self._names += os.fsencode(path[start:])
        self._edges.append(len(self._names))

    def __len__(self) -> int:
        return len(self._homes)

    def __getitem__(self, index: int) -> str:
        name = self._names[self._edges[index] : self._edges[index + 1]]
        return self._folders[self._homes[index]] + os.fsdecode(bytes(name))

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


@dataclass
class Entries:
    """A split's files, each with its label as written."""

    paths: Paths = field(default_factory=Paths)
    labels: list[str] = field(default_factory=list)

    def append(self, path: str, label: str) -> None:
        self.paths.append(path)
        self.labels.append(label)

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return zip(self.paths, self.labels, strict=True)
