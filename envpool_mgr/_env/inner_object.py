"""Stands for an object that cannot leave the env's process."""

from __future__ import annotations

from typing import Any, NoReturn


class InnerObject:
    """Reads, writes and calls go to the object with that dotted name, in whichever env is there."""

    def __init__(self, wrapper: Any, name: str) -> None:
        vars(self).update(_InnerObject__wrapper=wrapper, _InnerObject__name=name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.__wrapper.get_wrapper_attr(f"{self.__name}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        self.__wrapper.set_wrapper_attr(f"{self.__name}.{name}", value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapper.get_wrapper_attr(f"{self.__name}.__call__")(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapper.get_wrapper_attr(f"{self.__name}.__getitem__")(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__wrapper.get_wrapper_attr(f"{self.__name}.__setitem__")(key, value)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot be pickled or copied.")

    def __repr__(self) -> str:
        return f"<{self.__name} in the env's process>"
