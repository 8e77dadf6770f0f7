"""Layer norm and RMS norm, from the float32 residual stream to the model's dtype."""

from torch import Tensor

from tectum.models.loading.loader import Loader


class Norm:
    def __init__(
        self, loader: Loader, name: str, size: int, epsilon: float, *, centred: bool = False
    ) -> None:
        self._backend = loader.backend
        self._weight = loader.tensor(f"{name}.weight", size)
        self._bias = loader.tensor(f"{name}.bias", size) if centred else None
        self._epsilon = epsilon

    def __call__(self, residual: Tensor) -> Tensor:
        return self._backend.norm(residual, self._weight, self._bias, self._epsilon)

    def each_head(self, x: Tensor) -> None:
        """Normalize each head of each row alone, in place."""
        self._backend.norm_heads(x, self._weight, self._epsilon)
