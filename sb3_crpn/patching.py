"""Changing what is not ours for a while, and putting it back."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any


@contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object or a module another attribute."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


class Shared:
    """A change of a process-wide setting, which the first thread to enter makes and the last to leave undoes."""

    def __init__(self, change: Callable[[], AbstractContextManager[Any]]):
        self._change, self._lock, self._users, self._stack = change, threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()
