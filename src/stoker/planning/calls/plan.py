"""The plan that runs a dataset's own code, with rules for the calls that it makes."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker._types import Indices, UserDataset
from stoker.diagnostics.explanation import Level, Step
from stoker.fetching import collation
from stoker.fetching.config import FetchSpec
from stoker.fetching.fetchers import Fetcher, GetitemsResult, MapFetcher, SampleLocations
from stoker.fetching.sample_loop import FunctionDataset, SampleLoop
from stoker.planning.caching import memoizer, pixels
from stoker.planning.caching.cache import Cache
from stoker.planning.caching.dry_run import dry_run
from stoker.planning.caching.effects import is_tokenizer
from stoker.planning.caching.hook import Hook
from stoker.planning.caching.instrumenting import instrumented
from stoker.planning.caching.trace import split_all
from stoker.planning.calls import dispatch, npy, seeding
from stoker.planning.calls.survey import Survey
from stoker.planning.checks import require_vision
from stoker.planning.patches import is_original_at
from stoker.planning.programs.plan import BatchPlan
from stoker.planning.protocol import uses_cache
from stoker.planning.refusals import NoPlan
from stoker.transport.pool import Pool

# Code that names none of these, and holds no transform, is not worth loading the kernels for.
_IMAGE_FUNCTIONS = {"convert", "resize", "rotate", "GaussianBlur", "AFFINE", "to_tensor"}
# These transforms have a rule for arrays or tensors too.
_WITHOUT_PILLOW = ("ToTensor", "MixUp", "CutMix")
_FUSED = "fused where it is called on one image"


class CallPlan:
    """Compiles the calls that a dataset makes, or after a `BatchPlan` those of the `collate_fn`."""

    level: Level = "partial"
    draws = True

    def __init__(self, spec: FetchSpec, base: BatchPlan | str, cache: Cache | None) -> None:
        """`base` is the other plan, or why there is none. Raises `NoPlan` if it adds nothing."""
        self._spec = spec
        self._base = None if isinstance(base, str) else base
        self._reason = base if isinstance(base, str) else None
        survey = Survey([spec.collate_fn] if self._base else [spec.dataset, spec.collate_fn])
        self._rules: list[tuple[Any, dispatch.Rule]] = []
        self._opening: dispatch.Opening | None = None
        #: The lines of `explain()` for its rules.
        self._steps: list[Step] = []
        is_recorded = cache is not None and self._base is None
        # Here, or each worker would compile them in each epoch.
        is_recorded &= any([instrumented(each, Hook) for each in survey.functions if is_recorded])
        keeps_tokens = cache is not None and self._base is None
        keeps_tokens &= any(map(is_tokenizer, survey.objects))
        keeps_pixels = self._base is None and survey.uses_pillow
        #: Set if it stores images, tokens, or the results of the dataset's own code.
        self._cache = cache if is_recorded or keeps_pixels or keeps_tokens else None
        self._splits = split_all(survey.transforms) if is_recorded else []
        self.uses_cache = self._cache is not None or uses_cache(self._base)
        with contextlib.suppress(NoPlan):
            self._add_image_rules(survey)
        pillow = sys.modules.get("PIL.Image")
        if self._cache is not None and pillow is not None and is_original_at(pillow, "open"):
            rule = functools.partial(pixels.open_image, self._cache, pillow.open)
            self._rules.append((pillow.open, rule))
        if self._cache is not None and keeps_tokens:
            from stoker.planning.text import token_cache

            self._rules += token_cache.rules_for(self._cache, survey.objects)
        if survey.reaches(np.load) and is_original_at(np, "load"):
            self._rules.append((np.load, npy.load))
            self._steps.append(Step("np.load", "compiled for plain .npy files"))
        for owner in (torch, torch.random):  # Importing Dynamo wraps the first.
            if survey.reaches(seed := owner.manual_seed) and is_original_at(owner, "manual_seed"):
                self._rules.append((seed, functools.partial(seeding.manual_seed, seed)))
                self._steps.append(Step("torch.manual_seed", "called without formatting the stack"))
        with contextlib.suppress(NoPlan):
            self._add_opencv_rules(survey)
        if not (self._steps or is_recorded or keeps_tokens):
            raise NoPlan("none of its calls has a rule")
        for function in survey.functions:
            dispatch.rewritten_code(function)  # Or each worker would, in each epoch.

    def _add_image_rules(self, survey: Survey) -> None:
        names = {type(each).__name__ for each in survey.transforms}
        has_images = self._base or survey.uses_pillow or not names.isdisjoint(_WITHOUT_PILLOW)
        if not (has_images and "torchvision.transforms" in sys.modules):
            return
        if not survey.transforms and survey.names.isdisjoint(_IMAGE_FUNCTIONS):
            return
        require_vision()
        from stoker.planning.calls.opening import OpenRule
        from stoker.planning.calls.rules import function_rules, split_rules, transform_rules
        from stoker.planning.calls.tensors import tensor_rules

        rules, pipelines = transform_rules(survey.transforms)
        rules += split_rules(self._splits)
        functions = function_rules(survey) | tensor_rules(survey)
        self._rules += [*rules, *functions.values()]
        with contextlib.suppress(NoPlan):
            self._opening = OpenRule(self._cache)
        self._steps += [
            Step(what, _FUSED if how == "fused" else how)
            for pipeline in pipelines
            for what, how in pipeline.describe()
        ]
        titles = [*functions]
        if self._opening and "open" in survey.names:
            titles.insert(0, "Image.open")
        if titles:
            self._steps.append(Step("single calls", f"compiled: {', '.join(titles)}"))

    def _add_opencv_rules(self, survey: Survey) -> None:
        if "cv2" not in sys.modules or survey.names.isdisjoint(("imread", "imdecode")):
            return
        require_vision()
        from stoker.planning.calls.opencv import rules_for

        for title, (original, rule) in rules_for(sys.modules["cv2"]).items():
            if survey.reaches(original):
                self._rules.append((original, rule))
                self._steps.append(Step(title, "compiled for plain PNG files"))

    def steps(self) -> list[Step]:
        inner = list(dict.fromkeys(self._steps))
        if self._base is not None:
            return self._base.steps() + [Step(f"inner {what}", how) for what, how in inner]
        dataset = Step(type(self._spec.dataset).__name__, f"as written ({self._reason})")
        indented = [Step(f"  {what}", how) for what, how in inner]
        return [dataset, *indented, collation.describe(self._spec.collate_fn)]

    def cache_needs(self) -> dict[str, float]:
        if self._cache is None:
            return self._base.cache_needs() if self._base else {}
        dispatcher = dispatch.Dispatcher(self._rules, self._opening, Pool())
        return dry_run(self._spec, self._cache, dispatcher, self._splits)

    def fetcher(
        self, pool: Pool, generator: torch.Generator | None, sample_loop: SampleLoop
    ) -> Fetcher:
        dispatcher = dispatch.Dispatcher(self._rules, self._opening, pool)
        inner: Fetcher
        if self._base is None:
            inner = _DispatchingFetcher(dispatch.for_collation(self._spec), pool, sample_loop).fetch
        else:
            inner = self._base.fetcher(pool, generator, sample_loop)

        def fetch(indices: Indices) -> Any:
            hits = dispatcher.hits
            outer = dispatch.ACTIVE.get()
            if self._cache is not None and (active := memoizer.ACTIVE.get()) is not None:
                active.use_splits(self._splits)
                dispatcher.memoizer = active
            try:
                dispatch.ACTIVE.set(dispatcher)
                return inner(indices)
            finally:
                dispatch.ACTIVE.set(outer)
                if self._base is None and dispatcher.hits == hits:
                    sample_loop.fallback = "none of its calls was compiled or cached"

        return fetch


class _DispatchingFetcher(MapFetcher):
    """Enters the dataset through its rewritten methods."""

    def _locate(self, dataset: UserDataset, indices: Indices) -> SampleLocations | GetitemsResult:
        found = super()._locate(dataset, indices)
        if isinstance(found, GetitemsResult):
            return found
        source = found.source
        if dispatch.indexed(source) is source:  # It has long reached no rule.
            return found
        active = memoizer.ACTIVE.get()

        def sample(index: Any) -> Any:
            if active is None:
                return dispatch.indexed(source)[index]
            active.has_drawn = False
            try:
                return dispatch.indexed(source)[index]
            finally:
                active.has_drawn = True  # `collate_fn` is never given the same samples again.

        return SampleLocations(FunctionDataset(sample), found.items)

    def _call(self, getitems: Callable[[Indices], Any], indices: Indices) -> GetitemsResult:
        return super()._call(dispatch.callee(getitems), indices)
