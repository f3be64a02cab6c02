"""Shapes for random products and convolutions, and a convolution in numpy as their reference."""

import numpy as np


def convolved(x, w, strides, dilations, pads):
    rank = len(strides)
    x = np.pad(np.float64(x), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, 2 + rank))
    windows = windows[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    return np.moveaxis(np.tensordot(windows, w, ([1, *range(-rank, 0)], range(1, 2 + rank))), -1, 1)


def random_convolution(choose, channels):
    """The shape of the weights, the attributes, and the input's shapes: first as declared, and then as fed."""
    kernel = choose([[choose([2, 3, 7, 11, 16])], [choose([1, 3, 5]), choose([2, 3, 5])]])
    dilations = [choose([1, 1, 2, 3]) for _ in kernel]
    attributes = {"strides": [choose([1, 1, 1, 2]) for _ in kernel], "dilations": dilations}
    attributes["pads"] = [choose(range(4)) for _ in 2 * kernel]
    least = (np.array(kernel) - 1) * dilations + 1
    fed = [[batch, channels, *(least + more).tolist()] for batch, more in ((2, 13), (1, 0), (0, 1))]
    shapes = choose([[fed[0], fed[0]], [["n", channels, *"hw"[: len(kernel)]], *fed]])
    return (choose([5, 24, 130]), channels, *kernel), attributes, shapes


def random_product(choose, depth):
    """Like `random_convolution`. The weights may have a batch axis."""
    rows = choose([[37, 37], ["m", 0, 1, 5, 50]])
    return (*choose([(), (2,)]), depth, choose([128, 130, 200])), {}, [[2, count, depth] for count in rows]
