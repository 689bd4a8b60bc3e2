"""The settings that made a variant, with the values that its jobs worked out. Imports no MLflow."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hyperprune.config.data import NAMED_SETS
from hyperprune.config.federated import PartitionConfig, member_name
from hyperprune.config.fields import restore
from hyperprune.config.model import BUILT_IN_MODELS, SPACE_NAMES, SpaceConfig
from hyperprune.files import read_json
from hyperprune.plan.jobs import EVENTS, Job, Plan, Variant
from hyperprune.tracking.events import read_events
from hyperprune.tracking.sharing import without_paths

Values = dict[str, Any]
_MOBILE = ("stage_widths", "stage_depths", "head", "blocks")


def used_settings(run: Path, plan: Plan, variant: Variant) -> Values:
    """By dotted key: what the data, the model and the jobs behind the variant read, and nothing else.

    A default that is worked out while a job runs is absent until that job has finished.
    """
    evaluation = plan.jobs[variant.jobs[-1]]
    config, prepared = plan.of(evaluation).config, run / evaluation.prepared
    data = _stored(prepared / "data" / "data.json")
    used = _under("data", _data(config, data, _stored(prepared / "model.json")))
    used |= _under("model", _model(config["model"]))
    if config.get("video"):
        used |= _under("video", _video(config["video"], variant.method == "ensemble"))
    if config.get("federated"):
        used |= _under(
            "federated", _partition(restore(PartitionConfig, config["federated"]), data.get("clients"))
        )
    for job in _behind(plan, evaluation):
        used |= _of_job(config, job, _noted(run, job))
    order = {section: place for place, section in enumerate(config)}
    keys = sorted(used, key=lambda key: order[key.partition(".")[0]])
    return without_paths({key: _rounded(used[key]) for key in keys})


def _rounded(value: Any) -> Any:
    """A rate that was worked out has noise in its last digits."""
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _behind(plan: Plan, job: Job) -> Iterator[Job]:
    """The jobs that the weights and the structure came through, in order, and then `job`."""
    reached = {job.folder}
    for each in reversed(plan.jobs.values()):
        if each.folder in reached:
            reached |= {each.inputs[role] for role in ("model", "search") if role in each.inputs}
    return (each for each in plan.jobs.values() if each.folder in reached)


def _stored(path: Path) -> Values:
    return read_json(path, 5) if path.exists() else {}


def _noted(run: Path, job: Job) -> Values:
    """What the job made of its nulls."""
    path = run / job.folder / EVENTS
    events = read_events(path) if (run / job.stamp).exists() and path.exists() else []
    params = (item for event in events if event["event"] == "params" for item in event["values"].items())
    return {name.removeprefix("resolved."): value for name, value in params if name.startswith("resolved.")}


def _under(section: str, values: Mapping[str, Any]) -> Values:
    """Dotted, and without what is turned off or not known."""
    flat: Values = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= _under(f"{section}.{name}", value)
        elif value is not None:
            flat[f"{section}.{name}"] = value
    return flat


def _only(values: Mapping[str, Any], **read: Any) -> Values:
    """Less the keys whose condition is false."""
    return {name: value for name, value in values.items() if read.get(name, True)}


def _filled(values: Mapping[str, Any], noted: Values, prefix: str = "") -> Values:
    return {name: noted.get(prefix + name) if value is None else value for name, value in values.items()}


def _picture_size(channels: int, height: int, width: int) -> Values:
    return {"image_size": height if height == width else [height, width], "channels": channels}


def _data(config: Values, data: Values, card: Values) -> Values:
    given = config["data"]
    if "preprocess" not in data:
        return {"source": given["source"]}
    how, preprocess = data["augmentation"], data["preprocess"]
    framing, drawn = preprocess.get("framing", {}), data.get("drawn", ["val"])
    found = {
        **({"arrays": "as_is"} if "values" in preprocess else _picture_size(*data["shape"][-3:])),
        "value_range": preprocess.get("range"),
        "alpha": preprocess.get("alpha"),
        "mean": [round(each, 4) for each in (card or data)["mean"]],
        "std": [round(each, 4) for each in (card or data)["std"]],
        "augment": ["crop"] * bool(how["padding"] or how["min_area"] or how.get("scales"))
        + ["flip"] * how["flip"],
        "padding": how["padding"],
        "scale_range": how.get("scales"),
        "centre_crop": round(preprocess["crop"][0] / framing["resize"][0], 3) if framing else None,
    }
    bytes_each = {"float32": 4, "float16": 2, "int16": 2, "uint16": 2}.get(
        preprocess.get("values", {}).get("dtype"), 1
    )
    streams = sum(data["counts"].values()) * math.prod(data["shape"]) * bytes_each > given["cache_mb"] * 2**20
    return _only(
        _filled(given, found),
        root=given["source"] in NAMED_SETS[1:],
        validation="val" in drawn or not data["counts"]["val"],
        split_seed=drawn or given["limit"] or data.get("clients"),
        padding=how["padding"],
        min_area=how["min_area"],
        workers=streams or config.get("video") or data.get("in_place"),
        store_mb=framing or data.get("in_place"),
    )


def _model(model: Values) -> Values:
    name = model["name"]
    used = _only(model, norm=name in BUILT_IN_MODELS, head=model["weights"], space=False)
    if name in SPACE_NAMES and not model["weights"]:
        width, depth = restore(SpaceConfig, model["space"]).size(name)
        own = {key: model["space"][key] for key in _MOBILE} if name == "mobile" else {"depth": depth}
        used["space"] = {"width": width} | own
    return used


def _video(video: Values, votes: bool) -> Values:
    used = _only(video, laterals=video["model"] == "busy_quiet", ensemble=votes, softmax=votes)
    return _only(used, flow_weights=video["input"] == "raft")


def _partition(given: PartitionConfig, clients: list[Values] | None) -> Values:
    kind = given.partition
    if clients and not kind:
        kind = "dirichlet" if clients[0]["name"] == member_name(0) else "own"
    used = {"clients": len(clients) if clients else given.clients, "partition": kind}
    return used | _only(
        vars(given), clients=False, partition=False, alpha=kind == "dirichlet", shards=kind == "shards"
    )


def _of_job(config: Values, job: Job, noted: Values) -> Values:
    own, used = job.values, Values()
    if probe := own.get("probe"):
        used |= _under("probe", _probe(probe, own)) | {"retrain.mode": "probe"}
    if own.get("train") and not (probe and probe["solver"] == "closed_form"):
        section = "retrain" if job.stage == "retrain" else "pretrain"
        used |= _under(section, _training(config, job, noted))
    if contrastive := own.get("contrastive"):
        task = own["train"]["task"]
        read = _only(_filled(contrastive, noted), queue=task == "mocov2", momentum=task != "simclr")
        used |= _under("contrastive", _only(read, distill_temperature=own.get("slimmable")))
    if slimmable := own.get("slimmable"):
        labelled = dict.fromkeys(("inplace", "inplace_from"), not contrastive)
        measures = dict.fromkeys(("slow_start", "distill", "reweight", "joined_lr"), contrastive)
        used |= _under("slimmable", _only(slimmable, **labelled, **measures))
    if personal := own.get("personal"):
        tunes = dict.fromkeys(("batch_size", "lr"), personal["epochs"])
        used |= _under("federated.personalise", _only(_filled(personal, noted), **tunes))
    if job.stage == "search" and "search" in own:
        used |= _search(config, own, noted)
    if "structure" in own:
        used["search.structure"] = job.files.get(own["structure"])
    if own.get("recalibrate"):
        used["search.recalibrate"] = own["recalibrate"]
    if "compensate" in own and not config.get("federated"):
        used["search.compensate"] = own["compensate"]
    if engine := own.get("engine"):
        precision = None if engine["precision"] == "auto" else engine["precision"]
        launch = _filled(config["launch"], noted, "launch.")
        running = {
            "device": noted.get("engine.device"),
            "precision": noted.get("engine.precision", precision),
        }
        several = launch["processes"] * launch["nodes"] > 1
        used |= _under("engine", running | {"sync_bn": engine["sync_bn"] if several else None})
        used |= _under("launch", _only(launch, memory_mb=False, nodes=launch["nodes"] > 1))
        used |= _under("federated", engine.get("rounds") or {})
    if latency := own.get("latency"):
        used |= _under("latency", latency | {"table": latency["table"] and config["latency"]["table"]})
    return used


def _probe(probe: Values, own: Values) -> Values:
    descends, widths = probe["solver"] == "descent", own.get("widths")
    shared = dict.fromkeys(("inplace", "inplace_from", "head"), descends and widths)
    descent = dict.fromkeys(("standardise", "augment"), descends)
    rate = descends and not own["train"]["lr"]
    return _only(probe, **shared, **descent, base_lr=rate, cache_mb=descends and not probe["augment"])


def _training(config: Values, job: Job, noted: Values) -> Values:
    train = _filled(job.values["train"], noted)
    if not noted.get("epochs", train["epochs"]):
        return {"epochs": 0}
    if distill := train.get("distill"):
        teacher = distill["teacher"] and config["retrain"]["distill"]["teacher"]
        teacher = teacher or ("dense" if "dense" in job.inputs else None)
        own = _filled(distill, noted, "distill.") | {"teacher": teacher}
        train["distill"] = None if not teacher else own if distill["alpha"] else {"alpha": distill["alpha"]}
    searched, stepped = config["model"]["name"] in SPACE_NAMES, train["schedule"] == "step"
    return _only(
        train,
        nesterov=train["optimizer"] == "sgd",
        ema=train.get("ema"),
        decay_biases=train["optimizer"] != "lars",
        final_lr=not stepped,
        milestones=stepped,
        label_smoothing=train.get("task", "supervised") == "supervised" and not train.get("loss"),
        cutout=train.get("mode") != "probe",
        drop_path=searched,
        auxiliary=searched,
        control=False,
        save_every=train.get("save_every"),
        log_every=False,  # no part of the job's key, so the result may have been logged with another
    )


def _search(config: Values, own: Values, noted: Values) -> Values:
    search = _filled(own["search"], noted, "search.")
    if "align" in search:
        search["align"] = search["align"] or "by width"
    if "supernet_width" in search and own["space"]:
        name = config["model"]["name"]
        width, depth = restore(SpaceConfig, own["space"]).size(name)
        search = _filled(search, {"supernet_width": width, "supernet_depth": depth or None})
    guided = search.get("paths") == "guided"
    search = _only(search, guide_every=guided, sampler=guided or "queries" in search)
    if "genotype" in search:
        search["genotype"] = json.dumps(search["genotype"])
    search |= {"exclude": own.get("exclude") or None, "levers": own.get("levers")}
    used = _under("search", search) | _under("federated.device_budgets", own.get("exceptions") or {})
    tables = {name: config["federated"]["device_tables"][name] for name in own.get("tables") or {}}
    used |= _under("federated.device_tables", tables)
    if own.get("shared_budget"):
        used |= {f"federated.{key}": config["federated"][key] for key in ("shared_budget", "retrain")}
    return used
