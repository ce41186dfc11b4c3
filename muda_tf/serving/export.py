"""Numbered SavedModel versions for TF Serving."""

from collections.abc import Sequence
from pathlib import Path

import filelock
import keras
import tensorflow as tf

from muda_tf.data.framing import Framing
from muda_tf.errors import UserError, get_first_line
from muda_tf.mc_prediction import are_logits
from muda_tf.networks.fitted_model import FittedModel
from muda_tf.serving.signatures import Servable
from muda_tf.serving.versions import (
    METADATA_DIRECTORY,
    describe_origin,
    find_latest_version,
    read_assigned_class_names,
    write_metadata,
)
from muda_tf.serving.warmup import write_warmup
from muda_tf.storage import schemas
from muda_tf.storage.files import create_temporary_directory, require_local_paths
from muda_tf.storage.run_directory import RunDirectory


def export_model(
    model: keras.Model,
    export_dir: str | Path,
    class_names: Sequence[str] | None = None,
    framing: Framing | None = None,
    *,
    input_shape: Sequence[int] | None = None,
    from_logits: bool | None = None,
) -> Path:
    """Write the next version under `export_dir`, and return its directory.

    The write is atomic. Classes keep their ids from the previous version, and new classes get the
    next ids.

    Args:
        model: From one float tensor to a score for each class.
        export_dir: TF Serving's model base path.
        class_names: In the order of the model's outputs. By default, their numbers.
        framing: For a model over pixels in [0, 255]. Without it, the signature takes `inputs`.
        input_shape: One example's shape, if the model does not know it.
        from_logits: Whether the model gives logits. By default, inferred from its outputs.

    Raises:
        UserError: If `class_names` does not match the outputs, or `export_dir` is not writable.
    """
    require_local_paths(export_dir=export_dir)
    shape = framing.shape if framing else input_shape or _get_input_shape(model)
    outputs = model(tf.zeros([2, *shape]), training=False)
    from_logits = are_logits(outputs) if from_logits is None else from_logits
    output_count = outputs.shape[-1]
    class_names = [
        str(name) for name in (range(output_count) if class_names is None else class_names)
    ]
    if not output_count == len(class_names) == len(set(class_names)):
        raise UserError(
            f"The model has {output_count} outputs and {len(set(class_names))} class names."
        )
    fitted = FittedModel(model, class_names, framing, from_logits=from_logits)
    return export_saved_model(fitted, Path(export_dir), shape)


def export_saved_model(
    model: FittedModel,
    export_dir: Path,
    input_shape: Sequence[int] | None = None,
    origin: RunDirectory | None = None,
    replacing: Path | None = None,
) -> Path:
    """Write the next version under `export_dir`, as `export_model` does, and return its directory.

    Args:
        model: The model to serve.
        export_dir: TF Serving's model base path.
        input_shape: One example's shape. By default, `model.input_shape`.
        origin: The run that trained the model.
        replacing: A damaged version to overwrite, instead of adding a version.

    Raises:
        UserError: If `export_dir` is not writable.
    """
    try:
        with (
            create_temporary_directory(export_dir) as temporary_path,
            filelock.FileLock(export_dir / ".lock"),
        ):
            previous, staged = find_latest_version(export_dir), temporary_path / "model"
            names = list(
                dict.fromkeys([*read_assigned_class_names(export_dir), *model.class_names])
            )
            _write_version(model, names, input_shape or model.input_shape, staged)
            thresholds = model.review_thresholds
            write_metadata(
                staged,
                class_names=names,
                framing=model.framing and schemas.FRAMING.dump(model.framing),
                model_digest=model.digest,
                review_thresholds=thresholds and schemas.REVIEW_THRESHOLDS.dump(thresholds),
                **describe_origin(origin, export_dir),
            )
            if replacing:
                replacing.rename(temporary_path / "damaged")
            next_version = export_dir / str(int(previous.name) + 1 if previous else 1)
            return staged.rename(replacing or next_version)
    except (OSError, tf.errors.OpError) as error:
        cause = getattr(error, "strerror", None) or get_first_line(error)
        raise UserError(
            f"Cannot export to {export_dir}: {cause}. Earlier versions are kept."
        ) from error


def _write_version(
    model: FittedModel, names: list[str], shape: Sequence[int], directory: Path
) -> None:
    servable = Servable(model, names)
    tf.saved_model.save(servable, str(directory), servable.trace_signatures(shape))
    (directory / METADATA_DIRECTORY).mkdir(exist_ok=True)
    write_warmup(
        directory / METADATA_DIRECTORY / "tf_serving_warmup_requests",
        _build_warmup_requests(shape, model.framing),
    )


def _get_input_shape(model: keras.Model) -> Sequence[int]:
    if hasattr(model, "input_shape"):
        return model.input_shape[1:]
    if isinstance(model, keras.Sequential):
        return _get_input_shape(model.layers[0])
    shape = (model.get_build_config() or {}).get("input_shape")
    if not shape:
        raise UserError("The model does not know the shape of its input. Pass input_shape.")
    return shape[1:]


def _build_warmup_requests(
    shape: Sequence[int], framing: Framing | None
) -> dict[str, dict[str, tf.Tensor]]:
    if framing is None:
        return {"serving_default": {"inputs": tf.zeros([1, *shape])}}
    image = tf.zeros(shape, tf.uint8)
    return {
        "serving_default": {
            "image_bytes": tf.stack([tf.io.encode_jpeg(image), tf.io.encode_png(image)])
        },
        "serving_pixels": {"images": image[None]},
    }
