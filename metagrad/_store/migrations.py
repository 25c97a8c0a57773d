"""All that is known of older formats: 1 and 2 of `fit`, and 1 of `replay`, `check` and `tune`.

Only their manifests differ from today's. They hold no digest of the run, so it is computed again
before it resumes, unless a command saved it, whose settings say all.
"""

from typing import Any

from metagrad._store.identity import BY_SETTINGS

_PROGRESS = {"fit": "step", "replay": "identity", "check": "measured", "tune": "runs"}
_COMMANDS = "sinusoid", "omniglot", "images"
# The recipes for classes before they were revised.
_FIRST_RECIPES: dict[str, dict[str, Any]] = {
    "reptile": {"inner_rate": 0.4, "inner_steps": 5, "test_steps": 10},
    "imaml": {"inner_rate": 0.1, "inner_steps": 4, "test_steps": 8},
}


def as_summed(fields: dict[str, Any]) -> dict[str, Any]:
    """What the manifest's checksum was taken of. Users could edit the environment."""
    return fields | {"environment": None}


def migrated(writer: str, fields: dict[str, Any]) -> dict[str, Any]:
    """An older manifest's fields, as they are today."""
    if not fields[_PROGRESS[writer]]:
        return {"identity": None, "files": {}}
    fields = {name: value for name, value in fields.items() if name != "environment"}
    if writer == "replay":
        fields |= fields.pop("identity") | {"layout": None, "carry": None}
    identity = {
        "program": None,
        "values": fields.pop("values", {}),
        "arrays": fields.pop("programs", {}).get("arrays", []),
    }
    if writer == "tune":
        identity["values"] = {"`start` or `bounds`": fields.pop("space")}
    if writer == "fit":
        feed, settings = fields.pop("fingerprint")["feed"], fields["settings"]
        fields = {"best": {}, "is_stopped": False, "feed": feed} | fields
        if settings.get("command") in _COMMANDS and {"method", "outer_rate"} <= settings.keys():
            identity["program"], fields["settings"] = BY_SETTINGS, _with_numbers(settings)
    return fields | {"identity": identity}


def _with_numbers(settings: dict[str, Any]) -> dict[str, Any]:
    """A command's settings, with the numbers that `is_revised` stood for."""
    method, is_revised = settings["method"], settings.pop("is_revised", False)
    numbers: dict[str, Any] = {}
    if method == "imaml":
        numbers = {"strength": 0.1 if is_revised else 2.0, "solver_steps": 2 if is_revised else 5}
    if is_revised or settings["command"] == "sinusoid" or method not in _FIRST_RECIPES:
        return settings | numbers
    if method == "reptile":
        numbers = {"least_shots": 5, "batches": 1}
    return settings | numbers | {"defaults": _FIRST_RECIPES[method] | numbers}
