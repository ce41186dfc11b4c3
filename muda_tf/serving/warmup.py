"""Warm-up requests, which TF Serving replays before it takes traffic."""

from pathlib import Path

import tensorflow as tf


def write_warmup(path: Path, requests: dict[str, dict[str, tf.Tensor]]) -> None:
    """Write a PredictionLog for each signature's inputs.

    The four nested messages are encoded here because their package, tensorflow-serving-api, pins
    TensorFlow's version.
    """
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, inputs in requests.items():
            # model_spec.signature_name, and then each inputs[name].
            request = _encode_field(1, _encode_field(3, signature.encode()))
            for name, tensor in inputs.items():
                value = tf.make_tensor_proto(tensor.numpy()).SerializeToString()
                entry = _encode_field(1, name.encode()) + _encode_field(2, value)
                request += _encode_field(2, entry)
            writer.write(_encode_field(6, _encode_field(1, request)))  # predict_log.request


def _encode_field(number: int, payload: bytes) -> bytes:
    """A length-delimited protocol buffer field."""
    header, length = [number << 3 | 2], len(payload)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + payload
