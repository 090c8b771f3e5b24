"""Networks written out in plain torch, for backends and generated kernels to be compared with."""

import numpy as np
import torch


def reference(network, parameters, inputs):
    named = {t.name: parameters[t.start : t.stop].view(t.shape) for t in network.tensors}
    activations = {"linear": lambda x: x, "tanh": torch.tanh, "relu": torch.relu}

    def dense(part, layers, x):
        for i, layer in enumerate(layers):
            x = x @ named[f"{part}.dense.{i}.weight"] + named.get(f"{part}.dense.{i}.bias", 0)
            x = activations[layer.activation](x)
        return x

    encoded = []
    for n, (encoder, x) in enumerate(zip(network.encoders, inputs, strict=False)):
        x = x * encoder.scale
        for i, conv in enumerate(encoder.convs):
            weight = named[f"encoder.{n}.conv.{i}.weight"].permute(0, 3, 1, 2)
            x = torch.conv2d(x, weight, named[f"encoder.{n}.conv.{i}.bias"], conv.stride).relu()
        encoded.append(dense(f"encoder.{n}", encoder.layers, x.movedim(1, -1).flatten(1)))
    outputs = [
        dense(
            f"head.{n}", h.layers, inputs[-1] if h.action_features else torch.cat(encoded, 1)
        ).flatten(1)
        for n, h in enumerate(network.heads)
    ]
    for n, head in enumerate(network.heads):
        if head.constants:
            constants = named[f"head.{n}.constants"].expand(len(outputs[n]), -1)
            outputs[n] = torch.cat([outputs[n], constants], 1)
    return outputs


def assert_close(ours, theirs):
    theirs = theirs.detach().numpy()
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5 * abs(theirs).max())
