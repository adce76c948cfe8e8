"""The errors that callers can catch."""


class EnvPoolError(Exception):
    """The base of every error of this library. All of them survive pickling."""


class ConfigError(EnvPoolError, ValueError):
    """An option or a factory is wrong, and trying again will not help."""


class PoolUnavailable(EnvPoolError):
    """No instance could be had in time, or the pool gave up or is gone."""


class FaultBudgetExceeded(EnvPoolError):
    """So many recent episodes faulted that the run is not worth continuing."""


class InstanceLost(EnvPoolError):
    """A call lost its server, and may or may not have run."""


class PoisonInput(EnvPoolError):
    """One input broke three instances, although other input works."""


def describe_error(error: BaseException) -> str:
    """The type and message of `error` on one line of bounded length."""
    text = printable(" ".join(str(error).split())[:500])
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def printable(text: str) -> str:
    """`text` without lone surrogates, which can be neither sent nor journalled."""
    return text.encode(errors="replace").decode()


def require_private(owner: object, name: str, library: str) -> None:
    """For a private name of a library, whose absence would change our behaviour in silence."""
    if not hasattr(owner, name):
        raise ImportError(
            f"envpool-mgr needs {name}, which this version of {library} no longer has. "
            f"Upgrade envpool-mgr, or install an older {library}."
        )
