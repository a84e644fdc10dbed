import pytest

from sae_jax.engine import placement
from sae_jax.engine.chunks import Chunk
from sae_jax.engine.tasks import Cost

pytestmark = pytest.mark.skipif(not placement.on_cpu(), reason="about a CPU's cores")


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(placement, "cores", lambda: 2)


def test_only_many_trials_with_small_steps_share_a_core():
    small = Cost(step_flops=1e6)
    lanes = [placement.widest_lanes(small, trials) for trials in (1, 7, 8, 20, 64, 1000)]
    assert lanes == [1, 1, 4, 5, 8, 8]
    assert placement.widest_lanes(Cost(step_flops=1e8), 64) == 1
    assert placement.widest_lanes(small._replace(memory=1e15), 64) == 1


@pytest.mark.slow
def test_a_trial_that_shares_a_core_agrees_with_that_trial_alone(run, monkeypatch):
    widths, run_chunk = [], Chunk.run

    def noted(chunk, *arguments):
        if chunk.tasks[0].stage.name == "learn_filters":
            widths.append(chunk.layout.lanes)
        return run_chunk(chunk, *arguments)

    monkeypatch.setattr(Chunk, "run", noted)
    flags = (
        "features --hidden=8 --patch_size=4 --patches=2000 --solver=adam --iterations=100 "
        "--batch_size=50 --svm_c=0.1 --folds=0 --train_size=200"
    )
    scanned = run(f"{flags} --scan=rho=0.02,0.05,0.1,0.2 --scan=beta=1,3", "scanned")
    alone = run(f"{flags} --rho=0.1 --beta=3", "alone")
    assert widths == [4, 4, 1]
    (name,) = (name for name in alone.weights() if name.endswith("encoder/kernel"))
    gaps = [abs(scanned.weights(n)[name] - alone.weights()[name]).max() for n in range(8)]
    assert gaps.pop(5) < 1e-4 < min(gaps) / 100
