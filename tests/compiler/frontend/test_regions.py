"""RoiAlign with `sampling_ratio=0`, which covers each region with as many tiles as it needs."""

import numpy as np
import pytest
from guarded import guarded_session, random_scheduler, run_with_guarded_ports
from models import assert_same, check, normal, parse, reference

import burnish


def model(image, count, transform="half_pixel"):
    return parse(f"""g (float[{image}] x, float[{count}, 4] r, int64[{count}] i) => (y) {{
        y = RoiAlign<output_height=3, output_width=5, coordinate_transformation_mode="{transform}">(x, r, i) }}""")


def feeds(shape, count):
    """Regions from under a pixel to beyond the image, half of them on whole pixels."""
    random, size = np.random.default_rng(count), np.array(shape[:1:-1])
    starts = random.uniform(-0.3, 1.1, (count, 2)) * size
    regions = np.float32(np.concatenate([starts, starts + 1.01 + 1.4 * size * random.random((count, 2)) ** 2], 1))
    regions[::2] = np.rint(regions[::2])
    return {"x": normal(*shape), "r": regions, "i": random.integers(0, shape[0], count)}


@pytest.mark.parametrize(("seed", "transform"), list(enumerate(["half_pixel", "output_half_pixel"])))
def test_regions_on_images_of_any_size(seed, transform):
    graph = model("b, 3, h, w", "n", transform)
    session = guarded_session(graph, random_scheduler(seed))
    for shape, count in [((2, 3, 53, 70), 60), ((1, 3, 16, 33), 20), ((1, 3, 1, 5), 7), ((1, 3, 9, 9), 0)]:
        given = feeds(shape, count)
        assert_same(run_with_guarded_ports(session, given), reference(graph, given))


@pytest.mark.parametrize("count", [0, 1, 9])
def test_fixed_shapes_still_run_without_a_heap(count, tmp_path):
    compiled = check(model("2, 3, 40, 21", count), feeds((2, 3, 40, 21), count), backends=["c"])
    compiled.export_library(tmp_path / "model.tar", "tar")
    assert b"_MEMORY_BYTES " in (tmp_path / "model.tar").read_bytes()


def test_a_region_reads_nothing_far_from_it_and_may_be_nonsense():
    x = np.ones((1, 3, 64, 64), np.float32)
    x[..., 40:, :] = x[..., 40:] = np.nan
    regions = np.float32([[2, 2, 20, 20], [np.nan, 0, np.inf, 9], [-np.inf, 30, 3e38, 2]])
    session = guarded_session(model("1, 3, 64, 64", 3))
    (got,) = run_with_guarded_ports(session, {"x": x, "r": regions, "i": np.zeros(3, np.int64)})
    np.testing.assert_allclose(got[0], 1, rtol=1e-6)


def test_an_image_that_does_not_exist_is_an_error():
    given = feeds((2, 3, 9, 9), 2) | {"i": np.int64([0, 2])}
    with pytest.raises(burnish.RunError, match="out of range"):
        burnish.compile(model("2, 3, 9, 9", 2)).session().run(None, given)
