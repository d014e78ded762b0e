"""Whether a bank that release 1 or 2 began can take more attempts. Any such bank still scores."""

from calm_jax._util.types import JsonObject
from calm_jax.errors import InputError

_OF_A_MODEL_AS_READ = "rotary", "tools"  # which those releases did not record


def settings_to_go_on_with(begun: JsonObject, now: JsonObject, bank: str) -> JsonObject:
    """Today's settings `now`, in the form of the ones that the bank has `begun` with."""
    is_older = bool(begun) and "rotary" not in begun and "sent" not in begun
    if not is_older:
        return now
    rule = _deleted_rule(begun, now)
    if rule:
        raise InputError(
            f"{bank} was begun by an earlier release, {rule}. It can be scored, but more attempts "
            "would not compare with those. Choose another `out`."
        )
    return {key: value for key, value in now.items() if key not in _OF_A_MODEL_AS_READ}


def _deleted_rule(begun: JsonObject, now: JsonObject) -> str | None:
    yarn = now.get("rotary", {}).get("yarn") or {}
    if "served_model" in begun:
        return "which left penalties and the order of samplers to the server"
    if begun.get("chat") and "for_chat" not in begun:
        return "which gave a chat other prompts"
    if "fallback" in now and "fallback" not in begun:
        return "which took a plain draw at T = 1 where no two blocks matched"
    if yarn.get("attention_factor"):
        return "which left out this model's attention factor"
    if "tools" in now:
        return "which filled in this chat template otherwise"
    return None
