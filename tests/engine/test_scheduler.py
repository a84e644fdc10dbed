import os
import subprocess
import sys
import threading
import time
import weakref
from unittest.mock import ANY

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg

import sae_jax
from sae_jax.engine import chunks
from sae_jax.engine.chunks import Chunk
from sae_jax.engine.placement import Layout
from sae_jax.engine.progress import Interrupted, Progress
from sae_jax.engine.scheduler import Scheduler, SchedulerOptions
from sae_jax.engine.tasks import BatchSource, Cost, NoConfig, device_stage, given, host_stage, kept
from sae_jax.models import linear
from sae_jax.optimize.process import Process, once
from sae_jax.settings import Config, traced
from sae_jax.storage.runs import RunFolder
from sae_jax.storage.stages import MemoryStore
from sae_jax.studies.jobs import Memory


class Number(Config):
    value: float = traced()


@host_stage
def source(number, _, made):
    made(weakref.ref(array := np.full(3, number.value)))
    return array


@device_stage
def times(number, x):
    return once(lambda: number.value * x)


def plans(values, factors, made):
    log = given("log", made.append)
    return [[times(Number(value=f), source(Number(value=v), log))] for f in factors for v in values]


def products(scheduler):
    return [float(done.results[0][0]) for done in sorted(scheduler, key=lambda d: d.position)]


@pytest.mark.parametrize("chunk", [None, 4])
def test_a_shared_stage_runs_once(chunk):
    made = []
    scheduler = Scheduler(plans([1.0, 2.0], [3.0, 5.0, 7.0], made), options=SchedulerOptions(chunk))
    assert products(scheduler) == [3, 6, 5, 10, 7, 14]
    assert len(made) == 2


def test_what_is_held_does_not_grow_with_the_grid():
    made, alive = [], []
    for _ in Scheduler(
        plans(np.arange(1.0, 60).tolist(), [2.0, 3.0], made), options=SchedulerOptions(4)
    ):
        alive.append(sum(reference() is not None for reference in made))
    assert len(made) == 59
    assert max(alive) <= 8


@pytest.mark.parametrize("error", [MemoryError(), ValueError("RESOURCE_EXHAUSTED: Out of memory")])
@pytest.mark.parametrize("fitting", [2, 0])
def test_running_out_of_memory_narrows_the_chunk(monkeypatch, fitting, error):
    run, store = Chunk.run, MemoryStore()

    def limited(chunk, *arguments):
        if chunk.layout.lanes > fitting:
            raise error
        return run(chunk, *arguments)

    monkeypatch.setattr(Chunk, "run", limited)
    factors = np.arange(1.0, 9).tolist()
    scheduler = Scheduler(plans([1.0], factors, []), store=store, options=SchedulerOptions(8))
    if fitting:
        assert products(scheduler) == factors
        assert [limits.lanes for limits in store.values()] == [2]
    else:
        with pytest.raises(sae_jax.UsageError, match="One trial alone ran out of memory"):
            products(scheduler)


def test_a_stop_does_not_wait_for_a_host_stage_that_never_reports():
    stop, released, store = threading.Event(), threading.Event(), MemoryStore()

    @kept
    @host_stage
    def first(_, report) -> int:
        return 1

    @host_stage
    def endless(_, report, one):
        stop.set()
        released.wait(30)

    task, started = first(NoConfig()), time.monotonic()
    with pytest.raises(Interrupted):
        list(Scheduler([[endless(NoConfig(), task)]], store=store, progress=Progress(stop=stop)))
    released.set()
    assert time.monotonic() - started < 3
    assert list(store) == [task.key]


def test_a_linen_module_of_ones_own_is_scanned(rng, compilations):
    x = rng.normal(size=(64, 3))

    def loss(params, batch, key, s):
        return jnp.mean(
            (nn.Dense(1, use_bias=s.bias).apply(params, batch[0])[:, 0] - batch[1]) ** 2
        )

    fits = sae_jax.train(
        loss,
        lambda key, s: nn.Dense(1, use_bias=s.bias).init(key, x[:1]),
        (x, x @ [1, 2, 3] + 4),
        steps=200,
        batch_size=16,
        optimizer=lambda s: optax.sgd(s.rate),
        scan={"bias": [True, False], "rate": [0.1, 0.05, 50.0]},
        static=["bias"],
        chunk=2,
    )
    assert [fit["status"] for fit in fits] == ["ok", "ok", "diverged"] * 2
    np.testing.assert_allclose(fits[1]["params"]["params"]["kernel"][:, 0], [1, 2, 3], atol=1e-2)
    assert fits[3]["loss"] > 10
    assert sum("custom_advance" in name for name in compilations) == 2


def test_each_stage_is_held_to_the_memory_that_it_runs_in():
    def plan(on_host, on_device):
        made = source(Number(value=1.0), given("log", print), cost=Cost(memory=on_host))
        return [times(Number(value=1.0), made, cost=Cost(memory=on_device))]

    memory = Memory(host=100e9, device=16e9)
    assert memory.tightest(plan(50e9, 10e9)) == (ANY, 16e9)
    task, room = memory.tightest(plan(120e9, 17e9))
    assert (task.stage.name, room) == ("source", 100e9)


def test_a_large_cca_avoids_the_call_that_no_signal_gets_past(rng, monkeypatch):
    matrix = rng.normal(size=(30, 40))
    monkeypatch.setattr(linear, "_MOST_FOR_SCIPY", 29)
    monkeypatch.delattr("numpy.linalg.svd")
    monkeypatch.setattr(scipy.linalg, "eigh", None)
    left, right = linear.leading_pairs(matrix, 3)
    monkeypatch.undo()
    np.testing.assert_allclose(
        left.T @ matrix @ right, np.diag(np.linalg.svdvals(matrix)[:3]), atol=1e-9
    )


def test_a_resumed_run_takes_a_new_chunk_width_and_otherwise_keeps_its_own(monkeypatch):
    run, store, widths = Chunk.run, MemoryStore(), []
    monkeypatch.setattr(Chunk, "run", lambda c, *rest: widths.append(len(c.tasks)) or run(c, *rest))
    for chunk, width in [(4, 4), (None, 4), (1, 1)]:
        widths.clear()
        list(
            Scheduler(
                plans([1.0], [1.0, 2.0, 3.0, 4.0], []), store=store, options=SchedulerOptions(chunk)
            )
        )
        assert set(widths) == {width}


@host_stage
def counting(_, __):
    return BatchSource(lambda number: np.float32(number))


@device_stage
def add_up(_, fed):
    """Three rounds, in a state of four arrays."""
    return Process(
        lambda: [jnp.zeros(2) for _ in range(4)],
        lambda state, _: [part + jnp.stack([fed, 1]) for part in state],
        lambda state: state[0][1] / 3,
        lambda state: state[0][0],
    )


def test_the_next_rows_reach_the_device_during_a_round(monkeypatch):
    placed = [threading.Event() for _ in range(5)]
    place, program_for = Layout.place, chunks.program_for

    def noting(layout, tree, *axes):
        for leaf in jax.tree.leaves(tree):
            placed[int(leaf)].set()
        return place(layout, tree, *axes)

    def waiting(*given):
        program = program_for(*given)

        def advance(own, shared, state, number):
            assert placed[number + 1].wait(30)
            return program.advance(own, shared, state, number)

        advance.prepare = program.advance.prepare
        return program._replace(advance=advance)

    monkeypatch.setattr(Layout, "place", noting)
    monkeypatch.setattr(chunks, "program_for", waiting)
    (done,) = Scheduler([[add_up(NoConfig(), counting(NoConfig()))]])
    assert done.results == [0 + 1 + 2]


def test_a_checkpoint_is_never_whole_on_the_host(tmp_path, monkeypatch):
    fetch, fetched, alive = chunks._DeviceLeaf.__array__, [], []

    def watched(self, *_, **__):
        fetched.append(weakref.ref(array := fetch(self)))
        alive.append(sum(reference() is not None for reference in fetched))
        return array

    monkeypatch.setattr(chunks._DeviceLeaf, "__array__", watched)
    plan, store = [add_up(NoConfig(), counting(NoConfig()))], RunFolder(tmp_path).stages
    list(Scheduler([plan], store=store, options=SchedulerOptions(checkpoint_seconds=0)))
    assert len(alive) == 2 * 4
    assert max(alive) <= 2


_SPILLED = """
import jax, numpy as np
from sae_jax.engine import scheduler
from sae_jax.engine.tasks import NoConfig, device_stage, host_stage
from sae_jax.optimize.process import once
from sae_jax.settings import Config, traced

host, *gpus = jax.devices()
jax.local_devices = lambda **_: gpus
put, seen = jax.device_put, set()

def device_put(tree, *place):
    placed = put(tree, *place)
    seen.update(d for leaf in jax.tree.leaves(placed) if leaf.size == 99 for d in leaf.devices())
    return placed

class Number(Config):
    value: float = traced()

@host_stage
def spilled(_, __):
    return put(np.ones(99), host)

@device_stage
def times(number, matrix):
    return once(lambda: number.value * matrix.sum())

jax.device_put = device_put
plans = [[times(Number(value=v), spilled(NoConfig()))] for v in (1.0, 2.0, 3.0)]
assert [done.results[0] for done in scheduler.Scheduler(plans)] == [99, 198, 297]
assert seen == {host}, seen
"""


def test_a_matrix_too_large_for_a_gpu_is_copied_to_none():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", _SPILLED], env=environment, check=True)


@pytest.mark.parametrize(
    ("named", "started"), [("cuda", "cuda,cpu"), ("cpu,cuda", "cpu,cuda"), (None, None)]
)
def test_a_job_starts_the_cpu_beside_the_platforms_that_were_named(named, started):
    before = jax.config.jax_platforms
    jax.config.update("jax_platforms", named)
    try:
        with pytest.raises(sae_jax.UsageError):
            sae_jax.run("map", no_such_setting=1)
        assert jax.config.jax_platforms == started
    finally:
        jax.config.update("jax_platforms", before)
