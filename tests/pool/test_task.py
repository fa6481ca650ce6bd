import pickle
import threading
from dataclasses import dataclass

import pytest

from runtime import InvalidInputError, current_task, task
from tests.pool.tasks import add, on_loop


@task
def typed(point: "Point", *sizes: float, unknown: "Missing" = None, **names: list[str]): ...  # noqa: F821


@dataclass
class Point:
    x: int

    def method(self): ...


def outer():
    def inner(): ...

    return inner


def generator():
    yield


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda: 1, "lambda.*top level"),
        (outer(), "closure.*top level"),
        (Point(1).method, "bound method.*top level"),
        (Point.method, "in a class"),
        (Point, "not a plain function"),
        (generator, "generator"),
    ],
)
def test_only_a_module_level_function_can_be_a_task(function, fault):
    with pytest.raises(InvalidInputError, match=fault):
        task(function)


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda: add(1, "2"), "'b' of add.*integer, not str"),
        (lambda: add(1), "missing"),
        (lambda: typed({"x": 1}), "'point'"),
        (lambda: typed(Point(1), 1.0, None), "'sizes'"),
        (lambda: typed(Point(1), a=["x", 1]), r"'names'.*at \[1\]"),
        (lambda: on_loop("x", threading.Lock()), "'value'.*cannot be serialized.*plain data"),
        (lambda: task(runs_in="cloud"), "runs_in"),
        (current_task, "No task"),
    ],
)
def test_a_wrong_call_is_refused_at_once(make, fault):
    with pytest.raises(InvalidInputError, match=fault):
        make()


def test_a_call_survives_serialization():
    call = typed(Point(1), 1, 2.0, unknown=3, a=["x"])
    assert pickle.loads(pickle.dumps(call)) == call
