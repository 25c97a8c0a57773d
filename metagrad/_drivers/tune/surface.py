"""A Gaussian process through the values and slopes in a few dimensions.

It looks past the nearest dip, and averages over roughness, which steps along a slope cannot. See
Wu et al. (2017, arXiv 1703.04389) for Bayesian optimisation with gradients.
"""

import numpy as np

_MOST_POINTS, _FITS, _CANDIDATES = 30, 60, 1500
_LEAST_DISTANCE = 1e-3
_STEEP = 3.0  # a warped slope beyond this is more likely chaos than trend


def most_promising(
    positions: np.ndarray,
    values: np.ndarray,
    slopes: np.ndarray,
    box: tuple[np.ndarray, np.ndarray],
    reach: float,
    rng: np.random.Generator,
) -> np.ndarray | None:
    """The new position with the most expected improvement, in `box` and about within `reach`."""
    from scipy import linalg, spatial, special

    seen = spatial.KDTree(positions)
    values, slopes = _warped(values, slopes)
    distances = np.abs(positions - positions[values.argmin()]).max(1)
    kept = np.argsort(distances, kind="stable")[:_MOST_POINTS]
    positions, values, slopes = positions[kept], values[kept], slopes[kept]
    count, entries = positions.shape
    steepness = np.linalg.norm(slopes, axis=1).clip(max=1e4)
    slopes = slopes.clip(-1e4, 1e4)
    observed = np.concatenate([values - values.mean(), slopes.ravel()])

    def fitted(logs: np.ndarray) -> tuple[float, np.ndarray, np.ndarray, float, np.ndarray]:
        (value_noise, slope_noise), lengths = np.exp(logs[:2]), np.exp(logs[2:])
        doubt = slope_noise * (steepness + 0.1) + (steepness / _STEEP) ** 2
        noise = np.concatenate([np.full(count, value_noise), doubt.repeat(entries)])
        factor = linalg.cholesky(_covariance(positions, lengths) + np.diag(noise**2), lower=True)
        white = linalg.solve_triangular(factor, observed, lower=True)
        variance = white @ white / len(white) + 1e-12
        misfit = len(white) / 2 * np.log(variance) + np.log(np.diag(factor)).sum()
        return misfit + np.square(logs[2:] - 1).sum() / 2, logs, factor, variance, white

    fit = fitted(np.array([-3.0, -1.0, *np.ones(entries)]))
    for change in rng.normal(0, 0.5, (_FITS, entries + 2)):
        logs = (fit[1] + change).clip([-6, -4, *[-1.5] * entries], 3)
        fit = min(fit, fitted(logs), key=lambda fit: fit[0])
    _, logs, factor, variance, white = fit

    origins = positions[np.argsort(values)[rng.geometric(0.5, _CANDIDATES).clip(max=count) - 1]]
    scales = reach / np.sqrt(entries) * 10 ** rng.uniform(-1.5, 0, (_CANDIDATES, 1))
    candidates = (origins + scales * rng.normal(size=origins.shape)).clip(*box)
    kernel, by_first, _, _ = _matern(positions, candidates, np.exp(logs[2:]))
    cross = np.concatenate([kernel, by_first.transpose(0, 2, 1).reshape(-1, _CANDIDATES)])
    projected = linalg.solve_triangular(factor, cross, lower=True)
    gain = values.min() - values.mean() - white @ projected
    spread = np.sqrt(variance * (1 - np.square(projected).sum(0)).clip(min=1e-12))
    z = gain / spread
    expected = gain * special.ndtr(z) + spread * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    is_new = seen.query(candidates)[0] > _LEAST_DISTANCE
    return candidates[is_new][expected[is_new].argmax()] if is_new.any() else None


def _warped(values: np.ndarray, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """On a log scale above the best value, so that bad runs do not drown the good ones."""
    is_finite = np.isfinite(values)
    excess = values - values[is_finite].min()
    above = excess[is_finite & (excess > 0)]
    usual = np.median(above) if len(above) else 1.0
    excess = np.where(is_finite, excess, 10 * max(usual, above.max(initial=0))) + usual
    has_slope = is_finite & np.isfinite(slopes).all(1)
    return np.log(excess / usual), np.where(has_slope[:, None], slopes / excess[:, None], 1e4)


def _matern(first: np.ndarray, second: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
    """The 5/2 kernel, its gradient by `first`, and two parts of its second derivative."""
    offsets = (first[:, None] - second[None]) / lengths
    r = np.sqrt(5 * np.square(offsets).sum(-1))
    decay = np.exp(-r)
    bend = 5 / 3 * (1 + r) * decay
    outer = 25 / 3 * decay[..., None, None] * np.einsum("...i,...j", *[offsets / lengths] * 2)
    return (1 + r + r * r / 3) * decay, -bend[..., None] * offsets / lengths, bend, outer


def _covariance(positions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Among all values, followed by all slopes."""
    kernel, by_first, bend, outer = _matern(positions, positions, lengths)
    mixed = by_first.transpose(0, 2, 1).reshape(positions.size, -1)
    by_both = (bend[..., None, None] * np.diag(lengths**-2.0) - outer).transpose(0, 2, 1, 3)
    return np.block([[kernel, mixed.T], [mixed, by_both.reshape(positions.size, -1)]])
