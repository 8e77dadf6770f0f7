import numpy as np

from tectum.gateway.prompt.branch_points import branch_points, count_turns_after_user
from tectum.gateway.request import Conversation, Message
from tectum.protocol.plan import MAX_BRANCH_POINTS, OPEN_END

END = 9


def points(token_ids, item_ends=(), turns_after_user=0, answer_may_continue=False):
    ids = np.array(token_ids, np.int32)
    return branch_points(
        ids,
        item_ends,
        {END},
        turns_after_user=turns_after_user,
        answer_may_continue=answer_may_continue,
    )


def test_they_follow_the_first_turn_each_item_and_the_last_turn():
    assert points([1, END, 1, 1, 1, END, 1, END, 1, 1, END, 1], [4, 9]) == (2, 4, 9, 11)
    assert points([1, 1, 1], answer_may_continue=True) == (OPEN_END,)


def test_of_many_items_the_latest_are_kept_and_the_turns_still_are():
    found = points([1, END, *[1] * 200, END, 1], range(10, 110), answer_may_continue=True)
    assert found == (2, *range(97, 110), 203, OPEN_END)
    assert len(found) == MAX_BRANCH_POINTS


def test_one_stays_at_the_users_last_turn_while_the_model_calls_tools():
    roles = [
        "system",
        "user",
        "assistant",
        "user",
        "assistant",
        "tool",
        "tool",
        "assistant",
        "tool",
    ]
    turns = count_turns_after_user(Conversation(tuple(Message(role, ("a",)) for role in roles)))
    assert points([1, END] * 8 + [1], turns_after_user=turns) == (2, 8, 16)
