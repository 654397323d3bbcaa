"""Take secrets out of whatever leaves the process: errors, the terminal, files and trackers.

A secret is the login or the query of a URL, a value in `judge.options` whose name says that it is
one, or anything in the form of a well-known key.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

MASK = "REDACTED"
SHORTEST = 6
"""A shorter secret is not looked for in free text, where it would match ordinary words."""

# A login ends at its last @. A password may hold a slash, which a port or a path tells apart.
LOGIN = re.compile(r"(?<=://)(?:[^\s/:\[]*:(?!\d+/)\S*|[^\s/]+)(?=@)")
# In s3://bucket/part-?.jsonl the question mark is a pattern's, and no query follows.
QUERY = re.compile(r"""(https?://[^\s?]*\?|://[^\s?]*\?(?=[^\s/]*=))(\S*[^\s:;,.)'">])""", re.I)
KEY = re.compile(
    r"\b(sk-(?=[\w-]*[A-Z])[\w-]{20,}|(sk-|hf_|gh[pousr]_)[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16}"
    r"|(github_pat_|AIza)[\w-]{30,}|Bearer [\w.+/=-]{16,})"
)
LIKE_A_KEY = re.compile(r"(sk-|gh[pousr]_|Bearer )\S+|hf_[A-Za-z0-9]{12,}")
"""For a whole value in a judge's options. Elsewhere it would also match paths."""
ASSIGNMENT = re.compile(
    r"""((?:api[_-]?key|password|secret|(?:access|auth|api|hf)[_-]?token)["']?[:=] ?["']?)"""
    r"""[^\s,;'"\]}]+""",
    re.I,
)
SECRET_NAME = re.compile(
    r"(key|token|secret|(?<![a-z])(pass|pwd|pat|auth)|passw(or)?d|passphrase|authorization|bearer"
    r"|cookie|signature|credential)([_-]?(id|value|\d+))?$|(keys|secrets|passwords|credentials)$"
    r"|(access|api|auth)[_-]?tokens$",
    re.I,
)
PLAIN_NAME = re.compile(
    r"(answer|column|label|prompt|reply|row|score|sort|text)_keys?$"
    r"|(?<![a-z])(bos|end|eos|max|min|no|pad|per|sep|start|stop|think|unk|yes)_token(_id)?$",
    re.I,
)

known: set[str] = set()
"""The secrets in the judges' options so far, which a judge's own errors may quote anywhere."""


def redact(text: str, secrets: Iterable[str] = known) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST and secret not in MASK:
            text = text.replace(secret, MASK)
    text = KEY.sub(MASK, LOGIN.sub(MASK, text))
    return ASSIGNMENT.sub(rf"\1{MASK}", QUERY.sub(rf"\1{MASK}", text))


def redact_tree(tree: Any) -> Any:
    """A copy of nested settings or results. A `preview` of the data stays as the model reads it.

    The copy depends on the tree alone, so that it can be compared with one from another process.
    """
    if isinstance(tree, list | tuple):
        return list(map(redact_tree, tree))
    if not isinstance(tree, dict):
        return redact(tree, ()) if isinstance(tree, str) else tree
    copy = {name: item if name == "preview" else redact_tree(item) for name, item in tree.items()}
    if "options" in tree:
        copy["options"] = redact_options(tree["options"], set(secrets_in(tree["options"])))
    return copy


def redact_options(tree: Any, secrets: set[str], named: bool = False) -> Any:
    if isinstance(tree, dict):
        return {
            name: redact_options(item, secrets, named or names_a_secret(name))
            for name, item in tree.items()
        }
    if isinstance(tree, list | tuple):
        return [redact_options(item, secrets, named) for item in tree]
    if is_secret(tree, named):
        return MASK
    return redact(tree, secrets) if isinstance(tree, str) else tree


def is_secret(value: object, named: bool) -> bool:
    """`named` says that the value is under a secret's name."""
    return type(value) in (str, int) and (named or bool(LIKE_A_KEY.fullmatch(str(value))))


def names_a_secret(name: object) -> bool:
    return bool(SECRET_NAME.search(str(name))) and not PLAIN_NAME.search(str(name))


def remember(options: dict[str, Any]) -> None:
    known.update(secrets_in(options))


def secrets_in(tree: Any, named: bool = False) -> Iterator[str]:
    if isinstance(tree, dict):
        for name, item in tree.items():
            yield from secrets_in(item, named or names_a_secret(name))
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from secrets_in(item, named)
    elif is_secret(tree, named):
        yield from (str(tree), str(tree).removeprefix("Bearer "))
    elif isinstance(tree, str):
        for login in LOGIN.findall(tree):
            yield unquote(login.split(":", 1)[-1])
        for _, query in QUERY.findall(tree):
            fields = (field.partition("=") for field in query.split("&"))
            yield from (unquote(value) for name, _, value in fields if names_a_secret(name))
