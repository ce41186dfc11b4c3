"""Translates traced TensorFlow functions to ONNX, one operation at a time.

tf2onnx covers more operations, but it freezes the weights into the graph and then copies that graph
in each optimiser pass. Here each weight is read once, and the runtime optimises the graph on load.
"""
