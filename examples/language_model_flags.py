"""The flags of `language_model.py`, and the checks that don't need a model."""

import argparse
import math
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

LIBRARY = Path(sysconfig.get_path("stdlib"))
DEFAULT_DOMAINS = [
    ("code", LIBRARY / "asyncio"),
    ("manual", LIBRARY / "pydoc_data"),
    ("tables", LIBRARY / "encodings"),
]
METHODS = ("mean", "equal_norms", "nash_mtl", "pcgrad", "upgrad")
DEFAULT_BUDGET = 0.05


def named_folder(text: str) -> tuple[str, Path]:
    name, _, folder = text.partition("=")
    if not name or not folder:
        raise SystemExit(f"{text} isn't NAME=FOLDER. Write, say, law=texts/law.")
    return name, Path(os.path.expanduser(folder))


def parse(argv: Sequence[str] | None, description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def flag(name: str, default: Any, text: str, **options: Any) -> None:
        options = {"type": type(default), "help": f"{text} ({default})"} | options
        parser.add_argument(name, default=default, **options)

    parser.add_argument(
        "--domain",
        action="append",
        type=named_folder,
        metavar="NAME=FOLDER",
        help="text to learn: once for each domain, of two or more without --keep",
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        type=named_folder,
        metavar="NAME=FOLDER",
        help="text not to forget: once for each",
    )
    parser.add_argument(
        "--budget",
        type=float,
        metavar="NATS",
        help=f"how far each kept text's loss may rise ({DEFAULT_BUDGET})",
    )
    files = "config.json, tokenizer.json and safetensors weights"
    flag("--model", "distilbert/distilgpt2", f"on Hugging Face, or a folder of {files}")
    measured = "measured on the layers, without the embeddings"
    flag("--method", "nash_mtl", f"sets the weights, {measured}", choices=METHODS)
    flag("--measure-every", 10, "steps between the method's measurements of conflict")
    flag("--survey-batches", 10, "for the survey of gradients, before and after")
    flag("--lora-rank", 0, "above 0, train only adapters of this rank")
    flag("--steps", 40, "training steps")
    flag("--batch-size", 8, "sequences in a step")
    flag("--length", 64, "tokens in a sequence")
    parser.add_argument(
        "--learning-rate", type=float, help="Adam's peak (1e-4; with LoRA, 1e-3)"
    )
    flag("--seed", 0, "for the order of the text, and the adapters")
    flag("--plot", "results/language_model.png", "where to draw", type=Path)
    parser.add_argument("--save", type=Path, help="a new folder, for the tuned model")
    flags = parser.parse_args(argv)
    flags.domain = flags.domain or DEFAULT_DOMAINS
    check_flags(flags)
    flags.budget = DEFAULT_BUDGET if flags.budget is None else flags.budget
    return flags


def check_flags(flags: argparse.Namespace) -> None:
    names = [name for name, _ in flags.domain + flags.keep]
    if len(names) < 2:
        raise SystemExit(
            "One domain has none to conflict with. Add another --domain, or a --keep."
        )
    if flags.budget is not None and not flags.keep:
        raise SystemExit("--budget has no text to hold. Add --keep NAME=FOLDER.")
    if not math.isfinite(flags.budget or 0):
        raise SystemExit(f"--budget must be finite, not {flags.budget}.")
    if names.count(name := max(names, key=names.count)) > 1:
        raise SystemExit(f"Two domains are named {name}. Give each its own name.")
    sizes = ("measure_every", "steps", "batch_size", "length")
    for name in (*sizes, "learning_rate"):
        if (value := getattr(flags, name)) is not None and not 0 < value < math.inf:
            raise SystemExit(
                f"--{name.replace('_', '-')} must be above 0 and finite, not {value}."
            )
    if flags.survey_batches < 3:
        raise SystemExit("--survey-batches must be at least 3, to give any errors.")
    if flags.lora_rank < 0:
        raise SystemExit("--lora-rank is negative. Give a rank, or 0 for no LoRA.")
    if not 0 <= flags.seed < 2**32:
        raise SystemExit(f"--seed must be from 0 to 2**32 - 1, not {flags.seed}.")
    if flags.plot.suffix not in (".png", ".pdf", ".svg"):
        raise SystemExit(f"--plot must end in .png, .pdf or .svg, unlike {flags.plot}.")
    make_folder("--plot", flags.plot.parent)
    if flags.save:
        make_folder("--save", flags.save)
        if any(flags.save.iterdir()):
            raise SystemExit(f"--save {flags.save} isn't empty. Give a new folder.")


def make_folder(flag: str, folder: Path) -> None:
    if str(folder).split("/")[0].endswith(":"):  # or gs://b would make a folder "gs:"
        raise SystemExit(
            f"{flag} can't be a URL. Give a local path, and copy it after."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"{flag} has no folder: {error}. Give another path.") from None
