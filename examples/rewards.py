"""Judges for online training. Name one in a config as `path: examples/rewards.py:mentions`."""


def mentions(prompts, replies, words=("please",)):
    """Pointwise: a number for each reply. Here, how often it uses some words."""
    return [sum(word in words for word in reply.lower().split()) for reply in replies]


def brevity(prompts, replies, words=20):
    """How near a reply comes to a length."""
    return [-abs(len(reply.split()) - words) for reply in replies]


def has_answer(prompts, replies, rows):
    """A parameter named `rows` gets the input's rows, and so their other columns."""
    return [str(row["answer"]) in reply for reply, row in zip(replies, rows, strict=True)]


def shorter(prompts, first, second):
    """Pairwise: the chance that the first reply is the better, and 0.5 for a tie."""
    return [
        0.5 if len(a) == len(b) else len(a) < len(b) for a, b in zip(first, second, strict=True)
    ]
