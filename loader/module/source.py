"""Generated Python that holds no text from a file: strings and objects reach it through its globals."""

import math
from typing import Any

import torch


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._globals: dict[str, Any] = {"math": math, "torch": torch}
        self._names: dict[object, str] = {}

    def constant(self, value: object, key: object = None) -> str:
        """The name of a global that holds the value. Values with the same key share one."""
        key = id(value) if key is None else key
        if key not in self._names:
            self._names[key] = name = f"_k{len(self._names)}"
            self._globals[name] = value
        return self._names[key]

    def text(self, value: str) -> str:
        return self.constant(value, value)

    def define(self, name: str, value: object) -> None:
        self._globals[name] = value

    def run(self) -> dict[str, Any]:
        exec(compile("\n".join(self.lines), "<loaded program>", "exec"), self._globals)
        return self._globals
