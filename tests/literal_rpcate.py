"""Equations 2 to 14 of the RP-CATE paper, row by row as printed."""

import math

import torch
from torch import sigmoid

from hybridml.kernels.dense import unpack_weights


def get_layer_weights(dense, member):
    """Each layer's (W, b) in the paper's convention, y = xW + b."""
    return [(W[member].T, b[member, :, 0]) for W, b in unpack_weights(dense.packed, dense.layers)]


def recurrent_perceptron(psd, rp, member):
    ((U, b_hl1),), W = get_layer_weights(rp.U, member), rp.W[member]
    (V, b_hl2), (W_hl2, b) = get_layer_weights(rp.mlp, member)
    h, rows = torch.zeros(len(W), dtype=psd.dtype), []
    for psd_i in psd:
        h = sigmoid(psd_i @ U + h @ W + b_hl1)  # Eq. 2
        rows.append(sigmoid(sigmoid(h @ V + b_hl2) @ W_hl2 + b))  # Eq. 3
    return torch.stack(rows)


def pseudo_image_data(y_rp, w):
    m, k = len(y_rp), math.isqrt(w)
    windows = [y_rp[[(i + j) % m for j in range(w)]] for i in range(m)]
    return torch.stack(windows).reshape(m, k, k, -1)  # Eq. 5


def channel_attention(y_rp, attention, member):
    def ffn(dense, x):
        (W1, b1), (W2, b2) = get_layer_weights(dense, member)
        return torch.relu(x @ W1 + b1) @ W2 + b2

    pid = pseudo_image_data(y_rp, attention.w)
    h_max, h_avg = pid.amax((1, 2)), pid.mean((1, 2))  # Eqs. 6 and 7
    h_1, h_2 = ffn(attention.ffn1, h_max), ffn(attention.ffn2, h_avg)  # Eqs. 8 and 9
    return torch.softmax(sigmoid(h_1 + h_2), dim=1)  # Eq. 10


def rpcate(network, member, sorted_rows):
    """(m, n) → (m,), with one member's weights."""
    psd = sorted_rows
    for block in network.blocks:
        y = recurrent_perceptron(psd, block.rp, member) if block.rp else psd
        if block.attention:
            y = y * channel_attention(y, block.attention, member)  # Eq. 12
        for W, b in get_layer_weights(block.ffn3, member):
            y = sigmoid(y @ W + b)  # Eq. 13
        psd = y + sorted_rows
    ((W_l, b_l),) = get_layer_weights(network.prediction, member)
    return (y @ W_l + b_l)[:, 0]  # Eq. 14
