"""Where later prompts are likely to part from this one.

Recurrent state is kept only there, and sliding windows are kept longest there.
"""

from collections.abc import Sequence, Set
from itertools import groupby, takewhile

import numpy as np
from numpy.typing import NDArray

from tectum.gateway.request import Conversation
from tectum.protocol.plan import MAX_BRANCH_POINTS, OPEN_END


def branch_points(
    token_ids: NDArray[np.int32],
    item_ends: Sequence[int],
    end_of_turn_ids: Set[int],
    *,
    turns_after_user: int,
    answer_may_continue: bool,
) -> tuple[int, ...]:
    """After the first turn, each image or video, the user's last turn and the last of all.

    The first turn is the system prompt, if there is one. When the user speaks again, a template
    drops the thinking from all that the model has said since the user last did.
    """
    turn_ends = (np.flatnonzero(np.isin(token_ids, list(end_of_turn_ids))) + 1).tolist()
    up_to_user = turn_ends[: max(0, len(turn_ends) - turns_after_user)]
    points = {*turn_ends[:1], *up_to_user[-1:], *turn_ends[-1:]}
    if answer_may_continue:
        points.add(OPEN_END)
    points.update(item_ends[len(points) - MAX_BRANCH_POINTS :])  # The latest, if there are many.
    return tuple(sorted(points))


def count_turns_after_user(conversation: Conversation) -> int:
    """The finished turns after the user's last. Tools' results in a row make one turn.

    If a template counts otherwise, a snapshot is merely taken at the end of some other turn.
    """
    finished = conversation.messages
    if conversation.continue_final_message:
        finished = finished[:-1]
    roles = (message.role for message in reversed(finished))
    since_user = takewhile(lambda role: role != "user", roles)
    return sum(1 if role == "tool" else len(list(run)) for role, run in groupby(since_user))
