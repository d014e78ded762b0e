"""The keys and values that attention has seen."""

from calm_jax.cache.base import AnyCache, Cache
from calm_jax.cache.branches import Branches
from calm_jax.cache.exact import ExactCache
from calm_jax.cache.formats import EXACT, CacheFormat
from calm_jax.cache.paged import PagedCache

__all__ = ["EXACT", "AnyCache", "Branches", "Cache", "CacheFormat", "ExactCache", "PagedCache"]
