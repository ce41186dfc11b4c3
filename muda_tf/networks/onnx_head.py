"""Writes head.onnx, which `inference.onnx_model` reads."""

import logging

import onnx
import tensorflow as tf

from muda_tf.evaluation.result import OUTPUT_NAMES
from muda_tf.inference.onnx_model import HeadMetadata
from muda_tf.inference.onnx_session import create_session
from muda_tf.mc_prediction import use_constant_masks
from muda_tf.networks.fitted_model import FittedModel, Outputs
from muda_tf.onnx_conversion.converter import convert_function
from muda_tf.storage import schemas
from muda_tf.storage.files import write_atomically
from muda_tf.storage.run_directory import RunDirectory

_log = logging.getLogger(__name__)


def save_onnx_head(model: FittedModel, run: RunDirectory) -> None:
    """Write the part of `model` after its frozen encoder, if it has one and that part converts."""
    if not model.encoder:
        return

    def run_head(inputs: tf.Tensor) -> Outputs:
        outputs = model.run_head_in_graph(inputs)
        return {name: outputs[name] for name in (*OUTPUT_NAMES, "embedding")}

    spec = tf.TensorSpec([None, model.encoder.feature_dimension], name="inputs")
    metadata = HeadMetadata(model.digest, model.encoder.cache_name)
    try:
        with use_constant_masks(model.head):
            converted = convert_function(run_head, spec, [model.head])
        onnx.helper.set_model_props(converted, schemas.HEAD_METADATA.dump(metadata))
        create_session(content := converted.SerializeToString())
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        _log.debug("Keras will run the head, because ONNX Runtime cannot: %s", error)
        return
    with write_atomically(run.head_file) as temporary_path:
        temporary_path.write_bytes(content)
