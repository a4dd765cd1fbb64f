"""The environment in which Ray and the stores' clients talk to nothing but loopback."""

import os
import site
from pathlib import Path


def loopback_environment(home: Path) -> dict[str, str]:
    """This process's environment, made safe. ``home`` becomes the home folder."""
    home.mkdir(parents=True, exist_ok=True)
    # Without this file, Ray asks the clouds' metadata addresses where it runs, even when its
    # usage statistics are off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = {
        name: value
        for name, value in os.environ.items()
        # Without cached bytecode, each of Ray's many processes would compile what it imports.
        if not name.startswith(("AWS_", "AZURE_", "GOOGLE_", "RAY_", "PYTHONDONTWRITEBYTECODE"))
        and not name.lower().endswith("_proxy")
    }
    return inherited | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        # gcsfs would ask a gRPC service about each bucket, and Google's metadata address for keys.
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "NO_GCE_CHECK": "true",
        # Start a new cluster, whatever else runs on this machine.
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # Despite its name, this gives a node the loopback address on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # A head that `ray.init` didn't start would still report that its reports are off.
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    }
