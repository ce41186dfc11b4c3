"""`Run`: the Python interface to a finished run."""

import ast
import dataclasses
import functools
import logging
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from muda_tf.backends import create_predictor
from muda_tf.data.framing import Framing
from muda_tf.data.loader import ImageLoader
from muda_tf.data.readers.class_names import match_class
from muda_tf.data.readers.locations import find_annotations
from muda_tf.errors import UserError
from muda_tf.estimators import review
from muda_tf.estimators.sample_selection import Suggestion, select_samples
from muda_tf.evaluation.image_statistics import StreamSampler
from muda_tf.evaluation.result import PredictionResult
from muda_tf.evaluation.target_sample import TargetSample, load_target_sample
from muda_tf.inference.inputs import iterate_images
from muda_tf.inference.predictor import Predictor
from muda_tf.inference.scoring import fit_review_thresholds
from muda_tf.serving.pixels import warn_of_unserved_formats
from muda_tf.serving.promotion import PromotionResult
from muda_tf.storage import migrations, schemas
from muda_tf.storage.arguments import AdaptArguments, get_next_round_directory
from muda_tf.storage.files import require_local_paths, write_csv, write_text
from muda_tf.storage.outputs import require_replaceable, write_output
from muda_tf.storage.run_directory import RunDirectory

# Methods import what needs TensorFlow, SciPy or Matplotlib, so that opening a run stays fast.
if TYPE_CHECKING:
    from muda_tf.evaluation.drift import DriftResult
    from muda_tf.networks.fitted_model import FittedModel

_log = logging.getLogger(__name__)
_MAX_SUGGESTIONS = 1000


class Run:
    """A finished run, as `adapt`, `train` and `load` return it.

    Attributes:
        is_chief: False on the other workers of a cluster, which have no files.
        promotion: What `adapt` or `train` exported, and whether it is being served.
    """

    def __init__(
        self, directory: RunDirectory, model: FittedModel | None = None, is_chief: bool = True
    ) -> None:
        self.directory, self.is_chief = RunDirectory(directory.path.absolute()), is_chief
        self.promotion: PromotionResult | None = None
        self._model = model

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self.directory.path

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json, which begins with the `verdict`."""
        return self.directory.metrics

    @property
    def class_names(self) -> list[str]:
        return self.directory.class_names

    @property
    def model(self) -> FittedModel:
        """The served model in Keras, which is loaded on first use."""
        from muda_tf.networks.model_files import load_fitted_model

        self._model = self._model or load_fitted_model(self.directory)
        if self._model.review_thresholds != self.review_thresholds:
            self._model = dataclasses.replace(self._model, review_thresholds=self.review_thresholds)
        return self._model

    @functools.cached_property
    def review_thresholds(self) -> review.ReviewThresholds | None:
        """What `calibrate` stored for the current model, or None."""
        return review.load_review_thresholds(self.directory)

    @property
    def exportable_model(self) -> FittedModel:
        """`model`, with any per-image OOD references replaced by one for each class."""
        detector = self.model.ood_detector
        if not (detector and migrations.has_per_image_references(self.metrics)):
            return self.model
        target, is_unknown = detector.reference_embeddings_[:0], np.zeros(0, bool)
        if self.directory.target_file in self.directory.result_files:
            target, is_unknown = self._target_sample.embeddings, self._target_sample.unknown
        detector = detector.aggregate(len(self.class_names), target, is_unknown)
        return dataclasses.replace(self.model, ood_detector=detector)

    @functools.cached_property
    def predictor(self) -> Predictor:
        return create_predictor(self.directory, self.review_thresholds, lambda: self.model)

    @property
    def teacher_predictions(self) -> tuple[list[str], np.ndarray] | None:
        """The paths of the teacher's sample of the target, and its N x K class probabilities."""
        if not self.directory.teacher_file.exists():
            return None
        arrays = self.directory.read_arrays(self.directory.teacher_file)
        return arrays["paths"].tolist(), arrays["ensemble/probabilities"]

    def predict(self, images: Any, embeddings: bool = True) -> PredictionResult:
        """Return a row for each image, in input order.

        Args:
            images: Files, directories, lists, encoded bytes, file objects, arrays, PIL images, a
                DataFrame, a `tf.data.Dataset`, or a list of any of those.
            embeddings: Whether to keep each image's embedding, of a few kilobytes.

        Raises:
            UserError: If `images` has another form. An unreadable file only gets an error row.
        """
        return self.predictor.predict(images, embeddings)

    def predict_in_parts(self, images: Any) -> Iterator[PredictionResult]:
        """Yield consecutive parts of `predict`'s result, in constant memory."""
        return self.predictor.predict_in_parts(images)

    def evaluate(self, labelled: Any) -> dict[str, Any]:
        """Return every metric on labelled files or Python objects, without training images.

        Raises:
            UserError: If no labelled image is readable, of a known class and not trained on.
        """
        self._warn_if_training_images_unknown()
        return self.predictor.evaluate(labelled)

    def calibrate(
        self,
        labelled: Any,
        min_recall: Mapping[str, float] | None = None,
        min_accuracy: float | None = None,
    ) -> dict[str, Any]:
        """Store thresholds, after which `predict` and new exports give `review`.

        Each requirement holds with 95% confidence. Earlier thresholds are replaced.

        Args:
            labelled: A random sample of the images to be predicted, as `evaluate` takes it.
            min_recall: By class name, the fraction of its images to label correctly or to review.
            min_accuracy: The accuracy of the predictions that are not reviewed.

        Returns:
            The requirements, `class_thresholds`, `min_confidence`, the `review` counts on this
            sample, and what was left out of it: `trained_on`, `duplicates` and `skipped`.

        Raises:
            UserError: If the labels cannot certify a requirement. It says how many are needed.
        """
        min_recall = min_recall or {}
        review.validate_requirements(self.class_names, min_recall, min_accuracy)
        self._warn_if_training_images_unknown()
        thresholds, description = fit_review_thresholds(
            self.predictor.predict_labelled(labelled), min_recall, min_accuracy
        )
        review.save_review_thresholds(thresholds, self.directory)
        self.review_thresholds = thresholds
        del self.predictor
        return schemas.REVIEW_THRESHOLDS.dump(thresholds) | description

    def suggest(
        self,
        count: int = 30,
        output: str | Path | None = None,
        labels: str | Path | Sequence[str | Path] = (),
        class_name: str | None = None,
    ) -> list[Suggestion]:
        """Return the target images that are most worth labelling, for `adapt`'s `labels`.

        Args:
            count: How many. If the model is probably accurate, half are drawn at random to
                measure it.
            output: A CSV file to fill in. A page for labelling goes beside it, as .html.
            labels: Labels that this run has not seen, whose images are not to be repeated.
            class_name: A class to search for.

        Raises:
            UserError: If `count` or `class_name` is invalid, or no image is left to label.
        """
        if not 1 <= count <= _MAX_SUGGESTIONS:
            raise UserError(f"The count must be from 1 to {_MAX_SUGGESTIONS}, not {count}.")
        sample = self._target_sample
        if not all(sample.paths):
            raise UserError(f"The target of {self.path} is not image files, so none can be named.")
        is_done = np.isin(sample.pixel_hashes, self._hash_labelled_images(labels))
        is_gone = ~np.array(list(map(os.path.exists, sample.paths)))
        sample = dataclasses.replace(sample, is_labelled=sample.is_labelled | is_done | is_gone)
        class_name = class_name and match_class(class_name, self.class_names)
        if class_name and class_name not in self.class_names:
            raise UserError(f"{class_name!r} is not a class. They begin {self.class_names[:10]}.")
        class_index = self.class_names.index(class_name) if class_name else None
        accuracy = self.metrics["verdict"]["accuracy"]
        suggestions = select_samples(sample, self.class_names, count, accuracy, class_index)
        if not suggestions:
            raise UserError(f"Every target image is labelled or gone, such as {sample.paths[0]}.")
        if len(suggestions) < count:
            _log.warning("Only %d target images are left to label.", len(suggestions))
        if output:
            self._write_suggestions(suggestions, Path(output).expanduser())
        return suggestions

    def next_round(self, *labels: str | Path) -> str:
        """Return the command that also trains on `labels`, or scores a paper's task on them."""
        if self.directory.manifest["request"]:
            return AdaptArguments.read(self.directory).format_next_command(
                self.directory, list(map(Path, labels))
            )
        if self.directory.manifest["settings"]["Recipe.task"] != "@folders":
            return shlex.join(["muda", "evaluate", str(self.path), str(labels[-1])])
        files = [*self._label_files, *(str(Path(file).resolve()) for file in labels)]
        config = ["--config", str(self.directory.config_file), "--gin", f"folders.labels={files}"]
        return shlex.join(
            [
                "muda",
                "train",
                *config,
                "--output_dir",
                str(get_next_round_directory(self.directory)),
            ]
        )

    def drift(self, images: Any) -> DriftResult:
        """Return the tests of whether `images` have the distribution of the run's target.

        Args:
            images: Any input of `predict`.

        Raises:
            UserError: If fewer than 10 images are readable.
        """
        from muda_tf.evaluation.drift import detect_drift

        target, stored = self._target_sample, self.directory.manifest["framing"]
        if target.image_statistics is None:
            return detect_drift(target, self.predictor.predict(images, embeddings=True))
        sampler = StreamSampler(schemas.FRAMING.load(Framing, stored))
        result = self.predictor.predict(sampler.observe(iterate_images(images)), embeddings=True)
        return detect_drift(target, result, sampler.measure())

    def export(
        self,
        export_dir: str | Path | None = None,
        format: str | None = None,
        output: str | Path | None = None,
    ) -> Path:
        """Write the model for a runtime, and return the file or version directory.

        Args:
            export_dir: Where the next SavedModel version goes. By default, RUN/export.
            format: "savedmodel", "onnx", "litert" or "litert_int8". By default, by `output`.
            output: The ONNX or LiteRT file. By default, RUN/model.onnx or RUN/model.tflite.

        Raises:
            UserError: If `format` is invalid, or the destination cannot be written.
        """
        from muda_tf.serving.export import export_saved_model
        from muda_tf.serving.runtimes import SUFFIXES, export_file

        require_local_paths(export_dir=export_dir, output=output)
        by_suffix = {suffix: name for name, suffix in SUFFIXES.items()}
        format = format or by_suffix.get(Path(output or "").suffix.lower(), "savedmodel")
        if format in SUFFIXES:
            default = Path(export_dir or self.path) / f"model{SUFFIXES[format]}"
            return export_file(self.exportable_model, format, Path(output or default).expanduser())
        if format != "savedmodel":
            raise UserError(
                f"The format must be savedmodel, {', '.join(SUFFIXES)}, not {format!r}."
            )
        base_path = Path(output or export_dir or self.directory.export_directory).expanduser()
        version = export_saved_model(self.exportable_model, base_path, origin=self.directory)
        if self.directory.target_file.exists():
            warn_of_unserved_formats(self._target_sample.paths.tolist(), version)
        return version

    def report(self) -> Path:
        """Write report.html and return its path, or raise `UserError` if a file is corrupt."""
        from muda_tf.report import write_report  # Matplotlib is slow to import.

        return write_report(self.directory, self._model)

    def _warn_if_training_images_unknown(self) -> None:
        if self.directory.references_file not in self.directory.result_files:
            _log.warning("This run has no record of its training images, so any here are scored.")

    @functools.cached_property
    def _target_sample(self) -> TargetSample:
        directory = self.directory
        if stored := load_target_sample(directory):
            return stored
        result = self.predictor.predict(AdaptArguments.read(directory).target, embeddings=True)
        hashes = np.array([ids[0] if ids else "" for ids in result.content_ids])
        outputs = result.embeddings, result.probabilities, result.novelty, result.unknown
        sample = TargetSample(np.array(result.paths), hashes, np.zeros(len(result), bool), *outputs)
        return sample.select(result.readable).limit_size()

    @property
    def _label_files(self) -> list[str]:
        if self.directory.manifest["request"]:
            request = AdaptArguments.read(self.directory)
            return [*request.previous_labels, *request.labels]
        from muda_tf.config.gin_adapter import load_config

        settings = load_config(self.directory.config_file).settings
        return list(ast.literal_eval(settings.get("folders.labels", "[]")))

    def _hash_labelled_images(self, labels: str | Path | Sequence[str | Path]) -> list[str]:
        """Return both the pixel hashes and the content ids, since a sample may hold either."""
        files, loader = [labels] if isinstance(labels, str | Path) else labels, ImageLoader(False)
        paths = [row.path for file in files for row in find_annotations(file, self.class_names)]
        framing = self.directory.manifest["framing"]
        loader.validate(paths, framing and schemas.FRAMING.load(Framing, framing).min_decode_size)
        content_ids = (name for path in paths for name in loader.get_content_ids(path))
        return [*loader.pixel_hashes.values(), *content_ids]

    def _write_suggestions(self, suggestions: list[Suggestion], output: Path) -> None:
        from muda_tf.labelling.page import render_labelling_page

        require_local_paths(output=output)
        page = output.with_suffix(".html")
        if page == output:
            raise UserError(f"--output names the CSV file, such as {output.with_suffix('.csv')}.")
        if output.resolve() in [Path(file).resolve() for file in self._label_files]:
            other = output.with_stem(f"{output.stem}-{len(self._label_files) + 1}")
            raise UserError(
                f"{output} is where this run's labels are, and the next round needs them too. "
                f"Choose another name, such as {other}."
            )
        require_replaceable(page, "suggest")
        with write_output(output, "suggest") as table, write_output(page, "suggest") as html:
            rows = ([row.path, "", row.guess, row.purpose] for row in suggestions)
            write_csv(table, ["path", "label", "guess", "purpose"], rows)
            write_text(html, render_labelling_page(suggestions, self.directory, output))
