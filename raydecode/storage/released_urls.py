"""The forms in which version 0.1 stored URLs, by which its folders are still recognised.

Nothing new is stored in these forms, and they can't change.
"""

import hashlib
import re

_USER_INFO = re.compile(
    r"(https?://)[^/\s?]*@|(?<=://)[^/\s@]*:[^/\s]*@|(?<=://)[^/\s@:?\[]*:(?![0-9]*[/?]|:)[^\s@]*@",
    re.IGNORECASE,
)
_QUERY = re.compile(
    r"(https?://[^?\"\n]*?|://[^\s?'\"]*(?=\?\S*(?:sig|token|key|credential)\w*=))"
    r"\?(?=\S)(?:[^\s'\":]|[:'](?=[^\s,)]))*",
    re.IGNORECASE,
)
_URL = re.compile(r"\s*([a-z]+::)*[A-Za-z][A-Za-z0-9+.-]+://")
_SIGNATURE = re.compile(r"(?i)(x-[a-z]+-signature|signature|sig)=")
_SIGNING = re.compile(
    r"(?i)x-(amz|goog|oss)-|(signature|expires|awsaccesskeyid|googleaccessid|ossaccesskeyid"
    r"|security-token|policy|key-pair-id|hash-algorithm|sig|sv|ss|srt|sr|sp|st|se|si|sip|spr|sdd"
    r"|ses|scid|saoid|suoid|sduoid|skoid|sktid|skdutid|skt|ske|sks|skv)="
)
_KEY_SIGNATURE = re.compile(r"(?i)(x-amz-signature|x-goog-signature|signature|sig)=")
_KEY_SIGNING = re.compile(
    r"(?i)x-amz-|x-goog-|(awsaccesskeyid|expires|googleaccessid|key-pair-id|policy|se|sig|signature"
    r"|ske|skoid|sks|skt|sktid|skv|st)="
)


def in_fingerprint(url: str) -> str:
    if not _URL.match(url):
        return url
    head, mark, query = url.partition("?")
    pairs = query.split("&")
    if any(map(_SIGNATURE.match, pairs)):
        query = "&".join(pair for pair in pairs if not _SIGNING.match(pair))
        mark = mark if query else ""
    return _USER_INFO.sub(r"\1", head + mark + query, count=1)


def in_record(url: str) -> str:
    return _QUERY.sub(r"\1", _USER_INFO.sub(r"\1", url))


def in_plan(url: str) -> str:
    if (bare := in_record(url)) == url or "?" not in url:
        return bare
    return f"{bare}?{hashlib.sha256(in_fingerprint(url).encode()).hexdigest()[:16]}"


def in_key(url: str) -> str:
    """In the key of an index or a proxy."""
    if not url.lower().startswith(("http://", "https://")):
        return url
    head, _, query = url.partition("?")
    pairs = query.split("&")
    if any(map(_KEY_SIGNATURE.match, pairs)):
        pairs = [pair for pair in pairs if not _KEY_SIGNING.match(pair)]
    return f"{head}?{'&'.join(pairs)}"
