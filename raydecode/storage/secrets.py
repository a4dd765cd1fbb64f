"""The one rule for what in a URL is secret. Whatever is stored or printed goes through it.

| Part of a URL | Becomes |
|---|---|
| A user name and password, a signature, an API key or an access token | Nothing |
| What comes with one, such as its expiry | Nothing |
| Another token or key | Nothing; or its digest, if nothing else says which file is meant |
| A random-looking value of an unknown parameter of a media file; a JWT in the path | Its digest |
| Anything else, such as ``id=7`` or ``versionId=3`` | Itself |

Fingerprints and the keys of indexes and proxies are made of the result, so a change to the rule
needs the old one kept, as the `migrations` modules keep version 0.1's.
"""

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal
from urllib.parse import quote, unquote

_Kind = Literal["signature", "credential", "token", "name", "other"]

# On other stores than the web, a lone name before the @ may be a container.
_USER_INFO = re.compile(
    r"(https?://)[^/\s?]*@|(?<=://)[^/\s@]*:[^/\s]*@"
    r"|(?<=://)[^/\s@:?\[]*:(?![0-9]*[/?]|:)[^\s@]*@",  # A password with a / in it is no port.
    re.IGNORECASE,
)
_JWT = re.compile(r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}")
_SESSION = re.compile(r"(?i);jsessionid=[^/?#;\s]*")
_QUOTED_QUERY = re.compile(r"(?i)%3F(?=[\w.-]+%3D)")
_URL_IN_TEXT = re.compile(
    r"""(?:https?://(?:(?!://)[^?"\n])*?|(?<![^\s'"])[^\s?'"]*?)"""
    r"""(?:\?|%3F|#)(?:[^\s'":]|[:'](?=[^\s,)]))+""",
    re.IGNORECASE,
)

# These match a parameter's name in lower case, with a _ between its words.
_KINDS: dict[_Kind, re.Pattern[str]] = {
    "signature": re.compile(r"(^|_)(sig|hmac)$|signature$"),
    "credential": re.compile(
        r"(^|_)(auth|authorization|bearer|pass|pwd?|hdnts|hdnea|hdntl|otp|sas)$"
        r"|(secret|password|passwd|passphrase|passcode|credentials?)$"
        r"|(api|app|access|account|auth|client|developer|license|private|secret|subscription)_?key"
        r"|(api|access|auth|bearer|id|private|refresh|security|session)_?token$"
    ),
    "name": re.compile(
        r"(?<!session)(?<!sess)(^|_)"
        r"(v|id|uuid|guid|name|path|ref|rev|revision|version|generation|snapshot|url|src)$"
        r"|(file|object|blob|video|media|asset|clip|content|version|s3)_?(id|key|name)?$"
    ),
    "token": re.compile(r"(token|sess(ion)?_?id)$|(^|_)(key|rlkey|resourcekey|jwt)$"),
}
_OF_A_VERSION = re.compile(
    r"(?i)v=[0-9.]{1,4}|[\w-]*(version(_?id)?|rev(ision)?|generation|snapshot)=.*"
)
"""A pair that stays like a name, but doesn't say which file is meant."""
_ALSO_PLAIN_WORDS = re.compile(r"(?i)(\w+[_-])?(key|pass|sess(ion)?[_-]?id)")
_SHORTEST_SECRET = 6
"""Of those, as ``key=cam1`` and ``pass=2`` are no secrets."""
_TOKEN_IF_RANDOM = ("code", "session", "sign", "ticket")
_MOST_NESTED = 4
_EXPIRY = re.compile(r"(?i)(expires?|expiry|expiration|exp)(_?(at|in))?")
_SIGNING = re.compile(
    r"(?i)x-(amz|goog|oss)-.*|policy|key-pair-id|hash-algorithm|keyname"  # S3 v4's kin, and CDNs.
    r"|googleaccessid|sv|ss|srt|sr|sp|st|se|si|sip|spr|sdd|ses|scid|saoid|suoid|sduoid"  # Azure's.
    r"|skoid|sktid|skdutid|skt|ske|sks|skv"
)
_MEDIA = re.compile(
    r"(?i)\.(mp4|m4v|mov|mkv|webm|avi|flv|wmv|mpe?g|m?ts|m2ts|ogv|3gp|mxf|gif|h26[45]|hevc"
    r"|dav|mod|tod|insv|lrv|wtv|vob|asf|m2v|y4m|ivf|mjpe?g|tar|csv|tsv|jsonl?|txt|parquet|arrow|gz)$"
)
_NAMING_PATH = re.compile(
    r"(?i)\.(?!(php|aspx?|ashx|jsp|cgi|do|html?|py|pl)$)\w{2,7}$"  # An extension, but no script's.
    r"|/[0-9]+/?$|/(?=[^/]{16})[^/]*[0-9]|\{"  # A last number, a long ID or a template's field.
)
_RANDOM = re.compile(r"(?=.*[A-Za-z])(?=.*[0-9]|.*[a-z][A-Z])[\w+/=~.,:*-]{16,}")
_WORD = r"(?=[^\W_]{1,12}(?![^\W_]))[A-Z]?[a-z]*+[0-9]*+[a-z]*+"
_READABLE = re.compile(
    rf"(?!\w{{8}}(-\w{{4}}){{3}}-){_WORD}([-_.,:+/]{_WORD}){{2,}}|[0-9-]{{8,10}}T[0-9:.+-]+Z?"
)
"""Three words or more, but no UUID; or a time."""
_DIGEST = re.compile(r"sha256-[0-9a-f]{16}")


def without_secrets(url: str) -> str:
    """A URL or a path as it may be stored or shown. A new password or signature gives the same.

    >>> without_secrets("https://me:pw@host/get?id=7&token=abc")
    'https://host/get?id=7'
    """
    return _without_secrets(url, 0)


def _without_secrets(url: str, depth: int) -> str:
    """``depth`` is the number of URLs in whose queries this one lies."""
    url = _outside_queries(url) if "://" in url else url
    if "?" not in url and (quoted := _QUOTED_QUERY.search(url)):
        plain = url[: quoted.start()] + unquote(url[quoted.start() :])
        return url if (clean := _without_secrets(plain, depth)) == plain else clean
    url, mark, fragment = url.partition("#")
    head, _, query = url.partition("?")
    if query:
        url = head + _cleaned("?", query, head, depth)
    return url + (_cleaned("#", fragment, head, depth) if "=" in fragment else mark + fragment)


def redact(text: str) -> str:
    """A message, with each URL in it `without_secrets`."""
    text = _outside_queries(text) if "://" in text else text
    return _URL_IN_TEXT.sub(lambda url: without_secrets(url[0]), text)


def secrets_in(url: str) -> list[str]:
    """A URL's password, signatures and tokens. A ``key`` is left out, as it may be a mere ID."""
    pairs = (pair.partition("=") for pair in _pairs_in(url.partition("?")[2]))
    found = [
        value
        for name, _, value in pairs
        if name.lower() != "key" and _kind_of_pair(name, value, True) not in ("name", "other")
    ]
    if user := _USER_INFO.search(url):
        found.append(user[0].rpartition("://")[2][:-1].split(":", 1)[-1])
    return [unquote(value) for value in found]


def _outside_queries(text: str) -> str:
    text = _SESSION.sub("", _USER_INFO.sub(r"\1", text))
    return _JWT.sub(lambda token: _digest(token[0]), text)


def _cleaned(mark: str, query: str, head: str, depth: int) -> str:
    """What is left of a query, after its ``mark``. ``head`` is the URL before it."""
    # Elsewhere a ? may be part of a file's name.
    is_web = head[:8].lower().startswith(("http://", "https://"))
    pairs = [pair.partition("=") for pair in _pairs_in(query)]
    kinds = [_kind_of_pair(name, value, is_web) for name, _, value in pairs]
    path = head.split("://", 1)[1].partition("/")[2] if "://" in head else head
    names = ("".join(pair) for pair, kind in zip(pairs, kinds, strict=True) if kind == "name")
    is_named = _NAMING_PATH.search(f"/{path}") or not all(map(_OF_A_VERSION.fullmatch, names))
    kept = []
    for (name, equals, value), kind in zip(pairs, kinds, strict=True):
        if kind in ("signature", "credential") or (kind == "token" and is_named):
            continue
        if _comes_with_a_secret(name, kinds):
            continue
        if not equals:
            name, value = "", name
        is_suspect = kind == "other" and is_web and _MEDIA.search(path) and _looks_random(value)
        if kind == "token" or is_suspect or depth >= _MOST_NESTED:
            value = _digest(value)
        elif (inner := unquote(value)) != (clean := _without_secrets(inner, depth + 1)):
            value = clean if inner == value else quote(clean, safe="")
        kept.append(name + equals + value)
    return mark + "&".join(kept) if kept else ""


def _pairs_in(query: str) -> list[str]:
    """Some servers also set parameters apart with a semicolon, which counts before a secret."""

    def separated(match: re.Match[str]) -> str:
        return match[0] if _kind(match[1]) in ("name", "other") else f"&{match[1]}="

    return re.sub(r";([\w-]+)=", separated, query).split("&")


def _kind_of_pair(name: str, value: str, is_web: bool) -> _Kind:
    kind = _kind(name) if value else "other"
    if (kind in ("token", "other") or not is_web) and _MEDIA.search(value):
        return "name"
    if kind == "other":
        return "token" if name.lower() in _TOKEN_IF_RANDOM and _looks_random(value) else kind
    is_plain = len(value) < _SHORTEST_SECRET and (kind == "token" or name == "pass")
    return "other" if is_plain and _ALSO_PLAIN_WORDS.fullmatch(name) else kind


@lru_cache(1024)
def _kind(name: str) -> _Kind:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", unquote(name)).strip("_").lower()
    return next((kind for kind, names in _KINDS.items() if names.search(words)), "other")


def _comes_with_a_secret(name: str, kinds: Sequence[_Kind]) -> bool:
    if _EXPIRY.fullmatch(name):
        return not {"signature", "credential", "token"}.isdisjoint(kinds)
    return "signature" in kinds and bool(_SIGNING.fullmatch(name))


def _looks_random(value: str) -> bool:
    return bool(_RANDOM.fullmatch(text := unquote(value))) and not _READABLE.fullmatch(text)


def _digest(value: str) -> str:
    if _DIGEST.fullmatch(value):
        return value
    return "sha256-" + hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()[:16]
