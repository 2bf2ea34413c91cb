"""The command line: `relalg demo`, `relalg check` and `relalg info`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from relalg.demos import DEMOS
from relalg.demos.options import count, size
from relalg.plot._canvas import require_matplotlib
from relalg.runtime import devices
from relalg.runtime.context import context_of
from relalg.staging.errors import DataError, RelalgError
from relalg.store import Store

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = sys.argv[1:] if argv is None else list(argv)
    try:
        chosen = arguments[1] if len(arguments) > 1 and arguments[0] == "demo" else None
        options = _parser(chosen).parse_args(arguments)
        status: int = options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (RelalgError, OSError, MemoryError) as error:
        print(f"relalg: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    return status


def _parser(chosen_demo: str | None) -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a flag is added.
    parser = argparse.ArgumentParser(
        prog="relalg",
        description="Typed relations and compiled kernels for physical simulation.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(title="commands", required=True)

    def command(name: str, summary: str, among: Any = commands) -> Any:
        return among.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    demos = command("demo", "run a small simulation").add_subparsers(title="demos", required=True)
    for name, (module, summary) in DEMOS.items():
        demo = command(name, summary, demos)
        if name == chosen_demo:  # importing a demo takes time, so the others stay a line of help
            _add_demo(demo, importlib.import_module(f"relalg.demos.{module}"))

    check = command("check", "check schemas, kernels and joins, and prove operations, with no data")
    check.add_argument(
        "targets",
        nargs="+",
        metavar="PATH",
        help="a Python file, a folder, or a module's dotted name. The files are imported",
    )
    check.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out the files and folders that match, such as 'scripts' or 'test_*.py'",
    )
    check.add_argument("--format", choices=("text", "json"), default="text", help="default: text")
    check.add_argument("--verbose", action="store_true", help="list what is ok too")
    check.add_argument(
        "--device",
        choices=("cuda", "wgpu"),
        help="compile them too: for cuda with NVRTC, which needs no GPU, or on wgpu's adapter",
    )
    check.add_argument(
        "--arch", type=size, metavar="N", help="with cuda: 90 for sm_90 (default: 75)"
    )
    check.set_defaults(run=functools.partial(_check, check))

    command("info", "show versions, devices and the cache folder").set_defaults(run=_info)
    return parser


def _add_demo(parser: argparse.ArgumentParser, demo: ModuleType) -> None:
    parser.description = demo.__doc__
    demo.add_arguments(parser)
    parser.add_argument("--device", choices=devices.NAMES, default="cpu", help="default: cpu")
    parser.add_argument("--threads", type=count, metavar="N", help="on cpu (default: every core)")
    parser.add_argument(
        "--out",
        type=_out,
        metavar="PATH",
        help="save a picture (.png), a file for ParaView (.vtu) or arrays (.npz)",
    )
    parser.set_defaults(run=functools.partial(_demo, demo))


def _out(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".vtu", ".npz"):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .png, .vtu or .npz")
    return Path(text)


def _demo(demo: ModuleType, options: argparse.Namespace) -> int:
    out: Path | None = options.out
    # Find these out now, and not after a long run.
    if out is not None and not _can_write(out):
        raise DataError(f"{out} cannot be written. Name a file in a folder that you can write to")
    if out is not None and out.suffix.lower() == ".png":
        require_matplotlib()
    store = Store(options.device, threads=options.threads)
    print(f"device: {options.device} ({context_of(store).device.describe()})")
    demo.run(store, options)
    return 0


def _can_write(file: Path) -> bool:
    if file.exists():
        return not file.is_dir() and os.access(file, os.W_OK)
    return file.parent.is_dir() and os.access(file.parent, os.W_OK)


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from relalg.cli import check, compilers, reports, sources

    compiler: compilers.DeviceCompiler | None = None
    if options.device == "cuda":
        compiler = compilers.Nvrtc(options.arch)
    elif options.arch:
        parser.error("--arch goes with --device cuda")
    elif options.device:
        compiler = compilers.OnAdapter(options.device)
    files = sources.find(options.targets, options.exclude)
    report = reports.Report(files)
    with _output_to_stderr():
        verdicts = check.check_files(files, compiler)
    is_json, encoding = options.format == "json", sys.stdout.encoding or "utf-8"
    text = report.json(verdicts) if is_json else report.text(verdicts, verbose=options.verbose)
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return int(any(verdict.status is reports.Status.ERROR for verdict in verdicts))


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """What the files print is no part of the report, even from native code or a subprocess."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _info(options: argparse.Namespace) -> int:
    from relalg.cli import info

    print(info.report())
    return 0
