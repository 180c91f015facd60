"""The command line: `fsl-jax` and `python -m fsl_jax.main`."""

import argparse
import atexit
import gc
import importlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from fsl_jax.errors import UserError, check_choice, suggest
from fsl_jax.runtime import signals
from fsl_jax.runtime.memory import memory_advice, reusing_freed_memory

VERBS = {  # each is a module in fsl_jax.cli, with `add_arguments` and `run`
    "train": "train a model, then test it (the default)",
    "eval": "test a finished run again",
    "predict": "classify your own photos from a few examples",
    "embed": "write the features of images to a file",
    "report": "draw a finished run's figures and page",
    "export": "copy a finished run, with its chosen weights only",
    "compare": "compare runs on identical episodes",
    "sweep": "run a study, or a table of either paper",
}
OVERRIDE = "--config."
LESS_MEMORY = (
    "In `train` and `eval`, --config.data.device_gb=0.5 streams images and features, and a lower "
    "eval.images_per_class, eval.ways or eval.queries makes a test smaller."
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _report_unraisable
    if argv is None:  # the process is ours. JAX makes millions of objects, and few are garbage.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        with signals.raised(), memory_advice(LESS_MEMORY):
            _run(list(sys.argv[1:] if argv is None else argv) or ["--help"])
    except (UserError, OSError) as error:
        print(f"fsl-jax: {error}", file=sys.stderr)
        return 1
    except signals.Stopped as stop:
        print(f"fsl-jax: {stop}", file=sys.stderr)
        return stop.status
    return 0


def _report_unraisable(event: Any) -> None:
    """When a checkpoint's file fails, Orbax abandons the others, and each prints a traceback."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _run(words: list[str]) -> None:
    verb = "train" if words[0].startswith("-") else words.pop(0)
    check_choice("command", verb, VERBS)
    command = importlib.import_module(f"fsl_jax.cli.{verb}")
    commands = "\n".join(f"  {name:9}{summary}" for name, summary in VERBS.items())
    parser = Parser(
        f"fsl-jax {verb}",
        description=command.__doc__,
        epilog=f"commands, each with its own --help:\n{commands}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    words, overrides = _split_overrides(words)
    _refuse_unknown_flags(parser, words)
    if overrides and not getattr(command, "TAKES_OVERRIDES", False):
        raise UserError(f"`fsl-jax {verb}` takes no {OVERRIDE}* options.")
    arguments = parser.parse_args(words, argparse.Namespace(overrides=overrides))

    from fsl_jax.runtime import caches  # only now, so that --help need not wait for JAX

    with reusing_freed_memory(), caches.compilation_cache():
        command.run(arguments)


def _split_overrides(words: list[str]) -> tuple[list[str], dict[str, str]]:
    """Take out `--config.a=1`, `--config.a 1`, and a bare `--config.a`, which means true."""
    others, overrides = [], {}
    while words:
        word = words.pop(0)
        if not word.startswith(OVERRIDE):
            others.append(word)
            continue
        name, equals, value = word.removeprefix(OVERRIDE).partition("=")
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("--") else "true"
        overrides[name] = value
    return others, overrides


def _refuse_unknown_flags(parser: Parser, words: list[str]) -> None:
    known = parser._option_string_actions
    for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
        if flag not in known:
            hint = suggest(flag, known) or f" See `{parser.prog} --help`."
            if "." in flag:
                hint = f" Did you mean {OVERRIDE}{flag[2:]}?"
            raise UserError(f"There is no option {flag}.{hint}")


if __name__ == "__main__":
    sys.exit(main())
