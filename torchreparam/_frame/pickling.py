"""What the pickles of all distributions share.

A state is a dict of `format`, the distribution's arguments by name, `batch_shape`,
`validate_args`, and `attributes`, which holds whatever a subclass or a caller has added.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch.distributions import Distribution


def state_of(
    distribution: Distribution, arguments: Mapping[str, Any], own: Collection[str], version: int = 1
) -> dict[str, Any]:
    """`own` names the attributes that the class makes again from `arguments`. `version` is the
    oldest format that holds them all."""
    attributes = {name: each for name, each in vars(distribution).items() if name not in own}
    return {
        "format": version,
        **arguments,
        "batch_shape": attributes.pop("_batch_shape", None),
        "validate_args": attributes.pop("_validate_args", None),
        "attributes": attributes,
    }


def restore(
    distribution: Distribution, name: str, state: Mapping[str, Any], newest: int = 1
) -> None:
    """Checks the format, and sets all but the arguments."""
    if state.get("format") not in range(1, newest):
        check_format(name, state, newest)
    for key in ("batch_shape", "validate_args"):
        if state.get(key) is not None:
            vars(distribution)[f"_{key}"] = state[key]
    vars(distribution).update(state["attributes"])


def named_state(distribution: Distribution, entries: Mapping[str, str]) -> dict[str, Any]:
    """`entries` names the attribute behind each. A subclass may keep some of them elsewhere."""
    held = vars(distribution)
    arguments = {key: held[name] for key, name in entries.items() if name in held}
    return state_of(distribution, arguments, [*entries.values()])


def restore_named(
    distribution: Distribution, name: str, state: Mapping[str, Any], entries: Mapping[str, str]
) -> None:
    """Takes that state, or the bare attributes that a subclass's `__getstate__` gave."""
    if "attributes" in state or "format" in state:
        restore(distribution, name, state)
        state = {own: state[key] for key, own in entries.items() if key in state}
    vars(distribution).update(state)


def upgrade_after_loading(cls: Any) -> None:
    """Has a class whose `__setstate__` is not ours call `_upgrade` all the same."""
    theirs = cls.__setstate__

    def __setstate__(self: Any, state: Any) -> None:
        theirs(self, state)
        self._upgrade()

    cls.__setstate__ = __setstate__


def check_format(name: str, state: Mapping[str, Any], readable: int) -> None:
    if state.get("format") != readable:
        raise ValueError(
            f"this {name} was saved in format {state.get('format')!r}, and this version of "
            f"torchreparam reads format {readable}: upgrade torchreparam"
        )
