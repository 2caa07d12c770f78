import keras
import numpy as np
import pytest

from common import training

pytestmark = pytest.mark.both_backends


def test_adamw_equals_pytorchs_with_groups_and_clipping():
    import torch

    names, start = ["kernel", "bias", "head"], np.array([1.0, -2.0], "float32")
    ours = [keras.Variable(start, name=name) for name in names]
    optimizer = training.AdamW(
        0.01, weight_decay=0.1, global_clipnorm=1.0, fast_variables=ours[2:], fast_factor=10
    )
    theirs = [torch.tensor(start, requires_grad=True) for _ in names]
    # The faster rate speeds up the gradient step alone, not the decay.
    settings = [{"weight_decay": 0.1}, {"weight_decay": 0}, {"lr": 0.1, "weight_decay": 0.01}]
    groups = [{"params": [p], **group} for p, group in zip(theirs, settings, strict=True)]
    reference = torch.optim.AdamW(groups, lr=0.01)
    for gradients in np.random.default_rng(0).normal(size=(4, 3, 2)).astype("float32"):
        optimizer.apply([keras.ops.convert_to_tensor(each) for each in gradients], ours)
        for parameter, gradient in zip(theirs, gradients, strict=True):
            parameter.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        reference.step()
    for variable, parameter in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(variable.numpy(), parameter.detach(), atol=1e-5)
