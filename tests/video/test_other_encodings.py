"""Encoder settings and containers beyond the awkward videos, each of which can trip seeking."""

import pytest

from tests.support.awkward import (
    AV1,
    H264,
    H264_OPEN,
    HEVC,
    MPEG2,
    SIZE,
    YUV,
    concat,
    edit,
    encode,
    first_half,
    remux,
    second_half,
)
from tests.video.engine import BACKENDS, assert_right_in_any_order, make

SVT = f"-c:v libsvtav1 {YUV} -preset 10"


def short(options):
    return encode(options, count=50)


def add_stream_in_mid_file(data):
    """Append a transport packet that starts a sound payload under a PID that no table lists."""
    packet = b"\x47\x41\x23\x10" + b"\0\0\1\xc0\0\xb2\x80\0\0"
    return data + packet.ljust(188, b"\xaa")


SEEKING = {
    "baseline_with_order_from_frame_numbers.mp4": [short(f"{H264} -profile:v baseline")],
    "sixteen_b_frames.mkv": [short(f"{H264} -bf 16 -refs 16 -g 40")],
    "temporal_direct_and_slices.mp4": [short(f"{H264} -direct-pred temporal -slices 3")],
    "interlaced.mp4": [short(f"{H264} -flags +ildct+ilme")],
    "open_gop_of_seven.mp4": [short(f"{H264_OPEN} -g 7")],
    "open_gop_at_the_very_end.mp4": [short(f"{H264_OPEN} -g 23")],
    "open_gop_with_strict_pyramid.ts": [short(f"{H264_OPEN} -b-pyramid strict")],
    "negative_composition_offsets.mp4": [short(f"{H264} -movflags negative_cts_offsets")],
    "no_b_frames.avi": [short(f"{H264} -bf 0")],
    "blu_ray.m2ts": [short(H264)],
    "stream_appears_late.ts": [short(H264), edit(add_stream_in_mid_file)],
    "hevc_temporal_layers.mp4": [short(f"{HEVC}:temporal-layers=1")],
    "hevc_decodable_leading_pictures.mp4": [short(f"{HEVC}:min-keyint=22:open-gop=0:radl=2")],
    "hevc_cut.mkv": [short(HEVC), remux(before="-ss 1.2")],
    "av1_film_grain.mp4": [short(f"{SVT} -svtav1-params film-grain=12")],
    "av1_overlays.mkv": [short(f"{SVT} -svtav1-params enable-overlays=1")],
    "av1_cut.mp4": [short(f"{SVT} -g 30"), remux(before="-ss 0.5")],
    "av1_tile_groups.ivf": [short(f"{AV1} -tiles 2x1 -aom-params num-tile-groups=2")],
    "av1_error_resilient.mp4": [short(f"{AV1} -error-resilience default")],
    "av1_decoder_model.mp4": [short(f"{AV1} -aom-params timing-info=model")],
    "av1_without_order_hints.mp4": [short(f"{AV1} -aom-params enable-order-hint=0")],
    "one_frame.mp4": [encode(H264, count=1)],
    "raw.mov": [encode("-c:v rawvideo -pix_fmt uyvy422", count=5)],
}
SEQUENTIAL = {
    "png_needs_the_key_flag.mov": [encode("-c:v png", count=5)],
    "palette.avi": [encode("-c:v rawvideo -pix_fmt pal8", count=5)],
    "windows_media.wmv": [short("-c:v wmv2")],
    "mpeg2_changes_size.ts": [concat(first_half(MPEG2), second_half(MPEG2))],
    "mpeg2_changes_aspect.ts": [
        concat(first_half(MPEG2), second_half(f"{MPEG2} -aspect 4:3", SIZE))
    ],
}


@pytest.mark.parametrize("name", [*SEEKING, *SEQUENTIAL])
def test_frames_are_right_on_the_expected_path(tmp_path, name):
    path = make(tmp_path, name, *(SEEKING | SEQUENTIAL)[name])
    for backend in BACKENDS:
        for large in {False, name.endswith((".mp4", ".mov"))}:
            index = assert_right_in_any_order(path, backend, large=large)
            assert (index.survey.sequential_reason is None) == (name in SEEKING), (
                index.survey.sequential_reason
            )
