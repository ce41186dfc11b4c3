"""Parses the flags, calls the command, and prints an error as one line."""

import contextlib
import gc
import importlib
import io
import logging
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder

import wrapt
from absl import app
from absl import logging as absl_logging

from muda_cli.flags import build_parser
from muda_tf.errors import UserError, get_first_line


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and raise `SystemExit`."""
    argv = ["muda", *(sys.argv[1:] if arguments is None else arguments)]
    app.run(_run_command, argv, flags_parser=lambda argv: build_parser().parse_args(argv[1:]))


def _run_command(flags: Namespace) -> None:
    try:
        with _configure_tensorflow_import(), _show_library_log():
            importlib.import_module(f"muda_cli.{flags.command}").run(flags)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # As in `muda predict ... | head`.
        os._exit(1)
    except MemoryError:
        sys.exit("error: Out of memory. Close other programs, or use fewer images.")
    except _get_expected_error_types() as error:
        sys.exit(f"error: {get_first_line(error)}")


def _get_expected_error_types() -> tuple[type[Exception], ...]:
    tensorflow = sys.modules.get("tensorflow")
    return UserError, OSError, *([tensorflow.errors.ResourceExhaustedError] if tensorflow else [])


@contextlib.contextmanager
def _show_library_log() -> Iterator[None]:
    """Show the library's log and progress bars on standard error."""
    logger, handler = logging.getLogger("muda_tf"), logging.StreamHandler()
    level, propagates = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name may not be valid text.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates


@contextlib.contextmanager
def _configure_tensorflow_import() -> Iterator[None]:
    """Prepare for TensorFlow without importing it. TF_CPP_MIN_LOG_LEVEL < 3 keeps its messages."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Allocate GPU memory on demand.
    is_quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
    if is_quiet:
        warnings.simplefilter("ignore")
        for module_name in "absl", "tensorflow", "huggingface_hub":
            wrapt.register_post_import_hook(_silence_library_handlers, module_name)
    finder = _TensorFlowFinder(is_quiet)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _TensorFlowFinder:
    """An import hook that pauses garbage collection, and optionally stderr, for `tensorflow`."""

    def __init__(self, is_quiet: bool) -> None:
        self._is_quiet = is_quiet

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "tensorflow" else None
        if spec and spec.loader:
            execute = _pause_garbage_collection()(spec.loader.exec_module)
            execute = _discard_stderr()(execute) if self._is_quiet else execute
            spec.loader.exec_module = execute  # type: ignore[method-assign]
        return spec


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """The import creates a million long-lived objects, which every collection would traverse."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def _discard_stderr() -> Iterator[None]:
    """TensorFlow writes some messages to the descriptor before it reads its log level."""
    original_descriptor = os.dup(2)
    with open(os.devnull, "w") as sink:
        os.dup2(sink.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original_descriptor, 2)
        os.close(original_descriptor)


def _silence_library_handlers(_module: object) -> None:
    """These libraries log errors that they then raise or handle, and reset their log levels."""
    for name in ("", "tensorflow", "huggingface_hub"):
        for handler in logging.getLogger(name).handlers:
            if type(handler) is logging.StreamHandler or handler is absl_logging.get_absl_handler():
                handler.setLevel(logging.CRITICAL)
