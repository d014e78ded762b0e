"""A CALM model with the logit head, as the second release compressed it."""

import json

import jax
import numpy as np
from helpers import reference

import calm_jax
from calm_jax.core.trees import resident_bytes

RELEASE = reference("release-2") / "models"


def test_a_compressed_model_gives_the_same_losses_and_draws():
    expected = json.loads((RELEASE / "expected.json").read_text())
    tokens, key = np.array(expected["tokens"]), jax.random.key(0)
    model = calm_jax.load(RELEASE / "logit-rtn").model
    assert resident_bytes(model) == expected["resident_bytes"]

    @jax.jit
    def run(model):
        return model.loss(tokens, key), model.predictor.sample(model(tokens)[:, -1], key, 3)

    loss, latents = run(model)
    # The CPU kernel rounds the inputs of a low-bit product to 16 bits.
    np.testing.assert_allclose(loss, expected["loss"], rtol=1e-3)
    np.testing.assert_allclose(latents, expected["latents"], atol=1e-4)
