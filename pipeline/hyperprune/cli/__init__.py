"""The `hyperprune` command. Each subcommand imports what it needs, so that help and errors come at once."""

import argparse
import sys
import textwrap
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from hyperprune.cli.clean import clean
from hyperprune.cli.examples import examples
from hyperprune.cli.run import run
from hyperprune.config.data import SPATIAL
from hyperprune.config.paths import recipes
from hyperprune.plan.jobs import CONFIDENT
from hyperprune.processes import plain_errors

_AS_WRITTEN = argparse.RawDescriptionHelpFormatter
_TIMING = ("runtime", "batch_size", "threads")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="hyperprune",
        description="Make a trained network several times as fast, by structured pruning and INT8.",
        epilog=examples("hyperprune"),
        formatter_class=_AS_WRITTEN,
    )
    parser.add_argument("--version", action="version", version=version("hyperprune"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary, epilog=examples(name), formatter_class=_AS_WRITTEN
        )

    chain = command("run", "Prune, retrain and quantise a network, and recommend a file to ship.")
    more = textwrap.fill(f"Options after -- go to Snakemake. Recipes: {', '.join(recipes())}.", 100)
    chain.epilog = f"{chain.epilog}\n\n{more}"
    chain.add_argument("config", nargs="*", metavar="RECIPE | FILE.yaml | key=value")
    chain.add_argument("--cores", type=_positive, help="default: all")
    chain.add_argument("--profile", metavar="slurm | DIR", help="submit to Slurm, or use a Snakemake profile")

    inspect = command("inspect", "Show a model's channel groups and costs, and what stays whole.")
    profile = command("profile", "Measure a latency table on this machine, for latency.table elsewhere.")
    for each in (inspect, profile):
        each.add_argument("model", metavar="MODEL", help="as model.name, or a model folder")
        each.add_argument("--input", metavar="CxHxW", action="append", help="once for each input")
        each.add_argument("--classes", type=_positive, help="default: 10, or 1000 for ImageNet models")
        each.add_argument("--task", choices=SPATIAL, help="for a segmenter or detector of FILE.py or hf:")
        each.add_argument("--backbone", metavar="timm:NAME", help="of unet or fcos, as model.backbone")
    for name in _TIMING:
        profile.add_argument(f"--{name.replace('_', '-')}", help=f"as latency.{name}")
    profile.add_argument("--output", type=Path, default=Path("latency.json"), help="default: latency.json")
    inspect.add_argument("--exclude", metavar="GLOB", action="append", default=[], help="as search.exclude")

    predict = command("predict", "Print the label of each image, video or array, or write its mask or boxes.")
    predict.add_argument(
        "model", metavar="MODEL_DIR", type=Path, help="a model folder, or an ONNX file in one"
    )
    predict.add_argument(
        "files", metavar="FILE", type=Path, nargs="+", help="images, videos or .npy files, or folders of them"
    )
    predict.add_argument(
        "--top",
        type=_positive,
        help="labels for each image (default: 1, or with multilabel all that are over 0.5), or boxes at most",
    )
    predict.add_argument(
        "--threshold", type=_share, help=f"the least score of a detector's box (default: {CONFIDENT})"
    )
    predict.add_argument(
        "--output",
        type=Path,
        default=Path("predictions"),
        help="the folder for masks, boxes and other outputs that are no labels (default: predictions)",
    )

    ui = command("ui", "Compare a run's variants in MLflow, on this machine only.")
    ui.add_argument("config", nargs="*", metavar="FOLDER | FILE.db | RECIPE | FILE.yaml | key=value")
    ui.add_argument("--port", type=_positive, default=5000, help="default: 5000")

    clean = command("clean", "Delete the results that later runs have replaced.")
    clean.add_argument("folder", metavar="FOLDER", type=Path, help="a run folder, or one that holds several")
    clean.add_argument("--all", action="store_true", help="also files of your own that lay among them")
    return parser, commands.choices


def main() -> int:
    words = sys.argv[1:]
    parser, commands = _parsers()
    if not words or words[0] not in commands:
        parser.parse_args(words)  # prints help, the version or an error, and exits
    name, *words = words
    cut = words.index("--") if name == "run" and "--" in words else len(words)
    args = commands[name].parse_intermixed_args(words[:cut])
    with plain_errors():
        if name == "run":
            return run(args.config, args.cores, args.profile, words[cut + 1 :])
        if name in ("inspect", "profile"):
            from hyperprune.cli.inspect import inspect
            from hyperprune.cli.profile import profile
            from hyperprune.cli.subject import subject

            model = subject(args.model, args.input, args.classes, args.task, args.backbone)
            if name == "inspect":
                return inspect(model, args.exclude)
            return profile(model, {k: v for k in _TIMING if (v := getattr(args, k))}, args.output)
        if name == "clean":
            return clean(args.folder, args.all)
        if name == "predict":
            from hyperprune.cli.predict import predict

            return predict(args.model, args.files, args.top, args.threshold, args.output)
        from hyperprune.cli.ui import ui

        return ui(args.config, args.port)
