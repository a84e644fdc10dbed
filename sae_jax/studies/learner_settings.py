"""The settings of a `Learner`'s solver, which `features` and `learn` share."""

from sae_jax.errors import UsageError, flag
from sae_jax.models.learner import Learner
from sae_jax.models.learners import own_settings
from sae_jax.models.learning import LearnerConfig, MinibatchConfig, solvers_of
from sae_jax.settings import ComponentConfig, Settings
from sae_jax.settings.spec import declared_settings

_FULL_BATCH_ACTIVATIONS = 2e7


def reads_active(s: Settings, kind: type[Learner]) -> bool:
    """Whether `active` sets the learner's sparsity. A given L1 penalty, for one, overrides it."""
    own = own_settings(declared_settings(kind), s.values)
    return "active" in own and "active" not in kind.derived(1, own)


def resolve_solver[S: Settings](s: S, kind: type[Learner], *, rows: float) -> S:
    """Fill in `solver` and, unless that is Adam, `iterations`.

    A learner that prefers L-BFGS gets it where a full batch of `rows` is cheap.
    """
    solvers = solvers_of(kind)
    if "lloyd" in solvers or not solvers:
        return s.fill(iterations=10 if solvers else None)
    is_small = rows * float(str(s.values["hidden"])) <= _FULL_BATCH_ACTIVATIONS
    s = s.fill(solver=solvers[0] if is_small or "adam" not in solvers else "adam")
    values = s.values
    if values["solver"] not in solvers:
        raise UsageError(
            f"{s.named('learner')} cannot be trained by {values['solver']}. "
            f"Use {flag('solver')}={solvers[0]}."
        )
    if reads_active(s, kind) and float(str(values["active"])) > float(str(values["hidden"])):
        raise UsageError(f"{s.named('active')} is more than {s.named('hidden')}.")
    return s.fill(iterations=400) if values["solver"] == "lbfgs" else s


def _minibatch_config(s: Settings) -> MinibatchConfig:
    if "beta1" not in declared_settings(type(s)):  # `features` has no optimiser settings.
        return MinibatchConfig.of(
            s, optimizer="adam", beta1=None, beta2=None, precondition=False, skip=False
        )
    return MinibatchConfig.of(s, skip=bool(s.values["skip"]))


def learner_config(s: Settings, learner: ComponentConfig[Learner], *, seed: int) -> LearnerConfig:
    """Build the config that trains `learner`, without the settings of solvers that it lacks."""
    solvers, values = learner.kind.solvers, s.values
    adam = _minibatch_config(s) if values["solver"] == "adam" and "adam" in solvers else None
    iterations = values["iterations"] if solvers else None
    return LearnerConfig.of(s, learner=learner, seed=seed, iterations=iterations, minibatch=adam)
