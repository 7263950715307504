"""A plan as version 1 of the run record spells it. These names are fixed, whatever the planner's own are."""

from typing import Any

from gpuplan.planner.backends import BACKENDS

Json = dict[str, Any]


def to_stored(plan: Json) -> None:
    """Respell a dumped `Plan` in place."""
    for holder in (plan, *plan["alternatives"]):
        holder["path"] = holder.pop("backend")["name"]
    shape = plan["shape"]
    output = shape.pop("output")
    shape["encoder_only"] = output != "tokens"
    shape["classifies"] = output == "labels"
    shape["untuned_because"] = shape.pop("native_obstacle")
    for placement in _placements(plan):
        placement["layers"] = [placement["layers"].start, placement["layers"].stop]
        placement["offloaded"] = len({part["layer"] for part in placement["offload"]["parts"]})


def from_stored(plan: Json) -> None:
    """Respell a stored plan in place, for `Plan` to validate. An older record may lack some fields."""
    for holder in (plan, *plan.get("alternatives", ())):
        holder["backend"] = BACKENDS[holder["path"]]
    shape = plan["shape"]
    if shape["encoder_only"]:
        shape["output"] = "labels" if shape.get("classifies") else "hidden_states"
    shape["native_obstacle"] = shape["untuned_because"]
    for placement in _placements(plan):
        placement["layers"] = range(*placement["layers"])
        if "offload" not in placement and placement.get("offloaded"):  # it names no sizes, only the last layers
            layers = placement["layers"][-placement["offloaded"] :]
            placement["offload"] = {"parts": [{"layer": layer, "kind": "layer", "n_bytes": 0} for layer in layers]}


def _placements(plan: Json) -> list[Json]:
    return [placement for replica in plan["replicas"] for placement in replica["placements"]]
