import copy
import os

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from envpool_mgr._env.process.shared_values import SharedValues
from envpool_mgr._linux import memfd_create
from tests.env.test_invisible import same

DTYPES = st.sampled_from(["?", "u1", "i4", "u8", "f2", "f4", ">f8"]).map(np.dtype)
NO_NAN = {"allow_nan": False}
LEAVES = st.one_of(
    st.integers(),
    st.floats(allow_nan=False),
    st.booleans(),
    st.text(max_size=2),
    DTYPES.flatmap(lambda dtype: arrays.from_dtype(dtype, **NO_NAN)),
    arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3), elements=NO_NAN),
)
VALUES = st.recursive(
    LEAVES,
    lambda items: (
        st.lists(items, max_size=3)
        | st.lists(items, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from(["a", "b", 1]), items)
    ),
    max_leaves=5,
)


@given(st.lists(st.tuples(VALUES, st.integers(1, 4)), max_size=6), VALUES)
def test_what_arrives_is_what_was_sent_and_outlasts_an_unfinished_write(runs, unheard):
    with os.fdopen(memfd_create("test"), "rb") as file:
        writer, reader = SharedValues(file.fileno()), SharedValues(file.fileno())
        sent = [value for value, repeats in [((1,), 1), *runs] for _ in range(repeats)]
        received = [reader.get(writer.put(copy.deepcopy(value))) for value in sent]
        writer.put(unheard)
        assert same([*received, reader.get_again()], [*sent, sent[-1]])


def test_a_steady_form_is_not_pickled_even_if_its_scalars_change_type():
    with os.fdopen(memfd_create("test"), "rb") as file:
        shared = SharedValues(file.fileno())
        values = [({"image": np.zeros((8, 8))}, reward) for reward in (0, 0.5, np.float32(1), True)]
        assert [shared.put(value) is None for value in values] == [False, True, True, True]
