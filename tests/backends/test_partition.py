"""Dividing a model among back ends: priorities, patterns, regions, and the same results however it is divided."""

import graphlib
import json
import random
from itertools import combinations

import numpy as np
import pytest
from click.testing import CliRunner
from late_graphs import late_graph
from models import assert_same, check, convnet, encoder, needs_dnnl, normal, parse, reference, tokens
from random_graphs import random_graph, seeds

import burnish
from burnish import OptionError
from burnish.backends import Backend, Module, Pattern
from burnish.backends.dnnl import DnnlBackend
from burnish.backends.merging import merge
from burnish.cli.commands import app
from burnish.compiler.pipeline import plan
from burnish.model import manifest_of
from burnish.options import Options


def has_cycle(groups, sources):
    owners = {vertex: number for number, group in enumerate(groups) for vertex in group}
    edges = {n: {owners[s] for vertex in group for s in sources[vertex]} - {n} for n, group in enumerate(groups)}
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError:
        return True
    return False


@pytest.mark.parametrize("seed", range(8))
def test_random_assignments_merge_as_far_as_they_can_without_a_cycle(seed):
    choose = random.Random(seed)
    for _ in range(60):
        count = choose.randint(1, 24)
        sources = [set(choose.sample(range(max(n - 6, 0), n), min(n, choose.randint(0, 3)))) for n in range(count)]
        labels = [choose.choice([None, "a", "a", "b"]) for _ in range(count)]
        groups = merge(sources, labels)
        places = {vertex: number for number, group in enumerate(groups) for vertex in group}
        assert sorted(vertex for group in groups for vertex in group) == list(range(count))
        assert all(places[source] <= places[vertex] for vertex in range(count) for source in sources[vertex])
        for group in groups:
            assert len({labels[vertex] for vertex in group}) == 1 and (labels[group[0]] or len(group) == 1)
        for a, b in combinations(groups, 2):
            if labels[a[0]] and labels[a[0]] == labels[b[0]] and any(sources[vertex] & set(a) for vertex in b):
                assert has_cycle([a + b, *(group for group in groups if group not in (a, b))], sources)


def test_a_long_chain_merges_in_linear_time():
    count = 50_000
    assert len(merge([{n - 1, max(n - 5, 0)} if n else set() for n in range(count)], ["a"] * count)) == 1


class Moody(DnnlBackend):
    """Declines matches at random."""

    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        self.patterns = [
            Pattern(each.name, each.operators, lambda nodes, each=each: choose.random() < 0.8 and each.check(nodes))
            for each in self.patterns
        ]


@needs_dnnl
@pytest.mark.parametrize("make_graph", [random_graph, late_graph])
@pytest.mark.parametrize("seed", seeds(8000, 12, 200))
@pytest.mark.sampled(every=3)
def test_random_graphs_with_random_assignments(make_graph, seed):
    model, feeds = make_graph(seed, free_dims=seed % 3 == 0)
    choose, kinds = (
        random.Random(seed),
        sorted({f"{node.domain}.{node.op_type}".lstrip(".") for node in model.graph.node}),
    )
    in_c = "c:" + "+".join(choose.sample(kinds, choose.randint(1, len(kinds))))
    backends = choose.choice([[Moody(seed), in_c], [in_c, Moody(seed), "native"], [Moody(seed), "c"]])
    check(model, feeds, backends=backends)


class Picky(Backend):
    name = "picky"

    def __init__(self, *patterns):
        super().__init__()
        self.patterns = patterns


def placements(model, *backends):
    """By the node's name: its back end and region, its pattern, and the reasons of those that declined it."""
    nodes = plan(model, Options(backends=backends)).graph.placements
    return {node.name: (node.backend, node.region, node.pattern, node.declined) for node in nodes}


def test_a_detour_through_native_code_keeps_two_regions_apart():
    body = "a = Relu(x) b = Relu(a) detour = Tanh(b) c = Add(b, {}) y = Relu(c)"
    picky = Picky(Pattern("any", "Relu|Add"))
    for other, regions in [("detour", [0, 0, 1, 1]), ("a", [0, 0, 0, 0])]:
        placed = placements(parse(f"g (float[4] x) => (y, detour) {{ {body.format(other)} }}"), picky)
        assert [placed[name][1] for name in "abcy"] == regions


def test_the_first_back_end_that_accepts_gets_the_longest_match():
    text = "g (float[2, 4] x) => (y, z) { m = MatMul(x, w) a = Add(m, b) y = Relu(a) n = MatMul(y, w) z = Relu(n) }"
    model = parse(text, w=normal(4, 4), b=normal(4))
    picky = Picky(Pattern("dense", "MatMul Add Relu?", lambda nodes: "too long" if len(nodes) > 2 else None))
    assert placements(model, picky, "c:Relu") == {
        "m": ("picky", 0, "dense", {}),
        "a": ("picky", 0, "dense", {}),
        "y": ("c", 1, "", {"picky": "dense: too long"}),
        "n": ("native", None, "", {"picky": "none of its patterns fits this MatMul", "c": "it is limited to Relu"}),
        "z": ("c", 2, "", {"picky": "none of its patterns fits this Relu"}),
    }
    assert {backend for backend, *_ in placements(model, "c", picky).values()} == {"c"}
    assert placements(model, "native:Add", picky)["m"][0] == "native"


def test_a_match_does_not_hide_a_value_that_another_node_or_the_user_reads():
    picky = Picky(Pattern("pair", "Exp Neg", lambda nodes: np.bool_(nodes[0].inputs[0].shape == (4,))))
    for outputs, size, backend in [("y", 4, "picky"), ("y, e", 4, "native"), ("y, t", 4, "native"), ("y", 5, "native")]:
        model = parse(f"g (float[{size}] x) => ({outputs}) {{ e = Exp(x) i = Identity(e) y = Neg(i) t = Tanh(e) }}")
        assert placements(model, picky)["y"][0] == backend


@needs_dnnl
def test_loops_and_branches_stay_whole_between_regions():
    text = """
        g (float[3, 8] x, bool flag) => (y) {
            a = MatMul(x, w)
            b = If(flag) <then_branch = yes () => (p) { p = MatMul(a, w) }, else_branch = no () => (q) { q = Neg(x) }>
            other = Softmax(a)
            c = CumSum(b, axis)
            m = MatMul(c, w)
            y = Add(m, other)
        }"""
    model = parse(text, w=normal(8, 8), axis=np.int64(0))
    for backends in ("dnnl", "dnnl,c:If"):
        check(model, *({"x": normal(3, 8), "flag": np.array(flag)} for flag in (True, False)), backends=backends)


def test_half_floats_reach_native_code_from_the_back_end():
    class Marker(Backend):
        """Writes 2.0, which is not what the node would give."""

        name, patterns = "marker", (Pattern("marked", "Exp"),)

        def compile(self, region):
            body = "for (int i = 0; i < 4; i++) ((uint16_t *)c->outputs[0].data)[i] = 0x4000; return 0;"
            source = f'#include "burnish_module.h"\nint32_t {region.name}(burnish_call *c, burnish_error *e) {{{body}}}'
            return Module(self.name, [region.name], source)

    model = parse("g (float16[4] x) => (y) { e = Exp(x) y = Add(e, x) }")
    (y,) = burnish.compile(model, backends=Marker).session().run(None, {"x": np.float16([0, 1, 2, 3])})
    assert y.tolist() == [2, 3, 4, 5]


@needs_dnnl
def test_borders_need_no_copy():
    """The images between the regions are channels-last on both sides, so the one kernel is the Erf's."""
    text = "g (float[1, 8, 6, 6] x) => (y) { a = Conv(x, w) b = Erf(a) y = Conv(b, w) }"
    model = parse(text, w=normal(8, 8, 3, 3) / 8)
    assert len(check(model, {"x": normal(1, 8, 6, 6)}, backends="dnnl").get_lib().functions) == 1
    orders = plan(model, Options(backends="dnnl")).graph.orders
    assert sorted(orders.values()) == [(0, 1, 2, 3), (0, 1, 2, 3), (0, 2, 3, 1), (0, 2, 3, 1)]


@needs_dnnl
def test_three_back_ends_in_one_library_each_with_constants(tmp_path):
    feeds = tokens(2, 9)
    fresh = check(encoder(), feeds, backends="dnnl:MatMul+Add,c:LayerNormalization,native")
    fresh.export_library(tmp_path / "model.so")
    loaded = burnish.load(tmp_path / "model.so")
    assert_same(loaded.session().run(None, feeds), reference(encoder(), feeds))
    root, needs = loaded.get_lib(), {}
    for module in (root, *root.imported_modules):
        needs.setdefault(module.kind, set()).update(module.constants)
    assert needs["dnnl"] == {"wq", "wk", "wv", "wo"} and needs["c"] == {"gain", "bias"} and "table" in needs["native"]
    assert set().union(*needs.values()) == loaded.get_params().keys()


@needs_dnnl
def test_inspect_shows_each_nodes_back_end_and_the_reasons(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        return " ".join(result.stdout.split())

    (tmp_path / "model.onnx").write_bytes(convnet().SerializeToString())
    run("compile", tmp_path / "model.onnx", "-o", library := tmp_path / "model.so", "--backends", "dnnl,c:Gemm")
    assert "r1 Relu dnnl 0 convolution" in run("inspect", library)
    assert "flat Flatten native dnnl: none of its patterns fits this Flatten; c: it is limited to Gemm" in run(
        "inspect", library
    )
    assert json.loads(run("inspect", library, "--json"))["nodes"][0]["backend"] == "dnnl"
    assert "burnish_dnnl_run" not in run("inspect", library, "--code", "llvm")
    assert "= dnnl(" in run("inspect", tmp_path / "model.onnx", "--backends", "dnnl", "--after", "memory")
    profile = json.loads(run("profile", tmp_path / "model.onnx", "--backends", "dnnl", "--time", "0.01", "--json"))
    assert sum(kernel["share"] for kernel in profile["kernels"]) == pytest.approx(1)
    assert sum(kernel["source"] == "dnnl" for kernel in profile["kernels"]) == 2
    assert manifest_of(burnish.compile(convnet())).nodes == []


class Crooked(Picky):
    def layout(self, match, value):
        return 0.0, 1.0, 2.0, 3.0


class Nameless(Backend):
    pass


class Impostor(Backend):
    name = "c"


@pytest.mark.parametrize(
    ("backends", "message"),
    [
        ("dnl,native", "there is no back end 'dnl'; did you mean 'dnnl'"),
        ("c,", "there is no back end ''"),
        ([], "the list of back ends is empty"),
        ("c:Conv,c:Relu", "listed twice"),
        ("c:conv", "no operator 'conv' to limit 'c' to; did you mean 'Conv'"),
        (7, "7 is no back end"),
        (Nameless, "Nameless: its name is ''"),
        (Impostor, "the name 'c' is taken"),
        (Picky("Conv"), "must be a list of burnish.backends.Pattern"),
        (Picky(Pattern("bad", "Conv", lambda nodes: 1 / 0)), "the back end 'picky' failed: ZeroDivisionError"),
        (Picky(Pattern("bad", "Conv", lambda nodes: 0)), "a check must give None, a bool or a string, not 0"),
        (Picky(Pattern("bad", "Conv ReLU?")), "a pattern names 'ReLU'; write 'Relu'"),
        (Crooked(Pattern("any", "Conv")), "the back end 'picky' failed: TypeError"),
        (Picky(Pattern("idle", "Conv")), "must supply `compile`"),
    ],
)
def test_bad_back_ends_are_refused(backends, message):
    with pytest.raises(OptionError, match=message):
        burnish.compile(convnet(), backends=backends)


def test_a_malformed_pattern_is_refused():
    with pytest.raises(OptionError, match="write them as in"):
        Pattern("bad", "Conv + Relu")
