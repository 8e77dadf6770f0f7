from tectum.decode.sampling.random_numbers import stream_key, uniforms
from tectum.protocol.digest import digest


def test_they_are_those_of_the_first_release():
    """A stream that fails over between releases, or a seed that a user kept, must go on alike."""
    draws = [(0, 0, 0), (2**64 - 1, 7, 131071), (42, 1, 9)]
    hashes = [digest(*(number.to_bytes(8) for number in draw)) for draw in draws]
    keys = [stream_key(seed, choice) for seed, choice, _ in draws]
    ours = uniforms(keys, [position for *_, position in draws])
    assert ours.tolist() == [(int.from_bytes(bits[:8]) >> 11) / 2**53 for bits in hashes]
