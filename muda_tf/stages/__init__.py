"""The stages of a job, in the order that `muda_tf.pipeline` runs them."""
