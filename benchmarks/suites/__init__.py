"""A suite is a module whose ``cases(settings)`` makes cases. List a new one here."""

from benchmarks.suites import (
    budget,
    clips,
    cropped_clips,
    dataset_making,
    decode_less,
    lerobot,
    manifests,
    model_input,
    one_core,
    scale,
    scattered,
    short_videos,
    split_video,
    whole_job,
)

SUITES = tuple(
    suite.cases
    for suite in (
        one_core,
        decode_less,
        cropped_clips,
        whole_job,
        scattered,
        short_videos,
        split_video,
        scale,
        budget,
        manifests,
        clips,
        lerobot,
        model_input,
        dataset_making,
    )
)
