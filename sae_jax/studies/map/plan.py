"""The tasks of one trial of `map`."""

from collections.abc import Sequence

from sae_jax.data import Dataset, ImageSchema, Schema
from sae_jax.engine.tasks import ABSENT, Cost, NoConfig, Task, host_stage
from sae_jax.models import encoders
from sae_jax.models.objectives import OBJECTIVES
from sae_jax.ops.batches import Report
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import Fit, Status
from sae_jax.reporting.metrics import SquaredError
from sae_jax.settings import Config, not_none
from sae_jax.studies import pretraining, training, views
from sae_jax.studies.fallback import rival_of
from sae_jax.studies.holdout import TrainingData, ViewConfig, parts, scale
from sae_jax.studies.map import regression, stages
from sae_jax.studies.map.mapping import Form, Mapper, Mapping, Weights, error_unit, truth_of
from sae_jax.studies.map.regression import Kernel, KernelFit, LinearFit, Ridge
from sae_jax.studies.map.settings import CLOSED_FORM, CORRELATED, MapSettings
from sae_jax.studies.map.stages import Aligning, Decoding, Depth, Regressing, Stacks
from sae_jax.studies.selection import Fitted, Guide, choose_and_refit, choose_blend
from sae_jax.studies.training import DropoutConfig, OptimizerConfig
from sae_jax.studies.views import Pairs

DROPOUTS = (0.0, 0.3)


Trained = Fitted[Weights, None]


class Concluding(Config):
    form: Form
    labelled: int | None
    linear: float | None
    blend: float | None


@host_stage
def conclude(
    c: Concluding,
    _: Report,
    part: TrainingData,
    fit: Fit[Mapping] | None,
    kernel: KernelFit | None,
    ridge: LinearFit | None,
    stacks: Fit[Stacks] | None,
    *scalings: Scaling,
) -> Trained:
    """Join the parts of a mapping, in the shares that validation rows choose."""
    if fit is not None:
        blended = kernel.mapping if kernel else None
        weights = Weights([*scalings], fit.params, ridge.linear if ridge else None, blended=blended)
    elif kernel is not None:
        weights = Weights([*scalings], kernel.mapping)
    else:
        linear = not_none(ridge).linear
        layer = {name: part for name, part in linear.affine._asdict().items() if part is not None}
        # A line holds beyond the training range, unless its columns had to be compressed.
        straight = [
            own if own.bends or isinstance(schema, ImageSchema) else own.unbounded()
            for own, schema in zip(linear.scalings, part.schemas, strict=True)
        ]
        weights = Weights(straight, Mapping(encoders.NetworkWeights([layer])))
    metric, truth = SquaredError(), truth_of(part.validation.y)
    choices = choose_blend(
        Mapper(c.form, weights, part.schemas[1]),
        part.validation.x,
        {"linear_share": c.linear, "blend": c.blend},
        lambda outputs: metric.tally(outputs, truth)[:, 0],
        lambda outputs: metric.score(outputs, truth),
    )
    choices = choices._replace(merit=choices.merit / error_unit(scalings[-1], part.schemas[1]))
    columns: dict[str, object] = {
        "chosen_ridge": kernel.ridge if kernel else ridge.ridge if ridge else None,
        "chosen_gamma": kernel.gamma if kernel else None,
        "training_pairs": len(part.train[: c.labelled]),
    }
    status = Status.first_fault(*(one.status for one in (stacks, fit) if one))
    weights = weights._replace(**choices.shares)  # type: ignore[arg-type]
    return Fitted(weights, status, choices.with_network(fit), columns, None)


@host_stage
def chosen_kernel(_: NoConfig, __: Report, earlier: Trained | None) -> list[object] | None:
    return earlier and [earlier.columns["chosen_gamma"], earlier.columns["chosen_ridge"]]


def form_of(s: MapSettings, schemas: Sequence[Schema]) -> Form:
    outputs = views.widths_of(schemas)[1]
    network = None if s.method in CLOSED_FORM else training.network_of(s, schemas[0].shape, outputs)
    return Form(network=network, bounded=isinstance(schemas[1], ImageSchema))


def _kernel_task(
    s: MapSettings, part: TrainingData, scalings: Sequence[Task[Scaling]], earlier: Task[object]
) -> Task[KernelFit]:
    rows, (inputs, outputs) = s.labelled or len(part.train), views.widths_of(part.schemas)
    width, gammas = min(s.landmarks, rows), 1 if s.gamma else 5
    flops = gammas * width * (2 * rows * (width + inputs + 2 * outputs) + 20 * width**2)
    memory = 4 * rows * (inputs + outputs) + 8 * width * (2 * min(rows, 8192) + 6 * width)
    guide = chosen_kernel(NoConfig(), earlier)
    return regression.fit_kernel_ridge(
        Kernel.of(s), part.task, guide, *scalings, cost=Cost(flops, memory)
    )


def _ridge_task(s: MapSettings, part: TrainingData) -> Task[LinearFit]:
    (inputs, outputs), rows = views.widths_of(part.schemas), s.labelled or len(part.train)
    rank = min(rows, inputs)
    flops = (8 * rows * inputs + 60 * min(rows, 5000) * outputs + 60 * rank**2) * rank
    cost = Cost(flops, 8 * (inputs + outputs) * (rows + 4 * rank))
    config = Ridge(labelled=s.labelled, ridge=s.ridge if s.method == "ridge" else None)
    return regression.fit_ridge(config, part.task, cost=cost)


def _pretrained(
    s: MapSettings, part: TrainingData, scalings: Sequence[Task[Scaling]]
) -> Task[Fit[Stacks]]:
    """Both views' autoencoders, with their codes aligned if the method does that."""
    rows, widths, hidden = len(part.train), views.widths_of(part.schemas), not_none(s.layers)
    bounded = tuple(isinstance(schema, ImageSchema) for schema in part.schemas)
    unpaired, layers = [], []
    for view, width in enumerate(widths):
        cost = Cost(400 * rows * width, 8 * rows * width)
        unpaired.append(views.unpaired(ViewConfig(view=view), part.task, scalings[view], cost=cost))
        layers += pretraining.stack_tasks(
            s, unpaired[view], (rows, width), bounded[view], view=view, penalised=False
        )
    stacks = stages.gather_stacks(Depth(layers=len(hidden)), *layers)
    if s.method not in CORRELATED:
        return stacks
    pairs = views.pairs_task(part, None if s.correlate_all_pairs else s.labelled, scalings)
    objective = OBJECTIVES.choose(
        s.objective, s.values, components=hidden[-1], ridge=s.correlation_ridge
    )
    is_joint, batch = s.method == "correlated_ae", s.correlation_batch
    decoding = Decoding.of(s, bounded=bounded, corruption=s.corruption[0]) if is_joint else None
    config = Aligning.of(s, objective=objective, decoding=decoding)
    cost = training.cost([max(widths), *hidden], batch, batch, s.correlation_steps, copies=6)
    return stages.align_codes(config, stacks, pairs, *(unpaired if is_joint else ()), cost=cost)


def _network_task(
    s: MapSettings,
    part: TrainingData,
    pairs: Task[Pairs],
    budget: Task[object],
    stacks: Task[object],
) -> Task[Fit[Mapping]]:
    if s.dropout is None:
        rivals = (
            _network_task(s.replace(dropout=d), part, pairs, budget, stacks) for d in DROPOUTS
        )
        return stages.choose_network(NoConfig(), *rivals)
    (inputs, outputs), optimising = views.widths_of(part.schemas), OptimizerConfig.of(s)
    config = Regressing.of(
        s,
        form=form_of(s, part.schemas),
        optimising=optimising,
        dropout=DropoutConfig.of(s),
        warping=views.warping(s.warp, part.schemas),
    )
    rows, widths = s.labelled or len(part.train), [inputs, *not_none(s.layers), outputs]
    cost = training.cost(widths, rows, optimising.batch_size, optimising.epochs)
    return stages.fit_network(config, pairs, budget, stacks, cost=cost)


def plan(s: MapSettings, data: Dataset) -> Task[Trained]:
    first, together = parts(s, data, limited=s.labelled is not None)
    # Squared error is in the target's own units, so its scale must stay straight.
    scalings = [scale(ViewConfig(view=view, bend=not view), first.task) for view in (0, 1)]
    is_network = s.method not in CLOSED_FORM
    stacks = _pretrained(s, first, scalings) if is_network and s.method != "mlp" else ABSENT
    shares = {} if is_network else {"linear": 0.0, "blend": 0.0}
    config = Concluding.of(s, form=form_of(s, data.schemas), **shares)

    def fitted(part: TrainingData, guide: Guide) -> Task[Trained]:
        pairs = views.pairs_task(part, s.labelled, scalings)
        fit: Task[object] = regression.fit_mean(NoConfig(), pairs) if s.method == "mean" else ABSENT
        if is_network:
            padded = views.pairs_task(part, s.labelled, scalings, padded=part.is_refitted)
            fit = _network_task(s, part, padded, guide.budget, stacks)
        has_kernel = s.method == "kernel_ridge" or config.blend != 0
        kernel = _kernel_task(s, part, scalings, guide.earlier) if has_kernel else ABSENT
        ridge = _ridge_task(s, part) if s.method == "ridge" or config.linear != 0 else ABSENT
        # Ridge regression scales its own inputs.
        used = scalings[1:] if s.method == "ridge" else scalings
        return conclude(config, part.task, fit, kernel, ridge, stacks, *used)

    rival = rival_of(s)
    return choose_and_refit(fitted, first, together, plan(rival, data) if rival else None)
