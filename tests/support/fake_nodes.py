"""The node provider of `cluster.AutoscalingCluster`, which runs in Ray's autoscaler."""

import secrets

from ray._private import ray_constants
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class Provider(FakeMultiNodeProvider):
    """Gives each node a folder of its own for a job's working directory, as a real node has.

    A node that joins deletes that directory and unpacks it again, under the actors of any node
    that shares it.
    """

    def _create_node_with_resources_and_labels(self, *arguments):
        with self.lock:
            ray_constants.DEFAULT_RUNTIME_ENV_DIR_NAME = f"runtime-{secrets.token_hex(4)}"
            super()._create_node_with_resources_and_labels(*arguments)
