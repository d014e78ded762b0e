"""The config of a backbone, and the table of backbones."""

import dataclasses

from flax import nnx

from calm_jax._util.registry import Registry
from calm_jax.layers.backbone import Backbone, BaseBackbone
from calm_jax.layers.shape import BackboneShape

BACKBONES = Registry("calm_jax.backbones")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackboneConfig(BackboneShape):
    """The shape of a backbone. The defaults are CALM-M's.

    For a backbone of your own, subclass it with a `kind` and a `build`; see `BaseBackbone`.
    """

    def __init_subclass__(cls) -> None:
        BACKBONES.add(cls)

    def build(self, *, rngs: nnx.Rngs) -> BaseBackbone:
        return Backbone(self, rngs=rngs)
