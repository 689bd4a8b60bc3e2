"""One plan for a sweep. Each combination is planned as a run of its own, and equal jobs become one.

A job keeps the key that it has in such a run. Its folder gains a tag for each swept value without which it
would be another job. So neither depends on which other values are swept, and a job that the config would have
without its sweep lies where it would then.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hyperprune.config.fields import SettingError, restore
from hyperprune.config.model import ModelConfig
from hyperprune.config.nas import searches_operations
from hyperprune.config.rules import check_combinations
from hyperprune.config.schema import Config
from hyperprune.config.sweep import (
    Values,
    blaming,
    combinations,
    public,
    relative,
    shown,
    spelt,
    value_of,
    with_values,
)
from hyperprune.errors import InputError
from hyperprune.files import digest
from hyperprune.plan.fingerprints import remembering
from hyperprune.plan.jobs import PREPARE, REPORT, Job, Plan, Variant
from hyperprune.plan.planner import report_job

_PLAIN = re.compile(r"[a-z0-9][a-z0-9_.-]{0,23}")  # some disks ignore case
_LONGEST_NAME = 160  # bytes


class _Combination(NamedTuple):
    values: Values
    plan: Plan
    ids: dict[str, str]  # by folder in that plan; equal jobs have the same


class Sweep:
    def __init__(self, config: Config, plan_one: Callable[[Config], Plan]) -> None:
        self._config, self._plan_one = config, plan_one
        self._planned: dict[str, _Combination] = {}
        self._jobs: dict[str, Job] = {}  # by id, like the next
        self._reach: dict[str, set[str]] = {}  # the keys that are known to make a difference to the job

    def plan(self) -> Plan:
        with remembering():
            every = [self._checked(values) for values in combinations(self._config)]
            self._check_comparable(every)
            # Of those that share a job, the first places it, and that must not depend on the user's order.
            for each in sorted(
                every, key=lambda each: (len(self._changes(each.values)), digest(each.values))
            ):
                for job in each.plan.jobs.values():
                    if job.stage != REPORT and each.ids[job.folder] not in self._jobs:
                        self._place(each, job)
        self._name_checks(every)
        variants = self._variants(every)
        jobs = {job.folder: job for job in sorted(self._jobs.values(), key=lambda job: job.stage != PREPARE)}
        first = jobs[variants[0].jobs[-1]]
        report = report_job(self._config, variants, jobs, first.origin)
        jobs[REPORT] = replace(
            report,
            key=digest([report.key, [*self._config.sweep]]),
            prepared=first.prepared,
            combination=first.combination,
        )
        own = {
            digest(each.values): {"config": each.plan.config, "functions": each.plan.functions}
            for each in every
        }
        return replace(every[0].plan, jobs=jobs, variants=variants, combinations=own)

    def _combination(self, values: Values) -> _Combination:
        if (name := digest(changes := self._changes(values))) not in self._planned:
            config = with_values(self._config, changes)
            with suppress(SettingError):  # with only some of a combination's values, it may make no sense
                check_combinations(config)  # which also settles defaults
            plan = self._plan_one(config)
            self._planned[name] = _Combination(changes, plan, {f: _id(plan, j) for f, j in plan.jobs.items()})
        return self._planned[name]._replace(values=values)

    def _changes(self, values: Values) -> Values:
        return {key: value for key, value in values.items() if value != value_of(self._config, key)}

    def _checked(self, values: Values) -> _Combination:
        try:
            return self._combination(values)
        except InputError as error:
            raise InputError(f"{blaming(public(self._config, values))}{error}") from None

    def _check_comparable(self, every: list[_Combination]) -> None:
        def kind(each: _Combination) -> str:
            model = restore(ModelConfig, each.plan.config["model"])
            learns = "without labels" if each.plan.config["data"]["labelled"] is False else "with labels"
            return f"{'searches a space' if searches_operations(model) else 'prunes'} {learns}"

        if len(kinds := {kind(each): spelt(public(self._config, each.values)) for each in every}) > 1:
            unlike = ", and ".join(f"{values} {does}" for does, values in kinds.items())
            raise InputError(f"sweep: {unlike}. One table cannot compare those. Give each a run of its own.")

    def _place(self, own: _Combination, job: Job) -> None:
        inputs = {role: self._jobs[own.ids[folder]] for role, folder in job.inputs.items()}
        tagged, creating = self._needed(own, job)
        reach = {*tagged, *creating}
        for role in inputs.keys() - {"baseline"}:
            tagged |= set(inputs[role].swept) & creating
        # Some jobs differ only in the values that call for them, as those of two methods with one label do.
        for keys in (tagged, reach, set(own.values)):
            values = {key: own.values[key] for key in own.values if key in keys}
            folder = self._folder(job, values)
            if all(folder != other.folder for other in self._jobs.values()):
                break
        self._reach[own.ids[job.folder]] = reach
        self._jobs[own.ids[job.folder]] = replace(
            job,
            folder=folder,
            inputs={role: source.folder for role, source in inputs.items()},
            prepared=folder if job.stage == PREPARE else self._jobs[own.ids[PREPARE]].folder,
            combination=digest(own.values),
            swept=public(self._config, values),
        )

    def _needed(self, own: _Combination, job: Job) -> tuple[set[str], set[str]]:
        """The swept keys without which the job would be another, and those without which there is none.

        The latter need no tag, as the folder is named for its method and budget already.
        """
        kept, changing, creating = self._changes(own.values), set[str](), set[str]()
        for key in sorted(kept):
            rest = {name: value for name, value in kept.items() if name != key}
            try:
                found = self._combination(rest).ids.get(job.folder)
            except InputError:
                found = ""
            if found == own.ids[job.folder]:
                kept = rest
            elif found is None and not _may_hide(key, kept[key]):
                creating.add(key)
            else:
                changing.add(key)
        return changing, creating

    def _folder(self, job: Job, values: Values) -> str:
        path = Path(job.folder)
        named = path if job.stage == PREPARE else path.parent
        near = relative(values, Path(self._config.output).parent)  # so that a project can move
        name = named.name + "".join(f"+{key}-{_slug(near[key])}" for key in sorted(near))
        if len(name.encode()) > _LONGEST_NAME:
            name = f"{name.encode()[:_LONGEST_NAME].decode(errors='ignore')}-{digest(near)[:8]}"
        return str(named.with_name(name) / path.relative_to(named))

    def _name_checks(self, every: list[_Combination]) -> None:
        """Where there are several, a refusal by `prepare` names its values, though its folder has no tag."""
        keys = {key for job in self._jobs.values() if job.stage == PREPARE for key in job.swept}
        for each in every:
            if (job := self._jobs[each.ids[PREPARE]]).combination == digest(each.values):
                told = {key: value for key, value in each.values.items() if key in keys}
                self._jobs[each.ids[PREPARE]] = replace(job, swept=public(self._config, told))

    def _variants(self, every: list[_Combination]) -> list[Variant]:
        users: dict[str, list[tuple[_Combination, Variant]]] = {}  # by the evaluation's id
        for each in every:
            for variant in each.plan.variants:
                users.setdefault(each.ids[variant.jobs[-1]], []).append((each, variant))
        variants = []
        for evaluation, ((own, variant), *others) in users.items():
            values = {}
            for key, value in own.values.items():
                sharing = {shown(value), *(shown(other.values[key]) for other, _ in others)}
                told = key in self._reach[evaluation] or not self._changes({key: value})
                if len(sharing) < len(self._config.sweep[key]) or (len(sharing) == 1 and told):
                    values[key] = value
            jobs = [self._jobs[own.ids[folder]].folder for folder in variant.jobs]
            folder = str(Path(jobs[-1]).parent)
            variants.append(replace(variant, folder=folder, jobs=jobs, settings=public(self._config, values)))
        kinds = [*dict.fromkeys((each.seed, each.method, each.budget) for each in variants)]
        seeds = self._config.seeds
        return sorted(
            variants, key=lambda v: (seeds.index(v.seed), kinds.index((v.seed, v.method, v.budget)))
        )


def _id(plan: Plan, job: Job) -> str:
    """An evaluation is the same whichever network it is timed beside."""
    if job.stage != "evaluate":
        return job.key
    inputs = {role: plan.jobs[folder].key for role, folder in job.inputs.items() if role != "baseline"}
    return digest([job.folder, job.entry, job.values, job.origin, inputs])


def _may_hide(key: str, value: object) -> bool:
    """Whether two values of the key may call for unlike jobs of one name."""
    own_settings = isinstance(value, list) and any(isinstance(each, dict) for each in value)
    return own_settings or key.startswith("model.")


def _slug(value: object) -> str:
    """Safe in a path and in a shell. Where that loses any of the value, a digest stands for it."""
    words = value if isinstance(value, list) and value else [value]
    text = "_".join(map(shown, words))
    if _PLAIN.fullmatch(text) and not (isinstance(value, list) and any("_" in shown(each) for each in words)):
        return text
    readable = re.sub(r"[^a-z0-9.]+", "_", text.lower()).strip("_.")[-24:].lstrip("_.")
    return f"{readable}-{digest(value)[:6]}".lstrip("-")
