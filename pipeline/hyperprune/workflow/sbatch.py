"""The user's own `sbatch` options, in the form in which Snakemake's Slurm executor passes them on."""

import re
import shlex

from hyperprune.errors import InputError

Options = dict[str, str | None]  # values, by the options' names
_LONG = {
    **{"-A": "--account", "-C": "--constraint", "-c": "--cpus-per-task", "-D": "--chdir", "-e": "--error"},
    **{"-F": "--nodefile", "-G": "--gpus", "-J": "--job-name", "-M": "--clusters", "-N": "--nodes"},
    **{"-n": "--ntasks", "-o": "--output", "-p": "--partition", "-q": "--qos", "-t": "--time"},
    **{"-w": "--nodelist", "-x": "--exclude"},
}
_TAKEN = {  # the executor sets these itself; with each, what the user can do
    "--account": "Set slurm.account instead",
    "--partition": "Set slurm.partition instead",
    "--time": "Set slurm.minutes instead",
    "--nodes": "Set launch.nodes instead",
    **dict.fromkeys(("--mem", "--mem-per-cpu", "--mem-per-gpu"), "Set slurm.memory_mb instead"),
    **dict.fromkeys(("--cpus-per-task", "--cpus-per-gpu"), "Set slurm.cpus instead"),
    **dict.fromkeys(("--ntasks", "--ntasks-per-gpu"), "Set launch.processes instead"),
    **dict.fromkeys(
        ("--gres", "--gpus", "--gpus-per-node"), "For GPUs, set slurm.gpus and slurm.gpu_type instead"
    ),
    "--signal": "Set slurm.warning_seconds instead",
    **dict.fromkeys(
        ("--job-name", "--output", "--error", "--parsable", "--export", "--comment", "--chdir", "--workdir"),
        "Leave it out",
    ),
    "--clusters": "Start the run on that cluster instead",
}


def parse(words: list[str]) -> Options:
    """As `sbatch` reads them, where a value may be a word of its own."""
    options: Options = {}
    name = None
    for word in words:
        if word.startswith("-") and re.search(r"\s--\w[\w-]*(=|$)", word):
            raise InputError(f"slurm.extra: {word!r} holds several options. Give each as an item of its own.")
        if option := re.fullmatch(r"(--[\w-]+)(?:[= ](.*))?|(-[A-Za-z]) ?(.+)?", word):
            name = option[1] or _LONG.get(option[3], option[3])
            if name in _TAKEN:
                raise InputError(f"slurm.extra: {word} would clash with what Snakemake sets. {_TAKEN[name]}.")
            options[name] = option[2] if option[1] else option[4]
        elif name and options[name] is None:
            options[name] = word
        else:
            raise InputError(f"slurm.extra: {word!r} is no option. Write each like --qos=long.")
    return options


def words_of(options: Options) -> list[str]:
    return [name if v is None else f"{name}{'=' * name.startswith('--')}{v}" for name, v in options.items()]


def shell_line(options: Options) -> str:
    """The executor looks for its own options inside values too: it finds `-J` in `--reservation=ML-July`.

    Empty quotes after a value's hyphens, which the shell drops, keep it from that.
    """

    def quoted(name: str, word: str) -> str:
        return name + "-''".join(part and shlex.quote(part) for part in word.removeprefix(name).split("-"))

    return " ".join(map(quoted, options, words_of(options)))
