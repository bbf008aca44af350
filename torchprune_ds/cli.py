"""The ``torchprune-ds`` command: argument parsing and printing."""

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from . import __version__
from .experiments import extraction, studies
from .experiments.extraction import Job
from .experiments.language import LanguageJob, compress_language_model
from .experiments.registry import METHODS

PROGRAM = "torchprune-ds"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{PROGRAM}: error: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROGRAM, description="Prune trained networks, and find tickets in random ones."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        run: Any, name: str, text: str, runs_model: bool = True, loads_images: bool = True
    ) -> Any:
        subparser = commands.add_parser(name, help=text, description=text)
        subparser.set_defaults(run=run)
        add = subparser.add_argument
        add("--json", action="store_true", help="print the result as JSON")
        if runs_model and loads_images:
            add("--data-dir", default=Job.data_dir, help="for downloads (default: %(default)s)")
        if runs_model:
            add("--device", default=Job.device, help="cpu (default), cuda, ...")
        return add

    add = command(_compress, "compress", "prune a Hugging Face language model", loads_images=False)
    add("model", help="a Hub name or a folder")
    add(
        "--text",
        required=True,
        help="plain text or JSON Lines, of the kind that the model will see",
    )
    add("--out", required=True, help="a new folder for the model, its tokenizer and the ticket")
    add("--amount", type=float, help="the fraction to remove")
    add("--pattern", type=_pattern, help="N:M such as 2:4, or blocks such as 16x16")
    add("--train-weights", action="store_true", help="adjust the surviving weights too")
    add("--blockwise", action="store_true", help="one block at a time, for a large model")
    add("--exclude", action="append", help="a glob of names to leave whole; may be repeated")
    add("--field", help="where a JSON record has its text (default: text, content or messages)")
    add("--steps", type=int, help="default: one pass over the text")
    for option in ("tokens", "window", "batch_size", "seed"):
        flag, default = "--" + option.replace("_", "-"), getattr(LanguageJob, option)
        add(flag, type=int, default=default, help="default: %(default)s")

    add = command(_extract, "extract", "find a strong ticket in a random network")
    add(
        "--data",
        default=Job.data,
        help="sample (default), a torchvision dataset or an image folder",
    )
    add("--model", default=Job.model, help="%(default)s (default), conv2/4/6 or a torchvision name")
    add("--method", default=Job.method, choices=METHODS, help="default: %(default)s")
    add("--amount", type=float, help="the fraction to remove (default: learned, or 0.5 for rivals)")
    add("--epochs", type=int, default=Job.epochs, help="default: %(default)s")
    add("--batch-size", type=int, default=Job.batch_size, help="default: %(default)s")
    add("--lr", type=float, help="the peak learning rate")
    add("--image-size", type=int, help="scale images to this many pixels a side")
    add("--seed", type=int, default=Job.seed, help="default: %(default)s")
    add("--out", help="write the ticket to this file")

    add = command(_evaluate, "evaluate", "measure the test accuracy of a ticket from extract")
    add("ticket")
    add("--data", help="as for extract (default: what the ticket was found on)")

    add = command(_inspect, "inspect", "show what a ticket file holds", runs_model=False)
    add("ticket")

    add = command(_experiment, "experiment", "run one of the studies, or resume it")
    add("name", choices=studies.STUDIES)
    add("--out", default="results", help="the folder for results (default: %(default)s)")
    add("--quick", action="store_true", help="a tiny run on the bundled sample")
    return parser


def _pattern(text: str) -> str | tuple[int, int]:
    sides = re.fullmatch(r"(\d+)x(\d+)", text)
    return text if sides is None else (int(sides[1]), int(sides[2]))


def _job(kind: Any, args: argparse.Namespace) -> Any:
    return kind(**{field.name: getattr(args, field.name) for field in dataclasses.fields(kind)})


def _compress(args: argparse.Namespace) -> tuple[Any, str]:
    result = compress_language_model(_job(LanguageJob, args))
    lines = [
        f"perplexity before: {result['perplexity_before']:.2f} "
        f"(on {result['held_out_tokens']:,} held-out tokens)",
        f"perplexity after:  {result['perplexity']:.2f} "
        f"({result['density']:.1%} of the pruned matrices kept)",
        f"\nwrote {args.out}",
    ]
    return result, "\n".join(lines)


def _extract(args: argparse.Namespace) -> tuple[Any, str]:
    job = _job(Job, args)
    result, table = extraction.extract(job)
    lines = [
        f"test accuracy before: {result['accuracy_before']:.2%} (random weights, no mask)",
        f"test accuracy after:  {result['accuracy']:.2%} (the same weights, masked)",
        f"\n{table}",
    ]
    return result, "\n".join(lines + ([f"\nwrote {job.out}"] if job.out else []))


def _evaluate(args: argparse.Namespace) -> tuple[Any, str]:
    result = extraction.evaluate_ticket(args.ticket, args.data, args.data_dir, args.device)
    return result, f"test accuracy: {result['accuracy']:.2%} on {result['examples']:,} images"


def _inspect(args: argparse.Namespace) -> tuple[Any, str]:
    facts, table = extraction.inspect_ticket(args.ticket)
    lines = [f"{key}: {value!r}" for key, value in facts.items() if not key.startswith("densit")]
    return facts, "\n".join([*lines, f"\n{table}"])


def _experiment(args: argparse.Namespace) -> tuple[Any, str]:
    report = studies.run_study(args.name, args.out, args.data_dir, args.device, args.quick)
    return report.data, f"{report}\n\nwrote {args.name}.json, .md and .png to {args.out}"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        data, text = args.run(args)
        print(json.dumps(data, indent=2) if args.json else text)
    except KeyboardInterrupt:
        print(f"{PROGRAM}: interrupted", file=sys.stderr)
        return 130
    except (ValueError, OSError, RuntimeError, ImportError) as error:
        print(f"{PROGRAM}: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0
