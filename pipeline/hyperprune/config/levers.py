"""Which levers a run allows, and which runs take goals."""

from pathlib import Path

from hyperprune.config.budget import LEVERS, Budget, levers_for
from hyperprune.config.entries import MethodEntry, device_budgets_of, parse_budget
from hyperprune.config.fields import SettingError
from hyperprune.config.given import KEY, levers_needed, read_given
from hyperprune.config.nas import searches_operations
from hyperprune.config.paths import HF
from hyperprune.config.schema import Config
from hyperprune.errors import InputError

INT8 = "int8"  # the lever, and the method of the dense network's row in that precision
_KEY, _FIT = "search.levers", "search.fit_config"
BEYOND_CONFIG = {  # the levers that `fit_config` leaves unused, and why
    "resolution": "shrinks pictures inside the model, which no transformers config describes.",
    INT8: "is in the ONNX file only, and a transformers folder would not have it.",
}


def levers_of(config: Config, budget: Budget) -> list[str]:
    try:
        return [name for name in levers_for(budget, config.search.levers) if name not in _barred(config)]
    except InputError as error:
        raise SettingError(_KEY, str(error)) from None


def given_levers(config: Config, file: str) -> list[str]:
    """Those with which to cut a structure file. Without them, its branches would be unknown groups."""
    content, allowed = read_given(Path(file)), config.search.levers or LEVERS
    if config.search.fit_config:
        raise SettingError(_FIT, "cannot change a structure that is given. Remove it, or the method `given`.")
    if Path(file).resolve().is_relative_to(Path(config.output, config.name).resolve()):
        raise SettingError(KEY, f"{file} lies among the results that this run replaces. Copy it elsewhere.")
    for name in (needed := levers_needed(content)):
        if problem := _barred(config).get(name, name not in allowed and f"is not among {_KEY}. Add it."):
            raise SettingError(KEY, f"{file} uses {name}, which {problem}")
    branches = content.get("blocks") != {"total": 0, "removed": []}
    return [name for name in LEVERS if name in ("width", *needed, *["depth"] * branches)]


def _barred(config: Config) -> dict[str, str]:
    """Each with the reason and the fix."""
    if config.federated:
        return dict.fromkeys(set(LEVERS) - {"width"}, "is not offered in a federated run. Remove it.")
    barred = {}
    if config.search.fit_config:
        barred = {name: f"{why} Remove it, or {_FIT}." for name, why in BEYOND_CONFIG.items()}
    if config.latency.runtime != "onnxruntime":
        barred[INT8] = "runs in ONNX Runtime only. Remove it, or set latency.runtime=onnxruntime."
    elif config.video and config.video.full_resolution:
        barred[INT8] = (
            "cannot be scored on larger frames than its file takes. Turn video.full_resolution off."
        )
    if config.video:
        barred["resolution"] = "is offered for images only. Remove it."
    return barred


def check_levers(config: Config, methods: list[MethodEntry]) -> None:
    budgets, given = device_budgets_of(config), config.search.levers or []
    if config.search.fit_config and not config.model.name.startswith(HF):
        raise SettingError(_FIT, f"is for hf: models, and {config.model.name} is none. Remove it.")
    if config.search.fit_config and config.federated:
        raise SettingError(_FIT, "is not offered in a federated run. Remove it.")
    if config.federated:
        key = "federated.shared_budget"
        budgets[key] = parse_budget(key, config.federated.shared_budget)
        for key in (key for key, budget in budgets.items() if budget.resource == "size"):
            raise SettingError(
                key, f"{budgets[key]} is a goal that a federated run does not take. Use params= instead."
            )
    refusing = {
        "an architecture search": searches_operations(config.model),
        "a run with retrain.mode=probe": config.retrain.mode == "probe",
    }
    for run in filter(refusing.get, refusing):
        for key, budget in budgets.items():
            if budget.is_goal:
                raise SettingError(
                    key, f"{budget} is a goal, which {run} does not take. Use latency=, macs= or params=."
                )
        if others := [name for name in given if name != "width"]:
            raise SettingError(_KEY, f"{others[0]} is not offered in {run}. Remove it.")
    for name, problem in _barred(config).items():
        if name in given:
            raise SettingError(_KEY, f"{name} {problem}")
    for key, budget in budgets.items() if methods else ():
        if budget.resource == "size" and config.latency.runtime != "onnxruntime":
            raise SettingError(
                key,
                f"{budget} limits the ONNX file, which latency.runtime=pytorch goes without. "
                "Use params=, or set latency.runtime=onnxruntime.",
            )
        if INT8 in levers_of(config, budget) and any(each.slug.lower() == INT8 for each in methods):
            raise SettingError("search.methods", f"the label {INT8!r} is taken. Use another `label`.")
