"""A Hugging Face model, with hooks that read and replace its modules' values."""

import contextlib
import difflib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from sae_jax.data.harvested import Origin
from sae_jax.errors import UsageError, flag

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
CAUSAL, MASKED = "AutoModelForCausalLM", "AutoModelForMaskedLM"
_HEADS = {
    CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MASKED: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
_INPUT = ":input"

transformers.logging.set_verbosity_error()
if not sys.stderr.isatty():
    transformers.logging.disable_progress_bar()


class ModelBatch(NamedTuple):
    inputs: Mapping[str, torch.Tensor]
    """The keyword arguments of the model."""
    ordinary: torch.Tensor | None
    """For texts, a mask of the tokens that are neither special nor padding."""


class _LoadOptions(TypedDict):
    """Keyword arguments of `from_pretrained`."""

    revision: str
    trust_remote_code: bool


class _StopForward(Exception):
    """Ends a forward pass whose later modules are not needed."""


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:400]
        raise UsageError(f"The model {name} cannot be loaded. {cause}") from None


def _first_tensor(value: object) -> torch.Tensor | None:
    if isinstance(value, Mapping | tuple | list):
        found = map(_first_tensor, value.values() if isinstance(value, Mapping) else value)
        return next((tensor for tensor in found if tensor is not None), None)
    return value if isinstance(value, torch.Tensor) else None


def _substitute[T](value: T, old: torch.Tensor, new: torch.Tensor) -> T:
    if isinstance(value, dict):
        for key in [key for key, item in value.items() if item is old]:
            value[key] = new
    if type(value) in (tuple, list):
        return type(value)(_substitute(item, old, new) for item in value)  # type: ignore[call-arg,attr-defined]
    return new if value is old else value  # type: ignore[return-value]


def _mtimes(name: str) -> list[int]:
    return [path.stat().st_mtime_ns for path in sorted(Path(name).glob("*"))]


class HookedModel:
    """`model` is the whole model, `base` is that without its head, and `tower` is the part of
    `base` that reads the inputs. A hook names a module's output or, as MODULE:input, its input."""

    def __init__(self, name: str, revision: str | None, *, of_images: bool) -> None:
        with loading(name):
            options = _LoadOptions(revision=revision or "main", trust_remote_code=False)
            config = transformers.AutoConfig.from_pretrained(name, **options)
            config_file = cached_file(name, transformers.CONFIG_NAME, revision=revision)
            # The checkpoint's own class has the head that it was trained with.
            architecture = next(iter(config.architectures or ()), "AutoModel")
            kind = getattr(transformers, architecture, transformers.AutoModel)
            dtype = torch.float32 if DEVICE.type == "cpu" else "auto"
            self.model = kind.from_pretrained(name, dtype=dtype, **options).to(DEVICE).eval()
        self.name, self.options = name, options
        self.revision = None if Path(name).is_dir() else Path(str(config_file)).parent.name
        self.of_images, self.mtimes = of_images, _mtimes(name)
        self.config, self.base = self.model.config, self.model.base_model
        self.config.use_cache = False
        self.tower = getattr(self.base, "vision_model" if of_images else "text_model", self.base)
        if self.config.is_encoder_decoder and not of_images:
            self.tower = self.model.get_encoder()
        accepted = inspect.signature(self.tower.forward).parameters
        if ("pixel_values" if of_images else "input_ids") not in accepted:
            raise UsageError(f"{name} is not a model of {'images' if of_images else 'text'}.")
        class_name = type(self.model).__name__
        heads = (head for head, names in _HEADS.items() if class_name in names.values())
        self.head = next(heads, "AutoModel") if self.tower is self.base else "AutoModel"

    @functools.cached_property
    def tokeniser(self) -> transformers.PreTrainedTokenizerBase:
        with loading(self.name):
            return transformers.AutoTokenizer.from_pretrained(self.name, **self.options)

    @property
    def blocks(self) -> list[str]:
        """The names of the layers, which are taken to be the list with the most parameters."""
        names = {module: name for name, module in self.base.named_modules()}
        lists = [part for part in self.tower.modules() if isinstance(part, torch.nn.ModuleList)]
        largest = max(lists, key=lambda part: sum(p.numel() for p in part.parameters()), default=())
        return [names[block] for block in largest]

    def module(self, hook: str) -> torch.nn.Module:
        modules = dict(self.model.named_modules()) | dict(self.base.named_modules())
        if (name := hook.removesuffix(_INPUT)) and name in modules:
            return modules[name]
        close = difflib.get_close_matches(name, [n for n, _ in self.base.named_modules()], 3)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        layers = f" Its layers are {self.blocks[0]} to {self.blocks[-1]}." if self.blocks else ""
        raise UsageError(f"{flag('hook')}: {self.name} has no module {name!r}.{layers}{hint}")

    @contextlib.contextmanager
    def hooked(
        self, hook: str, visit: Callable[[torch.Tensor], torch.Tensor | None]
    ) -> Iterator[None]:
        """Call `visit` on the hook's value when its module first runs. It may return a new one."""

        def intercept[T](value: T) -> T:
            handle.remove()
            if (old := _first_tensor(value)) is None:
                raise UsageError(f"{flag('hook')}={hook} is not an array. Name another module.")
            return value if (new := visit(old)) is None else _substitute(value, old, new)

        module = self.module(hook)
        if hook.endswith(_INPUT):
            handle = module.register_forward_pre_hook(lambda _, *x: intercept(x), with_kwargs=True)
        else:
            handle = module.register_forward_hook(lambda _, __, output: intercept(output))
        with handle:
            yield

    def tokens(self, hook: str, value: torch.Tensor, batch: ModelBatch) -> tuple[torch.Tensor, ...]:
        """View a module's value as (inputs, tokens, width), with a mask of the ordinary tokens."""
        if batch.ordinary is not None:
            if value.ndim == 2 and len(value) == batch.ordinary.numel():
                value = value.view(*batch.ordinary.shape, -1)
            if value.ndim == 3 and value.shape[:2] == batch.ordinary.shape:
                return value, batch.ordinary
        elif value.ndim in (3, 4) and len(value) == len(pixels := batch.inputs["pixel_values"]):
            if value.ndim == 4:
                channels_last = value.shape[1] == value.shape[2] != value.shape[3]
                value = value.flatten(1, 2) if channels_last else value.flatten(2).transpose(1, 2)
                patches = value.shape[1]
            else:
                # Class tokens and registers stand before the patches.
                side = getattr(getattr(self.tower, "config", None), "patch_size", None)
                height, width = pixels.shape[2:]
                whole = (height // side) * (width // side) if isinstance(side, int) else 0
                patches = whole if 0 < whole <= value.shape[1] else math.isqrt(value.shape[1]) ** 2
            places = torch.arange(value.shape[1], 0, -1, device=value.device)
            return value, (places <= patches).expand(len(value), -1)
        raise UsageError(
            f"{flag('hook')}={hook} has the shape {tuple(value.shape)}, which is not a vector for "
            f"each token. Name another module or, if it is one for each input, give {flag('pool')}."
        )

    def _pool(self, hook: str, value: torch.Tensor, batch: ModelBatch, pool: str) -> torch.Tensor:
        if value.ndim == 2 and len(value) == len(next(iter(batch.inputs.values()))):
            return value.clone()
        value, ordinary = self.tokens(hook, value, batch)
        if pool == "first":
            return value[:, 0].clone()
        # An encoder's mean includes its special tokens. A causal model's first one is an outlier.
        counted = ordinary if self.head == CAUSAL else batch.inputs.get("attention_mask", ordinary)
        weights = counted / counted.sum(1, keepdim=True).clamp(min=1)
        return (weights[:, None] @ value.float())[:, 0]

    @torch.inference_mode()
    def activations(
        self, batch: ModelBatch, hooks: Sequence[str], pool: str | None = None
    ) -> dict[str, tuple[torch.Tensor, np.ndarray]]:
        """For each hook, the rows of all inputs end to end, and the number that each input has."""
        found: dict[str, tuple[torch.Tensor, np.ndarray]] = {}

        def take(hook: str, value: torch.Tensor) -> None:
            if pool:
                found[hook] = (
                    (rows := self._pool(hook, value, batch, pool)),
                    np.ones(len(rows), int),
                )
            else:
                rows, ordinary = self.tokens(hook, value, batch)
                found[hook] = rows[ordinary], ordinary.sum(1).cpu().numpy()
            if len(found) == len(hooks):
                raise _StopForward

        with contextlib.ExitStack() as stack, contextlib.suppress(_StopForward):
            for hook in hooks:
                stack.enter_context(self.hooked(hook, functools.partial(take, hook)))
            self.tower(**batch.inputs)
        if missing := [hook for hook in hooks if hook not in found]:
            raise UsageError(f"{flag('hook')}={missing[0]} never runs on these inputs.")
        return found

    @torch.inference_mode()
    def output_path(self, hook: str, batch: ModelBatch) -> str:
        """The full path of the module that outputs the hook's value. SAELens hooks only outputs."""
        paths = {module: path for path, module in self.model.named_modules()}
        if not hook.endswith(_INPUT):
            return paths[self.module(hook)]
        outputs, found = list[tuple[torch.Tensor | None, str]](), list[str]()

        def note(module: torch.nn.Module, _: object, output: object) -> None:
            outputs.append((_first_tensor(output), paths[module]))

        def match(value: torch.Tensor) -> None:
            found.extend(path for output, path in outputs if output is value)
            raise _StopForward

        with contextlib.ExitStack() as stack, contextlib.suppress(_StopForward):
            for module in paths:
                stack.enter_context(module.register_forward_hook(note))
            stack.enter_context(self.hooked(hook, match))
            self.tower(**batch.inputs)
        return found[-1] if found else paths[self.module(hook)] + _INPUT


_loaded: list[HookedModel] = []


def load(name: str, revision: str | None, *, of_images: bool) -> HookedModel:
    """Load a model, or reuse the last one if it is the same and its folder has not changed."""
    for kept in _loaded:
        is_same = (kept.name, kept.of_images) == (name, of_images)
        if is_same and revision in (None, kept.revision) and kept.mtimes == _mtimes(name):
            return kept
        del kept  # Two models might not fit in memory.
    _loaded.clear()
    _loaded.append(HookedModel(name, revision, of_images=of_images))
    return _loaded[0]


def load_origin(origin: Origin) -> HookedModel:
    """Load the model that rows were taken from, at the revision that it had then."""
    revision = (origin.get("model_from_pretrained_kwargs") or {}).get("revision")
    return load(origin["model_name"], revision, of_images=origin.get("of_images", False))
