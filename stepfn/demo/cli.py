"""The command line: the demo, and the check of a machine."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import stepfn as sf
from stepfn.demo import text
from stepfn.demo.train import train
from stepfn.testing._machine import check_machine


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        if options.command == "check":
            return 0 if check_machine(options.device) else 1
        _demo(options)
    except (text.TextError, sf.StepfnError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _demo(options: argparse.Namespace) -> None:
    training, held_out = text.hold_out(text.read(options.text))
    settings = {name: getattr(options, name) for name in ("updates", "backend", "precision", "out")}
    model, loss = train(training, held_out, **settings)
    if sf.loop.join().rank == 0:
        sample = model.continue_text(bytes(held_out[:24].tolist()), 300).decode(errors="replace")
        sample = "".join(c for c in sample if c.isprintable() or c == "\n")
        encoding = sys.stdout.encoding or "utf-8"
        print(f"\n{sample.encode(encoding, 'replace').decode(encoding)}\n")
        print(f"validation bits per byte: {loss / math.log(2):.3f}", flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m stepfn")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="check the laws on this machine")
    check.add_argument("--device", metavar="D", help="default: a GPU if there is one")
    add = commands.add_parser("demo", help="train a small byte-level GPT").add_argument
    add("--text", type=Path, metavar="FILE", help="default: Python's own help topics")
    add("--updates", type=_positive, default=600, metavar="N", help="default: %(default)s")
    backends = "auto (default), eager, inductor, cuda_graphs, xla"
    add("--backend", default="auto", metavar="B", help=backends)
    add("--precision", default="fp32", choices=["fp32", "bf16", "fp16"], help="default: fp32")
    add("--out", type=Path, metavar="DIR", help="keep checkpoints and a log there, and resume")
    return parser


def _positive(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {value!r}")
    return int(value)
