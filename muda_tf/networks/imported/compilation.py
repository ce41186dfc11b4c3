"""Runs a `CallGraph` for inference in the fastest runtime that supports its operations."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from muda_tf.data.framing import Framing
from muda_tf.inference.accelerators import list_accelerators
from muda_tf.inference.onnx_session import ConcurrentSession, get_call_size
from muda_tf.networks.imported.graph import CallGraph
from muda_tf.onnx_conversion.converter import convert_function

_log = logging.getLogger(__name__)


def compile_graph(
    graph: CallGraph, input_shape: Sequence[int], framing: Framing
) -> Callable[[np.ndarray], np.ndarray]:
    """Return `graph` as a function of float32 batches, valid until one of its weights changes.

    On a CPU, ONNX Runtime runs it if it can be converted, and otherwise TensorFlow does.
    `framing` is that of the images which the inputs derive from.
    """
    spec = tf.TensorSpec([None, *input_shape], name="inputs")
    if not list_accelerators():
        try:
            model = convert_function(lambda x: {"outputs": graph(x)}, spec, graph.layers)
            return ConcurrentSession(model.SerializeToString(), get_call_size(framing)).run
        except Exception as error:  # ONNX Runtime's errors have no common base class.
            _log.debug("TensorFlow runs the model, because ONNX Runtime cannot: %s", error)
    function = tf.function(graph.__call__, input_signature=[spec], autograph=False)
    return lambda inputs: function(inputs).numpy()
