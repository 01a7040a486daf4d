"""Masking tokens, passwords and keys before they are stored or shown.

A secret is known by the name that it stands under, by its place in a URL, or by its shape. It is
then masked wherever else it appears in the same value. Settings such as `max_tokens`, `eos_token`
and `obs_key` must stay as they are, since masking them would make unlike runs look the same.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import TypeVar, cast
from urllib.parse import quote, unquote

MASK = "***"
Value = TypeVar("Value")
Span = tuple[int, int]


class Risk(IntEnum):
    """What a name says about the value under it."""

    NONE = 0
    IF_RANDOM = 1  # `obs_key`: a secret only if it looks like one.
    IF_TEXT = 2  # `token`, `secret`: a game may have these too, as numbers.
    ALWAYS = 3  # `password`, `api_key`


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


PASSWORDS = re.compile(
    r"(passw(or)?ds?|passphrase|passcode|apikeys?|(secret|access|private)key|clientsecret"
    r"|(auth|access|api|hf)token|credentials?|creds|authorization|bearer)$"
)
LOGINS = _words("db database sql mysql pg redis mongo smtp mail ftp ssh proxy user admin login")
# Before `key` or `token`, these make it a credential.
ISSUERS = LOGINS | _words(
    "api access secret private license licence auth oauth encryption signing master account client "
    "subscription service app bot session refresh security sas wandb comet neptune mlflow hf hub "
    "huggingface openai anthropic gemini google azure aws s3 github gitlab slack telegram kaggle"
)
# Before `token`, these make it a word of a model's vocabulary.
VOCABULARY = _words(
    "eos bos eot eod eol pad padding unk unknown sep cls mask start end stop begin special blank "
    "action obs observation state reward return goal image class first last next per think answer "
    "prefix suffix null empty delimiter newline player agent"
)
PLACEHOLDERS = _words("none null true false ...") | {"", MASK}
MIN_REPEATED, MIN_EMBEDDED = 4, 8  # Shorter secrets would be found in other words by chance.

# Every pattern here is anchored so that it takes linear time on any text.
SHAPES = re.compile(
    r"(?<![\w-])(?:hf_(?=[a-z]*[A-Z\d])[A-Za-z\d]{20,}|gh[pousr]_[A-Za-z\d]{20,}|github_pat_\w{20,}"
    r"|(?:glpat-|xox[abeprs]-|wandb_v1_|pypi-AgE|AIza)[\w-]{20,}|(?:AKIA|ASIA)[A-Z\d]{16}\b"
    r"|sk[-_](?=[\w-]{0,60}[A-Za-z\d]{20})[\w-]+|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,40}-----|\Z)"
    r"|(?:\bBearer (?=[\w.~+/-]{8})(?![a-z]+\b(?![.~+/-]\w))|hooks\.slack\.com/services/"
    r"|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot)(?P<rest>[\w.~+/:=-]+)"
)
URL = re.compile(r"://(?:(?!://)[^\s'\"<>|])+")
NAMED_USER = re.compile(r"(ssh|sftp|rsync|abfss?|wasbs?)$")  # `git@host` holds no secret.
QUERY = re.compile(
    r"[?&;#](?:key|sig|(?:[\w-]{0,20}-)?signature|code|jwt|pass|pwd)=([^&;#]+)", re.I
)
NAME = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]+)"
    r"(?P<sign>(?:\\?['\"])?[ \t]{0,40}(?:=(?!=)|:(?!//)|\|)[ \t]*|[ \t]+(?=[^\s-]))"
)
HINT = re.compile(r"pass|pwd|key|token|secret|cred|auth|bearer|cookie", re.I)
QUOTED = re.compile(r"""b?(\\?['"])((?:(?!\1)(?:\\.|[^\\\n]))*)""")
BRACKETED = re.compile(r"[\[({][^\])}\n]*")
# After a colon, this may be prose, or part of a reference such as `secret:Maze(size=4)`.
WORD = re.compile(r"[A-Za-z_.]+(-v\d+|\(.*)?")
CELL = re.compile(r"((?:[^|\n]*[^|\s])?)")
# It ends at a space, at the next pair, or at the punctuation that closes a repr.
BARE = re.compile(
    r"(?:(?:Bearer|Basic|Token) )?"
    r"((?:(?![&;,][\w.-]{1,60}=|[,;)\]}]{1,20}(?:[\s'\"|]|$))[^\s'\"|])*)"
)


def masked(value: Value, known: Collection[str] = ()) -> Value:
    """JSON data with its secrets masked, at any depth, and the `known` ones too.

    A list is also read as a command line, so a config and its command can be masked as one.
    """
    found = set(known)
    value = cast(Value, _masked(value, Risk.NONE, found))
    if not (repeated := _Repeats(found)).lengths:
        return value
    return cast(Value, _with_texts(value, repeated.masked))


def masked_text(text: str, known: Collection[str] = ()) -> str:
    return masked(text, known)


def masked_command(argv: Sequence[str], known: Collection[str] = ()) -> list[str]:
    return masked(list(argv), known)


def secrets_in(value: object) -> frozenset[str]:
    """What `masked` would hide. Pass it as `known` to mask the same secrets in later texts."""
    found: set[str] = set()
    _masked(value, Risk.NONE, found)
    return frozenset(found)


def is_masked(value: object) -> bool:
    """Whether a secret was taken out of this. The stars in a maze's layout do not count."""
    if isinstance(value, str) and value.strip("'\"") == MASK:
        return True
    probe = "Zq7probe4Xw9probe2Kv8"
    restored = _with_texts(value, lambda text: text.replace(MASK, probe))
    return any(probe in secret for secret in secrets_in(restored))


@lru_cache(maxsize=4096)
def _risk(name: str) -> Risk:
    if not HINT.search(name):
        return Risk.NONE
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    while words and words[-1] in ("id", "value", "str", "string", "header", "base", "b", "v"):
        if words.pop() == "id" and words[-2:] != ["access", "key"]:
            return Risk.NONE
    before, last = ["", "", *words][-2:]
    if words and words[0] in ("num", "n", "max", "min"):
        return Risk.NONE
    if (
        PASSWORDS.search(last)
        or last in ("secrets", "auth")
        or (last in ("pass", "pwd") and before in LOGINS)
    ):
        return Risk.ALWAYS
    if last in ("key", "token", "secret") and before in ISSUERS:
        return Risk.IF_RANDOM if (before, last) == ("master", "key") else Risk.ALWAYS
    if (before, last) in (("api", "keys"), ("api", "tokens"), ("access", "tokens")):
        return Risk.ALWAYS
    if last == "token":
        return Risk.IF_RANDOM if before in VOCABULARY else Risk.IF_TEXT
    if last in ("secret", "cookie", "pwd") or words == ["pass"]:
        return Risk.IF_TEXT
    return Risk.IF_RANDOM if last in ("key", "keys", "tokens", "pass") else Risk.NONE


def _is_secret(text: str, risk: Risk) -> bool:
    if risk is Risk.NONE or text.lower() in PLACEHOLDERS:
        return False
    if risk is Risk.IF_RANDOM:
        return any(map(_looks_random, re.findall(r"[A-Za-z\d]{16,}|[a-f\d-]{36}", text)))
    if risk is Risk.ALWAYS:
        return not re.fullmatch(r"\d{1,3}", text)
    return not re.fullmatch(r"(?!\d{8})[\W\d]+|<[^<>]*>|\[\w*\]|.", text)  # Numbers and symbols.


def _looks_random(text: str) -> bool:
    return len(re.findall(r"\d[A-Za-z]|[A-Za-z]\d", text)) >= 3


def _masked(value: object, risk: Risk, found: set[str]) -> object:
    """`risk` is that of the name which `value` stands under. Adds each secret to `found`."""
    if isinstance(value, str):
        return _masked_string(value, risk, found)
    if isinstance(value, dict):
        # A section named `token` or `secret` may hold ordinary settings too.
        inherited = risk if risk is Risk.ALWAYS else min(risk, Risk.IF_RANDOM)
        names = [_masked_string(k, Risk.NONE, found) if isinstance(k, str) else k for k in value]
        items = (_masked(v, max(inherited, _risk(str(k))), found) for k, v in value.items())
        return _as_dict(names, items)
    if isinstance(value, list | tuple):
        risks = (max(risk, _risk_after(value, index)) for index in range(len(value)))
        parts = [_masked(item, each, found) for item, each in zip(value, risks, strict=True)]
        return tuple(parts) if isinstance(value, tuple) else parts
    if risk is Risk.ALWAYS and type(value) is int and value > 999:  # YAML reads a PIN as a number.
        found.add(str(value))
        return MASK
    return value


def _risk_after(items: Sequence[object], index: int) -> Risk:
    """Of the item after a flag, or of the second in a pair such as an HTTP header."""
    name, item = items[index - 1], items[index]
    if not index or not isinstance(name, str) or not isinstance(item, str) or item.startswith("--"):
        return Risk.NONE
    if not re.fullmatch(r"[\w.-]+", name):
        return Risk.NONE
    risk = _risk(name)
    return risk if name[0] == "-" or (len(items) == 2 and risk is Risk.ALWAYS) else Risk.NONE


def _masked_string(text: str, risk: Risk, found: set[str]) -> str:
    if risk:
        # A Python literal keeps its quotes, so that it can still be read.
        edge = text[:1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else ""
        inner = text[1:-1] if edge else text
        if _is_secret(inner, risk):
            found.update((inner, re.sub(r"^(Bearer|Basic|Token) ", "", inner)))
            return f"{edge}{MASK}{edge}"
    # One argument of a command: its value runs to the end, spaces and all.
    flag = re.match(r"(--?[\w.-]+=)(?=[^'\"])", text)
    if flag and (own := _risk(flag[1])) > Risk.IF_RANDOM and not re.search(r"\s-|\n", text):
        return flag[1] + _masked_string(text[flag.end() :], own, found)
    spans = [*_shapes(text), *_in_urls(text), *_under_names(text, 0, len(text))]
    spans = [(start, end) for start, end in spans if text[start:end].lower() not in PLACEHOLDERS]
    found.update(text[start:end] for start, end in spans)
    return _without(text, spans)


def _shapes(text: str) -> Iterator[Span]:
    return (match.span("rest" if match["rest"] else 0) for match in SHAPES.finditer(text))


def _in_urls(text: str) -> Iterator[Span]:
    for url in URL.finditer(text):
        start, rest = url.start() + 3, url[0][3:]
        authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
        has_host = re.search(r"@[^@.:]*[.:][^@]*$", authority)
        if not has_host and re.match(r"[\w.-]*:(?!\d*(?:[/?#]|$))", rest):
            authority = rest  # What follows the colon is no port, but a password with a slash.
        login = authority.rpartition("@")[0]
        user, _, password = login.partition(":")
        if password:
            yield start + len(user) + 1, start + len(login)
        alone = not password and not NAMED_USER.search(text[max(0, start - 12) : start - 3])
        if user and (alone or _is_secret(user, Risk.IF_RANDOM)):
            yield start, start + len(user)
        yield from (match.span(1) for match in QUERY.finditer(text, start, url.end()))


def _under_names(text: str, start: int, end: int, depth: int = 3) -> Iterator[Span]:
    """Values as in `name=value`, `"name": "value"`, `--name value` and `|name|value|`."""
    if not depth or not HINT.search(text, start, end):
        return
    while match := NAME.search(text, start, end):
        name, sign, start = match["name"], match["sign"], match.end()
        risk = _risk(name)
        if not risk or (sign.isspace() and name[0] != "-"):
            continue
        if quoted := QUOTED.match(text, start, end):
            first, start = quoted.span(2)
        elif "|" in sign:
            first, start = _matched(CELL, text, start, end).span(1)
        elif risk > Risk.IF_RANDOM and (bracketed := BRACKETED.match(text, start, end)):
            parts = _quoted_parts(text, *bracketed.span())
            yield from (part for part in parts if _is_secret(text[slice(*part)], risk))
            start = bracketed.end()
            continue
        else:
            first, start = _matched(BARE, text, start, end).span(1)
            prose = sign[0] == ":" and risk is Risk.IF_TEXT
            if (prose or sign == ":") and WORD.fullmatch(text, first, start):
                risk = Risk.IF_RANDOM
        if _is_secret(text[first:start], risk):
            yield first, start
        else:
            yield from _under_names(text, first, start, depth - 1)


def _quoted_parts(text: str, start: int, end: int) -> Iterator[Span]:
    while part := QUOTED.search(text, start, end):
        start = part.end() + len(part[1])
        if not text.startswith(":", start):
            yield part.span(2)


def _matched(pattern: re.Pattern[str], text: str, start: int, end: int) -> re.Match[str]:
    """For a pattern that also matches nothing."""
    return cast(re.Match[str], pattern.match(text, start, end))


def _without(text: str, spans: list[Span]) -> str:
    pieces, done = list[str](), 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += text[done:start], MASK
        done = max(done, end)
    return "".join(pieces) + text[done:]


class _Repeats:
    """Finds any of many secrets in one pass, by their first characters."""

    def __init__(self, secrets: Collection[str]):
        forms = (
            (each, unquote(each), quote(each, safe="", errors="replace"), json.dumps(each)[1:-1])
            for each in secrets
            if MASK not in each
        )
        self.secrets = {form for each in forms for form in each if len(form) >= MIN_REPEATED}
        self.lengths: dict[str, set[int]] = {}
        for secret in self.secrets:
            self.lengths.setdefault(secret[:MIN_REPEATED], set()).add(len(secret))

    def masked(self, text: str) -> str:
        spans = [
            (start, start + length)
            for start in range(len(text) - MIN_REPEATED + 1)
            for length in self.lengths.get(text[start : start + MIN_REPEATED], ())
            if text[start : start + length] in self.secrets
            and (length >= MIN_EMBEDDED or _is_whole_word(text, start, start + length))
        ]
        return _without(text, spans)


def _is_whole_word(text: str, start: int, end: int) -> bool:
    return not re.search(r"\w", text[max(0, start - 1) : start] + text[end : end + 1])


def _with_texts(value: object, change: Callable[[str], str]) -> object:
    """Names stay, since a password such as `seed` must not hide which setting is which."""
    if isinstance(value, dict):
        return {name: _with_texts(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        parts = [_with_texts(item, change) for item in value]
        return tuple(parts) if isinstance(value, tuple) else parts
    return change(value) if isinstance(value, str) else value


def _as_dict(names: Sequence[object], items: Iterator[object]) -> dict[object, object]:
    """Names that differed only in their secrets are numbered, so that no item is lost."""
    result: dict[object, object] = {}
    for name, item in zip(names, items, strict=True):
        result[f"{name} ({len(result)})" if name in result else name] = item
    return result
