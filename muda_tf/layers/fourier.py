"""Convolution through the discrete Fourier transform (DFT), in real matrix products only.

On a small feature map this takes three to nine times fewer multiplications than direct
convolution. `tf.signal` would lose that gain: it has no bfloat16, and its FFT is slow on a CPU.
"""

import functools
import math
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

# Approximately where this is faster than direct convolution, from timings of a dozen shapes. In
# bfloat16, multiplications cost less relative to the transforms' memory traffic.
_IMAGE_SIZES = range(6, 33)
_MIN_WEIGHTS_PER_CHANNEL = {"float32": 150, "bfloat16": 300}
# With p(z) = Re(z t) for each cube root of unity t, the product x w is 4/3 of the sum of
# p(x) p(w) t. That is three real products for a complex one, where the usual rule takes four.
_ROOTS = np.exp(2j * np.pi * np.arange(3) / 3)


@keras.saving.register_keras_serializable("muda_tf")
class FourierConv2D(keras.layers.Conv2D):
    """`Conv2D` with the same weights and arguments, and the same results up to rounding.

    It falls back to `Conv2D` for inference, on a GPU, and for shapes that would not be faster.
    """

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        has_gpu = bool(tf.config.list_logical_devices("GPU"))
        if not training or has_gpu or not self._should_use_dft(inputs.shape):
            return super().call(inputs)
        padding = self.kernel_size[0] // 2 if self.padding == "same" else 0
        outputs = _convolve(inputs, tf.convert_to_tensor(self.kernel), padding)
        return self.activation(outputs + self.bias if self.use_bias else outputs)

    def _should_use_dft(self, shape: tf.TensorShape) -> bool:
        (_, height, width, channels), (rows, columns) = shape, self.kernel_size
        is_dense = self.strides == self.dilation_rate == (1, 1) and self.groups == 1
        is_square = self.data_format == "channels_last" and height == width and rows == columns
        # The transforms' cost grows with the channels, and their saving with the kernel's size.
        min_weights = _MIN_WEIGHTS_PER_CHANNEL.get(self.compute_dtype, math.inf)
        is_faster = math.prod(self.kernel.shape) >= min_weights * (channels + self.filters)
        return is_dense and is_square and rows % 2 == 1 and is_faster and height in _IMAGE_SIZES


class _DFTMatrices(NamedTuple):
    kernel: np.ndarray
    rows_in: np.ndarray
    columns_in: np.ndarray
    columns_out: np.ndarray
    rows_out: np.ndarray


def _convolve(images: tf.Tensor, kernel: tf.Tensor, padding: int) -> tf.Tensor:
    """`tf.nn.conv2d` at stride 1, for square images and kernels, with `padding` on each edge."""
    image_size, (kernel_size, _, channels, filters) = images.shape[1], kernel.shape
    matrices = _build_dft_matrices(image_size, kernel_size, padding)
    dft = _DFTMatrices(*(tf.constant(matrix, images.dtype) for matrix in matrices))
    row_frequency_count, term_count = dft.rows_in.shape[0] // 2, dft.kernel.shape[0]
    output_size = dft.rows_out.shape[0]

    # Height x width x batch x channels, so that each transform acts on a leading axis.
    values = tf.transpose(images, [1, 2, 0, 3])
    values = dft.rows_in @ tf.reshape(values, [image_size, -1])
    values = dft.columns_in @ tf.reshape(values, [row_frequency_count, 2 * image_size, -1])
    # Each frequency has three terms, each one matrix product: batch x channels x filters.
    weights = dft.kernel @ tf.reshape(kernel, [kernel_size**2, -1])
    weights = tf.reshape(weights, [term_count, channels, filters])
    values = tf.reshape(values, [term_count, -1, channels]) @ weights
    values = dft.columns_out @ tf.reshape(
        values, [row_frequency_count, term_count // row_frequency_count, -1]
    )
    values = dft.rows_out @ tf.reshape(values, [2 * row_frequency_count, -1])
    return tf.transpose(tf.reshape(values, [output_size, output_size, -1, filters]), [2, 0, 1, 3])


@functools.cache
def _build_dft_matrices(image_size: int, kernel_size: int, padding: int) -> _DFTMatrices:
    """Return the DFT matrices, with real and imaginary parts in separate rows."""
    period = image_size + padding  # The circular convolution then wraps onto zeros only.
    half_period = (period + 1) // 2  # The other row frequencies are their conjugates.
    inputs, outputs = -np.arange(image_size), np.arange(image_size + 2 * padding - kernel_size + 1)
    taps = np.arange(kernel_size) - padding

    def compute_row_basis(positions: np.ndarray) -> np.ndarray:
        # Offset by half a bin, so that no frequency is its own conjugate.
        frequencies = np.arange(half_period) + 0.5
        return np.exp(1j * np.pi * np.outer(frequencies, positions) / half_period)

    def compute_column_basis(positions: np.ndarray) -> np.ndarray:
        basis = np.exp(2j * np.pi * np.outer(np.arange(period), positions) / period)
        return np.kron(basis, _ROOTS[:, None])

    rows_in, rows_out = compute_row_basis(inputs), compute_row_basis(outputs).T / half_period
    columns_in = compute_column_basis(inputs)
    columns_out = compute_column_basis(outputs).T * 4 / 3 / period
    return _DFTMatrices(
        kernel=np.kron(compute_row_basis(taps), compute_column_basis(taps)).real,
        rows_in=np.stack([rows_in.real, rows_in.imag], axis=1).reshape(2 * half_period, -1),
        columns_in=np.hstack([columns_in.real, -columns_in.imag]),
        columns_out=np.vstack([columns_out.real, columns_out.imag]),
        rows_out=np.stack([rows_out.real, -rows_out.imag], axis=2).reshape(-1, 2 * half_period),
    )
