"""Compare Tectum's routing with round robin on a large simulated fleet. Nothing here is timed."""

from tectum.gateway.fleet import routing
from tests.simulation.routing import compare, share_moved_by_one_more_encoder

DECODE_PODS = 200
ENCODERS = 50


def main() -> None:
    print(f"{'':32}{'hit rate':>10}{'busiest / mean':>16}{'peak load':>11}")
    for tier, count, slack in [
        ("decode pods", DECODE_PODS, routing.REQUEST_SLACK),
        ("encoders", ENCODERS, routing.UNIT_SLACK),
    ]:
        for name, result in compare(count, slack, 200).items():
            label = f"{count} {tier}, {name}"
            print(
                f"{label:32}{result.hit_rate:10.1%}{result.busiest_over_mean:16.2f}{result.peak_load:11}"
            )
    moved = share_moved_by_one_more_encoder(ENCODERS, 100_000)
    print(
        f"One more encoder moves {moved:.2%} of the keys; "
        f"1/{ENCODERS + 1} is {1 / (ENCODERS + 1):.2%}."
    )


if __name__ == "__main__":
    main()
