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
from .experiments.jobs import USUAL_MULTIPLE, CompressionJob
from .experiments.language import compress_language_model
from .experiments.registry import METHODS
from .experiments.vision import compress_classifier
from .model.summary import Summary, Widths
from .patterns.channels import NOUNS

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

    add = command(_compress, "compress", "prune a language or vision model", loads_images=False)
    add("model", help="a Hub name or folder; with --images, a name of timm or torchvision:NAME")
    add("--text", help="plain text or JSON Lines, of the kind that the model will see")
    add("--images", help="a folder of images, which need no labels")
    add("--out", required=True, help="a new folder for the result")
    add("--amount", type=float, help="the fraction to remove")
    add("--pattern", type=_pattern, help="N:M such as 2:4, blocks such as 16x16, or channels")
    add("--train-weights", action="store_true", help="adjust the surviving weights too")
    add("--blockwise", action="store_true", help="one block at a time, for a large model")
    add(
        "--cost",
        choices=NOUNS,
        default=CompressionJob.cost,
        help="what an amount of channels counts",
    )
    add("--multiple", type=int, help=f"of which widths are multiples (default: {USUAL_MULTIPLE})")
    add("--uniform", action="store_true", help="the same widths in every block")
    add("--exclude", action="append", help="a glob of names to leave whole; may be repeated")
    add("--field", help="where a JSON record has its text (default: text, content or messages)")
    add("--weights", help="a safetensors state dict of your own for the vision model")
    add("--image-size", type=int, help="default: the model's")
    add("--steps", type=int, help="default: one pass over the data")
    add("--batch-size", type=int, help="default: 2 windows or 32 images")
    for option in ("tokens", "window", "examples", "seed"):
        default = getattr(CompressionJob, option)
        add(f"--{option}", type=int, default=default, help="default: %(default)s")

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
    job = _job(CompressionJob, args)
    if (job.text is None) == (job.images is None):
        raise ValueError("give either --text or --images")
    result, lines = (compress_classifier if job.text is None else compress_language_model)(job), []
    if "widths" in result:
        before, after = (1000 * seconds for seconds in result["latency"])
        lines += [
            f"{Summary((), Widths.of(result['widths']))}\n",
            f"latency at batch {result['batch_size']}: {before:.1f} ms, then {after:.1f} ms "
            f"({before / after:.2f} times as fast)",
        ]
    else:
        lines.append(f"kept: {result['density']:.1%} of the pruned matrices")
    if job.text is None:
        count = result["held_out_images"]
        lines.append(
            f"the same class as before: {result['agreement']:.1%} of {count} held-out images"
        )
    else:
        where = f"on {result['held_out_tokens']:,} held-out tokens"
        lines.append(f"perplexity before: {result['perplexity_before']:.2f} {where}")
        lines.append(f"perplexity after:  {result['perplexity']:.2f}")
    loader = "from_pretrained" if result.get("stock") else "torchprune_ds.from_ticket"
    return result, "\n".join([*lines, f"\nwrote {job.out}, which {loader} loads"])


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
