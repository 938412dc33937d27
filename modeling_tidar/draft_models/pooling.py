"""Turns what a draft model predicts into the chances that the model picks each token."""

import math

from ..drafting.constants import DRAFT_SHARE, POOL_AGREEMENT, POOL_FLOOR, POOL_NEITHER
from ..drafting.hints import Noise
from ..drafting.proposer import Offer


def under_noise(offer: Offer, noise: Noise | None, vocabulary: int) -> Offer:
    """Returns the shares of those tokens of an offer that the model has. Sampling's `noise` changes their order."""
    weights = {token: share for token, share in offer.items() if share > 0 and token < vocabulary}
    if noise and weights:
        scores = []
        for share, uniform in zip(weights.values(), noise.uniforms[list(weights)].tolist(), strict=True):
            exponential = max(-math.log1p(-min(uniform, 1 - 1e-16)), 1e-30)
            scores.append(math.log(share) - noise.weight * math.log(exponential))
        best = max(scores)
        weights = {token: math.exp(score - best) for token, score in zip(weights, scores, strict=True)}
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def sharpened(shares: Offer, sharpness: float) -> Offer:
    """Returns the chances by a draft model alone. Its favourite is picked far more often than its share says."""
    weights = {token: share**sharpness for token, share in shares.items()}
    total = sum(weights.values()) / DRAFT_SHARE
    return {token: weight / total for token, weight in weights.items()}


def pooled(shares: Offer, others: Offer, sharpness: float) -> Offer:
    """Returns the chances by a draft model and by the `others` together. A token that both expect is surest."""
    if not shares:
        return {}
    weights = {}
    for token in shares.keys() | others.keys():
        other = others.get(token, 0.0)
        odds = other / (1.05 - other)  # They stay finite.
        weights[token] = (shares.get(token, 0.0) + POOL_FLOOR) ** sharpness * (1 + POOL_AGREEMENT * odds)
    total = sum(weights.values()) + POOL_NEITHER**sharpness
    return {token: weight / total for token, weight in weights.items()}
