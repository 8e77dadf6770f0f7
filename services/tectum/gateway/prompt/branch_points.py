"""Where later prompts are likely to part from this one. Recurrent state is kept only there."""

from collections.abc import Sequence, Set

import numpy as np
from numpy.typing import NDArray

from tectum.protocol.plan import MAX_BRANCH_POINTS, OPEN_END


def branch_points(
    token_ids: NDArray[np.int32],
    item_ends: Sequence[int],
    end_of_turn_ids: Set[int],
    *,
    answer_may_continue: bool,
) -> tuple[int, ...]:
    """After the first turn, after each image or video, and after the last turn.

    The first turn is the system prompt, if there is one. A template drops the thinking from earlier
    answers, so the next turn shares the last turn but not what follows it.
    """
    turn_ends = (np.flatnonzero(np.isin(token_ids, list(end_of_turn_ids))) + 1).tolist()
    points = {*turn_ends[:1], *turn_ends[-1:]}
    if answer_may_continue:
        points.add(OPEN_END)
    points.update(item_ends[len(points) - MAX_BRANCH_POINTS :])  # The latest, if there are many.
    return tuple(sorted(points))
