"""Divides a GPU's memory among the replicas on it, before any of them starts."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stagemesh.limits import MIB
from stagemesh.pipeline import builtins
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fields import as_number
from stagemesh.pipeline.placement import gpu_memory
from stagemesh.pipeline.placement.gpu_memory import KEY, VLLM_DEFAULT, Tenant
from stagemesh.pipeline.placement.machine import Card
from stagemesh.pipeline.placement.weights import weights_of

_GIB = 1024 * MIB
# What a replica is expected to hold besides its weights and its cache. The torch engine's covers
# its context, its steps and their graphs.
_BESIDES = {"torch": 5 * _GIB, "vllm": _GIB, None: 2 * _GIB}
# vLLM has made a context by the time that it asks whether its share is free.
_CONTEXT = _GIB
# What Whisper's slots take of a large card.
_WHISPER_SLOTS = 0.05
# Left for an engine whose size is unknown.
_GUESS = 0.1
_LEAST_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class _Need:
    """One replica on one card. Sizes are fractions of the card, and 0 where unknown."""

    tenant: Tenant
    engine: str | None
    stated: float
    weights: float
    is_exact: bool
    cache: float
    besides: float

    @property
    def least(self) -> float:
        return self.weights + self.cache + self.besides


def divide(
    replicas: Sequence[tuple[Tenant, Sequence[int]]],
    card_of: Callable[[int], Card | None] = lambda gpu: None,
) -> list[float | None]:
    """The share of each replica that has an engine, states none and is not alone on its GPUs.

    `replicas` are pairs of a stage and the GPUs of one of its replicas. Raises PipelineError
    where they cannot fit.
    """
    gpu_memory.check_fit(replicas)
    on_gpu = defaultdict(list)
    for index, (_, gpus) in enumerate(replicas):
        for gpu in gpus:
            on_gpu[gpu].append(index)
    shares: list[float | None] = [None] * len(replicas)
    for gpu, indices in sorted(on_gpu.items()):
        if len(indices) > 1:
            card = card_of(gpu)
            needs = {_need(*replicas[index], card): index for index in indices}
            for need, share in _divide_card(gpu, card, list(needs)).items():
                share = math.floor(share * 1000 + 1e-6) / 1000
                shares[needs[need]] = min(share, shares[needs[need]] or share)
    return shares


def _need(tenant: Tenant, gpus: Sequence[int], card: Card | None) -> _Need:
    engine, stated, args = tenant.engine, gpu_memory.claim(tenant), tenant.stage.args
    if card is None:
        return _Need(tenant, engine, stated, 0, False, 0, 0)
    size, is_exact = weights_of(tenant.pipeline, tenant.stage) or (0, False)
    # vLLM spreads the weights over its GPUs, but for the copies of data parallelism.
    parts = len(gpus) / (_number(args, "data_parallel_size") or 1) if engine == "vllm" else 1
    cache = MIB * _number(args, "kv_cache_mib") or _number(args, "kv_cache_memory_bytes")
    weights, cache, besides = (n / card.total for n in (size / parts, cache, _BESIDES[engine]))
    if tenant.stage.uses == "whisper":
        besides += max(_WHISPER_SLOTS, besides)
    besides += float(builtins.builtin("activations").get(tenant.stage.uses, 0)) * _GIB / card.total
    return _Need(tenant, engine, stated, weights, is_exact and len(gpus) == 1, cache, besides)


def _number(args: dict[str, object], name: str) -> float:
    """The stage refuses a value that is no such number."""
    value = as_number(args.get(name))
    return value if isinstance(value, int | float) and 0 < value < math.inf else 0


def _divide_card(gpu: int, card: Card | None, needs: list[_Need]) -> dict[_Need, float]:
    has_vllm = any(each.engine == "vllm" for each in needs)
    # Only vLLM insists on memory that is free. Some drivers give torch more than they call free.
    room = card.free / card.total if card and has_vllm else 1
    if sum(map(_certain, needs)) > room + 1e-9:
        raise _refusal(gpu, card, needs)
    if not any(each.engine == "vllm" and not each.stated for each in needs):
        return _without_vllm(card, needs) if card else {}
    if shares := _with_vllm(card, needs):
        return shares
    # Nothing is refused on a guess, nor for the comfort of an engine that can do with less.
    bare = {_bare(each, _BESIDES[None] / card.total if card else 0): each for each in needs}
    if not any(each.engine and not each.stated for each in bare):
        return {}
    if not (shares := _with_vllm(card, list(bare))):
        raise _refusal(gpu, card, needs)
    return {bare[each]: share for each, share in shares.items()}


def _bare(need: _Need, spare: float) -> _Need:
    engine = "vllm" if need.tenant.is_sure_of_vllm else None
    besides = need.besides if engine else spare
    return replace(need, engine=engine, weights=need.weights * need.is_exact, besides=besides)


def _certain(need: _Need) -> float:
    """What it takes whatever the estimates."""
    if need.stated and need.tenant.is_sure_of_vllm:
        return need.stated
    return need.weights if need.is_exact else 0


def _without_vllm(card: Card, needs: list[_Need]) -> dict[_Need, float]:
    """Each torch engine gets the cache that it would choose itself: a quarter of what is free.

    An engine measures what a plan only estimates, so with any doubt there are no shares.
    """
    left, shares = card.free / card.total, {}
    for each in sorted(needs, key=lambda need: need.engine != "vllm"):  # as they load
        if not (each.stated or each.is_exact):
            return {}
        if each.engine and not each.stated:
            shares[each] = each.least + (0 if each.cache else (left - each.weights) / 4)
        left -= each.stated or shares.get(each, each.least)
    return shares if left >= 0 else {}


def _with_vllm(card: Card | None, needs: list[_Need]) -> dict[_Need, float]:
    """vLLM gets what the rest leave. Empty if that is too little."""
    unstated = [each for each in needs if not each.stated]
    on_vllm, on_torch, others = (
        [each for each in unstated if each.engine == engine] for engine in ("vllm", "torch", None)
    )
    shares: dict[_Need, float] = {}
    users = [each for each in on_vllm if each.tenant.is_users_own]
    if len(users) < len(on_vllm) and not all(each.weights for each in on_vllm):
        # Or a small stage of the user's, with no engine at all, would halve a large model's share.
        shares = {each: _GUESS for each in users if each.least <= _GUESS}
        on_vllm = [each for each in on_vllm if each not in shares]
    left = VLLM_DEFAULT
    if card:
        free = (card.free - len(on_vllm) * _CONTEXT) / card.total
        left = min(left, free - sum(each.weights + each.besides for each in others))
    left -= sum(each.stated for each in needs) + sum(shares.values())
    left -= sum(each.least if each.weights else max(each.least, _GUESS) for each in on_torch)
    # A model of unknown size may be the largest, so then none is favoured unless it must be.
    enough = 0 if all(each.weights for each in on_vllm) else left / len(on_vllm)
    least = {each: each.least if each.least > enough else 0 for each in on_vllm}
    left -= sum(least.values())
    for each in on_torch:
        if each.weights:
            part = 0 if each.cache else left / 4
            left -= part
            if each.is_exact:
                shares[each] = each.least + part
    shares |= {each: least[each] + left / len(on_vllm) for each in on_vllm}
    fits = left >= 0 and all(shares[each] >= _LEAST_SHARE for each in on_vllm)
    return shares if fits else {}


def _refusal(gpu: int, card: Card | None, needs: list[_Need]) -> PipelineError:
    counts = Counter((str(each.tenant), _described(each, card)) for each in needs)
    parts = [
        f"'{name}'{f' ({count} replicas, each)' if count > 1 else ''} {words}"
        for (name, words), count in counts.items()
    ]
    size = f", which has {card.free / _GIB:.1f} of {card.total / _GIB:.1f} GiB free" if card else ""
    message = (
        f"the stages do not fit on GPU {gpu}{size}: {'; '.join(parts)}."
        f" Move a stage with `devices`, or give each engine its `{KEY}`"
    )
    return gpu_memory.error_at(needs[-1].tenant, message)


def _described(need: _Need, card: Card | None) -> str:
    gib = card.total / _GIB if card else 0
    if need.stated:
        return f"takes {need.stated:g}" + (f" ({need.stated * gib:.1f} GiB)" if card else "")
    if need.weights:
        cache = need.cache if need.engine == "vllm" else 0
        more = _BESIDES[None] / _GIB + cache * gib
        return f"needs {need.weights * gib:.1f} GiB for its weights and about {more:.0f} more"
    if need.engine == "vllm":
        return f"runs on vLLM, and needs a part of what the others leave of {VLLM_DEFAULT}"
    return "is of unknown size"
