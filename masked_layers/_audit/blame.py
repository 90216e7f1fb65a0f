"""From the calls whose tensors differ to the one that is at fault."""

from collections.abc import Collection

from .trace import Call, Key


def blame(call: Call, constants: Collection[Key] = ()) -> list[Call]:
    """The innermost calls in `call` whose output differs although their inputs agree.

    A difference inside a call whose own output agrees did no harm, and is passed over. The
    `constants` do not depend on the sample's values: masks and position tables. One may differ
    harmlessly, so its maker is blamed only where the values go wrong for no other reason.
    """

    def differs(call: Call, role: str, is_constant: bool) -> bool:
        return any(
            error and key.role == role and (key in constants) == is_constant
            for key, error in call.errors.items()
        )

    if differs(call, "output", False) or not call.error("output"):
        suspects = [
            child
            for child in call.children
            if differs(child, "output", False) and not differs(child, "input", False)
        ]
        if found := [culprit for child in suspects for culprit in blame(child, constants)]:
            return found
    makers = [c for c in call.children if differs(c, "output", True) and not c.error("input")]
    if makers and call.error("output"):
        return [culprit for child in makers for culprit in blame(child, constants)]
    is_misinformed = call.path and differs(call, "input", True)  # so its caller is asked
    return [call] if call.error("output") and not is_misinformed else []
