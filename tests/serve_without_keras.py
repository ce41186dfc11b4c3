"""Run one request with TF Serving's loader: serve_without_keras.py VERSION IMAGE..."""

import json
import sys
from pathlib import Path

import tensorflow as tf

with tf.compat.v1.Session(graph=tf.Graph()) as session:
    graph = tf.compat.v1.saved_model.load(session, ["serve"], sys.argv[1])
    signature = graph.signature_def["serving_default"]
    request = {signature.inputs["image_bytes"].name: [Path(p).read_bytes() for p in sys.argv[2:]]}
    response = session.run({key: info.name for key, info in signature.outputs.items()}, request)

assert "muda_tf" not in sys.modules
print(json.dumps({key: value.tolist() for key, value in response.items()}, default=bytes.decode))
