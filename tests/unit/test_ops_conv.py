"""Conv's attributes, and its arithmetic on the CPU."""

import tracemalloc

import numpy as np
import pytest

from pyshmem.ops._conv import cpu as conv_cpu
from pyshmem.ops._window.geometry import check_shapes, resolve_windows
from pyshmem.ops._window.stencil_plan import output_shape
from tests.support import reference
from tests.support.reference import assert_close, normal


def conv(x, weight, bias, group=1, **attributes):
    check_shapes(x.shape, weight.shape, None if bias is None else bias.shape, group)
    windows = resolve_windows(x.shape[2:], weight.shape[2:], **attributes)
    y = np.full(output_shape(x.shape, len(weight), windows), np.nan, x.dtype)
    conv_cpu.convolve(y, x, weight, bias, windows)
    return y


@pytest.mark.parametrize("seed", range(60))
def test_agrees_with_onnx_runtime(seed):
    rng = np.random.default_rng(seed)
    x, weight, bias, attributes = reference.random_conv(rng)
    if seed % 2:
        x = np.pad(x, [(0, 0)] * 2 + [(0, 3)] * (x.ndim - 2), "reflect")
        del attributes["pads"], attributes["dilations"]  # ONNX Runtime refuses dilation with SAME padding
        attributes["strides"] = np.minimum(attributes["strides"], weight.shape[2:]).tolist()
        attributes["auto_pad"] = str(rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"]))
    y = conv(x, weight, bias, **attributes)
    assert_close(y, reference.onnx_conv(x, weight, bias, **attributes))


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("seed", range(8))
def test_agrees_with_float64_in_small_blocks(seed, dtype, monkeypatch):
    monkeypatch.setattr(conv_cpu, "_SLAB_ELEMENTS", 40 + 70 * seed)
    rng = np.random.default_rng(seed)
    *arrays, attributes = reference.random_conv(rng)
    x, weight, bias = (None if a is None else a.astype(dtype) for a in arrays)
    y = conv(x, weight, bias, **attributes)
    assert_close(y, reference.conv(x, weight, bias, **attributes))


@pytest.mark.parametrize(
    ("width", "taps", "attributes", "pads", "outputs"),
    [
        (22, 3, {"auto_pad": "SAME_UPPER", "dilations": [2]}, (2, 2), 22),
        (6, 3, {"auto_pad": "SAME_UPPER", "strides": [2]}, (0, 1), 3),
        (6, 3, {"auto_pad": "SAME_LOWER", "strides": [2]}, (1, 0), 3),
        (6, 1, {"auto_pad": "SAME_LOWER", "strides": [3]}, (0, 0), 2),
        (6, 3, {"auto_pad": "VALID", "strides": [2]}, (0, 0), 2),
    ],
)
def test_auto_pad(width, taps, attributes, pads, outputs):
    (window,) = resolve_windows((width,), (taps,), **attributes)
    assert ((window.before, window.after), window.outputs(width)) == (pads, outputs)


def test_the_input_is_never_unfolded_whole(monkeypatch):
    monkeypatch.setattr(conv_cpu, "compute_threads", lambda: 2)
    x, weight = normal(0, (1, 8, 384, 384)), normal(1, (1, 8, 5, 5))
    y = np.empty((1, 1, 380, 380), np.float32)
    tracemalloc.start()
    conv_cpu.convolve(y, x, weight, None, resolve_windows((384, 384), (5, 5)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25 * x.nbytes / 10


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({"pads": [1] * 4, "auto_pad": "VALID"}, ValueError, r"pads=\[1, 1, 1, 1\].*'VALID'"),
        ({"auto_pad": "SAME"}, ValueError, "not 'SAME'"),
        ({"pads": [1, 1]}, ValueError, r"pads must be 4 .*\(1, 1\)"),
        ({"pads": [0, 0, -1, 0]}, ValueError, "at least 0.*-1"),
        ({"strides": [1, 0]}, ValueError, r"strides.*\(1, 0\)"),
        ({"strides": 2}, TypeError, "strides.*not 2"),
        ({"dilations": [1.5, 1]}, TypeError, r"dilations.*1\.5"),
        ({"dilations": [1, 4]}, ValueError, "spans 9 on axis 3.*only 8"),
        ({"kernel_shape": [3, 5]}, ValueError, r"\[3, 5\].*\(3, 3\)"),
    ],
)
def test_bad_attributes(attributes, error, message):
    with pytest.raises(error, match=message):
        resolve_windows((8, 8), (3, 3), **attributes)


@pytest.mark.parametrize(
    ("x", "weight", "bias", "group", "message"),
    [
        ((4, 8), (2, 8), None, 1, r"spatial axes.*\(4, 8\)"),
        ((1, 4, 8), (2, 4, 3, 3), None, 1, r"\(2, 4, 3, 3\).*\(1, 4, 8\)"),
        ((1, 4, 8), (3, 2, 3), None, 2, "group=2.*3 filters"),
        ((1, 4, 8), (2, 4, 3), None, 0, "group=0"),
        ((1, 4, 8), (2, 3, 3), None, 1, "4 channels.*takes 3"),
        ((1, 4, 8), (2, 4, 3), (3,), 1, r"\(3,\).*2 filters"),
    ],
)
def test_bad_shapes(x, weight, bias, group, message):
    with pytest.raises(ValueError, match=message):
        check_shapes(x, weight, bias, group)
