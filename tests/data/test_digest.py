from functools import partial

from prefray.data.digest import code_digest


def scaled(by):
    return lambda c: by * c.h


def shifted(c, by=1):
    return c.h + by


class Weighted:
    def __init__(self, weight):
        self.weight, self.seen = weight, object()

    def __call__(self, c):
        return self.weight * c.h

    def other(self, c):
        return c.h


def functions():
    return [
        *(lambda c: c.h**2, lambda c: c.h**3, lambda c: c.margin**2, lambda c: c.h * 2),
        *(lambda c, by=1: by * c.h, lambda c, by=2: by * c.h, scaled(1), scaled(2.5)),
        *(shifted, partial(shifted, by=2), partial(shifted, by=3), partial(max, 1)),
        *(Weighted, Weighted(1), Weighted(2), Weighted(1).other, Weighted(2).other),
    ]


def test_a_function_counts_by_its_code_and_its_numbers():
    digests = list(map(code_digest, functions()))
    assert len(set(digests)) == len(digests)
    assert digests == list(map(code_digest, functions()))
