"""The workload driver's enums. pytest/hunt_driver/shared_state.h defines and explains each member."""

from types import SimpleNamespace

from srdlab._control import ffi


def _members(enum: str, prefix: str) -> dict[str, int]:
    return {name.removeprefix(prefix): value for value, name in sorted(ffi.typeof(f"enum {enum}").elements.items())}


Kind = SimpleNamespace(**_members("hunt_event_kind", "HUNT_EVENT_"))
Phase = SimpleNamespace(**_members("hunt_phase", "HUNT_PHASE_"))
Content = SimpleNamespace(**_members("hunt_content", "HUNT_CONTENT_"))
# By the name that a plan gives the action.
ACTION_CODES = {name.lower().replace("_", "-"): code for name, code in _members("hunt_action", "HUNT_ACTION_").items()}
