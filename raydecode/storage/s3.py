"""One attempt at one byte range on S3.

botocore spends milliseconds on a request, nearly all on what is the same for the next one. So it
makes a bucket's first request, and later ones copy that request's address, region and headers,
and go out through the same connections. Any unusual answer to a copy is left to botocore.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from botocore import exceptions
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSPreparedRequest, AWSRequest

from raydecode.errors import OptionError, StorageError, VideoError
from raydecode.storage.replies import CHUNK_BYTES, BodyReader, Reply, may_pass, refusal

_BAD_CREDENTIALS = {
    "AccountProblem",
    "AuthorizationHeaderMalformed",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidToken",
    "InvalidTokenId",
    "NotSignedUp",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^,]+/\d{8}/([^/]+)/s3/aws4_request")
_PER_REQUEST = {
    "accept",
    "accept-encoding",
    "amz-sdk-invocation-id",
    "amz-sdk-request",
    "authorization",
    "host",
    "range",
    "x-amz-checksum-mode",
    "x-amz-content-sha256",
    "x-amz-date",
    "x-amz-security-token",
}


@dataclass(frozen=True)
class _Route:
    """How botocore reached a bucket."""

    prefix: str
    headers: dict[str, str]
    region: str | None
    """None if requests are not signed."""


# None marks a bucket whose requests can't be copied.
_routes: dict[tuple[Any, str], _Route | None] = {}


async def get(store: Any, path: str, reader: BodyReader, start: int, stop: int) -> Reply:
    bucket, key, version_id = store.split_path(path)
    client, span = await _client(store, bucket), f"bytes={start}-{stop - 1}"
    route = None if version_id else _routes.get((client, bucket))
    if route and key:
        answer = await client._endpoint.http_session.send(await _copy(client, route, key, span))
        async with answer.raw as raw:
            if raw.status in (200, 206):
                return await reader.read(raw.headers, raw.content.iter_chunked(CHUNK_BYTES), start)
            await raw.read()  # Keeps the connection.
            if raw.status == 404 or may_pass(raw.status):
                raise refusal(raw.status, raw.reason or "")
    request = {"Bucket": bucket, "Key": key} | ({"VersionId": version_id} if version_id else {})
    try:
        try:
            found = await client.get_object(Range=span, **_with_options(store, client, request))
        except exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] != 416:
                raise
            head = await client.head_object(**_with_options(store, client, request))
            return Reply(head["ContentLength"], "")
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise _no_credentials(path) from None
    except exceptions.ParamValidationError:
        raise VideoError("not_found", "this is not the name of an S3 object") from None
    except exceptions.ClientError as error:
        raise _translate(error, path) from None
    async with found["Body"]:
        if route:
            _routes[client, bucket] = None
        elif not version_id:
            _routes.setdefault((client, bucket), _route_of(found["Body"], key))
        headers = found["ResponseMetadata"]["HTTPHeaders"]
        return await reader.read(headers, found["Body"].iter_chunks(CHUNK_BYTES), start)


async def _client(store: Any, bucket: str) -> Any:
    if store._s3 is None:
        try:
            await store.set_session()
        except exceptions.PartialCredentialsError:
            raise _no_credentials(bucket) from None
        except exceptions.ProfileNotFound as error:
            raise StorageError(f"s3://{bucket}: {error}") from None
        except (TypeError, ValueError) as error:
            raise OptionError(f"storage_options don't suit S3: {error}") from None
    return await store.get_s3(bucket)


def _with_options(store: Any, client: Any, request: dict[str, str]) -> Any:
    """Adds those of the user's options, such as who pays, that a read takes."""
    return store._get_s3_method_kwargs(client.get_object, **request)


def _route_of(body: Any, key: str) -> _Route | None:
    sent = getattr(getattr(body, "raw_stream", None), "request_info", None)
    if sent is None or not str(sent.url).endswith(f"/{_escaped(key)}"):
        return None
    scope = _SCOPE.match(sent.headers.get("Authorization", ""))
    if "Authorization" in sent.headers and not scope:
        return None
    headers = {k: v for k, v in sent.headers.items() if k.lower() not in _PER_REQUEST}
    return _Route(str(sent.url).removesuffix(_escaped(key)), headers, scope[1] if scope else None)


async def _copy(client: Any, route: _Route, key: str, span: str) -> Any:
    url, headers = route.prefix + _escaped(key), {**route.headers, "Range": span}
    if route.region:
        request = AWSRequest("GET", url, headers)
        credentials = await client._get_credentials().get_frozen_credentials()
        S3SigV4Auth(credentials, "s3", route.region).add_auth(request)
        headers = dict(request.headers.items())
    return AWSPreparedRequest("GET", url, headers, None, stream_output=True)


def _escaped(key: str) -> str:
    return quote(key, safe="/~")


def _no_credentials(path: str) -> StorageError:
    return StorageError(
        f"s3://{path}: there are no credentials; set AWS_ACCESS_KEY_ID and "
        'AWS_SECRET_ACCESS_KEY, or storage_options={"anon": True} for a public bucket'
    )


def _translate(error: Any, path: str) -> Exception:
    code = error.response.get("Error", {}).get("Code", "")
    # Renewing credentials is a request too, and no video is to blame when it is refused.
    is_ours = error.operation_name in ("GetObject", "HeadObject")
    status = error.response["ResponseMetadata"]["HTTPStatusCode"]
    if code in _BAD_CREDENTIALS or status == 401 or not (is_ours or may_pass(status)):
        return StorageError(f"s3://{path}: the credentials are refused ({code})")
    return refusal(503 if code == "RequestTimeout" else status, code)
