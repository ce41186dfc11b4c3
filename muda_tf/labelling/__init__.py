"""The labelling page that `muda suggest` writes. It needs neither TensorFlow nor Matplotlib."""
