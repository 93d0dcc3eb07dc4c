"""The adaptive rules' formulas, on plain lists of norms, with none of the library's code."""

import statistics

import numpy as np


def agc(gradient, weight, ratio, eps, axis):
    if gradient.ndim < 2:
        return agc(gradient.reshape(1, -1), weight.reshape(1, -1), ratio, eps, 0).reshape(
            gradient.shape
        )
    result = gradient.copy()
    for unit, own in zip(np.moveaxis(result, axis, 0), np.moveaxis(weight, axis, 0), strict=True):
        limit, norm = ratio * max(np.linalg.norm(own), eps), np.linalg.norm(unit)
        if norm > limit:
            unit *= limit / norm
    return result


def auto_clip(norms, percentile, history):
    """The norm after each update."""
    return [
        min(norm, np.percentile(norms[: i + 1][-history:], percentile))
        for i, norm in enumerate(norms)
    ]


def zclip(norms, alpha, z, warmup, max_norm):
    """The norm after each update."""
    after = [min(norm, max_norm) for norm in norms[:warmup]]
    mean, variance = statistics.fmean(norms[:warmup]), statistics.pvariance(norms[:warmup])
    for norm in norms[warmup:]:
        score = (norm - mean) / (variance**0.5 + 1e-6)
        target = mean + variance**0.5 * z**2 / score if score > z else norm
        after.append(min(target, max_norm))
        mean = alpha * mean + (1 - alpha) * target
        variance = alpha * variance + (1 - alpha) * (target - mean) ** 2
    return after


def adagc(rows, ratio, beta, warmup, max_norm):
    """Each tensor's norm after each update."""
    rows = np.array(rows)
    after = [row * min(1, max_norm / np.linalg.norm(row)) for row in rows[:warmup]]
    usual = np.min(after, axis=0)
    for row in rows[warmup:]:
        after.append(np.minimum(row, ratio * usual))
        usual = beta * usual + (1 - beta) * after[-1]
    return after


def skip_spikes(norms, sigma, history, warmup):
    """Whether each update is skipped."""
    seen, skipped, burst = [], [], min(8, history)
    for norm in norms:
        threshold = np.inf
        if len(seen) >= warmup:
            mean = statistics.fmean(seen[-history:])
            threshold = mean + sigma * max(statistics.pstdev(seen[-history:]), mean / 100)
        lasts = norm > threshold and skipped[-burst:] == [True] * burst
        skipped.append(bool(norm > threshold and not lasts))
        seen.append(min(norm, threshold))
        if lasts:
            half = (min(len(seen), history) + 1) // 2
            seen[-half:] = [norm] * half
    return skipped
