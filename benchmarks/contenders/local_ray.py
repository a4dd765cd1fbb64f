"""Start a peer's own Ray, without the parts that it has no use for."""

import ray


def start_ray(cores: int) -> None:
    ray.init(address="local", num_cpus=cores, include_dashboard=False, log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
