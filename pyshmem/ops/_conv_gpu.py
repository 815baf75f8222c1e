"""One PE's convolution on the GPU: by cuDNN if it is installed and can, else by our own kernels."""

from pyshmem.ops import _conv_kernels, _cudnn, _cudnn_conv
from pyshmem.ops._conv_plan import Window
from pyshmem.ops._local import Array
from pyshmem.ops._windows_gpu import both_channels_last


def convolve(
    y: Array, x: Array, weight: Array, bias: Array | None, windows: tuple[Window, ...], tf32: bool = False
) -> None:
    """Fill ``y``. ``x`` counts as zero outside its bounds."""
    channels_last = both_channels_last(y, x)
    if not (_cudnn.library() and _cudnn_conv.convolve(y, x, weight, bias, windows, tf32, channels_last)):
        _conv_kernels.convolve(y, x, weight, bias, windows, channels_last)
