"""How `compile` finds schedules in records, and the descriptions under which they are stored."""

from dataclasses import replace

import pytest
from fakes import layers
from models import convnet, dense, normal, parse

import burnish
from burnish import tuning
from burnish.model import manifest_of
from burnish.records.lines import write_records
from burnish.records.publish import publish


def choice(model, changes, speedup=1.3, **options):
    (task,) = tuning.extract_tasks(model, **options)
    return replace(task.choice(), schedule=task.space.default | changes, speedup=speedup)


def used(model, **options):
    (kernel,) = manifest_of(burnish.compile(model, **options)).kernels
    return kernel.source, kernel.schedule["contraction.unroll"]


def test_the_database_comes_before_record_files_and_those_before_the_hub(tmp_path):
    model, sources = layers(64, 48), {"db": tmp_path / "db", "records": tmp_path / "r.jsonl", "hub": tmp_path / "hub"}
    with tuning.Database(sources["db"]) as database:
        database.add([choice(model, {"contraction.unroll": 1})])
    write_records(sources["records"], [choice(model, {"contraction.unroll": 2})])
    publish(sources["hub"], [choice(model, {"contraction.unroll": 8}, threads=7)], [])
    for expected in [("database", 1), ("records", 2), ("hub", 8)]:
        assert used(model, **sources) == expected
        del sources[next(iter(sources))]
    assert used(model) == ("default", 4)


@pytest.mark.parametrize("changes", [{"contraction.unroll": 3}, {"contraction.rows": 10**9}, {"colour": 1}])
def test_a_record_that_does_not_fit_is_skipped(tmp_path, changes):
    write_records(tmp_path / "bad", [choice(dense(), changes)])
    write_records(tmp_path / "good", [replace(choice(dense(), {}), schedule={"contraction.unroll": 2})])
    assert used(dense(), records=[tmp_path / "bad", tmp_path / "good"]) == ("records", 2)


def test_a_record_with_task_sizes_for_the_maps_within_a_tile_still_applies(tmp_path):
    model = parse("g (float[1, 32, 60, 60] x) => (y) { y = Conv(x, w) }", w=normal(32, 32, 3, 3))
    schedule = {"winograd": 4, "tile_axes": 1, "map.column_tiles": 4, "map2.row_tiles": 1, "contraction.unroll": 2}
    write_records(tmp_path / "old", [replace(choice(model, {}), schedule=schedule, revision=2)])
    assert used(model, records=tmp_path / "old") == ("records", 2)


@pytest.mark.parametrize(
    ("depth", "speedup", "expected"),
    [(72, 1.2, ("adapted from records", 2)), (72, 1.03, ("default", 4)), (4096, 1.2, ("default", 4))],
)
def test_similar_work_is_followed_if_it_gained_enough_for_its_distance(tmp_path, depth, speedup, expected):
    write_records(tmp_path / "r", [choice(layers(depth, 48), {"contraction.unroll": 2}, speedup)])
    assert used(layers(64, 48), records=tmp_path / "r") == expected


def test_an_unreachable_hub_costs_one_warning(tmp_path):
    with pytest.warns(UserWarning, match="without the hub") as caught:
        burnish.compile(convnet(), hub=tmp_path / "none")
    assert len(caught) == 1


def test_descriptions_stay_as_users_databases_have_them():
    conv = parse("g (float[1, 32, 9, 9] x) => (y) { y = Conv<pads=[1, 1, 1, 1]>(x, w) }", w=normal(32, 32, 3, 3))
    texts = [task.work.text for model in (dense(), conv) for task in tuning.extract_tasks(model)]
    texts += [task.work.text for task in tuning.extract_tasks(dense(), dims={"rows": (2, 9)})]
    product = "x40 over 24: f32[40,1,0] = const f32[0,1,0] const f32[0,1,40] f32[24,0,1]; add max mul reduce_add"
    assert texts == [
        f"contraction (0..){product}",
        "map 32x11x11: f32[121,11,1] = f32[81,9,1]; pad(1,9)*2 | contraction 9x9x32 over 32x3x3: f32[9,1,81,0,0,0] = "
        "const f32[0,0,288,9,3,1] f32[11,1,0,121,11,1]; mul reduce_add | any algorithm",
        f"contraction (2..9){product}",
    ]


def test_a_session_made_while_the_hub_was_broken_is_not_cached(tmp_path, monkeypatch):
    def sources():
        session = burnish.InferenceSession(dense().SerializeToString())._variants._general.sessions[0]
        return [kernel.source for kernel in session._handle.library.manifest.kernels]

    publish(tmp_path, [choice(dense(), {"contraction.unroll": 2})], [])
    monkeypatch.setenv("BURNISH_HUB", str(tmp_path))
    (package,) = tmp_path.glob("*.jsonl")
    package.rename(tmp_path / "away")
    with pytest.warns(UserWarning, match="without the hub"):
        assert sources() == ["default"]
    (tmp_path / "away").rename(package)
    assert sources() == ["hub"]
