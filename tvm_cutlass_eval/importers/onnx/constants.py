"""The values that do not depend on a graph's inputs. Each is computed when it is first read."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx

Evaluate = Callable[[onnx.NodeProto, Sequence[np.ndarray | None]], Sequence[np.ndarray]]


class Constants:
    """So a graph is held to the limits before its large constants exist, and unused ones never do."""

    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate = evaluate
        self._values: dict[str, np.ndarray] = {}
        self._recipes: dict[str, onnx.NodeProto] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._values or name in self._recipes

    def __setitem__(self, name: str, value: np.ndarray) -> None:
        self._values[name] = value

    def __getitem__(self, name: str) -> np.ndarray:
        pending = [name]  # a chain of constants can be longer than Python's stack
        while name not in self._values:
            if pending[-1] in self._values:
                pending.pop()
                continue
            node = self._recipes[pending[-1]]
            if missing := [each for each in node.input if each and each not in self._values]:
                pending += missing
            else:
                results = self._evaluate(node, [self._values.get(each) for each in node.input])
                self._values.update(zip(filter(None, node.output), results, strict=True))
        return self._values[name]

    def defer(self, node: onnx.NodeProto) -> None:
        """All of the node's inputs must be here."""
        self._recipes.update(dict.fromkeys(filter(None, node.output), node))

    def recipe(self, name: str) -> onnx.NodeProto | None:
        return self._recipes.get(name)

    def among(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        return {name: self[name] for name in names if name in self}
