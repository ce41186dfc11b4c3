"""The commands and their flags. Each command's code is in the module of its name."""

import argparse
import contextlib
from pathlib import Path
from typing import Any, NoReturn

from absl.flags import argparse_flags


class _Parser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of every command."""
    parser = _Parser(prog="muda", description="Adapt an image classifier to unlabelled images.")
    commands = parser.add_subparsers(dest="command", required=True)
    definitions = {
        "adapt": _define_adapt,
        "suggest": _define_suggest,
        "predict": _define_predict,
        "evaluate": _define_evaluate,
        "calibrate": _define_calibrate,
        "drift": _define_drift,
        "export": _define_export,
        "versions": _define_versions,
        "report": _define_report,
        "train": _define_train,
        "sweep": _define_sweep,
    }
    for name, define in definitions.items():
        define(commands.add_parser(name, help=define.__doc__, description=define.__doc__))
    return parser


def get_keyword_arguments(flags: argparse.Namespace) -> dict[str, Any]:
    """Return the flags as the arguments of the library's function of the command's name."""
    return {name: value for name, value in vars(flags).items() if name != "command"}


def _define_adapt(parser: argparse.ArgumentParser) -> None:
    """Train and export a classifier for unlabelled target images, from a labelled source."""
    add = parser.add_argument
    add("--source", action="append", help="class directories, a list or a CSV; repeat to pool")
    add(
        "--target", required=True, action="append", help="any tree of images, or a list; repeatable"
    )
    add(
        "--labels", action="append", help="labels of a few target images, to learn from; repeatable"
    )
    add("--target_labels", help="class directories, a list or a CSV, for scoring only")
    add("--model", help="a .keras, .h5, .onnx or SavedModel classifier; needs no --source")
    add("--class_names", metavar="FILE", help="the classes in order, one on each line")
    add("--class_descriptions", metavar="FILE.csv", help="what names mean: class, description")
    add("--pixel_scale", help="the pixels that it takes: 0-1, 0-255, -1-1, imagenet or caffe")
    add("--channel_order", choices=["rgb", "bgr"], help="its channel order; OpenCV reads bgr")
    add("--model_size", choices=["default", "small"], help="small serves a MobileNetV3")
    add("--update", metavar="RUN", help="an earlier run, whose source, targets and labels to keep")
    add("--method", help="an adaptation method other than MUDA")
    _add_run_flags(parser)


def _define_train(parser: argparse.ArgumentParser) -> None:
    """Run a gin config."""
    parser.add_argument("--config", required=True, help="a .gin file, or a packaged config's name")
    _add_data_flag(parser)
    _add_run_flags(parser)


def _define_predict(parser: argparse.ArgumentParser) -> None:
    """Label images, as CSV."""
    parser.add_argument("run", type=Path, help="a run directory, or an exported version")
    parser.add_argument("images", nargs="+", help="images, trees of them, or lists")
    parser.add_argument("--output", type=Path, help="the CSV file (default: standard output)")
    parser.add_argument("--novelty", action="store_true", help="add the score behind `unknown`")
    parser.add_argument("--probabilities", action="store_true", help="add a column for each class")


def _define_evaluate(parser: argparse.ArgumentParser) -> None:
    """Score a run's model on labelled images."""
    parser.add_argument("run", type=Path, help="a run directory, or an exported version")
    parser.add_argument("images", help="class directories, a list or a CSV")
    parser.add_argument("--output", type=Path, help="also write every score to this JSON file")


def _define_calibrate(parser: argparse.ArgumentParser) -> None:
    """Set thresholds that guarantee a recall or an accuracy. Predictions then have `review`."""
    add = parser.add_argument
    add("run", type=Path, help="a run directory")
    add("images", help="a labelled random sample: class directories, a list or a CSV")
    add(
        "--min_recall",
        type=_parse_class_fraction,
        action="append",
        default=[],
        metavar="CLASS=0.95",
        help="the fraction of a class to label correctly or to review; repeatable",
    )
    add("--min_accuracy", type=float, metavar="0.95", help="that of the unreviewed predictions")


def _parse_class_fraction(text: str) -> tuple[str, float]:
    name, _, fraction = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if name:
            return name, float(fraction)
    raise argparse.ArgumentTypeError(f"expected CLASS=FRACTION, as in cat=0.95, not {text!r}")


def _define_suggest(parser: argparse.ArgumentParser) -> None:
    """Choose the target images that are most worth labelling."""
    add = parser.add_argument
    add("run", type=Path, help="a run directory")
    add("--count", type=int, default=30, help="default: 30")
    add("--class_name", metavar="CLASS", help="search for images of this class")
    add("--output", type=Path, required=True, help="the CSV to fill in; a page goes beside it")
    add(
        "--labels", action="append", default=[], help="labels that the run has not seen; repeatable"
    )


def _define_drift(parser: argparse.ArgumentParser) -> None:
    """Say whether new images still suit a run's model. Exits with 3 if they have drifted."""
    parser.add_argument("run", type=Path, help="a run directory")
    parser.add_argument("images", nargs="+", help="images, trees of them, or lists")
    parser.add_argument("--output", type=Path, help="also write the findings to this JSON file")


def _define_export(parser: argparse.ArgumentParser) -> None:
    """Write a run's model as the next SavedModel version, or for another runtime."""
    parser.add_argument("run", type=Path, help="a run directory")
    parser.add_argument(
        "--format",
        choices=["savedmodel", "onnx", "litert", "litert_int8"],
        help="default: as --output is named, or savedmodel",
    )
    parser.add_argument("--output", type=Path, help="the ONNX or LiteRT file (default: in RUN)")
    _add_export_flag(parser)


def _define_versions(parser: argparse.ArgumentParser) -> None:
    """List the exported versions, each with its run, date and verdict."""
    parser.add_argument("base_path", type=Path, help="the directory of the numbered versions")
    parser.add_argument("--rollback", type=int, metavar="N", help="serve version N again")


def _define_report(parser: argparse.ArgumentParser) -> None:
    """Rebuild a run's report.html and figures."""
    parser.add_argument("run", type=Path, help="a run directory")


def _define_sweep(parser: argparse.ArgumentParser) -> None:
    """Run tasks by methods by seeds, and tabulate them beside the published figures."""
    add = parser.add_argument
    add("--config", dest="configs", required=True, nargs="+", help="Office-31 means six pairs")
    add("--pairs", nargs="+", metavar="SOURCE:TARGET", help="only these Office-31 pairs")
    add("--methods", nargs="+", help="default: each config's own")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    add("--output_dir", type=Path, default=Path("runs/sweep"), help="default: runs/sweep")
    add("--export", action="store_true", help="also write each run's models and SavedModel")
    add("--report", action="store_true", help="also write each run's models and report")
    _add_data_flag(parser)
    _add_gin_flag(parser)


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_dir", type=Path, help="the run directory (default: under runs/)")
    parser.add_argument("--seed", type=int, help="default: the config's SEED, 0")
    for step, product in ("export", "a SavedModel"), ("report", "report.html"):
        parser.add_argument(
            f"--no{step}", dest=step, action="store_false", help=f"do not write {product}"
        )
    _add_export_flag(parser)
    _add_gin_flag(parser)


def _add_gin_flag(parser: argparse.ArgumentParser) -> None:
    example = "a setting to override, as in 'STEPS=500'; repeatable"
    parser.add_argument("--gin", action="append", default=[], metavar="BINDING", help=example)


def _add_data_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data_dir", type=Path, default=Path("data"), help="default: data")


def _add_export_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--export_dir", type=Path, help="where versions go (default: RUN/export)")
