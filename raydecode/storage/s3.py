"""One attempt at one byte range on S3."""

from __future__ import annotations

from typing import Any

from botocore import exceptions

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


async def get(store: Any, path: str, reader: BodyReader, start: int, stop: int) -> Reply:
    bucket, key, version_id = store.split_path(path)
    client, span = await _client(store, bucket), f"bytes={start}-{stop - 1}"
    request = {"Bucket": bucket, "Key": key} | ({"VersionId": version_id} if version_id else {})
    request = _read_options(store, client) | request
    try:
        try:
            found = await client.get_object(Range=span, **request)
        except exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] != 416:
                raise
            head = await client.head_object(**request)
            return Reply(head["ContentLength"], "")
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise _no_credentials(path) from None
    except exceptions.ParamValidationError:
        raise VideoError("not_found", "this is not the name of an S3 object") from None
    except exceptions.ClientError as error:
        raise _translate(error, path) from None
    async with found["Body"]:
        headers = found["ResponseMetadata"]["HTTPHeaders"]
        return await reader.read(headers, found["Body"].iter_chunks(CHUNK_BYTES), start)


async def _client(store: Any, bucket: str) -> Any:
    try:
        await store.set_session()
    except exceptions.PartialCredentialsError:
        raise _no_credentials(bucket) from None
    except exceptions.ProfileNotFound as error:
        raise StorageError(f"s3://{bucket}: {error}") from None
    except (TypeError, ValueError) as error:
        raise OptionError(f"storage_options don't suit S3: {error}") from None
    return await store.get_s3(bucket)


def _read_options(store: Any, client: Any) -> dict[str, Any]:
    """Those of the user's options that apply to a read, such as who pays or an encryption key."""
    options = dict(store.storage_options.get("s3_additional_kwargs") or {})
    if store.storage_options.get("requester_pays"):
        options["RequestPayer"] = "requester"
    accepted = client.meta.service_model.operation_model("GetObject").input_shape.members
    return {key: value for key, value in options.items() if key in accepted and value is not None}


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
