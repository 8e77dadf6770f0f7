"""A request's place in the one order that governs every queue, in all three services."""

from dataclasses import dataclass

# Priority shifts a request's arrival time, so urgent ones overtake it only for a bounded while.
SECONDS_PER_PRIORITY = 10.0


@dataclass(frozen=True, slots=True)
class Place:
    arrival: float  # When the gateway admitted it, on the clock of the process that holds this.
    priority: int = 0
    # Resources are shared fairly among tenants first, and then among each tenant's calls.
    tenant: str = ""  # Stands for the API key.
    call: str = ""  # The API call, which can be several requests.

    @property
    def order(self) -> float:
        """Lower goes first."""
        return self.arrival + self.priority * SECONDS_PER_PRIORITY
