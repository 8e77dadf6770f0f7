"""RMSNorm and LayerNorm, from the float32 residual stream to the model's dtype."""

from torch import Tensor

from tectum.models.loading.loader import Loader
from tectum.models.spec import DecoderSpec


class Norm:
    """RMSNorm, or with `layer_norm` a LayerNorm, which subtracts the mean and has a bias."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        size: int,
        epsilon: float,
        *,
        layer_norm: bool = False,
        offset: float = 0,
        scale: float = 1,
    ) -> None:
        """It multiplies by (offset + weight) * scale."""
        self._backend = loader.backend
        self._weight = loader.tensor(f"{name}.weight", size)
        if offset:
            self._weight += offset
        if scale != 1:
            self._weight *= scale
        self._bias = loader.tensor(f"{name}.bias", size) if layer_norm else None
        self._epsilon = epsilon

    def __call__(self, residual: Tensor) -> Tensor:
        return self._backend.norm(residual, self._weight, self._bias, self._epsilon)

    def add_to(self, residual: Tensor, x: Tensor, scale: float = 1) -> None:
        """residual = (residual + RMSNorm(x)) * scale, in place, for a float32 `x`."""
        self._backend.add_norm(residual, x, self._weight, self._epsilon, scale)

    def per_head(self, x: Tensor) -> None:
        """Normalize each head of each row alone, in place."""
        self._backend.norm_heads(x, self._weight, self._epsilon)

    def per_head_gated(self, x: Tensor, gate: Tensor) -> None:
        """`per_head`, and then times silu(gate)."""
        self._backend.gated_norm_heads(x, gate, self._weight, self._epsilon)


def decoder_norm(loader: Loader, name: str, size: int, spec: DecoderSpec, scale: float = 1) -> Norm:
    return Norm(loader, name, size, spec.norm_epsilon, offset=spec.norm_offset, scale=scale)
