"""A graphed step takes arguments and outputs apart, and puts other tensors in their places."""

from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from gpucomm.parallel.graphs.trees import OutputTree, Tree

Pair = namedtuple("Pair", "first second")
TENSORS = [torch.tensor(number) for number in (1, 2, 3)]


def containers_of(items):
    keyed = st.dictionaries(st.sampled_from("abc"), items)
    return st.one_of(
        st.lists(items, max_size=3),
        st.lists(items, max_size=3).map(tuple),
        st.builds(Pair, items, items),
        keyed,
        keyed.map(OrderedDict),
        keyed.map(lambda fields: SimpleNamespace(**fields)),
    )


values = st.recursive(st.sampled_from([*TENSORS, None, 0, 1, "text", int]), containers_of)


@given(values)
def test_only_the_tensors_change(value):
    tree = Tree(value)
    assert len(set(map(id, tree.tensors))) == len(tree.tensors)
    rebuilt = tree.rebuild([-tensor for tensor in tree.tensors])
    assert repr(rebuilt) == repr(value).replace("tensor(", "tensor(-")


def test_a_cache_is_built_anew_from_its_layers():
    class Cache:
        def __init__(self, layers):
            self.layers = layers

        def __iter__(self):
            return iter(self.layers)

    tree = OutputTree([Cache([(TENSORS[0], None)]), "after"])
    cache, after = tree.rebuild([TENSORS[2]])
    assert (type(cache), cache.layers, after) == (Cache, [(TENSORS[2], None)], "after")
